// Products with W, with the dense operand's columns in the lanes.
//
// A row of the operand is cut into pieces as wide as the widest vector that fits in it. The last
// piece overlaps the one before, so nothing is masked and nothing is read past a row's end. Up to
// four pieces stay in registers while a row's taps go by.
#include <atomic>
#include <stdexcept>

#include "common/lanewise.h"
#include "common/rows.h"
#include "common/scratch.h"
#include "interpolation/kernels.h"

namespace structops::interpolation {
namespace {

// Taken through all their pieces at once, so that their indices stay in the cache.
constexpr int64_t kBlockRows = 128;

// Pieces `first` to first + Count - 1 of a row.
template <class T, int Width, int Count>
struct Pieces {
  using V = std::conditional_t<Width == 1, T, Vec<T, Width>>;
  static constexpr int kWidth = Width, kCount = Count;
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
struct Masked {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>, kCount = 1;
  static constexpr bool kUnrolled = sizeof(T) == 4;
  static constexpr int64_t first = 0;
  int64_t columns;

  static bool suits(int64_t columns) { return kMasks && columns < kWidth && 2 * columns > kWidth; }
  int64_t start(int) const { return 0; }
  STRUCTOPS_INLINE V read(const T* row, int) const { return load_first(row, columns); }
  STRUCTOPS_INLINE void write(T* row, int, V piece) const { store_first(row, piece, columns); }
};

// Up to one and a half vectors of 32 bytes are three half vectors: some CPUs split those anyway.
template <class T>
bool in_thirds(int64_t columns) {
  return kVectorBytes == 32 && columns > kLanes<T> && 2 * columns <= 3 * kLanes<T>;
}

template <class T>
int width_for(int64_t columns) {
  if (Masked<T>::suits(columns)) return kLanes<T>;
  if (in_thirds<T>(columns)) return kLanes<T> / 2;
  return 1 << (ceil_log2(std::min<int64_t>(columns, kLanes<T>) + 1) - 1);
}

// Calls body(pieces) until a row is covered, or until it returns false.
template <class T, int Width = kLanes<T>, class Body>
bool each_pieces(int64_t columns, const Body& body) {
  if constexpr (Width == kLanes<T> && kMasks) {
    if (Masked<T>::suits(columns)) return body(Masked<T>{columns});
  }
  if constexpr (Width > 1) {
    if (columns < Width) return each_pieces<T, Width / 2>(columns, body);
  }
  if constexpr (Width == kLanes<T> && kVectorBytes == 32) {
    if (in_thirds<T>(columns)) return body(Pieces<T, Width / 2, 3>{0, columns});
  }
  const int64_t count = ceil_div(columns, Width);
  int64_t first = 0;
  if constexpr (Width == kLanes<T>) {
    for (; first + 4 <= count; first += 4) {
      if (!body(Pieces<T, Width, 4>{first, columns})) return false;
    }
  }
  if constexpr (Width > 1) {
    if (first + 2 <= count && !body(Pieces<T, Width, 2>{first, columns})) return false;
  }
  return count % 2 == 0 || body(Pieces<T, Width, 1>{count - 1, columns});
}

// Three cache lines, which is four neighbouring nodes. The offset may be out of range.
STRUCTOPS_INLINE void prefetch(const void* grid, uint64_t offset) {
  const char* const line =
      reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(grid) + offset);
  __builtin_prefetch(line), __builtin_prefetch(line + 64), __builtin_prefetch(line + 128);
}

// Some rows of one W. The loops return false at an index that is out of range.
template <class T, class Index>
struct Block {
  static constexpr int kAhead = 32;
  const Index *indices, *end;
  const T* values;
  int64_t rows, taps, size;

  Block(const Sparse<T, Index>& w, int64_t matrix, int64_t begin, int64_t count)
      : indices(w.indices.data + matrix * w.indices.stride + begin * w.taps),
        end(indices + (w.rows - begin) * w.taps),
        values(w.values.data + matrix * w.values.stride + begin * w.taps),
        rows(count),
        taps(w.taps),
        size(w.size) {}

  // Calls body(value, the tap's row of `grid`) along the next row of W, and moves on. With many
  // taps the grid is often beyond the cache, so the nodes of a later row are asked for early.
  template <bool Unrolled, class Node, class Body>
  STRUCTOPS_INLINE bool along(Node* grid, int64_t stride, Body body) {
    const auto take = [&](int k) {
      if (__builtin_expect(uint64_t(int64_t{indices[k]}) >= uint64_t(size), 0)) return false;
      body(values[k], grid + indices[k] * stride);
      return true;
    };
    const Index* const row_end = indices + taps;
    if constexpr (Unrolled) {
      const auto take_four = [&] {
        return take(0) && take(1) && take(2) && take(3) && (indices += 4, values += 4, true);
      };
      if (taps == 4) return take_four();
      while (row_end - indices >= 4) {
        if (end - indices > kAhead) prefetch(grid, uint64_t(indices[kAhead]) * stride * sizeof(T));
        if (!take_four()) return false;
      }
    }
    for (; indices < row_end; ++indices, ++values) {
      if (!take(0)) return false;
    }
    return true;
  }
};

template <class P, class T>
STRUCTOPS_INLINE void load_pieces(typename P::V (&to)[P::kCount], P pieces, const T* row) {
#pragma GCC unroll 4
  for (int k = 0; k < P::kCount; ++k) to[k] = pieces.read(row, k);
}

#define STRUCTOPS_LOOP __attribute__((noinline, flatten))

template <class T, class Index, class P>
STRUCTOPS_LOOP bool gather_block(Block<T, Index> w, P pieces, const T* grid, T* result) {
  for (int64_t row = 0; row < w.rows; ++row, result += pieces.columns) {
    typename P::V sums[P::kCount] = {}, read[P::kCount];
    const bool fits =
        w.template along<P::kUnrolled>(grid, pieces.columns, [&](T value, const T* node) {
          load_pieces(read, pieces, node);
#pragma GCC unroll 4
          for (int k = 0; k < P::kCount; ++k) sums[k] += value * read[k];
        });
    if (!fits) return false;
#pragma GCC unroll 4
    for (int k = 0; k < P::kCount; ++k) pieces.write(result, k, sums[k]);
  }
  return true;
}

// In `padded` the pieces do not overlap, or a store would hold up the next load of that row.
template <class T, class Index, class P>
STRUCTOPS_LOOP bool scatter_block(Block<T, Index> w, P pieces, const T* dense, T* padded,
                                  int64_t stride) {
  using V = typename P::V;
  padded += pieces.first * P::kWidth;
  for (int64_t row = 0; row < w.rows; ++row, dense += pieces.columns) {
    V read[P::kCount];
    load_pieces(read, pieces, dense);
    const bool fits = w.template along<P::kUnrolled>(padded, stride, [&](T value, T* sums) {
#pragma GCC unroll 4
      for (int k = 0; k < P::kCount; ++k, sums += P::kWidth) {
        store(sums, load<V>(sums) + value * read[k]);
      }
    });
    if (!fits) return false;
  }
  return true;
}

template <class T, class Index, class P>
STRUCTOPS_LOOP bool sample_block(Block<T, Index> w, P pieces, const T* dense, const T* grid,
                                 T* result) {
  using V = typename P::V;
  constexpr int kLast = P::kCount - 1;
  V place{};  // negative in the lanes that the last piece shares with the one before
  if constexpr (P::kWidth > 1) {
    const int64_t shared = (pieces.first + kLast) * P::kWidth - pieces.start(kLast);
    for (int lane = 0; lane < P::kWidth; ++lane) place[lane] = lane - shared;
  }
  const auto fresh = place >= 0;
  for (int64_t row = 0; row < w.rows; ++row, dense += pieces.columns) {
    V own[P::kCount], read[P::kCount];
    load_pieces(own, pieces, dense);
    const bool fits = w.template along<P::kUnrolled>(grid, pieces.columns, [&](T, const T* node) {
      load_pieces(read, pieces, node);
      V sum = fresh ? own[kLast] * read[kLast] : V{};
#pragma GCC unroll 4
      for (int k = 0; k < kLast; ++k) sum += own[k] * read[k];
      const T before = pieces.first > 0 ? *result : 0;
      if constexpr (P::kWidth > 1) {
        *result++ = before + lane_sum(sum);
      } else {
        *result++ = before + sum;
      }
    });
    if (!fits) return false;
  }
  return true;
}

// Calls body(block, pieces, matrix, row) on rows [begin, end) of the batch, laid end to end.
template <class T, class Index, class Body>
bool each_block(const Sparse<T, Index>& w, int64_t begin, int64_t end, const Body& body) {
  while (begin < end) {
    const int64_t matrix = begin / w.rows, row = begin % w.rows;
    const int64_t count = std::min({kBlockRows, w.rows - row, end - begin});
    const Block<T, Index> block(w, matrix, row, count);
    const auto with = [&](auto pieces) { return body(block, pieces, matrix, row); };
    if (!each_pieces<T>(w.columns, with)) return false;
    begin += count;
  }
  return true;
}

template <class T, class Index>
Threads threads_for(const Sparse<T, Index>& w, Threads threads) {
  return threads.for_work(1.0 * w.batch * w.rows * w.taps * ceil_div(w.columns, kLanes<T>));
}

// As Threads::split, for a body that may find a bad index.
template <class Body>
void split_checked(Threads threads, int64_t total, const Body& body) {
  std::atomic<bool> fits{true};
  threads.split(total, [&](int worker, int64_t begin, int64_t end) {
    if (!body(worker, begin, end)) fits = false;
  });
  if (!fits) throw std::runtime_error("structops kernel needs indices within the grid");
}

// Writes the sum of `copies` padded grids, for their rows [begin, end), in the result's layout.
template <class T>
void unpad(const T* padded, int copies, int64_t size, int64_t stride, int64_t columns,
           int64_t begin, int64_t end, T* result) {
  for (; begin < end; begin += kBlockRows) {
    each_pieces<T>(columns, [&](auto pieces) {
      using V = typename decltype(pieces)::V;
      for (int64_t row = begin; row < std::min(end, begin + kBlockRows); ++row) {
        for (int k = 0; k < pieces.kCount; ++k) {
          const T* from = padded + row * stride + (pieces.first + k) * pieces.kWidth;
          V sum = load<V>(from);
          for (int copy = 1; copy < copies; ++copy) sum += load<V>(from + copy * size * stride);
          pieces.write(result + row * columns, k, sum);
        }
      }
      return true;
    });
  }
}

}  // namespace

template <class T, class Index>
void Products<T, Index>::gather(const W& w, Stack<T> on_grid, T* result, Threads threads) {
  split_checked(threads_for(w, threads), w.batch * w.rows, [&](int, int64_t begin, int64_t end) {
    return each_block(w, begin, end, [&](auto block, auto pieces, int64_t matrix, int64_t row) {
      return gather_block(block, pieces, on_grid.data + matrix * on_grid.stride,
                          result + (matrix * w.rows + row) * w.columns);
    });
  });
}

template <class T, class Index>
void Products<T, Index>::sample(const W& w, Stack<T> on_rows, Stack<T> on_grid, T* result,
                                Threads threads) {
  split_checked(threads_for(w, threads), w.batch * w.rows, [&](int, int64_t begin, int64_t end) {
    return each_block(w, begin, end, [&](auto block, auto pieces, int64_t matrix, int64_t row) {
      return sample_block(block, pieces, on_rows.data + matrix * on_rows.stride + row * w.columns,
                          on_grid.data + matrix * on_grid.stride,
                          result + (matrix * w.rows + row) * w.taps);
    });
  });
}

// Threads take whole matrices if there are enough. Otherwise each adds its share of the rows to a
// grid of its own, as long as that saves more than adding up those grids costs.
template <class T, class Index>
void Products<T, Index>::scatter(const W& w, Stack<T> on_rows, T* result, Threads threads) {
  const int width = width_for<T>(w.columns);
  const int64_t stride = ceil_div(w.columns, width) * width, grid = w.size * stride;
  const auto add_rows = [&](T* padded, int64_t begin, int64_t end) {
    std::fill_n(padded, grid, T{0});
    return each_block(w, begin, end, [&](auto block, auto pieces, int64_t matrix, int64_t row) {
      const T* dense = on_rows.data + matrix * on_rows.stride + row * w.columns;
      return scatter_block(block, pieces, dense, padded, stride);
    });
  };
  const auto finish = [&](const T* padded, int copies, int64_t matrix, int64_t begin, int64_t end) {
    unpad(padded, copies, w.size, stride, w.columns, begin, end,
          result + matrix * w.size * w.columns);
  };
  threads = threads_for(w, threads);
  const int worthwhile = std::clamp<int64_t>(w.rows * w.taps / w.size / 2, 1, threads.count);
  const bool by_matrix = w.batch >= worthwhile;
  threads.count = by_matrix ? std::min<int64_t>(w.batch, threads.count) : worthwhile;
  const Scratch memory(threads.count * grid * sizeof(T));
  T* const grids = memory.as<T>();
  if (by_matrix) {
    return split_checked(threads, w.batch, [&](int worker, int64_t begin, int64_t end) {
      for (int64_t matrix = begin; matrix < end; ++matrix) {
        if (!add_rows(grids + worker * grid, matrix * w.rows, (matrix + 1) * w.rows)) return false;
        finish(grids + worker * grid, 1, matrix, 0, w.size);
      }
      return true;
    });
  }
  for (int64_t matrix = 0; matrix < w.batch; ++matrix) {
    split_checked(threads, w.rows, [&](int worker, int64_t begin, int64_t end) {
      return add_rows(grids + worker * grid, matrix * w.rows + begin, matrix * w.rows + end);
    });
    threads.for_work(1.0 * grid * threads.count / width)
        .split(w.size, [&](int, int64_t begin, int64_t end) {
          finish(grids, threads.count, matrix, begin, end);
        });
  }
}

template struct Products<float, int32_t>;
template struct Products<float, int64_t>;
template struct Products<double, int32_t>;
template struct Products<double, int64_t>;

}  // namespace structops::interpolation
