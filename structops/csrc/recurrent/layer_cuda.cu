// A recurrent layer on a GPU. A thread has one column of one sample, so a warp's loads and stores
// are contiguous. A step is two launches: torch's batched product, and one kernel for all the rest.
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#include "common/cuda/elementwise.cuh"
#include "recurrent/passes.h"

namespace structops::recurrent {
namespace {

template <class T>
struct Column {
  int64_t j;

  STRUCTOPS_DEVICE static T zero() { return 0; }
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
class Machine {
 public:
  static constexpr int64_t kChunkBytes = 64 << 20;

  Machine(Host<T>& host, Gpu gpu) : host_(host), gpu_(gpu) {}

  template <class Job>
  void run(const Job& job) const {
    launch_elementwise(gpu_, Elementwise<T, Job>{job.rows * job.width, job});
  }

  void multiply(const Product<T>& product) const { host_.multiply(product); }
  void prepare(const Product<T>&, int64_t) const {}

  template <class StepAt>
  void loop(int64_t count, StepAt step_at) const {
    step_by_step(*this, count, step_at);
  }

 private:
  Host<T>& host_;
  Gpu gpu_;
};

}  // namespace

STRUCTOPS_DEFINE_PASSES(float)
STRUCTOPS_DEFINE_PASSES(double)

}  // namespace structops::recurrent
