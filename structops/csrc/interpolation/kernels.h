// What the interpolation kernels of either device offer to the binding.
//
// T is float or double, and no size is zero. An index or a point that is out of range is never
// used: on the CPU the call throws, and on a GPU it fails an assertion.
//
// Derived in nbs/interpolation/10_products.ipynb, nbs/interpolation/11_cubic.ipynb and
// nbs/interpolation/13_statistics.ipynb.
#pragma once

#include "common/executor.h"
#include "common/host_device.h"

namespace structops::interpolation {

constexpr int kMostBatchDims = 8;

// Contiguous matrices, along batch dimensions that have the stride zero where they share one.
template <class T>
struct Stack {
  const T* data;
  int64_t stride;  // of the outermost dimension
  int dims;        // inside that one, innermost first
  int64_t sizes[kMostBatchDims - 1], strides[kMostBatchDims - 1];

  STRUCTOPS_DEVICE const T* operator[](int64_t matrix) const {
    if (dims == 0) return data + matrix * stride;
    const T* start = data;
    STRUCTOPS_UNROLL
    for (int d = 0; d < kMostBatchDims - 1; ++d) {
      if (d < dims) start += matrix % sizes[d] * strides[d], matrix /= sizes[d];
    }
    return start + matrix * stride;
  }
};

// Matrices W, rows by size, and dense operands with `columns` columns. There are `batch` results,
// each the sum over `summed` consecutive matrices, as the gradient of a shared operand is.
template <class T, class Index>
struct Sparse {
  Stack<Index> indices;
  Stack<T> values;
  int64_t batch, summed, rows, taps, size, columns;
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
