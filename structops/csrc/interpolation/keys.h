// Keys' cubic on one point, for either device. Positions are worked out in float64, so that a long
// axis costs the weights no digits.
// Derived in nbs/interpolation/11_cubic.ipynb, and explained in nbs/interpolation/30_kernels.ipynb.
#pragma once

#include "common/scalar_math.h"
#include "interpolation/kernels.h"

#ifndef STRUCTOPS_CUDA
#include "common/cpu/vec.h"
#endif

namespace structops::interpolation {

template <int Base, int Exponent>
constexpr int kPower = Base * kPower<Base, Exponent - 1>;
template <int Base>
constexpr int kPower<Base, 0> = 1;

// A number for each of four taps. On a CPU they are one vector.
#ifdef STRUCTOPS_CUDA
template <class R>
struct Four {
  R x[4];

  STRUCTOPS_DEVICE R operator[](int k) const { return x[k]; }
  STRUCTOPS_DEVICE R& operator[](int k) { return x[k]; }
  STRUCTOPS_DEVICE Four operator*(R b) const { return {x[0] * b, x[1] * b, x[2] * b, x[3] * b}; }
  STRUCTOPS_DEVICE Four operator+(Four b) const {
    return {x[0] + b[0], x[1] + b[1], x[2] + b[2], x[3] + b[3]};
  }
};
#else
template <class R>
using Four = Vec<R, 4>;
#endif

// The four nodes of an axis that a point has, from `start` on.
template <class R>
struct Taps {
  int64_t start;
  Four<R> weights;
};

struct Axis {
  double low, high, inverse;  // of the spacing
  int64_t size;

  // Of the value, or of its derivative. The point must be within the axis.
  template <class R, bool Derivative = false>
  STRUCTOPS_DEVICE Taps<R> taps(double x) const {
    const double position = (x - low) * inverse;
    const int64_t floor = position, cell = floor < size - 2 ? floor : size - 2;
    const R u = position - cell, scale = inverse;
    const Four<R> cubic{-0.5, 1.5, -1.5, 0.5}, square{1, -2.5, 2, -0.5}, linear{-0.5, 0, 0.5, 0};
    const Four<R> w = Derivative ? ((cubic * (3 * u) + square * R(2)) * u + linear) * scale
                                 : ((cubic * u + square) * u + linear) * u + Four<R>{0, 1, 0, 0};
    if (cell > 0 && cell < size - 2) return {cell - 1, w};
    if (cell == 0) return {0, Four<R>{w[1] + 3 * w[0], w[2] - 3 * w[0], w[3] + w[0], 0}};
    return {cell - 2, Four<R>{0, w[0] + w[3], w[1] - 3 * w[3], w[2] + 3 * w[3]}};
  }

  STRUCTOPS_DEVICE bool holds(double x) const { return low <= x && x <= high; }

  // By the tolerance of `uneven` in structops.interpolation.cubic.
  STRUCTOPS_DEVICE bool is_even_at(int64_t i, double node, double eps) const {
    const double spacing = (high - low) / (size - 1), reach = larger(-low, high);
    const double own = float(node) == node ? larger<double>(eps, kEpsilon<float>) : eps;
    const double rounding = 4 * own * reach, most = larger(0.01, 8 * eps) * spacing;
    const double allowed = 1e-3 * spacing + (rounding < most ? rounding : most);
    return spacing > 0 && spacing < kInfinity<double> &&
           magnitude(node - low - i * spacing) <= allowed;
  }
};

template <int D>
struct Axes {
  Axis axis[D];

  template <class T>
  STRUCTOPS_DEVICE explicit Axes(const Points<T>& job) {
    const T* nodes = job.nodes;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; nodes += job.sizes[a++]) {
      const double low = nodes[0], high = nodes[job.sizes[a] - 1];
      axis[a] = {low, high, (job.sizes[a] - 1) / (high - low), job.sizes[a]};
    }
  }

  // Whether nodes first, first + step, ... of each axis are where they should be.
  template <class T>
  STRUCTOPS_DEVICE bool are_even(const Points<T>& job, int64_t first, int64_t step) const {
    const T* nodes = job.nodes;
    bool even = true;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; nodes += job.sizes[a++]) {
      for (int64_t i = first; i < job.sizes[a]; i += step) {
        even &= axis[a].is_even_at(i, nodes[i], job.eps);
      }
    }
    return even;
  }

  template <class T>
  STRUCTOPS_DEVICE bool hold(const T* point) const {
    bool all = true;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a)
      all &= axis[a].holds(point[a]) & (axis[a].inverse < kInfinity<double>);
    return all;
  }
};

// A point's 4^D taps, as lines of four along the last axis.
template <class R, int D>
struct Stencil {
  static constexpr int kLines = kPower<4, D - 1>;
  Taps<R> taps[D];

  template <class T>
  STRUCTOPS_DEVICE Stencil(const Axes<D>& axes, const T* point) {
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) taps[a] = axes.axis[a].template taps<R>(point[a]);
  }

  // Which of axis a's four nodes a line is on.
  STRUCTOPS_DEVICE static int digit(int line, int a) { return line >> 2 * (D - 2 - a) & 3; }

  // By choices, as an index that varies would move a GPU's registers to memory.
  STRUCTOPS_DEVICE R weight(int a, int k) const {
    const Four<R> w = taps[a].weights;
    return k & 2 ? (k & 1 ? w[3] : w[2]) : (k & 1 ? w[1] : w[0]);
  }

  // What the axes before the last contribute to a line.
  STRUCTOPS_DEVICE R factor(int line) const {
    R product = 1;
    STRUCTOPS_UNROLL
    for (int a = 0; a + 1 < D; ++a) product *= weight(a, digit(line, a));
    return product;
  }

  STRUCTOPS_DEVICE int64_t first_index(const Axes<D>& axes, int line) const {
    int64_t index = 0;
    STRUCTOPS_UNROLL
    for (int a = 0; a + 1 < D; ++a) {
      index = (index + taps[a].start + digit(line, a)) * axes.axis[a + 1].size;
    }
    return index + taps[D - 1].start;
  }

  STRUCTOPS_DEVICE Four<R> values(int line) const { return taps[D - 1].weights * factor(line); }
};

template <class T, int D>
STRUCTOPS_DEVICE void point_gradient(const Axes<D>& axes, const T* point, const T* d_values,
                                     T* d_point) {
  const Stencil<T, D> plain(axes, point);
  STRUCTOPS_UNROLL
  for (int a = 0; a < D; ++a) {
    Stencil<T, D> stencil = plain;
    stencil.taps[a] = axes.axis[a].template taps<T, true>(point[a]);
    T sums[4] = {};
    for (int line = 0; line < stencil.kLines; ++line) {
      const T outer = stencil.factor(line);
      STRUCTOPS_UNROLL
      for (int k = 0; k < 4; ++k) sums[k] += outer * d_values[4 * line + k];
    }
    const Four<T> last = stencil.taps[D - 1].weights;
    d_point[a] = sums[0] * last[0] + sums[1] * last[1] + sums[2] * last[2] + sums[3] * last[3];
  }
}

// Calls body(std::integral_constant<int, axes>).
template <int Most, class Body>
void with_axes(int axes, const Body& body) {
  if constexpr (Most > 1) {
    if (axes < Most) return with_axes<Most - 1>(axes, body);
  }
  body(std::integral_constant<int, Most>{});
}

template <class T>
int64_t grid_size(const Points<T>& job) {
  int64_t size = 1;
  for (int a = 0; a < job.axes; ++a) size *= job.sizes[a];
  return size;
}

}  // namespace structops::interpolation
