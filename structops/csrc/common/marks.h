// Marks for code that is written once for both devices: a function that the host and a GPU both
// call, one that only a kernel calls, and a loop of at most four trips.
#pragma once

#ifdef __CUDACC__
#define STRUCTOPS_BOTH __host__ __device__ __forceinline__
#define STRUCTOPS_TEAM __device__ __forceinline__
#define STRUCTOPS_UNROLL _Pragma("unroll")
#else
#define STRUCTOPS_BOTH inline
#define STRUCTOPS_TEAM inline
#define STRUCTOPS_UNROLL _Pragma("GCC unroll 4")
#endif
