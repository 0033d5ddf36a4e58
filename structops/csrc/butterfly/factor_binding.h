// The operator on one butterfly factor. For binding.cpp alone.
// Derived in nbs/butterfly/10_factor.ipynb.
#pragma once

#include "butterfly/kernels.h"
#include "common/binding/operator.h"

namespace structops::butterfly {
namespace {

// A contiguous (2, 2, m) as four planes of one row.
Rows diagonals_of(const Tensor& abcd) {
  Rows rows = rows_of(abcd, true, 1);
  rows.plane_stride = rows.length * abcd.element_size();
  rows.step = abcd.element_size();
  return rows;
}

Tensor checked_diagonals(const Tensor& abcd, const Tensor& input) {
  STRUCTOPS_REQUIRE(input.dim() >= 2 && input.size(-2) == 2);
  STRUCTOPS_REQUIRE(shape_of(abcd) == Shape({2, 2, input.size(-1)}));
  return contiguous_as(abcd, abcd.scalar_type());
}

Tensor factor(Tensor abcd, Tensor input) {
  require_alike(abcd, input);
  const Device device(input);
  abcd = checked_diagonals(abcd, input);
  Tensor output = empty(shape_of(input), input.scalar_type(), input);
  if (output.numel() > 0) {
    factor_mult(diagonals_of(abcd), rows_of(readable(input)), rows_of(output), device.executor());
  }
  return output;
}
STRUCTOPS_BIND(factor, "butterfly_factor_mult", "(Tensor ABCD, Tensor input) -> Tensor");

std::tuple<Gradient, Gradient> factor_backward(Tensor grad, Tensor abcd, Tensor input,
                                               int64_t needs, bool deterministic) {
  require_alike(abcd, input);
  require_alike(grad, input);
  const Device device(input, deterministic);
  abcd = checked_diagonals(abcd, input);
  STRUCTOPS_REQUIRE(shape_of(grad) == shape_of(input));
  Gradient d_abcd, d_input;
  if (needs & 1) d_abcd = empty(shape_of(abcd), compute_type(abcd), input);
  if (needs & 2) d_input = empty(shape_of(input), input.scalar_type(), input);
  if (input.numel() > 0) {
    factor_mult_backward(diagonals_of(abcd), rows_of(readable(input)), rows_of(readable(grad)),
                         d_abcd ? diagonals_of(*d_abcd) : Rows{},
                         d_input ? rows_of(*d_input) : Rows{}, device.executor());
  } else if (d_abcd) {
    torch::stable::zero_(*d_abcd);
  }
  if (d_abcd) d_abcd = contiguous_as(*d_abcd, abcd.scalar_type());
  return {d_abcd, d_input};
}
STRUCTOPS_BIND(factor_backward, "butterfly_factor_mult_vjp",
               "(Tensor grad, Tensor ABCD, Tensor input, int needs, bool deterministic) -> "
               "(Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::butterfly
