// What the interpolation kernels of either device offer to the binding.
//
// T is float or double, and no size is zero. An index or a point that is out of range is never
// used: on the CPU the call throws, and on a GPU it fails an assertion.
#pragma once

#include "common/executor.h"

namespace structops::interpolation {

// Contiguous matrices, `stride` elements apart. That is zero if a batch shares one.
template <class T>
struct Stack {
  const T* data;
  int64_t stride;
};

// A batch of matrices W, rows by size, and of dense operands with `columns` columns.
template <class T, class Index>
struct Sparse {
  Stack<Index> indices;
  Stack<T> values;
  int64_t batch, rows, taps, size, columns;
};

// Results are contiguous. `on_grid` has `size` rows, and `on_rows` has `rows`.
template <class T, class Index>
struct Products {
  using W = Sparse<T, Index>;

  static void gather(const W& w, Stack<T> on_grid, T* result, Executor on);   // W on_grid
  static void scatter(const W& w, Stack<T> on_rows, T* result, Executor on);  // W^T on_rows
  // on_rows on_grid^T, at the entries that W has
  static void sample(const W& w, Stack<T> on_rows, Stack<T> on_grid, T* result, Executor on);
};

constexpr int kMostAxes = 4, kMostGramAxes = 3;

// Points (count, axes), and the nodes of each axis in turn.
template <class T>
struct Points {
  const T *points, *nodes;
  int64_t count;
  int axes;
  int64_t sizes[kMostAxes];
  double eps;  // of the dtype that the nodes were made in
};

template <class T>
struct Cubic {
  static void weights(const Points<T>& job, int64_t* indices, T* values, Executor on);
  static void gradient(const Points<T>& job, const T* d_values, T* d_points, Executor on);
  // (nodes of the whole grid, 7^axes + 2), as the notebook on GridGP's statistics lays it out
  static void statistics(const Points<T>& job, const T* targets, double* result, Executor on);
};

}  // namespace structops::interpolation
