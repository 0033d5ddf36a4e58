// Channels that are last in memory, with one in each lane.
//
// A lane has a table of its own, which no permutation can read. So the bits of each lane's index
// choose among the pieces' vectors, and each lane sums its own ramps. Nothing crosses lanes.
//
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

#include <cfloat>

#include "common/cpu/load_store.h"
#include "piecewise/runs.h"

namespace structops::piecewise {

// Some rows of up to a vector's worth of channels.
struct Tile {
  static constexpr int kW = kLanes<float>, kRows = 8;
  using Buffer = Vec<float>[kRows];

  Dtype dtype;
  int64_t offset, stride;
  int64_t ahead;  // where its share of the next rows starts
  int rows, columns;

  STRUCTOPS_INLINE void read(const void* data, Vec<float>* buffer) const {
    with_storage<float>(dtype, [&](auto storage) {
      const auto* row = static_cast<const typename decltype(storage)::Stored*>(data) + offset;
      for (int r = 0; r < rows; ++r) {
        const auto* const from = row + r * stride;
        buffer[r] = columns == kW ? storage.whole(from) : storage.first(from, columns);
      }
    });
  }

  STRUCTOPS_INLINE void write(void* data, const Vec<float>* buffer) const {
    with_storage<float>(dtype, [&](auto storage) {
      auto* const row = static_cast<typename decltype(storage)::Stored*>(data) + offset;
      for (int r = 0; r < rows; ++r) {
        auto* const to = row + r * stride;
        columns == kW ? storage.put(to, buffer[r]) : storage.put_first(to, buffer[r], columns);
      }
    });
  }

  // A function that asks for a vector of the next rows. The tiles of a row ask in the order of
  // memory between them, as a processor follows one stream better than many.
  STRUCTOPS_INLINE auto prefetcher() const {
    const int64_t bytes = bytes_of(dtype), first = ahead * bytes;
    return [=](const void* data, int r) { prefetch_beyond<2>(data, first + r * kW * bytes); };
  }
};

// The functions of a tile's channels, and the sums for their gradient.
class Lanes {
  static constexpr int kW = kLanes<float>;
  static constexpr int kTilesInFloat = 4;  // so a lane sums as few terms in float32 as in a run
  using V = Vec<float>;
  using Bits = Vec<int32_t>;
  using Wide = Vec<double, kW>;

 public:
  static constexpr int kMost = kW;  // pieces

  Lanes(const float* params, int channels, int pieces) : channels_(channels), pieces_(pieces) {
    for (int c = 0; c < kW; ++c) {
      const Channel<float> channel(params + std::min(c, channels - 1) * (pieces + 1), pieces);
      Line<float> lines[kMost];
      channel.write_lines(lines);
      spacing_[c] = channel.spacing();
      for (int k = 0; k < pieces; ++k) {
        slopes_[k][c] = lines[k].slope, intercepts_[k][c] = lines[k].intercept;
      }
    }
  }

  STRUCTOPS_INLINE void forward(const Tile& tile, const void* input, void* output) const {
    Tile::Buffer x, y;
    tile.read(input, x);
    const auto prefetch = tile.prefetcher();
    V total{};
    each_line(x, tile.rows, [&](int r, V slope, V intercept) {
      prefetch(input, r), prefetch(output, r);
      total += y[r] = slope * x[r] + intercept;
    });
    if (any_lane(total != total)) mend_infinities(x, y, tile.rows);
    tile.write(output, y);
  }

  // Writes d_input unless it is null, and sums for the parameters unless `bins` is.
  STRUCTOPS_INLINE void backward(const Tile& tile, const void* input, const void* grad,
                                 void* d_input, Bin<double>* bins) {
    Tile::Buffer x, g, d_x;
    tile.read(input, x), tile.read(grad, g);
    const auto prefetch = tile.prefetcher();
    V by_spacing{}, bound{};
    each_line(x, tile.rows, [&](int r, V slope, V intercept) {
      prefetch(input, r), prefetch(grad, r);
      if (d_input) prefetch(d_input, r);
      d_x[r] = slope * g[r], by_spacing += intercept * g[r], bound += magnitude(x[r] * g[r]);
    });
    if (d_input) tile.write(d_input, d_x);
    if (!bins) return;
    const Bits unsafe = ~(bound + magnitude(by_spacing) < FLT_MAX / (2 * kTilesInFloat));
    if (any_lane(unsafe)) divert_to(bins, x, g, tile.rows, unsafe);
    recent_[0] += unsafe ? V{} : by_spacing;
    Ramps::accumulate(spacing_, 0, pieces_ / 2, recent_ + 1, [&](auto take) {
      for (int r = 0; r < tile.rows; ++r) take(x[r], g[r]);
    });
    if (++tiles_ % kTilesInFloat == 0) widen();
  }

  void move_to(Ramps* ramps) {
    widen();
    for (int c = 0; c < channels_; ++c) {
      ramps[c].d_log_spacing = totals_[0][c];
      for (int k = 0; k < pieces_; ++k) ramps[c].sides[k] = totals_[1 + k][c];
    }
  }

 private:
  template <int Size>
  STRUCTOPS_INLINE static V choose(const V* table, Bits index) {
    if constexpr (Size == 1) {
      return *table;
    } else {
      const V low = choose<Size / 2>(table, index),
              high = choose<Size / 2>(table + Size / 2, index);
      return Bits(Vec<uint32_t>(index) << (32 - __builtin_ctz(Size))) < 0 ? high : low;
    }
  }

  // Calls body(row, slope, intercept).
  template <class Body>
  STRUCTOPS_INLINE void each_line(const V* x, int rows, Body body) const {
    const int half = pieces_ / 2;
    const V spacing = spacing_, last = V{} + float(half - 1);
    const auto quotient = [&](int r) { return x[std::min(r, rows - 1)] / spacing; };
    const auto index_at = [&](V t) {
      return __builtin_convertvector(Run<float>::piece_at(t, last), Bits) + half;
    };
    Bits index = index_at(quotient(0));  // rows are at different stages, as in a run
    V next = quotient(1);
    for (int r = 0; r < rows; ++r) {
      const V later = quotient(r + 2);
      body(r, choose<kMost>(slopes_, index), choose<kMost>(intercepts_, index));
      index = index_at(next), next = later;
    }
  }

  // A flat outer piece stays flat at infinity, where slope times x is NaN.
  __attribute__((noinline)) void mend_infinities(const V* x, V* y, int rows) const {
    each_line(x, rows, [&](int r, V slope, V intercept) {
      y[r] = (slope == 0) & (magnitude(x[r]) == INFINITY) ? intercept : y[r];
    });
  }

  // Lanes whose ramps may not be finite go to a histogram instead, and are then zero.
  __attribute__((noinline)) void divert_to(Bin<double>* bins, V* x, V* g, int rows,
                                           Bits lanes) const {
    for (int r = 0; r < rows; ++r) {
      const V piece = Run<float>::piece_at(x[r] / spacing_, V{} + float(pieces_ / 2 - 1));
      const V moment = Run<float>::moment_of(g[r], x[r], spacing_, piece);
      for (int c = 0; c < channels_; ++c) {
        Bin<double>& bin = bins[c * pieces_ + pieces_ / 2 + int(piece[c])];
        if (lanes[c]) bin.mass += g[r][c], bin.moment += moment[c];
      }
      x[r] = lanes ? V{} : x[r], g[r] = lanes ? V{} : g[r];
    }
  }

  void widen() {
    for (int k = 0; k <= pieces_; ++k) {
      totals_[k] += __builtin_convertvector(recent_[k], Wide), recent_[k] = V{};
    }
  }

  V spacing_{}, slopes_[kMost] = {}, intercepts_[kMost] = {};
  V recent_[kMost + 1] = {};  // the spacing's sum, and then the ramps
  Wide totals_[kMost + 1] = {};
  int channels_, pieces_, tiles_ = 0;
};

}  // namespace structops::piecewise
