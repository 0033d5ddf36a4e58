// How the CPU's products hold a row of the dense operand in vectors.
//
// A row of the operand is cut into pieces as wide as the widest vector that fits in it. The last
// piece overlaps the one before, so nothing is masked and nothing is read past a row's end. Up to
// four pieces stay in registers while a row's taps go by.
//
// Derived in nbs/interpolation/10_products.ipynb, and explained in
// nbs/interpolation/30_kernels.ipynb.
#pragma once

#include <algorithm>

#include "common/cpu/vec_ops.h"
#include "common/strided_rows.h"

namespace structops::interpolation {

// A piece that is one vector or one number, and its place in a padded row.
template <class T, int Width>
struct Piece {
  using V = std::conditional_t<Width == 1, T, Vec<T, Width>>;
  static constexpr int kWidth = Width;

  STRUCTOPS_INLINE static V read_padded(const T* from) { return load<V>(from); }
  STRUCTOPS_INLINE static void write_padded(T* to, V piece) { store(to, piece); }
};

// Pieces `first` to first + Count - 1 of a row.
template <class T, int Width, int Count>
struct Pieces : Piece<T, Width> {
  using V = typename Piece<T, Width>::V;
  static constexpr int kCount = Count;
  // Unrolling all of them would double the time to build.
  static constexpr bool kUnrolled =
      sizeof(T) == 4 && (Count == 3 || Width == 1 || Width * Count == 16);
  int64_t first, columns;

  int64_t start(int k) const {
    return k + 1 < Count ? (first + k) * Width : std::min((first + k) * Width, columns - Width);
  }
  STRUCTOPS_INLINE V read(const T* row, int k) const { return load<V>(row + start(k)); }
  STRUCTOPS_INLINE void write(T* row, int k, V piece) const { store(row + start(k), piece); }
};

// A whole row in the first lanes of one vector.
template <class T>
struct Masked : Piece<T, kLanes<T>> {
  using V = Vec<T>;
  static constexpr int kCount = 1;
  static constexpr bool kUnrolled = sizeof(T) == 4;
  static constexpr int64_t first = 0;
  int64_t columns;

  static bool suits(int64_t columns) {
    return kMasks && columns < kLanes<T> && 2 * columns > kLanes<T>;
  }
  int64_t start(int) const { return 0; }
  STRUCTOPS_INLINE V read(const T* row, int) const { return load_first(row, columns); }
  STRUCTOPS_INLINE void write(T* row, int, V piece) const { store_first(row, piece, columns); }
};

// A row as one vector of 32 bytes and one of 16. A Gaussian process's 11 columns are such a row.
template <class T>
struct OneAndAHalf {
  static constexpr int kHalf = kLanes<T> / 2, kWidth = 3 * kHalf, kCount = 1;
  static constexpr bool kUnrolled = sizeof(T) == 4;
  static constexpr int64_t first = 0;
  using Half = Vec<T, kHalf>;

  struct V {
    Vec<T> whole;
    Half half;

    STRUCTOPS_INLINE friend V operator+(V a, V b) { return {a.whole + b.whole, a.half + b.half}; }
    STRUCTOPS_INLINE friend V operator*(T a, V b) { return {a * b.whole, a * b.half}; }
  };

  int64_t columns;

  static bool suits(int64_t columns) {
    return kVectorBytes == 32 && columns > kLanes<T> && columns <= kWidth;
  }
  STRUCTOPS_INLINE V read(const T* row, int) const {
    return {load<Vec<T>>(row), load<Half>(row + columns - kHalf)};
  }
  STRUCTOPS_INLINE void write(T* row, int, V piece) const {
    store(row, piece.whole), store(row + columns - kHalf, piece.half);
  }
  STRUCTOPS_INLINE static V read_padded(const T* from) { return OneAndAHalf{kWidth}.read(from, 0); }
  STRUCTOPS_INLINE static void write_padded(T* to, V piece) {
    OneAndAHalf{kWidth}.write(to, 0, piece);
  }

  // For shuffles: the high half of one vector and the low half of another, and the other way round.
  static constexpr int straddling(int lane) { return kHalf + lane; }
  static constexpr int blended(int lane) { return lane < kHalf ? lane : kLanes<T> + lane; }
  STRUCTOPS_INLINE static Vec<T> doubled(Half half) {
    return load_repeated<kHalf>(reinterpret_cast<const T*>(&half));
  }
};

// The lanes that a piece takes in a padded row.
template <class T>
int width_for(int64_t columns) {
  if (Masked<T>::suits(columns)) return kLanes<T>;
  if (OneAndAHalf<T>::suits(columns)) return OneAndAHalf<T>::kWidth;
  return 1 << (ceil_log2(std::min<int64_t>(columns, kLanes<T>) + 1) - 1);
}

// Calls body(pieces) until a row is covered.
template <class T, int Width = kLanes<T>, class Body>
void each_pieces(int64_t columns, const Body& body) {
  if constexpr (Width == kLanes<T> && kMasks) {
    if (Masked<T>::suits(columns)) return body(Masked<T>{{}, columns});
  }
  if constexpr (Width > 1) {
    if (columns < Width) return each_pieces<T, Width / 2>(columns, body);
  }
  if constexpr (Width == kLanes<T> && kVectorBytes == 32) {
    if (OneAndAHalf<T>::suits(columns)) return body(OneAndAHalf<T>{columns});
  }
  const int64_t count = ceil_div(columns, Width);
  int64_t first = 0;
  if constexpr (Width == kLanes<T>) {
    for (; first + 4 <= count; first += 4) body(Pieces<T, Width, 4>{{}, first, columns});
  }
  if constexpr (Width > 1) {
    if (first + 2 <= count) body(Pieces<T, Width, 2>{{}, first, columns});
  }
  if (count % 2) body(Pieces<T, Width, 1>{{}, count - 1, columns});
}

}  // namespace structops::interpolation
