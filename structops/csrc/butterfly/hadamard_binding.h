// The Walsh-Hadamard operator. For binding.cpp alone.
// Derived in nbs/butterfly/14_hadamard.ipynb.
#pragma once

#include "butterfly/kernels.h"
#include "common/binding/operator.h"

namespace structops::butterfly {
namespace {

Tensor walsh_hadamard(Tensor input, double scale) {
  STRUCTOPS_REQUIRE(on_this_device_type(input) && input.dim() >= 1);
  const int log_n = ceil_log2(input.size(-1));
  STRUCTOPS_REQUIRE(uint64_t(input.size(-1)) == uint64_t{1} << log_n);
  const Device device(input);
  const Tensor output = empty(shape_of(input), input.scalar_type(), input);
  if (output.numel() == 0) return output;
  input = contiguous_as(input, input.scalar_type());
  const Dtype dtype = dtype_of(input.scalar_type());
  const Dtype part = dtype == Dtype::kComplex64    ? Dtype::kFloat32
                     : dtype == Dtype::kComplex128 ? Dtype::kFloat64
                                                   : dtype;
  const int low = part != dtype;
  hadamard({input.const_data_ptr(), output.mutable_data_ptr(), part, input.numel() << low, low,
            low + log_n, scale},
           device.executor());
  return output;
}
STRUCTOPS_BIND(walsh_hadamard, "hadamard_transform", "(Tensor input, float scale) -> Tensor");

Gradient walsh_hadamard_backward(Tensor grad, Tensor input, double scale, int64_t needs) {
  require_alike(grad, input);
  STRUCTOPS_REQUIRE(shape_of(grad) == shape_of(input));
  return needs & 1 ? Gradient(walsh_hadamard(grad, scale)) : std::nullopt;
}
STRUCTOPS_BIND(walsh_hadamard_backward, "hadamard_transform_vjp",
               "(Tensor grad, Tensor input, float scale, int needs) -> Tensor?");

}  // namespace
}  // namespace structops::butterfly
