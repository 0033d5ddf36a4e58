// Qualifiers that both nvcc and a C++ compiler accept: for a function that the host and a GPU both
// call, one that only a kernel calls, and a loop of at most four trips.
#pragma once

#ifdef __CUDACC__
#define STRUCTOPS_HOST_DEVICE __host__ __device__ __forceinline__
#define STRUCTOPS_DEVICE __device__ __forceinline__
#define STRUCTOPS_UNROLL _Pragma("unroll")
#else
#define STRUCTOPS_HOST_DEVICE inline
#define STRUCTOPS_DEVICE inline
#define STRUCTOPS_UNROLL _Pragma("GCC unroll 4")
#endif
