// What the affine kernels of either device offer to the binding.
//
// T is float or double, results are contiguous, and no size is zero unless it says so.
//
// Derived in nbs/affine/10_baddbmm.ipynb, nbs/affine/11_grid.ipynb and nbs/affine/12_indexed.ipynb.
#pragma once

#include "common/executor.h"
#include "common/strided_matrices.h"
#include "common/strided_rows.h"

namespace structops::affine {

constexpr int kLargestSide = 32;

// result = beta input + alpha a @ b, for `count` matrices with no side above kLargestSide. The
// depth may be zero. If beta is, `input` is not read.
template <class T>
struct Baddbmm {
  int64_t count;
  int rows, depth, columns;
  Matrices<T> input, a, b;
  T beta, alpha;
  T* result;

  void run(Executor on) const;
};

// Point j lies at (2 j + offset) / divisor.
struct Axis {
  int64_t size, offset, divisor;
};

// Grids (count, ..., axes) from matrices theta (count, axes, axes + 1).
template <class T>
struct Grids {
  int64_t count;
  int axes;      // 2 or 3
  Axis x, y, z;  // x varies fastest. With two axes, z has one point.

  void forward(const T* theta, T* grid, Executor on) const;
  void backward(const T* d_grid, double scale, T* d_theta, Executor on) const;
};

// Rows that each pick `picks` of the `words` rows of a table. The table and its bias have the
// dtype `stored`, which is T's or half precision.
template <class T>
struct Indexed {
  int64_t rows, picks, words, width;
  const int64_t* indices;  // (rows, picks); in range on the CPU, and asserted to be on a GPU
  const T* input;          // (rows, width)
  Dtype stored;
  const void *weight, *bias;  // the bias may be null
  int64_t stride;             // between rows of the weight

  void forward(T* scores, Executor on) const;
  // A null result is not wanted.
  void backward(const T* d_scores, T* d_input, T* d_weight, T* d_bias, Executor on) const;
};

}  // namespace structops::affine
