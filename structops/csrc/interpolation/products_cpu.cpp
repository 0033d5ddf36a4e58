// Products with W, with the dense operand's columns in the lanes.
// Derived in nbs/interpolation/10_products.ipynb, and explained in
// nbs/interpolation/30_kernels.ipynb.
#include <stdexcept>
#include <vector>

#include "common/cpu/scratch.h"
#include "interpolation/kernels.h"
#include "interpolation/pieces.h"

namespace structops::interpolation {
namespace {

// Taken through all their pieces at once, so that their indices stay in the cache.
constexpr int64_t kBlockRows = 128;

// Three cache lines, which is four neighbouring nodes. The offset may be out of range.
STRUCTOPS_INLINE void prefetch(const void* grid, uint64_t offset) {
  const char* const line =
      reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(grid) + offset);
  __builtin_prefetch(line), __builtin_prefetch(line + 64), __builtin_prefetch(line + 128);
}

[[noreturn]] __attribute__((noinline, cold)) void refuse_index() {
  throw std::runtime_error("structops kernel needs indices within the grid");
}

// Some rows of one W. The loops throw at an index that is out of range.
template <class T, class Index>
struct Block {
  static constexpr int kAhead = 32;
  const Index *indices, *end;
  const T* values;
  int64_t rows, taps, size;

  Block(const Sparse<T, Index>& w, int64_t matrix, int64_t begin, int64_t count)
      : indices(w.indices[matrix] + begin * w.taps),
        end(indices + (w.rows - begin) * w.taps),
        values(w.values[matrix] + begin * w.taps),
        rows(count),
        taps(w.taps),
        size(w.size) {}

  // Calls body(value, the tap's row of `grid`) along the next row of W, and moves on. With many
  // taps the grid is often beyond the cache, so the nodes of a later row are asked for early.
  //
  // Four taps on neighbouring nodes, as cubic weights have, go to run(values, first row) if given.
  template <bool Unrolled, class Node, class Body, class Run = std::nullptr_t>
  STRUCTOPS_INLINE void along(Node* grid, int64_t stride, Body body, Run run = nullptr) {
    const auto take = [&](int k) {
      if (__builtin_expect(uint64_t(int64_t{indices[k]}) >= uint64_t(size), 0)) refuse_index();
      body(values[k], grid + indices[k] * stride);
    };
    const Index* const row_end = indices + taps;
    if constexpr (Unrolled) {
      const auto take_four = [&] {
        if constexpr (!std::is_null_pointer_v<Run>) {
          if (at_run()) return run(values, grid + indices[0] * stride), skip(4);
        }
        take(0), take(1), take(2), take(3), skip(4);
      };
      if (taps == 4) return take_four();
      while (row_end - indices >= 4) {
        if (end - indices > kAhead) prefetch(grid, uint64_t(indices[kAhead]) * stride * sizeof(T));
        take_four();
      }
    }
    for (; indices < row_end; skip(1)) take(0);
  }

  STRUCTOPS_INLINE void skip(int count) { indices += count, values += count; }

  STRUCTOPS_INLINE bool at_run() const {
    const auto off = [&](int k) { return uint64_t(indices[k]) - uint64_t(indices[0]) - k; };
    return (off(1) | off(2) | off(3)) == 0 && indices[0] >= 0 && indices[0] < size - 3;
  }
};

template <class P, class T>
STRUCTOPS_INLINE void load_pieces(typename P::V (&to)[P::kCount], P pieces, const T* row) {
#pragma GCC unroll 4
  for (int k = 0; k < P::kCount; ++k) to[k] = pieces.read(row, k);
}

#define STRUCTOPS_LOOP __attribute__((noinline, flatten))

template <class T, class Index, class P>
STRUCTOPS_LOOP void gather_block(Block<T, Index> w, P pieces, const T* grid, T* result) {
  for (int64_t row = 0; row < w.rows; ++row, result += pieces.columns) {
    typename P::V sums[P::kCount] = {}, read[P::kCount];
    w.template along<P::kUnrolled>(grid, pieces.columns, [&](T value, const T* node) {
      load_pieces(read, pieces, node);
#pragma GCC unroll 4
      for (int k = 0; k < P::kCount; ++k) sums[k] = sums[k] + value * read[k];
    });
#pragma GCC unroll 4
    for (int k = 0; k < P::kCount; ++k) pieces.write(result, k, sums[k]);
  }
}

template <class P, class V>
std::nullptr_t adder_of_runs(P, const V&) {
  return nullptr;
}

// Two padded rows are three whole vectors, which spares a quarter of the stores.
template <class T>
STRUCTOPS_INLINE auto adder_of_runs(OneAndAHalf<T>, const typename OneAndAHalf<T>::V& row) {
  using P = OneAndAHalf<T>;
  const Vec<T> first = row.whole, last = P::doubled(row.half);
  const Vec<T> second = shuffle<P::straddling>(last, first),
               third = shuffle<P::straddling>(first, last);
  return [=](const T* values, T* sums) {
#pragma GCC unroll 2
    for (int k = 0; k < 4; k += 2, sums += 2 * P::kWidth) {
      const Vec<T> a = load_repeated<1>(values + k), b = load_repeated<1>(values + k + 1);
      const auto add = [&](T* to, Vec<T> x, Vec<T> y) { store(to, load<Vec<T>>(to) + x * y); };
      add(sums, a, first);
      add(sums + kLanes<T>, shuffle<P::blended>(a, b), second);
      add(sums + 2 * kLanes<T>, b, third);
    }
  };
}

// In `padded` the pieces do not overlap, or a store would hold up the next load of that row.
template <class T, class Index, class P>
STRUCTOPS_LOOP void scatter_block(Block<T, Index> w, P pieces, const T* dense, T* padded,
                                  int64_t stride) {
  using V = typename P::V;
  padded += pieces.first * P::kWidth;
  for (int64_t row = 0; row < w.rows; ++row, dense += pieces.columns) {
    V read[P::kCount];
    load_pieces(read, pieces, dense);
    const auto add = [&](T value, T* sums) {
#pragma GCC unroll 4
      for (int k = 0; k < P::kCount; ++k, sums += P::kWidth) {
        P::write_padded(sums, P::read_padded(sums) + value * read[k]);
      }
    };
    w.template along<P::kUnrolled>(padded, stride, add, adder_of_runs(pieces, read[0]));
  }
}

template <class T, class Index, class P>
STRUCTOPS_LOOP void sample_block(Block<T, Index> w, P pieces, const T* dense, const T* grid,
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
    w.template along<P::kUnrolled>(grid, pieces.columns, [&](T, const T* node) {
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
  }
}

// A dot product would have to fold the whole vector in any case.
template <class T, class Index>
void sample_block(Block<T, Index> w, OneAndAHalf<T> piece, const T* dense, const T* grid,
                  T* result) {
  sample_block(w, Pieces<T, kLanes<T> / 2, 3>{{}, 0, piece.columns}, dense, grid, result);
}

// Calls body(block, pieces, matrix, row) on rows [begin, end) of the batch, laid end to end.
template <class T, class Index, class Body>
void each_block(const Sparse<T, Index>& w, int64_t begin, int64_t end, const Body& body) {
  while (begin < end) {
    const int64_t matrix = begin / w.rows, row = begin % w.rows;
    const int64_t count = std::min({kBlockRows, w.rows - row, end - begin});
    const Block<T, Index> block(w, matrix, row, count);
    each_pieces<T>(w.columns, [&](auto pieces) { body(block, pieces, matrix, row); });
    begin += count;
  }
}

template <class T, class Index>
Threads threads_for(const Sparse<T, Index>& w, Threads threads) {
  const double rows = 1.0 * w.batch * w.summed * w.rows;
  return threads.for_work(rows * w.taps * ceil_div(w.columns, kLanes<T>));
}

// Fills a result that has `width` entries for each row of W, by body(block, pieces, matrix, row,
// where to write). A sum over matrices is made in float64, a few rows at a time.
template <class T, class Index, class Body>
void write_rows(const Sparse<T, Index>& w, int64_t width, T* result, Threads threads,
                const Body& body) {
  const auto write = [&](int64_t begin, int64_t end, T* to) {
    each_block(w, begin, end, [&](auto& block, auto pieces, int64_t matrix, int64_t row) {
      body(block, pieces, matrix, row, to + (matrix * w.rows + row - begin) * width);
    });
  };
  threads_for(w, threads).split(w.batch * w.rows, [&](int, int64_t begin, int64_t end) {
    if (w.summed == 1) return write(begin, end, result + begin * width);
    const int64_t most = std::clamp<int64_t>(4096 / width, 1, w.rows);
    std::vector<T> term(most * width);
    std::vector<double> sums;
    while (begin < end) {
      const int64_t row = begin % w.rows, count = std::min({most, w.rows - row, end - begin});
      int64_t first = (begin - row) * w.summed + row;
      sums.assign(count * width, 0);
      for (int64_t k = 0; k < w.summed; ++k, first += w.rows) {
        write(first, first + count, term.data());
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += term[i];
      }
      std::copy(sums.begin(), sums.end(), result + begin * width);
      begin += count;
    }
  });
}

// Sets `sums` to what add(begin, end) adds to them. Rows that make a long sum in float32 are taken
// a `stretch` at a time, and the stretches are added in float64.
template <class T, class Add>
void sum_rows(T* sums, int64_t length, int64_t begin, int64_t end, int64_t stretch, Add add) {
  const bool is_long = sizeof(T) == 4 && end - begin > stretch;
  std::vector<double> totals(is_long ? length : 0);
  do {
    const int64_t stop = is_long ? std::min(end, begin + stretch) : end;
    std::fill_n(sums, length, T{0});
    add(begin, stop);
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += sums[i];
    begin = stop;
  } while (begin < end);
  std::copy(totals.begin(), totals.end(), sums);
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
          V sum = pieces.read_padded(from);
          for (int copy = 1; copy < copies; ++copy)
            sum = sum + pieces.read_padded(from + copy * size * stride);
          pieces.write(result + row * columns, k, sum);
        }
      }
    });
  }
}

}  // namespace

template <class T, class Index>
void Products<T, Index>::gather(const W& w, Stack<T> on_grid, T* result, Threads threads) {
  write_rows(w, w.columns, result, threads,
             [&](auto& block, auto pieces, int64_t matrix, int64_t, T* to) {
               gather_block(block, pieces, on_grid[matrix], to);
             });
}

template <class T, class Index>
void Products<T, Index>::sample(const W& w, Stack<T> on_rows, Stack<T> on_grid, T* result,
                                Threads threads) {
  write_rows(w, w.taps, result, threads,
             [&](auto& block, auto pieces, int64_t matrix, int64_t row, T* to) {
               sample_block(block, pieces, on_rows[matrix] + row * w.columns, on_grid[matrix], to);
             });
}

// Threads take whole results if there are enough. Otherwise each adds its share of the rows to a
// grid of its own, as long as that saves more than adding up those grids costs.
template <class T, class Index>
void Products<T, Index>::scatter(const W& w, Stack<T> on_rows, T* result, Threads threads) {
  const int width = width_for<T>(w.columns);
  const int64_t stride = ceil_div(w.columns, width) * width, grid = w.size * stride;
  const int64_t rows = w.summed * w.rows;  // of one result
  const int64_t stretch = std::max(kBlockRows, 1024 * w.size / w.taps);
  const auto add_rows = [&](T* padded, int64_t first, int64_t last) {
    sum_rows(padded, grid, first, last, stretch, [&](int64_t begin, int64_t end) {
      each_block(w, begin, end, [&](auto& block, auto pieces, int64_t matrix, int64_t row) {
        scatter_block(block, pieces, on_rows[matrix] + row * w.columns, padded, stride);
      });
    });
  };
  const auto finish = [&](const T* padded, int copies, int64_t matrix, int64_t begin, int64_t end) {
    unpad(padded, copies, w.size, stride, w.columns, begin, end,
          result + matrix * w.size * w.columns);
  };
  threads = threads_for(w, threads);
  const int worthwhile = std::clamp<int64_t>(rows * w.taps / w.size / 2, 1, threads.count);
  const bool by_matrix = w.batch >= worthwhile;
  threads.count = by_matrix ? std::min<int64_t>(w.batch, threads.count) : worthwhile;
  const Scratch memory(threads.count * grid * sizeof(T));
  T* const grids = memory.as<T>();
  if (by_matrix) {
    return threads.split(w.batch, [&](int worker, int64_t begin, int64_t end) {
      for (int64_t matrix = begin; matrix < end; ++matrix) {
        add_rows(grids + worker * grid, matrix * rows, (matrix + 1) * rows);
        finish(grids + worker * grid, 1, matrix, 0, w.size);
      }
    });
  }
  for (int64_t matrix = 0; matrix < w.batch; ++matrix) {
    threads.split(rows, [&](int worker, int64_t begin, int64_t end) {
      add_rows(grids + worker * grid, matrix * rows + begin, matrix * rows + end);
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
