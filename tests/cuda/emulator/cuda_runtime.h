// Stands in for CUDA's header, so that a C++ compiler builds the kernels and their host code
// unchanged, and they run on the CPU.
//
// It has only the calls that are safe in a CUDA graph. Code that synchronises, or allocates with
// cudaMalloc, does not compile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrL2CacheSize,
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

// These are compiled apart from the kernels, out of the race detector's sight.
void barrier();
bool barrier_or(bool found);
uint64_t shuffle_xor(unsigned mask, uint64_t value, int lanes);
void atomic_add(float* total, float value);
void atomic_add(double* total, double value);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t check_shared(const void* kernel, size_t bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(const void*),
                   const void* context);

}  // namespace emulator

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { emulator::barrier(); }
inline int __syncthreads_or(int found) { return emulator::barrier_or(found); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::shuffle_xor(mask, bits, lanes);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

// CUDA's returns the old value. That depends on the order of threads, so no kernel may use it.
template <class T>
void atomicAdd(T* total, T value) {
  emulator::atomic_add(total, value);
}

const char* cudaGetErrorString(cudaError_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);
cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel* kernel, int threads,
                                                          size_t bytes) {
  *blocks = threads > 256 ? 1 : 2;
  // CUDA answers zero to too much shared memory, which a caller would not notice.
  return emulator::check_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  return emulator::launch(
      *config, reinterpret_cast<const void*>(kernel),
      [](const void* context) { (*static_cast<decltype(&call)>(context))(); }, &call);
}
