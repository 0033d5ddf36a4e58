// The exponential of a vector, as e^x = 2^n (1 + f), with n the integer nearest to x / ln 2. The
// power of two is written straight into an exponent field, and f is a short Taylor series.
#pragma once

#include "common/cpu/vec_ops.h"

namespace structops {

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// 1 / N! + r / (N + 1)! + ..., up to the degree that T needs for |r| <= ln 2 / 2.
template <int N, class V, class T = ScalarOf<V> >
STRUCTOPS_INLINE V series(V r) {
  constexpr T kCoefficient = inverse_factorial(N);
  if constexpr (N == (sizeof(T) == 4 ? 7 : 13)) {
    return V{} + kCoefficient;
  } else {
    return series<N + 1>(r) * r + kCoefficient;
  }
}

template <class V>
struct Exponential {
  using T = ScalarOf<V>;
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // At the ends of this range the power is the least normal one, and infinity.
  static constexpr T kLn2 = 0.6931471805599453094, kLeast = (1 - kBias) * kLn2,
                     kMost = (kBias + 1) * kLn2;

  V power, fraction;

  // x is in that range, or NaN.
  STRUCTOPS_INLINE explicit Exponential(V x) {
    // Adding this rounds to an integer, and leaves n + kBias in the lowest bits.
    constexpr T kRounder = 3 * (int64_t{1} << (kFractionBits - 1)) + kBias;
    // The first part of ln 2 is short enough for its product with n to be exact.
    constexpr T kHead = 0.693145751953125, kTail = 1.4286068203094172321e-6;
    const V rounded = x * (1 / kLn2) + kRounder, n = rounded - kRounder;
    const V r = x - n * kHead - n * kTail;
    power = V(Vec<std::make_unsigned_t<BitsOf<T> > >(rounded) << kFractionBits);
    fraction = series<2>(r) * (r * r) + r;
  }
};

}  // namespace structops
