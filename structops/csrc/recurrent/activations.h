// The sigmoid and tanh, within a few units of rounding. A GPU has its own exp and tanh.
//
// For vectors, both come from e^x = 2^n (1 + f). Keeping f apart from the 1 keeps tanh's digits
// near zero.
//
// Explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include "common/scalar_math.h"
#ifndef STRUCTOPS_CUDA
#include "common/cpu/exponential.h"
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
