// The sigmoid and tanh, within a few units of rounding. A GPU has its own exp and tanh.
//
// For vectors, both come from e^x = 2^n (1 + f), with n the integer nearest to x / ln 2. The power
// of two is written straight into an exponent field, and f is a short Taylor series. Keeping f
// apart from the 1 keeps tanh's digits near zero.
//
// Explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include "common/scalar_math.h"
#ifndef STRUCTOPS_CUDA
#include "common/cpu/vec_ops.h"
#endif

namespace structops::recurrent {

#ifdef STRUCTOPS_CUDA

template <class T>
STRUCTOPS_DEVICE T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

template <class T>
STRUCTOPS_DEVICE T hyperbolic_tangent(T x) {
  return std::tanh(x);
}

#else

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

template <class V, class E = Exponential<V> >
STRUCTOPS_INLINE V sigmoid(V x) {
  const V least = V{} + E::kLeast, most = V{} + E::kMost, above = larger(least, -x);
  const E e(most < above ? most : above);
  return 1 / (1 + e.power * (1 + e.fraction));
}

template <class V, class E = Exponential<V> >
STRUCTOPS_INLINE V hyperbolic_tangent(V x) {
  using Bits = Vec<BitsOf<ScalarOf<V> > >;
  const V size = magnitude(x);
  const E e(larger(V{} - 64, -2 * size));
  const V less_one = e.power * e.fraction + (e.power - 1);
  // Near 1, the distance from 1 is computed instead: the slope, 1 - tanh^2, is made of it.
  const auto near_one = e.power < ScalarOf<V>(0.5);
  const V twice = 2 * (e.power * e.fraction + e.power);
  const V quotient = (near_one ? twice : less_one) / (less_one + 2);
  return V(Bits(near_one ? 1 - quotient : magnitude(quotient)) | (Bits(x) ^ Bits(size)));
}

#endif

}  // namespace structops::recurrent
