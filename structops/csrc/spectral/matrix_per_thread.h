// The CPU's team for one large matrix (see matrix_team.h): a thread, with vectors along the rows.
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/matrix_per_lane.h"

namespace structops::spectral {

// The indices of several columns.
template <class V>
V index_like(V, Columns<V> columns) {
  V indices{};
#pragma GCC unroll 16
  for (unsigned k = 0; k < sizeof(V) / sizeof(indices[0]); ++k) indices[k] = k;
  return indices + static_cast<float>(columns.first);
}

template <class T>
class RowTeam : public SimdTeam<T, T> {
  using V = Vec<T>;
  static constexpr int kW = kLanes<T>;

 public:
  // Its padding takes up to this many times the memory, for rows of at least kShortest numbers.
  static constexpr int kPadding = 4, kShortest = 10;

  using SimdTeam<T, T>::SimdTeam;

  // A row is an odd number of whole vectors, so that a column spreads over the cache.
  LocalMatrix<T> local(int rows, int columns) {
    const int stride = (ceil_div(columns, kW) | 1) * kW;
    T* const data = std::exchange(this->memory_, this->memory_ + rows * stride);
    for (int i = 0; i < rows; ++i)
      structops::store(data + i * stride + (columns - 1) / kW * kW, V{});
    return {data, rows, columns, stride};
  }

  void load(LocalMatrix<T> matrix, const T* tensor) const {
    for (int i = 0; i < matrix.rows; ++i)
      std::copy_n(row(tensor, matrix, i), matrix.columns, &matrix(i, 0));
  }

  void store(T* tensor, LocalMatrix<T> matrix) const {
    for (int i = 0; i < matrix.rows; ++i)
      std::copy_n(&matrix(i, 0), matrix.columns, row(tensor, matrix, i));
  }

  void store(T* tensor, LocalMatrix<T> matrix, LocalMatrix<T> places) const {
    int place[kLargestSolved];
    std::copy_n(places.data, matrix.columns, place);
    for (int i = 0; i < matrix.rows; ++i) {
      T* const to = row(tensor, matrix, i);
#pragma GCC unroll 4
      for (int j = 0; j < matrix.columns; ++j) to[place[j]] = matrix(i, j);
    }
  }

  template <class F>
  void across(int n, F f) const {
    for (int j = 0; j < n; j += kW) f(Columns<V>{j});
  }

  template <class F>
  T largest_across(int n, F f) const {
    V most{};
    across(n, [&](Columns<V> j) { most = larger(most, index_like(most, j) < T(n) ? f(j) : V{}); });
    return lane_max(most);
  }

  // In square blocks of vectors. Rows past the last repeat it, into the padding.
  __attribute__((noinline)) void transpose(LocalMatrix<T> to, MatrixView<T> from) const {
    for (int i = 0; i < to.rows; i += kW) {
      for (int j = 0; j < to.columns; j += kW) {
        V block[kW];
        load_records<T>(
            block, [&](int k) -> const void* { return &from(std::min(j + k, to.columns - 1), i); });
        for (int k = 0; k < std::min(kW, to.rows - i); ++k) to(i + k, Columns<V>{j}) = block[k];
      }
    }
  }

  // A transposed b is copied first. Either way its rows are whole vectors.
  template <int R, int, bool Upper = false, class F>
  void product(int m, int n, int depth, MatrixView<T> a, MatrixView<T> b, F f) const {
    if (b.across != 1) {
      const LocalMatrix<T> copy = RowTeam(*this).local(depth, n);
      transpose(copy, b.transposed());
      b = copy;
    }
    constexpr int kRows = R == 1 ? 1 : 4, kWide = R == 1 || kMasks ? 4 : 2;
    T sums[kRows * kWide * kW];
    for (int i = 0; i < m; i += kRows) {
      for (int j = Upper ? i / kW * kW : 0; j < n; j += kWide * kW) {
        const int rows = std::min(kRows, m - i), columns = std::min(kWide * kW, n - j);
        tile<kRows, kWide>(sums, rows, columns, depth, {&a(i, 0), a.down, a.across}, &b(0, j),
                           b.down);
        for (int r = 0; r < rows; ++r) {
          for (int c = Upper ? std::max(0, i + r - j) : 0; c < columns; ++c) {
            f(i + r, j + c, sums[c / kW * kRows * kW + r * kW + c % kW]);
          }
        }
      }
    }
  }

 private:
  template <class Stored>
  Stored* row(Stored* tensor, LocalMatrix<T> matrix, int i) const {
    return tensor + (this->index() * matrix.rows + i) * matrix.columns;
  }

  // As few vectors as cover the columns. Rows past the last repeat it.
  template <int Rows, int Wide>
  __attribute__((noinline)) static void tile(T* out, int rows, int columns, int depth,
                                             MatrixView<T> a, const T* b, int stride) {
    if constexpr (Wide > 1) {
      if (columns <= (Wide - 1) * kW)
        return tile<Rows, Wide - 1>(out, rows, columns, depth, a, b, stride);
    }
    const T* left[Rows];
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) left[r] = &a(std::min(r, rows - 1), 0);
    V sums[Wide * Rows] = {};
    for (int64_t k = 0; k < depth; ++k, b += stride) {
#pragma GCC unroll 16
      for (int s = 0; s < Wide * Rows; ++s) {
        sums[s] += left[s % Rows][k * a.across] * structops::load<V>(b + s / Rows * kW);
      }
    }
#pragma GCC unroll 16
    for (int s = 0; s < Wide * Rows; ++s) structops::store(out + s * kW, sums[s]);
  }
};

}  // namespace structops::spectral
