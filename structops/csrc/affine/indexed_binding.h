// The indexed linear operator. For binding.cpp alone.
// Derived in nbs/affine/12_indexed.ipynb.
#pragma once

#include "affine/kernels.h"
#include "common/binding/operator.h"

namespace structops::affine {
namespace {

// A table in half precision is read as it is. The other tensors are widened.
class Picks {
 public:
  Picks(const Tensor& input, const Tensor& weight, const Optional& bias, const Tensor& indices,
        bool deterministic)
      : device_(checked(input, weight, bias, indices), deterministic),
        input_(widened(input)),
        indices_(indices_below(indices, weight.size(0))),
        weight_(weight.strides()[1] == 1 ? weight : dense(weight)),
        bias_(bias ? Optional(dense(*bias)) : std::nullopt) {}

  static Tensor widened(const Tensor& tensor) {
    return contiguous_as(tensor, compute_type(tensor));
  }
  Tensor wide(const Tensor& like) const {
    return empty(shape_of(like), input_.scalar_type(), like);
  }
  Tensor rounded(const Tensor& result) const {
    return contiguous_as(result, weight_.scalar_type());
  }

  // Calls body(T{}, job, executor).
  template <class Body>
  void run(Body body) const {
    with_real(input_, [&](auto zero) {
      using T = decltype(zero);
      const int64_t width = weight_.size(1), rows = input_.numel() / width;
      const Indexed<T> job{rows,
                           indices_.numel() / rows,
                           weight_.size(0),
                           width,
                           read<int64_t>(indices_),
                           read<T>(input_),
                           dtype_of(weight_.scalar_type()),
                           weight_.const_data_ptr(),
                           bias_ ? bias_->const_data_ptr() : nullptr,
                           weight_.strides()[0]};
      body(zero, job, device_.executor());
    });
  }

 private:
  static const Tensor& checked(const Tensor& input, const Tensor& weight, const Optional& bias,
                               const Tensor& indices) {
    const ScalarType type = compute_type(weight);
    STRUCTOPS_REQUIRE(type == ScalarType::Float || type == ScalarType::Double);
    STRUCTOPS_REQUIRE(weight.dim() == 2 && weight.numel() > 0);
    STRUCTOPS_REQUIRE(indices.dim() >= 1 && indices.numel() > 0);
    require_together(indices, weight);
    require_alike(input, weight, ending(shape_of(indices), 1, {weight.size(1)}));
    if (bias) require_alike(*bias, weight, {weight.size(0)});
    return input;
  }

  Device device_;
  Tensor input_, indices_, weight_;
  Optional bias_;
};

#define STRUCTOPS_PICKS "Tensor input, Tensor weight, Tensor? bias, Tensor indices"

Tensor index_linear(Tensor input, Tensor weight, Optional bias, Tensor indices) {
  const Picks picks(input, weight, bias, indices, false);
  const Tensor scores = picks.wide(indices);
  picks.run([&](auto zero, const auto& job, Executor on) {
    job.forward(written<decltype(zero)>(scores), on);
  });
  return picks.rounded(scores);
}
STRUCTOPS_BIND(index_linear, "index_linear", "(" STRUCTOPS_PICKS ") -> Tensor");

std::tuple<Gradient, Gradient, Gradient, Gradient> index_linear_backward(
    Tensor grad, Tensor input, Tensor weight, Optional bias, Tensor indices, int64_t needs,
    bool deterministic) {
  const Picks picks(input, weight, bias, indices, deterministic);
  require_alike(grad, weight, shape_of(indices));
  const Tensor d_scores = Picks::widened(grad);
  Gradient d[] = {input, weight, bias};
  for (int i = 0; i < 3; ++i) d[i] = d[i] && needs >> i & 1 ? picks.wide(*d[i]) : Gradient{};
  picks.run([&](auto zero, const auto& job, Executor on) {
    using T = decltype(zero);
    job.backward(read<T>(d_scores), written<T>(d[0]), written<T>(d[1]), written<T>(d[2]), on);
  });
  for (Gradient& gradient : d) {
    if (gradient) gradient = picks.rounded(*gradient);
  }
  return {d[0], d[1], d[2], {}};
}
STRUCTOPS_BIND(index_linear_backward, "index_linear_vjp",
               "(Tensor grad, " STRUCTOPS_PICKS
               ", int needs, bool deterministic) -> (Tensor?, Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::affine
