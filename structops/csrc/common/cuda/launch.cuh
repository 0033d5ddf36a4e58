// Launching kernels. Nothing here waits for the device, allocates on it or leaves the given stream,
// so a call can be captured in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/cuda/context.h"

namespace structops {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, or torch would blame its own next launch
  throw std::runtime_error(std::string("CUDA error in a structops kernel: ") +
                           cudaGetErrorString(status));
}

inline int attribute(const Gpu& gpu, cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, gpu.device));
  return value;
}

// The size of a block. Threads come in whole warps.
struct Block {
  int threads, shared_bytes;
};

// Without this, a block of over 48 KB fails to launch, and is reported not to fit the device.
template <class Job>
void allow_shared_memory(const Gpu& gpu, void (*kernel)(Job, int64_t), Block block) {
  if (block.shared_bytes <= 48 << 10) return;
  // Always the most, as another thread may be about to launch this kernel with a larger block.
  const int most = attribute(gpu, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

// Runs kernel(job, blocks). The grid may be smaller than `blocks`, so a kernel strides over them.
template <class Job>
void launch(const Gpu& gpu, void (*kernel)(Job, int64_t), int64_t blocks, Block block,
            const Job& job) {
  if (blocks == 0) return;
  allow_shared_memory(gpu, kernel, block);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::min<int64_t>(blocks, attribute(gpu, cudaDevAttrMaxGridDimX)));
  config.blockDim = dim3(block.threads);
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(gpu.stream);
  check(cudaLaunchKernelEx(&config, kernel, job, blocks));
}

// How many blocks of this kernel the whole device runs at once.
template <class Job>
int64_t resident_blocks(const Gpu& gpu, void (*kernel)(Job, int64_t), Block block) {
  allow_shared_memory(gpu, kernel, block);
  int each = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, block.threads,
                                                      block.shared_bytes));
  return int64_t{each} * attribute(gpu, cudaDevAttrMultiProcessorCount);
}

}  // namespace structops
