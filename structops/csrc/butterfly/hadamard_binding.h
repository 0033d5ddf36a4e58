// The Walsh-Hadamard operator and the rotation. For binding.cpp alone.
// Derived in nbs/butterfly/14_hadamard.ipynb and nbs/butterfly/16_rotation.ipynb.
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

#define STRUCTOPS_ROTATION "Tensor input, Tensor? signs, int block, bool inverse"

Tensor rotation(Tensor input, Optional signs, int64_t block, bool inverse) {
  STRUCTOPS_REQUIRE(on_this_device_type(input) && input.dim() >= 1);
  const ScalarType type = input.scalar_type();
  STRUCTOPS_REQUIRE(compute_type(input) == ScalarType::Float || type == ScalarType::Double);
  const int64_t width = input.size(-1);
  STRUCTOPS_REQUIRE(block >= 1 && width >= 1 && width <= 1 << 28 && width % block == 0);
  const int bits = __builtin_ctzll(block);
  STRUCTOPS_REQUIRE(block >> bits <= kLargestOrder);
  if (signs) require_alike(*signs, input, {width});
  const Device device(input);
  const Tensor output = empty(shape_of(input), type, input);
  if (output.numel() == 0) return output;
  input = dense(input);
  if (signs) signs = dense(*signs);
  rotate({input.const_data_ptr(), signs ? signs->const_data_ptr() : nullptr,
          output.mutable_data_ptr(), dtype_of(type), input.numel() / block, width,
          static_cast<int>(block >> bits), bits, inverse},
         device.executor());
  return output;
}
STRUCTOPS_BIND(rotation, "hadamard_rotation", "(" STRUCTOPS_ROTATION ") -> Tensor");

std::tuple<Gradient, Gradient> rotation_backward(Tensor grad, Tensor input, Optional signs,
                                                 int64_t block, bool inverse, int64_t needs) {
  require_alike(grad, input, shape_of(input));
  return {needs & 1 ? Gradient(rotation(grad, signs, block, !inverse)) : std::nullopt, {}};
}
STRUCTOPS_BIND(rotation_backward, "hadamard_rotation_vjp",
               "(Tensor grad, " STRUCTOPS_ROTATION ", int needs) -> (Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::butterfly
