// gather and scatter of tile.h. Contiguous runs move a vector at a time; anything else is first
// packed into a small contiguous buffer, so that each dtype is converted in one place.
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#include "butterfly/tile.h"

#include <algorithm>

#include "common/cpu/deinterleave.h"
#include "common/cpu/half_precision.h"

namespace structops::butterfly {
namespace {

// Taken from one row before moving to the next: a page, which is as far as prefetchers follow.
constexpr int64_t kRunBytes = 4096;

template <class P>
struct Full {
  static constexpr int64_t bytes = sizeof(typename P::Scalar) * P::parts;
  STRUCTOPS_INLINE static P read(const char* from) { return load_numbers<P>(from); }
  STRUCTOPS_INLINE static void write(char* to, P value) { store_numbers(to, value); }
};

template <class Format>
struct Narrow {
  static constexpr int64_t bytes = 2;
  STRUCTOPS_INLINE static Real<float> read(const char* from) {
    return {Format::widen(load<Halves>(from))};
  }
  STRUCTOPS_INLINE static void write(char* to, Real<float> value) {
    store(to, Format::narrow(value.re));
  }
};

// Moves data into the tile if P is mutable, and out of it if P is const.
template <class P, class Storage>
struct Copy {
  static constexpr bool kIn = !std::is_const_v<P>;
  static constexpr int64_t kBytes = Storage::bytes, kRun = kRunBytes / sizeof(P);

  STRUCTOPS_INLINE static void vectors(char* memory, int64_t count, P* tile, int64_t lines) {
#pragma GCC unroll 2
    for (int64_t v = 0; v < count; ++v, memory += P::lanes * kBytes, tile += lines) {
      if constexpr (kIn) {
        *tile = Storage::read(memory);
      } else {
        Storage::write(memory, *tile);
      }
    }
  }

  STRUCTOPS_INLINE static void elements(char* memory, int64_t step, int64_t count, char* buffer) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i, memory += step, buffer += kBytes) {
      std::memcpy(kIn ? buffer : memory, kIn ? memory : buffer, kBytes);
    }
  }

  // `count` vectors by way of a zeroed buffer, whose elements `move` exchanges with the tensor.
  template <class Move>
  STRUCTOPS_INLINE static void buffered(int64_t count, P* tile, int64_t lines, Move move) {
    alignas(64) char buffer[kRunBytes];
    if constexpr (kIn) {
      for (int64_t v = 0; v < count; ++v) store(buffer + v * sizeof(P), P{});
      move(buffer);
      vectors(buffer, count, tile, lines);
    } else {
      vectors(buffer, count, tile, lines);
      move(buffer);
    }
  }

  static void long_rows(const Rows& rows, const Window& window, P* tile) {
    const int64_t total = window.width / P::lanes, lines = window.lines;
    for (int64_t first = 0; first < total; first += kRun) {
      const int64_t count = std::min(kRun, total - first);
      const int64_t column = window.first_column + first * P::lanes;
      const int64_t present = std::clamp<int64_t>(rows.length - column, 0, count * P::lanes);
      const int64_t whole = rows.step == kBytes ? present / P::lanes : 0;
      if (!kIn && present == 0) return;
      for (int64_t line = 0; line < lines; ++line) {
        char* memory = rows.row(window.plane, window.first_row + line);
        if (present > 0) memory += column * rows.step;
        P* start = tile + first * lines + line;
        vectors(memory, whole, start, lines);
        if (whole == count) continue;
        buffered(count - whole, start + whole * lines, lines, [&](char* buffer) {
          const int64_t done = whole * P::lanes;
          elements(memory + done * kBytes, rows.step, present - done, buffer);
        });
      }
    }
  }

  static void short_rows(const Rows& rows, const Window& window, P* tile) {
    const int64_t count = window.fold * window.width / P::lanes, row_bytes = window.width * kBytes;
    const bool dense = rows.inner.empty() && rows.length == window.width && rows.step == kBytes &&
                       rows.outer_stride == row_bytes;
    for (int64_t line = 0; line < window.lines; ++line) {
      const int64_t first = window.first_row + line * window.fold;
      const int64_t present = std::min<int64_t>(window.fold, window.end_row - first);
      if (dense && present == window.fold) {
        vectors(rows.row(window.plane, first), count, tile + line, window.lines);
        continue;
      }
      buffered(count, tile + line, window.lines, [&](char* buffer) {
        for (int64_t r = 0; r < present; ++r) {
          elements(rows.row(window.plane, first + r), rows.step, rows.length,
                   buffer + r * row_bytes);
        }
      });
    }
  }

  static void run(const Rows& rows, const Window& window, P* tile) {
    (window.fold == 1 ? long_rows : short_rows)(rows, window, tile);
  }
};

template <class P>
void copy(const Rows& rows, const Window& window, P* tile) {
  using Value = std::remove_const_t<P>;
  if constexpr (std::is_same_v<Value, Real<float>>) {
    if (rows.dtype == Dtype::kFloat16) return Copy<P, Narrow<Float16>>::run(rows, window, tile);
    if (rows.dtype == Dtype::kBFloat16) return Copy<P, Narrow<BFloat16>>::run(rows, window, tile);
  }
  Copy<P, Full<Value>>::run(rows, window, tile);
}

}  // namespace

void gather(const Rows& rows, const Window& window, void* tile) {
  with_numbers(rows.dtype, [&](auto p) { copy(rows, window, static_cast<decltype(p)*>(tile)); });
}

void scatter(const Rows& rows, const Window& window, void* tile) {
  with_numbers(rows.dtype,
               [&](auto p) { copy(rows, window, static_cast<const decltype(p)*>(tile)); });
}

void add_scalars(Numbers numbers, void* sum, const void* term, int64_t count) {
  if (numbers.scalar_bytes == sizeof(float)) {
    add_arrays(static_cast<float*>(sum), static_cast<const float*>(term), count);
  } else {
    add_arrays(static_cast<double*>(sum), static_cast<const double*>(term), count);
  }
}

}  // namespace structops::butterfly
