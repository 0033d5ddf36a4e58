// The operators on whole butterflies, tied or not. For binding.cpp alone.
// Derived in nbs/butterfly/11_multiply.ipynb, nbs/butterfly/12_tied.ipynb and
// nbs/butterfly/13_intermediates.ipynb.
#pragma once

#include <numeric>

#include "butterfly/kernels.h"
#include "common/binding/operator.h"

namespace structops::butterfly {
namespace {

using Gradients = std::tuple<Gradient, Gradient>;

// A checked twiddle tensor, in the form that the kernels read.
struct Twiddle {
  Twiddle(const Tensor& twiddle, bool tied, bool increasing_stride)
      : type(twiddle.scalar_type()), values(twiddle) {
    const auto shape = twiddle.sizes();
    STRUCTOPS_REQUIRE(shape.size() == (tied ? 4 : 6));
    STRUCTOPS_REQUIRE(shape[shape.size() - 2] == 2 && shape.back() == 2 && twiddle.numel() > 0);
    n = tied ? shape[1] + 1 : 2 * shape[3];
    const int log_n = ceil_log2(n);
    STRUCTOPS_REQUIRE(n == int64_t{1} << log_n && (tied || shape[2] == log_n));
    values = contiguous_as(twiddle, compute_type(twiddle));
    chain = {values.const_data_ptr(),
             shape[0],
             tied ? 1 : shape[1],
             log_n,
             tied,
             increasing_stride,
             dtype_of(values.scalar_type())};
  }

  // (..., nstack, length), for an input that is (..., nstack or 1, m), or (..., n) if tied.
  Shape stacked_shape(const Tensor& input, int64_t length) const {
    Shape shape = shape_of(input);
    if (chain.tied) {
      STRUCTOPS_REQUIRE(!shape.empty() && shape.back() == n);
      shape.push_back(0);
    } else {
      STRUCTOPS_REQUIRE(shape.size() >= 2 && shape.back() <= n);
      STRUCTOPS_REQUIRE(shape.end()[-2] == 1 || shape.end()[-2] == chain.nstack);
    }

    shape.end()[-2] = chain.nstack;
    shape.back() = length;
    return shape;
  }

  int64_t output_length(std::optional<int64_t> size) const {
    STRUCTOPS_REQUIRE(!size || (0 < *size && *size <= n));
    return size.value_or(n);
  }

  Shape with_levels(Shape shape) const {
    shape.insert(shape.begin(), chain.log_n + 1);
    return shape;
  }

  ScalarType type;
  Tensor values;
  int64_t n;
  Chain chain;
};

Levels levels_of(const Tensor& tensor) {
  return {rows_of(tensor, true, 1), tensor.stride(0) * static_cast<int64_t>(tensor.element_size())};
}

// Allocates the gradients that `needs` asks for, the input's with this shape and type, and has
// kernel(d_twiddle, d_input) fill them.
template <class Kernel>
Gradients chain_gradients(const Twiddle& twiddle, const Shape& shape, ScalarType type,
                          int64_t needs, Kernel kernel) {
  const Tensor& like = twiddle.values;
  Gradient d_twiddle, d_input;
  if (needs & 1) d_twiddle = empty(shape_of(like), like.scalar_type(), like);
  if (needs & 2) d_input = empty(shape, type, like);
  if (std::find(shape.begin(), shape.end(), 0) == shape.end()) {
    if (needs & 3) kernel(d_twiddle ? d_twiddle->mutable_data_ptr() : nullptr, d_input);
  } else if (d_twiddle) {
    torch::stable::zero_(*d_twiddle);
  }
  if (d_twiddle) d_twiddle = contiguous_as(*d_twiddle, twiddle.type);
  return {d_twiddle, d_input};
}

// The same for a kernel that writes an input gradient for every stack. Stacks that shared an input
// are summed here.
template <class Kernel>
Gradients stacked_gradients(const Twiddle& twiddle, const Shape& stacked, bool shared,
                            int64_t needs, Kernel kernel) {
  const bool summed = shared && twiddle.chain.nstack > 1;
  auto [d_twiddle, d_input] =
      chain_gradients(twiddle, stacked, summed ? twiddle.values.scalar_type() : twiddle.type, needs,
                      [&](void* d_values, const Gradient& d_rows) {
                        kernel(d_values, d_rows ? rows_of(*d_rows) : Rows{});
                      });
  if (d_input && summed) {
    const Shape stack_dim{-2};
    d_input =
        contiguous_as(torch::stable::sum(*d_input, stack_dim, !twiddle.chain.tied), twiddle.type);
  } else if (d_input && twiddle.chain.tied) {
    d_input = torch::stable::squeeze(*d_input, -2);
  }
  return {d_twiddle, d_input};
}

Tensor chain_forward(const Tensor& weights, const Tensor& input, bool tied, bool increasing_stride,
                     std::optional<int64_t> output_size) {
  require_alike(weights, input);
  const Device device(input);
  const Twiddle twiddle(weights, tied, increasing_stride);
  Tensor output =
      empty(twiddle.stacked_shape(input, twiddle.output_length(output_size)), twiddle.type, input);
  if (output.numel() > 0) {
    multiply(twiddle.chain, rows_of(readable(input, !tied), !tied), rows_of(output),
             device.executor());
  }
  return output;
}

Gradients chain_backward(const Tensor& grad, const Tensor& weights, const Tensor& input, bool tied,
                         bool increasing_stride, std::optional<int64_t> output_size, int64_t needs,
                         bool deterministic) {
  require_alike(weights, input);
  require_alike(weights, grad);
  const Device device(input, deterministic);
  const Twiddle twiddle(weights, tied, increasing_stride);
  STRUCTOPS_REQUIRE(shape_of(grad) ==
                    twiddle.stacked_shape(input, twiddle.output_length(output_size)));
  const Shape stacked = twiddle.stacked_shape(input, input.size(-1));
  const bool shared = tied || input.size(-2) == 1;
  return stacked_gradients(
      twiddle, stacked, shared, needs, [&](void* d_twiddle, const Rows& d_input) {
        multiply_backward(twiddle.chain, rows_of(readable(input, !tied), !tied),
                          rows_of(readable(grad)), d_twiddle, d_input, device.executor());
      });
}

Tensor untied(Tensor twiddle, Tensor input, bool increasing_stride,
              std::optional<int64_t> output_size) {
  return chain_forward(twiddle, input, false, increasing_stride, output_size);
}
STRUCTOPS_BIND(
    untied, "butterfly_multiply",
    "(Tensor twiddle, Tensor input, bool increasing_stride, int? output_size) -> Tensor");

Gradients untied_backward(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride,
                          std::optional<int64_t> output_size, int64_t needs, bool deterministic) {
  return chain_backward(grad, twiddle, input, false, increasing_stride, output_size, needs,
                        deterministic);
}
STRUCTOPS_BIND(untied_backward, "butterfly_multiply_vjp",
               "(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride, int? "
               "output_size, int needs, bool deterministic) -> (Tensor?, Tensor?)");

// The shape of the product by a single stack, which has no dimension for it.
Shape linear_shape(const Twiddle& twiddle, const Tensor& input, const Optional& bias,
                   int64_t size) {
  STRUCTOPS_REQUIRE(twiddle.chain.nstack == 1 && input.dim() > 0 && input.size(-1) <= twiddle.n);
  if (bias) require_alike(*bias, input, {size});
  return ending(shape_of(input), 1, {twiddle.output_length(size)});
}

Tensor linear(Tensor weights, Tensor input, Optional bias, bool increasing_stride, int64_t size) {
  require_alike(weights, input);
  const Device device(input);
  const Twiddle twiddle(weights, false, increasing_stride);
  const Tensor output = empty(linear_shape(twiddle, input, bias, size), twiddle.type, input);
  if (output.numel() == 0) return output;
  multiply(twiddle.chain, rows_of(readable(input, false), false), rows_of(output, false),
           device.executor());
  return bias ? torch::stable::subtract(output, *bias, -1) : output;  // the stable ABI has no add
}
STRUCTOPS_BIND(linear, "butterfly_linear",
               "(Tensor twiddle, Tensor input, Tensor? bias, bool increasing_stride, int "
               "output_size) -> Tensor");

std::tuple<Gradient, Gradient, Gradient> linear_backward(Tensor grad, Tensor weights, Tensor input,
                                                         Optional bias, bool increasing_stride,
                                                         int64_t size, int64_t needs,
                                                         bool deterministic) {
  require_alike(weights, input);
  const Device device(input, deterministic);
  const Twiddle twiddle(weights, false, increasing_stride);
  require_alike(grad, input, linear_shape(twiddle, input, bias, size));
  const auto [d_twiddle, d_input] = chain_gradients(
      twiddle, shape_of(input), twiddle.type, needs, [&](void* d_values, const Gradient& d_rows) {
        multiply_backward(twiddle.chain, rows_of(readable(input, false), false),
                          rows_of(readable(grad, false), false), d_values,
                          d_rows ? rows_of(*d_rows, false) : Rows{}, device.executor());
      });
  Gradient d_bias;
  if (bias && needs & 4) {
    Shape batch(grad.dim() - 1);
    std::iota(batch.begin(), batch.end(), 0);
    d_bias = batch.empty() ? copy_as(grad, twiddle.type)
                           : torch::stable::sum(grad, batch, false, twiddle.type);
  }
  return {d_twiddle, d_input, d_bias};
}
STRUCTOPS_BIND(linear_backward, "butterfly_linear_vjp",
               "(Tensor grad, Tensor twiddle, Tensor input, Tensor? bias, bool increasing_stride, "
               "int output_size, int needs, bool deterministic) -> (Tensor?, Tensor?, Tensor?)");

Tensor tied(Tensor twiddle, Tensor input, bool increasing_stride) {
  return chain_forward(twiddle, input, true, increasing_stride, std::nullopt);
}
STRUCTOPS_BIND(tied, "butterfly_multiply_tied",
               "(Tensor twiddle, Tensor input, bool increasing_stride) -> Tensor");

Gradients tied_backward(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride,
                        int64_t needs, bool deterministic) {
  return chain_backward(grad, twiddle, input, true, increasing_stride, std::nullopt, needs,
                        deterministic);
}
STRUCTOPS_BIND(tied_backward, "butterfly_multiply_tied_vjp",
               "(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride, int needs, "
               "bool deterministic) -> (Tensor?, Tensor?)");

Tensor levels(Tensor weights, Tensor input, bool increasing_stride) {
  require_alike(weights, input);
  const Device device(input);
  const Twiddle twiddle(weights, true, increasing_stride);
  Tensor output =
      empty(twiddle.with_levels(twiddle.stacked_shape(input, twiddle.n)), twiddle.type, input);
  if (output.numel() > 0) {
    intermediates(twiddle.chain, rows_of(readable(input, false), false), levels_of(output),
                  device.executor());
  }
  return output;
}
STRUCTOPS_BIND(levels, "butterfly_multiply_intermediate",
               "(Tensor twiddle, Tensor input, bool increasing_stride) -> Tensor");

Gradients levels_backward(Tensor grad, Tensor weights, Tensor, bool increasing_stride, Tensor saved,
                          int64_t needs, bool deterministic) {
  require_alike(weights, grad);
  require_alike(weights, saved);
  const Device device(grad, deterministic);
  const Twiddle twiddle(weights, true, increasing_stride);
  const Shape shape = shape_of(saved);
  STRUCTOPS_REQUIRE(shape.size() >= 3 && shape[0] == twiddle.chain.log_n + 1);
  STRUCTOPS_REQUIRE(shape.end()[-2] == twiddle.chain.nstack && shape.back() == twiddle.n);
  const Shape stacked(shape.begin() + 1, shape.end());
  const bool every_level = grad.dim() == saved.dim();
  STRUCTOPS_REQUIRE(shape_of(grad) == (every_level ? shape : stacked));
  return stacked_gradients(
      twiddle, stacked, true, needs, [&](void* d_twiddle, const Rows& d_input) {
        grad = readable(grad, true, every_level);
        saved = readable(saved, true, 1);
        const Levels grads = every_level ? levels_of(grad) : Levels{rows_of(grad), 0};
        intermediates_backward(twiddle.chain, levels_of(saved), grads, every_level, d_twiddle,
                               d_input, device.executor());
      });
}
STRUCTOPS_BIND(levels_backward, "butterfly_multiply_intermediate_vjp",
               "(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride, Tensor levels, "
               "int needs, bool deterministic) -> (Tensor?, Tensor?)");

std::tuple<Tensor, Tensor> levels_gradients(Tensor grad, Tensor twiddle, Tensor saved,
                                            bool increasing_stride, bool deterministic) {
  const auto [d_twiddle, d_input] =
      levels_backward(grad, twiddle, saved, increasing_stride, saved, 3, deterministic);
  return {*d_twiddle, *d_input};
}
STRUCTOPS_BIND(levels_gradients, "butterfly_multiply_intermediate_backward",
               "(Tensor grad, Tensor twiddle, Tensor levels, bool increasing_stride, bool "
               "deterministic) -> (Tensor, Tensor)");

}  // namespace
}  // namespace structops::butterfly
