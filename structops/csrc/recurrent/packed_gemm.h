// Matrix products for where a call to torch costs more than the arithmetic.
//
// The right factor is packed once into panels: strips a few vectors wide, row after row, padded
// with zeros. A panel then streams through the cache in order, while up to six rows of the result
// stay in registers, and each number of the left factor is broadcast from wherever it lies.
//
// Explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include <algorithm>

#include "common/cpu/vec_ops.h"
#include "common/strided_rows.h"

namespace structops::recurrent {

template <class T>
class Panels {
 public:
  static int64_t numbers(int64_t depth, int64_t columns) {
    return ceil_div(columns, kWidth) * kWidth * depth;
  }

  // `memory` has room for numbers(depth, columns).
  Panels(T* memory, int64_t depth, int64_t columns)
      : data_(memory), depth_(depth), columns_(columns) {}

  // Entry (k, j) of the right factor is b[k * down + j * across].
  void pack(const T* b, int64_t down, int64_t across) const {
    T* to = data_;
    for (int64_t first = 0, depth = depth_; first < columns_; first += kWidth) {
      const int count = std::min<int64_t>(+kWidth, columns_ - first);
      for (int64_t k = 0; k < depth; ++k, to += kWidth) {
        const T* const from = b + k * down + first * across;
        if (count == kWidth && across == 1) {
          std::memcpy(to, from, sizeof(T[kWidth]));
        } else {
          std::memset(to, 0, sizeof(T[kWidth]));
          for (int j = 0; j < count; ++j) to[j] = from[j * across];
        }
      }
    }
  }

  // c = a times the packed factor, for `rows` rows. Those of c are contiguous.
  void multiply(const T* a, int64_t down, int64_t across, int64_t rows, T* c) const {
    const int64_t blocks = ceil_div(rows, kRows);
    for (int64_t first = 0; first < columns_;) {
      // Few rows take two panels, to have enough sums in flight.
      const bool two = rows <= kRows / 2 && first + kWidth < columns_;
      for (int64_t row = 0, left = blocks; left > 0; --left) {
        const int count = left == 1 ? rows - row : left == 2 ? (rows - row + 1) / 2 : kRows;
        (this->*(two ? kTwo : kOne)[count - 1])(a + row * down, down, across, first,
                                                c + row * columns_);
        row += count;
      }
      first += two ? 2 * kWidth : kWidth;
    }
  }

 private:
#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers, not 16
  static constexpr int kVectors = 4;
#else
  static constexpr int kVectors = 2;
#endif
  static constexpr int kRows = 6, kWidth = kVectors * kLanes<T>;

  template <int Rows, int Count>
  void block(const T* a, int64_t down, int64_t across, int64_t first, T* c) const {
    constexpr int kAll = Count * kVectors;
    const int64_t panel = depth_ * kWidth, columns = columns_;
    Vec<T> sums[Rows][kAll] = {};
#pragma GCC unroll 2
    for (const T *b = data_ + first * depth_, *end = b + panel; b < end; b += kWidth, a += across) {
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
        for (int v = 0; v < kAll; ++v) {
          sums[i][v] +=
              a[i * down] * load<Vec<T>>(b + v / kVectors * panel + v % kVectors * kLanes<T>);
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kAll; ++v) {
      const int64_t j = first + v * kLanes<T>;
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
        if (j + kLanes<T> <= columns) {
          store(c + i * columns + j, sums[i][v]);
        } else if (j < columns) {
          store_first(c + i * columns + j, sums[i][v], columns - j);
        }
      }
    }
  }

  using Block = void (Panels::*)(const T*, int64_t, int64_t, int64_t, T*) const;
  static constexpr Block kOne[] = {&Panels::block<1, 1>, &Panels::block<2, 1>,
                                   &Panels::block<3, 1>, &Panels::block<4, 1>,
                                   &Panels::block<5, 1>, &Panels::block<6, 1>};
  static constexpr Block kTwo[] = {&Panels::block<1, 2>, &Panels::block<2, 2>,
                                   &Panels::block<3, 2>};

  T* data_;
  int64_t depth_, columns_;
};

}  // namespace structops::recurrent
