// A recurrent layer on a GPU. A thread has one column of one sample, so a warp's loads and stores
// are contiguous. A step is two launches: torch's batched product, and one kernel for all the rest.
// With a norm, a warp has a whole row instead, and sums along it.
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#include "common/cuda/elementwise.cuh"
#include "common/cuda/thread_exchange.cuh"
#include "recurrent/passes.h"

namespace structops::recurrent {
namespace {

template <class T>
struct Column {
  int64_t j;

  STRUCTOPS_DEVICE static T zero() { return 0; }
  STRUCTOPS_DEVICE static T only(T value) { return value; }
  STRUCTOPS_DEVICE T load(const T* row) const { return row[j]; }
  STRUCTOPS_DEVICE void store(T* row, T value) const { row[j] = value; }
};

template <class T, class Job>
struct Elementwise {
  int64_t threads;
  Job job;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod at(thread, job.width);
    job(at.quotient, [column = Column<T>{at.remainder}](auto work) { work(column); });
  }
};

template <class T>
struct WarpRow {
  int64_t width;

  template <class Work>
  STRUCTOPS_DEVICE void operator()(Work work) const {
#pragma unroll 1
    for (int64_t j = threadIdx.x; j < width; j += kWarp) work(Column<T>{j});
  }

  template <class Work>
  STRUCTOPS_DEVICE T sum(Work work) const {
    T total = 0;
    (*this)([&](auto at) { total += work(at); });
    return warp_sum(total);
  }
};

template <class T, class Job>
__global__ void __launch_bounds__(kWarp, 1) row_kernel(Job job, int64_t rows) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) job(row, WarpRow<T>{job.width});
}

template <class Job, class = void>
constexpr bool kSums = false;
template <class Job>
constexpr bool kSums<Job, std::enable_if_t<Job::kSums>> = true;

template <class T>
class Machine {
 public:
  static constexpr int64_t kChunkBytes = 64 << 20;

  Machine(Host<T>& host, Gpu gpu) : host_(host), gpu_(gpu) {}

  template <class Job>
  void run(const Job& job) const {
    if constexpr (kSums<Job>) {
      launch(gpu_, row_kernel<T, Job>, job.rows, {kWarp, 0}, job);
    } else {
      launch_elementwise(gpu_, Elementwise<T, Job>{job.rows * job.width, job});
    }
  }

  void multiply(const Product<T>& product) const { by_torch_(host_, *this, product); }
  Product<T> prepared(const Product<T>& product, int64_t) const { return product; }

  template <class Step>
  void loop(int64_t count, const Product<T>&, Step step) const {
    for (int64_t i = 0; i < count; ++i) step(i, *this);
  }

 private:
  Host<T>& host_;
  Gpu gpu_;
  mutable LibraryProduct<T> by_torch_;
};

}  // namespace

STRUCTOPS_DEFINE_PASSES(float)
STRUCTOPS_DEFINE_PASSES(double)

}  // namespace structops::recurrent
