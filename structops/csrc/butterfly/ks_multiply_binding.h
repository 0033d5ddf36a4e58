// The Kronecker-sparse operator. For binding.cpp alone.
// Derived in nbs/butterfly/15_kronecker_sparse.ipynb.
#pragma once

#include "butterfly/kernels.h"
#include "common/binding/operator.h"

namespace structops::butterfly {
namespace {

// A checked Kronecker-sparse factor, and its tensors as the matrices that kernels multiply.
struct Pattern {
  Pattern(const Tensor& weight, const Tensor& input)
      : type(kMultipliesHalves ? input.scalar_type() : compute_type(input)) {
    require_alike(weight, input);
    STRUCTOPS_REQUIRE(dtype_of(type) < Dtype::kComplex64);
    STRUCTOPS_REQUIRE(weight.dim() == 4 && weight.numel() > 0 && input.dim() >= 1);
    a = weight.size(0), b = weight.size(1), c = weight.size(2), d = weight.size(3);
    STRUCTOPS_REQUIRE(input.size(-1) == a * c * d);
    batch = input.numel() / (a * c * d);
  }

  // A contiguous (..., a, length, d) as (batch, length) matrices.
  Interleaved samples(const Tensor& tensor, int64_t length) const {
    return {const_cast<void*>(tensor.const_data_ptr()), length * d, a * length * d, d};
  }

  // A contiguous (a, b, c, d) as (b, c) matrices.
  Interleaved weights(const Tensor& tensor) const {
    return {const_cast<void*>(tensor.const_data_ptr()), b * c * d, c * d, d};
  }

  static Interleaved transposed(Interleaved m) { return {m.data, m.block, m.across, m.down}; }

  // The factor, or its transpose, times `x`.
  Tensor times(const Tensor& weight, bool transpose, const Tensor& x, const Device& device) const {
    const int64_t from = transpose ? b : c, to = transpose ? c : b;
    const Tensor y = empty(ending(shape_of(x), 1, {a * to * d}), type, x);
    if (batch > 0) {
      const Tensor left = contiguous_as(x, type), right = contiguous_as(weight, type);
      const Interleaved w = transpose ? weights(right) : transposed(weights(right));
      tall_products({samples(left, from), w, samples(y, to), dtype_of(type), a, d, batch, from, to},
                    device.executor());
    }
    return contiguous_as(y, weight.scalar_type());
  }

  ScalarType type;
  int64_t a, b, c, d, batch;
};

Tensor kronecker_sparse(Tensor weight, Tensor input) {
  const Pattern pattern(weight, input);
  return pattern.times(weight, false, input, Device(input));
}
STRUCTOPS_BIND(kronecker_sparse, "ks_multiply", "(Tensor weight, Tensor input) -> Tensor");

std::tuple<Gradient, Gradient> kronecker_sparse_backward(Tensor grad, Tensor weight, Tensor input,
                                                         int64_t needs, bool deterministic) {
  const Pattern p(weight, input);
  require_alike(grad, input);
  STRUCTOPS_REQUIRE(shape_of(grad) == ending(shape_of(input), 1, {p.a * p.b * p.d}));
  const Device device(input, deterministic);
  grad = contiguous_as(grad, p.type);
  Gradient d_weight, d_input;
  if (needs & 1) {
    Tensor sums = empty(shape_of(weight), compute_type(weight), weight);
    if (p.batch > 0) {
      input = contiguous_as(input, p.type);
      deep_products({p.transposed(p.samples(grad, p.b)), p.samples(input, p.c), p.weights(sums),
                     dtype_of(p.type), p.a, p.d, p.b, p.batch, p.c},
                    device.executor());
    } else {
      torch::stable::zero_(sums);
    }
    d_weight = contiguous_as(sums, weight.scalar_type());
  }
  if (needs & 2) d_input = p.times(weight, true, grad, device);
  return {d_weight, d_input};
}
STRUCTOPS_BIND(kronecker_sparse_backward, "ks_multiply_vjp",
               "(Tensor grad, Tensor weight, Tensor input, int needs, bool deterministic) -> "
               "(Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::butterfly
