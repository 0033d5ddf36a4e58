// The SVD and the polar factor as operators. It is part of binding.cpp.
// Derived in nbs/spectral/17_svd.ipynb and nbs/spectral/18_polar.ipynb.
#pragma once

#include <cmath>
#include <limits>

#include "common/binding/operator.h"
#include "spectral/kernels.h"

namespace structops::spectral {
namespace {

struct Factors {
  Optional left, values, right;
};

// One call on tall matrices.
class TallCall {
 public:
  TallCall(const Tensor& matrix, double rounding)
      : matrix_(checked(matrix)), device_(matrix), rounding_(rounding) {
    STRUCTOPS_REQUIRE(rounding >= 0 && rounding <= 1);
    left = shape_of(matrix);
    const int64_t m = left[left.size() - 2], n = left.back();
    values = ending(left, 2, {n}), right = ending(left, 2, {n, n});
    sizes = {{n ? matrix.numel() / (m * n) : 0, static_cast<int>(n)}, static_cast<int>(m)};
  }

  Tensor result(const Shape& shape) const { return empty(shape, matrix_.scalar_type(), matrix_); }

  template <class Body>
  void run(Body body) const {
    if (sizes.count > 0) with_real(matrix_, [&](auto zero) { body(zero, device_.executor()); });
  }

  // The result of a `Singular` job, if it is `wanted`.
  Gradient in_basis(bool polar, const Factors& given, const Factors& given_grads,
                    bool wanted) const {
    const Factors factors = fitting(given), grads = fitting(given_grads);
    if (!wanted) return std::nullopt;
    const Tensor found = result(left);
    run([&](auto zero, Executor on) {
      using T = decltype(zero);
      constexpr double kEps = std::numeric_limits<T>::epsilon();
      const auto at = [](const Optional& tensor) { return tensor ? read<T>(*tensor) : nullptr; };
      decompose(
          Singular<T>{sizes, polar, T(8 * std::log2(2.0 * sizes.m) * kEps), T(std::cbrt(kEps)),
                      T(rounding_), at(factors.left), at(factors.values), at(factors.right),
                      at(grads.left), at(grads.values), at(grads.right), written<T>(found)},
          on);
    });
    return found;
  }

  Shape left, values, right;
  Tall sizes;

 private:
  static const Tensor& checked(const Tensor& matrix) {
    require_real(matrix);
    STRUCTOPS_REQUIRE(on_this_device_type(matrix) && matrix.dim() >= 2);
    const int64_t m = matrix.size(matrix.dim() - 2), n = matrix.size(matrix.dim() - 1);
    STRUCTOPS_REQUIRE(n <= m && m <= kLargestSolved);
    return matrix;
  }

  // Contiguous, and checked against the matrix.
  Factors fitting(const Factors& factors) const {
    const auto fit = [&](const Optional& tensor, const Shape& shape) -> Optional {
      if (!tensor) return std::nullopt;
      require_alike(*tensor, matrix_, shape);
      return dense(*tensor);
    };
    return {fit(factors.left, left), fit(factors.values, values), fit(factors.right, right)};
  }

  const Tensor matrix_;
  Device device_;
  double rounding_;
};

#define STRUCTOPS_SVD "Tensor matrix, bool proper, float rounding"

std::tuple<Tensor, Tensor, Tensor> svd(Tensor matrix, bool proper, double rounding) {
  const TallCall call(matrix, rounding);
  STRUCTOPS_REQUIRE(!proper || call.sizes.m == call.sizes.n);
  const Tensor a = dense(matrix), left = call.result(call.left);
  const Tensor values = call.result(call.values), right = call.result(call.right);
  call.run([&](auto zero, Executor on) {
    using T = decltype(zero);
    decompose(Svd<T>{call.sizes, proper, read<T>(a), written<T>(left), written<T>(values),
                     written<T>(right)},
              on);
  });
  return {left, values, right};
}
STRUCTOPS_BIND(svd, "svd", "(" STRUCTOPS_SVD ") -> (Tensor, Tensor, Tensor)");

Gradient svd_backward(Gradient d_left, Gradient d_values, Gradient d_right, Tensor matrix,
                      bool proper, double rounding, Tensor left, Tensor values, Tensor right,
                      int64_t needs) {
  const TallCall call(matrix, rounding);
  STRUCTOPS_REQUIRE((d_left || d_values || d_right) && (!proper || call.sizes.m == call.sizes.n));
  return call.in_basis(false, {left, values, right}, {d_left, d_values, d_right}, needs & 1);
}
STRUCTOPS_BIND(svd_backward, "svd_vjp",
               "(Tensor? d_left, Tensor? d_values, Tensor? d_right, " STRUCTOPS_SVD
               ", Tensor left, Tensor values, Tensor right, int needs) -> Tensor?");

#define STRUCTOPS_POLAR "Tensor matrix, Tensor left, Tensor values, Tensor right, float rounding"

Tensor polar(Tensor matrix, Tensor left, Tensor values, Tensor right, double rounding) {
  return *TallCall(matrix, rounding).in_basis(true, {left, values, right}, {}, true);
}
STRUCTOPS_BIND(polar, "polar_factor", "(" STRUCTOPS_POLAR ") -> Tensor");

// The decomposition gets no gradient: the matrix's has it all.
std::tuple<Gradient, Gradient, Gradient, Gradient> polar_backward(Tensor grad, Tensor matrix,
                                                                  Tensor left, Tensor values,
                                                                  Tensor right, double rounding,
                                                                  Tensor output, int64_t needs) {
  const TallCall call(matrix, rounding);
  require_alike(output, matrix, call.left);
  return {call.in_basis(true, {left, values, right}, {grad, {}, {}}, needs & 1), {}, {}, {}};
}
STRUCTOPS_BIND(polar_backward, "polar_factor_vjp",
               "(Tensor grad, " STRUCTOPS_POLAR
               ", Tensor output, int needs) -> (Tensor?, Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::spectral
