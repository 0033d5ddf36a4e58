// Many small products on a GPU. A thread has one entry of a result, so stores are contiguous, and
// the threads of a matrix share its factors through the cache.
// Derived in nbs/affine/10_baddbmm.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include "affine/kernels.h"
#include "common/cuda/elementwise.cuh"

namespace structops::affine {
namespace {

template <class T>
struct Entries {
  int64_t threads;
  Baddbmm<T> job;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod column(thread, job.columns), row(column.quotient, job.rows);
    const int64_t matrix = row.quotient, i = row.remainder, j = column.remainder;
    const T* const a = job.a.data + matrix * job.a.apart + i * job.a.down;
    const T* const b = job.b.data + matrix * job.b.apart + j * job.b.across;
    T sum = 0;
#pragma unroll 4
    for (int k = 0; k < job.depth; ++k) sum += a[k * job.a.across] * b[k * job.b.down];
    sum *= job.alpha;
    const Matrices<T>& input = job.input;
    if (job.beta != 0) {
      sum += job.beta * input.data[matrix * input.apart + i * input.down + j * input.across];
    }
    job.result[thread] = sum;
  }
};

}  // namespace

template <class T>
void Baddbmm<T>::run(Executor on) const {
  launch_elementwise(on, Entries<T>{count * rows * columns, *this});
}

template struct Baddbmm<float>;
template struct Baddbmm<double>;

}  // namespace structops::affine
