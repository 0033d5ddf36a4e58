// Elementwise kernels: a thread for each index, and no shared memory or barrier.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/scalar_types.cuh"

namespace structops {

constexpr int kElementwiseThreads = 256;

template <int Resident, class Job>
__global__ void __launch_bounds__(kElementwiseThreads, Resident)
    elementwise_kernel(Job job, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t thread = block * kElementwiseThreads + threadIdx.x;
    if (thread < job.threads) job(thread);
  }
}

// Calls job(i) for each i below job.threads. Fewer `Resident` blocks leave each more registers.
template <int Resident = 2, class Job>
void launch_elementwise(const Gpu& gpu, const Job& job) {
  launch(gpu, elementwise_kernel<Resident, Job>, ceil_div(job.threads, kElementwiseThreads),
         {kElementwiseThreads, 0}, job);
}

// A quotient and its remainder, without 64-bit division where 32 bits do.
struct DivMod {
  int64_t quotient, remainder;

  STRUCTOPS_DEVICE DivMod(int64_t a, int64_t b)
      : quotient((a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b)), remainder(a - quotient * b) {}
};

}  // namespace structops
