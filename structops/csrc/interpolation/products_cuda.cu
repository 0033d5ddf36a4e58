// Products with W. A thread has one entry of the dense result or operand, so neighbouring threads
// read neighbouring columns, and a row's indices and values are broadcast to them.
// Derived in nbs/interpolation/10_products.ipynb, and explained in
// nbs/interpolation/30_kernels.ipynb.
#include "common/cuda/scatter_add.cuh"
#include "interpolation/kernels.h"

namespace structops::interpolation {
namespace {

// Calls body(tap's value, index) for taps [begin, end) of one W, counted along its rows.
template <class T, class Index, class Body>
STRUCTOPS_DEVICE void each_tap(const Sparse<T, Index>& w, int64_t matrix, int64_t begin,
                               int64_t end, Body body) {
  const Index* indices = w.indices[matrix];
  const T* values = w.values[matrix];
  bool indices_are_within_the_grid = true;
#pragma unroll 4
  for (int64_t tap = begin; tap < end; ++tap) {
    const int64_t index = indices[tap];
    const bool fits = uint64_t(index) < uint64_t(w.size);
    indices_are_within_the_grid &= fits;
    body(values[tap], fits ? index : 0);
  }
  assert(indices_are_within_the_grid);
}

// The sum of term(matrix) over the matrices of one result.
template <class T, class Index, class Term>
STRUCTOPS_DEVICE T over_matrices(const Sparse<T, Index>& w, int64_t result, Term term) {
  if (w.summed == 1) return term(result);
  double total = 0;
  for (int64_t k = 0; k < w.summed; ++k) total += term(result * w.summed + k);
  return total;
}

template <class T, class Index>
struct Gather {
  int64_t threads;
  Sparse<T, Index> w;
  Stack<T> on_grid;
  T* result;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod column(thread, w.columns), row(column.quotient, w.rows);
    result[thread] = over_matrices(w, row.quotient, [&](int64_t matrix) {
      const T* grid = on_grid[matrix] + column.remainder;
      T sum = 0;
      each_tap(w, matrix, row.remainder * w.taps, (row.remainder + 1) * w.taps,
               [&](T value, int64_t index) { sum += value * grid[index * w.columns]; });
      return sum;
    });
  }
};

template <class T, class Index>
struct Scatter {
  int64_t threads;
  Sparse<T, Index> w;
  Stack<T> on_rows;
  Scattered<T> sums;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod column(thread, w.columns), walker(column.quotient, sums.walkers);
    const int64_t result = walker.quotient;
    T* grid = sums.copy_for(walker.remainder) + result * w.size * w.columns + column.remainder;
    for (int64_t item = walker.remainder; item < w.summed * w.rows; item += sums.walkers) {
      const int64_t k = item < w.rows ? 0 : DivMod(item, w.rows).quotient;
      const int64_t matrix = result * w.summed + k, row = item - k * w.rows;
      const T entry = on_rows[matrix][row * w.columns + column.remainder];
      each_tap(w, matrix, row * w.taps, (row + 1) * w.taps,
               [&](T value, int64_t index) { sums.add(grid + index * w.columns, value * entry); });
    }
  }
};

// Here a thread has one tap, and walks along the two rows that meet in it.
template <class T, class Index>
struct Sample {
  int64_t threads;
  Sparse<T, Index> w;
  Stack<T> on_rows, on_grid;
  T* result;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod tap(thread, w.rows * w.taps), row(tap.remainder, w.taps);
    result[thread] = over_matrices(w, tap.quotient, [&](int64_t matrix) {
      const T* dense = on_rows[matrix] + row.quotient * w.columns;
      T sum = 0;
      each_tap(w, matrix, tap.remainder, tap.remainder + 1, [&](T, int64_t index) {
        const T* grid = on_grid[matrix] + index * w.columns;
#pragma unroll 4
        for (int64_t column = 0; column < w.columns; ++column) sum += dense[column] * grid[column];
      });
      return sum;
    });
  }
};

}  // namespace

template <class T, class Index>
void Products<T, Index>::gather(const W& w, Stack<T> on_grid, T* result, Gpu gpu) {
  launch_elementwise(gpu, Gather<T, Index>{w.batch * w.rows * w.columns, w, on_grid, result});
}

template <class T, class Index>
void Products<T, Index>::scatter(const W& w, Stack<T> on_rows, T* result, Gpu gpu) {
  const int64_t length = w.batch * w.size * w.columns, rows = w.summed * w.rows;
  sum_scattered(gpu, result, length, rows, rows * w.taps / w.size, [&](Scattered<T> sums) {
    launch_elementwise(gpu,
                       Scatter<T, Index>{w.batch * sums.walkers * w.columns, w, on_rows, sums});
  });
}

template <class T, class Index>
void Products<T, Index>::sample(const W& w, Stack<T> on_rows, Stack<T> on_grid, T* result,
                                Gpu gpu) {
  launch_elementwise(gpu, Sample<T, Index>{w.batch * w.rows * w.taps, w, on_rows, on_grid, result});
}

template struct Products<float, int32_t>;
template struct Products<float, int64_t>;
template struct Products<double, int32_t>;
template struct Products<double, int64_t>;

}  // namespace structops::interpolation
