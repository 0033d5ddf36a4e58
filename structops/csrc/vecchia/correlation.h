// The four correlation functions and their slopes, of a number on a GPU and of a vector on a CPU.
// Derived in nbs/vecchia/10_conditional.ipynb.
#pragma once

#include "common/scalar_math.h"
#include "vecchia/kernels.h"
#ifndef STRUCTOPS_CUDA
#include "common/cpu/exponential.h"
#endif

namespace structops::vecchia {

enum Kernel { kMatern12, kMatern32, kMatern52, kRbf };

#ifdef STRUCTOPS_CUDA
#define STRUCTOPS_CORRELATION STRUCTOPS_DEVICE
using Number = double;

STRUCTOPS_CORRELATION Number decay(Number x) { return std::exp(-x); }
#else
#define STRUCTOPS_CORRELATION STRUCTOPS_INLINE
using Number = Vec<double>;

// e^-x, for an x that is not negative.
STRUCTOPS_CORRELATION Number decay(Number x) {
  const Exponential<Number> e(-x);
  return x > -e.kLeast ? Number{} : e.power * e.fraction + e.power;
}
#endif

// phi(r), and psi(r) = -phi'(r) / r.
struct Correlation {
  Number value, slope;
};

STRUCTOPS_CORRELATION Correlation correlation(int kernel, Number squared) {
  if (kernel == kRbf) {
    const Number e = decay(0.5 * squared);
    return {e, e};
  }
  const Number r = root((2.0 * kernel + 1) * squared), e = decay(r);
  if (kernel == kMatern12) return {e, r == 0 ? Number{} : e / r};
  const Number linear = r * e + e;
  if (kernel == kMatern32) return {linear, 3 * e};
  return {linear + 5.0 / 3 * squared * e, 5.0 / 3 * linear};
}

// What a noise of this share of the output scale adds to the diagonal.
STRUCTOPS_CORRELATION Number nugget(Number share) {
  return share < 0 ? Number{} + kNaN<double> : larger(Number{} + kLeastNoise, share);
}

// Where row i of a packed lower triangle starts.
STRUCTOPS_HOST_DEVICE int row_start(int i) { return i * (i + 1) / 2; }

}  // namespace structops::vecchia
