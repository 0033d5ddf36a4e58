// Keys' cubic on one point, for either device. Positions are worked out in float64, so that a long
// axis costs the weights no digits.
#pragma once

#include "common/grid.h"
#include "interpolation/kernels.h"

namespace structops::interpolation {

template <int Base, int Exponent>
constexpr int kPower = Base * kPower<Base, Exponent - 1>;
template <int Base>
constexpr int kPower<Base, 0> = 1;

// The four nodes of an axis that a point has, from `start` on.
template <class R>
struct Taps {
  int64_t start;
  R weights[4];
};

struct Axis {
  double low, high, inverse;  // of the spacing
  int64_t size;

  // Of the value, or of its derivative. The point must be within the axis.
  template <class R, bool Derivative = false>
  STRUCTOPS_TEAM Taps<R> taps(double x) const {
    const double position = (x - low) * inverse;
    const int64_t floor = position, cell = floor < size - 2 ? floor : size - 2;
    const R u = position - cell, scale = inverse;
    constexpr R kCubic[4] = {-0.5, 1.5, -1.5, 0.5}, kSquare[4] = {1, -2.5, 2, -0.5};
    constexpr R kLinear[4] = {-0.5, 0, 0.5, 0};
    R w[4];
    STRUCTOPS_UNROLL
    for (int k = 0; k < 4; ++k) {
      w[k] = Derivative ? ((3 * kCubic[k] * u + 2 * kSquare[k]) * u + kLinear[k]) * scale
                        : ((kCubic[k] * u + kSquare[k]) * u + kLinear[k]) * u + R(k == 1);
    }
    if (cell == 0) return {0, {w[1] + 3 * w[0], w[2] - 3 * w[0], w[3] + w[0], 0}};
    if (cell == size - 2) return {cell - 2, {0, w[0] + w[3], w[1] - 3 * w[3], w[2] + 3 * w[3]}};
    return {cell - 1, {w[0], w[1], w[2], w[3]}};
  }

  STRUCTOPS_TEAM bool holds(double x) const { return low <= x && x <= high; }

  // By the tolerance of `uneven` in structops.interpolation.cubic.
  STRUCTOPS_TEAM bool is_even_at(int64_t i, double node, double eps) const {
    const double spacing = (high - low) / (size - 1), reach = larger(-low, high);
    return spacing > 0 && spacing < kInfinity<double> &&
           magnitude(node - (low + i * spacing)) <= 1e-3 * spacing + 4 * eps * reach;
  }
};

template <int D>
struct Axes {
  Axis axis[D];

  template <class T>
  STRUCTOPS_TEAM explicit Axes(const Points<T>& job) {
    const T* nodes = job.nodes;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; nodes += job.sizes[a++]) {
      const double low = nodes[0], high = nodes[job.sizes[a] - 1];
      axis[a] = {low, high, (job.sizes[a] - 1) / (high - low), job.sizes[a]};
    }
  }

  // Whether nodes first, first + step, ... of each axis are where they should be.
  template <class T>
  STRUCTOPS_TEAM bool are_even(const Points<T>& job, int64_t first, int64_t step) const {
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
  STRUCTOPS_TEAM bool hold(const T* point) const {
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
  STRUCTOPS_TEAM Stencil(const Axes<D>& axes, const T* point) {
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) taps[a] = axes.axis[a].template taps<R>(point[a]);
  }

  // Which of axis a's four nodes a line is on.
  STRUCTOPS_TEAM static int digit(int line, int a) { return line >> 2 * (D - 2 - a) & 3; }

  // By choices, as an index that varies would move a GPU's registers to memory.
  STRUCTOPS_TEAM R weight(int a, int k) const {
    const R* w = taps[a].weights;
    return k & 2 ? (k & 1 ? w[3] : w[2]) : (k & 1 ? w[1] : w[0]);
  }

  // What the axes before the last contribute to a line.
  STRUCTOPS_TEAM R factor(int line) const {
    R product = 1;
    STRUCTOPS_UNROLL
    for (int a = 0; a + 1 < D; ++a) product *= weight(a, digit(line, a));
    return product;
  }

  STRUCTOPS_TEAM int64_t first_index(const Axes<D>& axes, int line) const {
    int64_t index = 0;
    STRUCTOPS_UNROLL
    for (int a = 0; a + 1 < D; ++a) {
      index = (index + taps[a].start + digit(line, a)) * axes.axis[a + 1].size;
    }
    return index + taps[D - 1].start;
  }

  STRUCTOPS_TEAM void write(const Axes<D>& axes, int line, int64_t* indices, R* values) const {
    const R outer = factor(line);
    const int64_t first = first_index(axes, line);
    STRUCTOPS_UNROLL
    for (int k = 0; k < 4; ++k) indices[k] = first + k;
    STRUCTOPS_UNROLL
    for (int k = 0; k < 4; ++k) values[k] = outer * taps[D - 1].weights[k];
  }
};

template <class T, int D>
STRUCTOPS_TEAM void point_gradient(const Axes<D>& axes, const T* point, const T* d_values,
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
    const T* last = stencil.taps[D - 1].weights;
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
