// Affine grids on a GPU. A thread works out its points' positions, so no base grid is ever read.
// For the gradient, a warp sums some of a grid's points in registers, and sends on one total for
// each entry of theta.
// Derived in nbs/affine/11_grid.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include "affine/kernels.h"
#include "common/cuda/elementwise.cuh"
#include "common/cuda/reduce.cuh"

namespace structops::affine {
namespace {

// The homogeneous position of a point, and the grid that it is in.
template <class T, int D>
struct Point {
  T at[D + 1];
  int64_t matrix;

  STRUCTOPS_DEVICE Point(const Grids<T>& grids, int64_t index) : matrix(index) {
#pragma unroll
    for (int k = 0; k < D; ++k) {
      const Axis axis = k == 0 ? grids.x : k == 1 ? grids.y : grids.z;
      const DivMod place(matrix, axis.size);
      at[k] = T(2 * place.remainder + axis.offset) / T(axis.divisor);
      matrix = place.quotient;
    }
    at[D] = 1;
  }
};

template <class T, int D>
struct Write {
  int64_t threads;
  Grids<T> grids;
  const T* theta;
  T* grid;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const Point<T, D> point(grids, thread);
    const T* const own = theta + point.matrix * D * (D + 1);
    T sums[D] = {};
#pragma unroll
    for (int e = 0; e < D * (D + 1); ++e) sums[e / (D + 1)] += own[e] * point.at[e % (D + 1)];
#pragma unroll
    for (int c = 0; c < D; ++c) grid[thread * D + c] = sums[c];
  }
};

template <class T, int D>
struct Reduce {
  static constexpr int kEntries = D * (D + 1);
  int64_t threads;  // whole warps
  Grids<T> grids;
  int64_t points, warps;  // of one grid
  const T* d_grid;
  T scale;
  Sums<T> totals;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod warp(thread / kWarp, warps);
    const int64_t first = warp.quotient * points, lane = thread % kWarp;
    T sums[kEntries] = {};
    for (int64_t p = warp.remainder * kWarp + lane; p < points; p += warps * kWarp) {
      const Point<T, D> point(grids, p);
#pragma unroll
      for (int e = 0; e < kEntries; ++e) {
        sums[e] += d_grid[(first + p) * D + e / (D + 1)] * point.at[e % (D + 1)];
      }
    }
#pragma unroll
    for (int e = 0; e < kEntries; ++e) {
      sums[e] = warp_sum(sums[e]);
      if (lane == 0) totals.add(warp.remainder, warp.quotient, e, scale * sums[e]);
    }
  }
};

}  // namespace

template <class T>
void Grids<T>::forward(const T* theta, T* grid, Executor on) const {
  const int64_t threads = count * x.size * y.size * z.size;
  if (axes == 2) return launch_elementwise(on, Write<T, 2>{threads, *this, theta, grid});
  launch_elementwise(on, Write<T, 3>{threads, *this, theta, grid});
}

template <class T>
void Grids<T>::backward(const T* d_grid, double scale, T* d_theta, Executor on) const {
  const int64_t points = x.size * y.size * z.size, warps = ceil_div(points, 32 * kWarp);
  const int64_t entries = axes * (axes + 1), threads = count * warps * kWarp;
  fill_with_zeros(on, d_theta, count * entries * sizeof(T));
  accumulate(on, d_theta, count, entries, entries, warps, [&](Sums<T> totals) {
    const T factor = scale;
    if (axes == 2) {
      return launch_elementwise(
          on, Reduce<T, 2>{threads, *this, points, warps, d_grid, factor, totals});
    }
    launch_elementwise(on, Reduce<T, 3>{threads, *this, points, warps, d_grid, factor, totals});
  });
}

template struct Grids<float>;
template struct Grids<double>;

}  // namespace structops::affine
