// Matrix products on the CPU.
//
// The right factor is packed into panels: strips a few vectors wide, row after row, padded with
// zeros. A panel then streams through the cache in order, while up to six rows of the result stay
// in registers, and each number of the left factor is broadcast from wherever it lies.
//
// Explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include <algorithm>

#include "common/cpu/deinterleave.h"
#include "common/cpu/vec_ops.h"
#include "common/strided_matrices.h"
#include "common/strided_rows.h"

namespace structops::recurrent {

// Some columns of a right factor, at most kWidth.
template <class T>
struct Panel {
#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers, not 16
  static constexpr int kVectors = 4;
#else
  static constexpr int kVectors = 2;
#endif
  static constexpr int kRows = 6, kW = kLanes<T>, kWidth = kVectors * kW;

  T* data;  // room for depth * kWidth numbers
  int64_t depth;
  int columns;

  // Entry (k, j) is b[k * down + j * across].
  __attribute__((noinline)) void pack(const T* b, int64_t down, int64_t across) const {
    const int64_t blocked = down == 1 && across != 1 ? depth / kW * kW : 0, end = depth;
    for (int j = 0; j < vectors() * kW; j += kW) {
      const int count = std::clamp(columns - j, 0, kW);
      T* const to = data + j;
      if (count == 0) {
        for (int64_t k = 0; k < end; ++k) store(to + k * kWidth, Vec<T>{});
        continue;
      }
      const T* const from = b + j * across;
      for (int64_t k = 0; k < blocked; k += kW) {  // columns past the last repeat it
        Vec<T> block[kW];
        load_records<T>(block, [&](int i) -> const void* {
          return from + std::min(i, count - 1) * across + k;
        });
#pragma GCC unroll 16
        for (int i = 0; i < kW; ++i) store(to + (k + i) * kWidth, block[i]);
      }
      for (int64_t k = blocked; k < end; ++k) {
        if (across == 1) {
          store(to + k * kWidth,
                count == kW ? load<Vec<T>>(from + k * down) : load_first(from + k * down, count));
        } else {
          store(to + k * kWidth, Vec<T>{});
          for (int i = 0; i < count; ++i) to[k * kWidth + i] = from[k * down + i * across];
        }
      }
    }
  }

  // c = a times the panel, or c += that. Rows of c are `stride` apart.
  void multiply(const T* a, int64_t down, int64_t across, int64_t rows, T* c, int64_t stride,
                bool adds) const {
    const Block* const blocks = vectors() == kVectors ? kBlocks<kVectors>
                                : vectors() == 1      ? kBlocks<1>
                                                      : kBlocks<2>;
    for (int64_t row = 0, left = ceil_div(rows, kRows); left > 0; --left) {
      const int count = left == 1 ? rows - row : left == 2 ? (rows - row + 1) / 2 : kRows;
      (this->*blocks[count - 1])(a + row * down, down, across, c + row * stride, stride, adds);
      row += count;
    }
  }

 private:
  int vectors() const { return columns <= kW ? 1 : columns <= 2 * kW ? 2 : kVectors; }

  template <int Rows, int Vectors>
  void block(const T* a, int64_t down, int64_t across, T* c, int64_t stride, bool adds) const {
    // A small block takes even and odd terms apart, to have enough sums in flight.
    constexpr int kParts = Rows * Vectors <= 6 ? 2 : 1;
    Vec<T> sums[kParts][Rows][Vectors] = {};
    const T *b = data, *const end = b + depth * kWidth;
    const auto add = [&](int part) __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          sums[part][i][v] += a[i * down] * load<Vec<T>>(b + v * kW);
      }
      b += kWidth, a += across;
    };
    if (depth % 2) add(0);
    while (b < end) add(0), add(kParts - 1);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const int count = columns - v * kW;
#pragma GCC unroll 6
      for (int i = 0; i < Rows; ++i) {
        const Vec<T> sum = kParts > 1 ? sums[0][i][v] + sums[kParts - 1][i][v] : sums[0][i][v];
        T* const to = c + i * stride + v * kW;
        if (count >= kW) {
          store(to, adds ? load<Vec<T>>(to) + sum : sum);
        } else if (count > 0) {
          store_first(to, adds ? load_first(to, count) + sum : sum, count);
        }
      }
    }
  }

  using Block = void (Panel::*)(const T*, int64_t, int64_t, T*, int64_t, bool) const;
  template <int V>
  static constexpr Block kBlocks[] = {&Panel::block<1, V>, &Panel::block<2, V>,
                                      &Panel::block<3, V>, &Panel::block<4, V>,
                                      &Panel::block<5, V>, &Panel::block<6, V>};
};

}  // namespace structops::recurrent
