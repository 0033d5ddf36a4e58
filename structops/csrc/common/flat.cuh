// Kernels whose threads have nothing to say to each other.
#pragma once

#include "common/launch.cuh"
#include "common/numbers.cuh"

namespace structops {

constexpr int kFlatThreads = 256;

template <class Job>
__global__ void __launch_bounds__(kFlatThreads, 2) flat_kernel(Job job, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t thread = block * kFlatThreads + threadIdx.x;
    if (thread < job.threads) job(thread);
  }
}

// Calls job(i) for each i below job.threads.
template <class Job>
void launch_flat(const Gpu& gpu, const Job& job) {
  launch(gpu, flat_kernel<Job>, ceil_div(job.threads, kFlatThreads), {kFlatThreads, 0}, job);
}

// A quotient and its remainder, without 64-bit division where 32 bits do.
struct Split {
  int64_t quotient, remainder;

  STRUCTOPS_DEVICE Split(int64_t a, int64_t b)
      : quotient((a | b) >> 32 ? a / b : uint32_t(a) / uint32_t(b)), remainder(a - quotient * b) {}
};

}  // namespace structops
