// Dispatch on the type that real numbers are stored in, which may be float16 or bfloat16.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/cuda/scalar_types.cuh"

namespace structops {

// Calls body(S{}) with the type that numbers T have in memory. The branch is the same for the
// whole grid, and spares half precision a kernel of its own.
template <class T, class Body>
STRUCTOPS_DEVICE void with_storage(Dtype dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::kFloat16) return body(__half{});
    if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{});
  }
  body(T{});
}

// On the host, calls body(S{}, T{}) with the types that real numbers are stored and computed in.
template <class Body>
void with_real_storage(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(__half{}, float{});
  if (dtype == Dtype::kBFloat16) return body(__nv_bfloat16{}, float{});
  if (dtype == Dtype::kFloat64) return body(double{}, double{});
  body(float{}, float{});
}

}  // namespace structops
