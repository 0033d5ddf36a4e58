// The butterfly kernels as operators in torch.ops.structops_cpu or structops_cuda. Each has the
// name and the arguments of the operator it serves. Its backward, <name>_vjp, also takes `needs`,
// with a bit for each gradient wanted.
#include "common/binding.h"

#include "butterfly/kernels.h"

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

// Allocates the gradients that `needs` asks for, and has kernel(d_twiddle, d_input) fill them.
// The kernel writes an input gradient for every stack; stacks that shared an input are summed here.
template <class Kernel>
Gradients chain_gradients(const Twiddle& twiddle, const Shape& stacked, bool shared, int64_t needs,
                          Kernel kernel) {
  const Tensor& like = twiddle.values;
  const bool summed = shared && twiddle.chain.nstack > 1;
  Gradient d_twiddle, d_input;
  if (needs & 1) d_twiddle = empty(shape_of(like), like.scalar_type(), like);
  if (needs & 2) d_input = empty(stacked, summed ? like.scalar_type() : twiddle.type, like);
  if (std::find(stacked.begin(), stacked.end(), 0) == stacked.end()) {
    kernel(d_twiddle ? d_twiddle->mutable_data_ptr() : nullptr,
           d_input ? rows_of(*d_input) : Rows{});
  } else if (d_twiddle) {
    torch::stable::zero_(*d_twiddle);
  }
  if (d_twiddle) d_twiddle = contiguous_as(*d_twiddle, twiddle.type);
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
  return chain_gradients(
      twiddle, stacked, shared, needs, [&](void* d_twiddle, const Rows& d_input) {
        multiply_backward(twiddle.chain, rows_of(readable(input, !tied), !tied),
                          rows_of(readable(grad)), d_twiddle, d_input, device.executor());
      });
}

Tensor untied(Tensor twiddle, Tensor input, bool increasing_stride,
              std::optional<int64_t> output_size) {
  return chain_forward(twiddle, input, false, increasing_stride, output_size);
}

Gradients untied_backward(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride,
                          std::optional<int64_t> output_size, int64_t needs, bool deterministic) {
  return chain_backward(grad, twiddle, input, false, increasing_stride, output_size, needs,
                        deterministic);
}

Tensor tied(Tensor twiddle, Tensor input, bool increasing_stride) {
  return chain_forward(twiddle, input, true, increasing_stride, std::nullopt);
}

Gradients tied_backward(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride,
                        int64_t needs, bool deterministic) {
  return chain_backward(grad, twiddle, input, true, increasing_stride, std::nullopt, needs,
                        deterministic);
}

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
  return chain_gradients(twiddle, stacked, true, needs, [&](void* d_twiddle, const Rows& d_input) {
    grad = readable(grad, true, every_level);
    saved = readable(saved, true, 1);
    const Levels grads = every_level ? levels_of(grad) : Levels{rows_of(grad), 0};
    intermediates_backward(twiddle.chain, levels_of(saved), grads, every_level, d_twiddle, d_input,
                           device.executor());
  });
}

std::tuple<Tensor, Tensor> levels_gradients(Tensor grad, Tensor twiddle, Tensor saved,
                                            bool increasing_stride, bool deterministic) {
  const auto [d_twiddle, d_input] =
      levels_backward(grad, twiddle, saved, increasing_stride, saved, 3, deterministic);
  return {*d_twiddle, *d_input};
}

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

Gradients factor_backward(Tensor grad, Tensor abcd, Tensor input, int64_t needs,
                          bool deterministic) {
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

Gradient walsh_hadamard_backward(Tensor grad, Tensor input, double scale, int64_t needs) {
  require_alike(grad, input);
  STRUCTOPS_REQUIRE(shape_of(grad) == shape_of(input));
  return needs & 1 ? Gradient(walsh_hadamard(grad, scale)) : std::nullopt;
}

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

Gradients kronecker_sparse_backward(Tensor grad, Tensor weight, Tensor input, int64_t needs,
                                    bool deterministic) {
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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(STRUCTOPS_LIBRARY, m) {
  m.def(
      "butterfly_multiply(Tensor twiddle, Tensor input, bool increasing_stride, int? output_size) "
      "-> Tensor");
  m.def(
      "butterfly_multiply_vjp(Tensor grad, Tensor twiddle, Tensor input, bool increasing_stride, "
      "int? output_size, int needs, bool deterministic) -> (Tensor?, Tensor?)");
  m.def("butterfly_multiply_tied(Tensor twiddle, Tensor input, bool increasing_stride) -> Tensor");
  m.def(
      "butterfly_multiply_tied_vjp(Tensor grad, Tensor twiddle, Tensor input, bool "
      "increasing_stride, int needs, bool deterministic) -> (Tensor?, Tensor?)");
  m.def(
      "butterfly_multiply_intermediate(Tensor twiddle, Tensor input, bool increasing_stride) -> "
      "Tensor");
  m.def(
      "butterfly_multiply_intermediate_vjp(Tensor grad, Tensor twiddle, Tensor input, bool "
      "increasing_stride, Tensor levels, int needs, bool deterministic) -> (Tensor?, Tensor?)");
  m.def(
      "butterfly_multiply_intermediate_backward(Tensor grad, Tensor twiddle, Tensor levels, bool "
      "increasing_stride, bool deterministic) -> (Tensor, Tensor)");
  m.def("butterfly_factor_mult(Tensor ABCD, Tensor input) -> Tensor");
  m.def(
      "butterfly_factor_mult_vjp(Tensor grad, Tensor ABCD, Tensor input, int needs, bool "
      "deterministic) -> (Tensor?, Tensor?)");
  m.def("hadamard_transform(Tensor input, float scale) -> Tensor");
  m.def("hadamard_transform_vjp(Tensor grad, Tensor input, float scale, int needs) -> Tensor?");
  m.def("ks_multiply(Tensor weight, Tensor input) -> Tensor");
  m.def(
      "ks_multiply_vjp(Tensor grad, Tensor weight, Tensor input, int needs, bool deterministic) "
      "-> (Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(STRUCTOPS_LIBRARY, STRUCTOPS_KEY, m) {
  m.impl("butterfly_multiply", TORCH_BOX(&untied));
  m.impl("butterfly_multiply_vjp", TORCH_BOX(&untied_backward));
  m.impl("butterfly_multiply_tied", TORCH_BOX(&tied));
  m.impl("butterfly_multiply_tied_vjp", TORCH_BOX(&tied_backward));
  m.impl("butterfly_multiply_intermediate", TORCH_BOX(&levels));
  m.impl("butterfly_multiply_intermediate_vjp", TORCH_BOX(&levels_backward));
  m.impl("butterfly_multiply_intermediate_backward", TORCH_BOX(&levels_gradients));
  m.impl("butterfly_factor_mult", TORCH_BOX(&factor));
  m.impl("butterfly_factor_mult_vjp", TORCH_BOX(&factor_backward));
  m.impl("hadamard_transform", TORCH_BOX(&walsh_hadamard));
  m.impl("hadamard_transform_vjp", TORCH_BOX(&walsh_hadamard_backward));
  m.impl("ks_multiply", TORCH_BOX(&kronecker_sparse));
  m.impl("ks_multiply_vjp", TORCH_BOX(&kronecker_sparse_backward));
}

}  // namespace structops::butterfly
