// The CPU's vector loops, each over a run of neighbouring elements.
//
// In a plain run all elements are of one channel, and a small table is held in registers. In a
// mixed run each has its own, and the loop is cut in two: the first half writes indices, and the
// second reads the tables with them. A run is at least one vector long. Its last vector overlaps
// the one before, which is harmless as no result is written over an argument.
//
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

#include <algorithm>

#include "common/cpu/vec_ops.h"
#include "piecewise/pieces.h"
#include "piecewise/ramps.h"
#include "piecewise/table_lookup.h"

namespace structops::piecewise {

constexpr int kLongestRun = 512;

// The functions of a run's elements.
template <class T>
struct Functions {
  const Line<T>* lines;    // the table that offsets count from
  const T* spacings;       // one for each element if mixed, else one for all
  const int32_t* offsets;  // likewise: where the piece just right of zero is, in `lines` and bins
  int pieces;
  bool mixed;
};

// Four histograms that take turns, so that a run of one value does not wait for its own sums. They
// are one and the same if `stride` is zero.
struct Histograms {
  static constexpr int kCopies = 4;
  // Bins after each, which also keep it off the others' cache sets.
  static constexpr int kMargin = 12;
  Bin<double>* bins;
  int64_t stride;
  Ramps* ramps;  // one for each channel, if its plain runs use those instead
};

template <class T>
class Run {
  using V = Vec<T>;
  using Sums = Vec<double, 2>;
  static constexpr int kW = kLanes<T>;

  // Whether a plain run keeps its table in registers.
  static constexpr bool holds_table(int pieces) {
    return kPermutes && std::is_same_v<T, float> && pieces <= 4 * kW;
  }

 public:
  // Whether it sums by ramps.
  static constexpr bool takes_ramps(int pieces) {
    return holds_table(pieces) && pieces <= Ramps::kMostPieces;
  }

  // The run is [0, count). Arrays must be readable, and results writable, up to `padded`.
  Run(const Functions<T>& functions, int count)
      : f_(functions), count_(count), padded_(std::max(count, kW)) {}

  __attribute__((flatten)) void forward(const T* x, T* y) const {
    V total{};
    const auto finish = [&](int64_t i, V slope, V intercept) {
      const V value = slope * load<V>(x + i) + intercept;
      store(y + i, value);
      total += value;
    };
    const bool done = with_registers([&](const auto& slopes, const auto& intercepts) {
      each_piece<false>(x, [&](int64_t i, V, V piece) {
        finish(i, from_registers(slopes, whole(piece)), from_registers(intercepts, whole(piece)));
      });
    });
    if (!done) {
      int32_t index[kLongestRun];
      each_index(x, index, [](int64_t, V, V) {});
      each_vector([&](int64_t i) {
        V slope, intercept;
        from_pairs(&f_.lines->slope, index + i, slope, intercept);
        finish(i, slope, intercept);
      });
    }
    if (any_lane(total != total)) mend_infinities(x, y);
  }

  // Writes d_x unless it is null, and adds to the histograms unless they are.
  __attribute__((flatten)) void backward(const T* x, const T* g, T* d_x,
                                         Histograms histograms) const {
    if (histograms.ramps && by_ramps(x, g, d_x, histograms.ramps)) return;
    int32_t index[kLongestRun];
    const auto scale = [&](int64_t i, V slope) { store(d_x + i, slope * load<V>(g + i)); };
    const bool done =
        d_x && with_registers([&](const auto& slopes, const auto&) {
          if (!histograms.bins) {
            return each_piece<false>(
                x, [&](int64_t i, V, V piece) { scale(i, from_registers(slopes, whole(piece))); });
          }
          count_into(histograms, x, g, index,
                     [&](int64_t i, V piece) { scale(i, from_registers(slopes, whole(piece))); });
        });
    if (done) return;
    if (histograms.bins) {
      count_into(histograms, x, g, index, [](int64_t, V) {});
    } else {
      each_index(x, index, [](int64_t, V, V) {});
    }
    if (!d_x) return;
    each_vector([&](int64_t i) {
      V slope, intercept;
      from_pairs(&f_.lines->slope, index + i, slope, intercept);
      scale(i, slope);
    });
  }

  // Pieces count from the one just right of zero. The quotient t is clamped before it becomes an
  // integer, and NaN fails the first test, so it takes the last piece.
  STRUCTOPS_INLINE static V piece_at(V t, V last) {
    const V first = -1 - last;
    t = t < last ? t : last;
    return round_down<T>(t > first ? t : first);
  }

  // Of a mass at x, about the end of its piece that is nearer to zero.
  STRUCTOPS_INLINE static V moment_of(V mass, V x, V spacing, V piece) {
    return mass * (x - spacing * (piece < 0 ? piece + 1 : piece));
  }

 private:
  STRUCTOPS_INLINE static Indices<T> whole(V piece) {
    return __builtin_convertvector(piece, Indices<T>);
  }

  template <class Body>
  STRUCTOPS_INLINE void each_vector(Body body) const {
    const int64_t last = padded_ - kW;
    for (int64_t i = 0; i < last; i += kW) body(i);
    body(last);
  }

  // Calls body(i, spacing, piece).
  template <bool kMixed, class Body>
  STRUCTOPS_INLINE void each_piece(const T* x, Body body) const {
    const V last = V{} + T(f_.pieces / 2 - 1);
    const T* const spacings = f_.spacings;
    const V common = V{} + spacings[0];
    const auto spacing = [&](int64_t i) { return kMixed ? load<V>(spacings + i) : common; };
    const auto quotient = [&](int64_t i) { return load<V>(x + i) / spacing(i); };
    // Vectors are at different stages, or the processor's queue fills with steps that must wait.
    const int64_t end = padded_ - kW;
    V piece = piece_at(quotient(0), last), next = quotient(std::min<int64_t>(kW, end));
    for (int64_t i = 0; i < end; i += kW) {
      const V later = quotient(std::min(i + 2 * kW, end)), following = piece_at(next, last);
      body(i, spacing(i), piece);
      piece = following, next = later;
    }
    body(end, spacing(end), piece);
  }

  // The same, and writes where each element's piece is in the tables, counted in numbers: two
  // to a line or a bin. That suits the scales that an address can have.
  template <class Body>
  STRUCTOPS_INLINE void each_index(const T* x, int32_t* index, Body body) const {
    const int32_t* const offsets = f_.offsets;
    if (f_.mixed) {
      each_piece<true>(x, [&](int64_t i, V spacing, V piece) {
        store(index + i, 2 * (whole(piece) + load<Indices<T>>(offsets + i)));
        body(i, spacing, piece);
      });
    } else {
      const int32_t offset = offsets[0];
      each_piece<false>(x, [&](int64_t i, V spacing, V piece) {
        store(index + i, 2 * (whole(piece) + offset));
        body(i, spacing, piece);
      });
    }
  }

  // Vectors work out each element's bin and its two terms, and call also(i, piece). No instruction
  // set adds to bins that may collide, so those adds go an element at a time, both terms in one.
  template <class Also>
  STRUCTOPS_INLINE void count_into(Histograms histograms, const T* x, const T* g, int32_t* index,
                                   Also also) const {
    T terms[2 * kLongestRun];
    each_index(x, index, [&](int64_t i, V spacing, V piece) {
      const V mass = load<V>(g + i), moment = moment_of(mass, load<V>(x + i), spacing, piece);
      store(terms + 2 * i, shuffle<in_turn<T, 0>>(mass, moment));
      store(terms + 2 * i + kW, shuffle<in_turn<T, 1>>(mass, moment));
      also(i, piece);
    });
    add_terms(histograms, index, terms);
  }

  // The spacing's gradient is the sum of g times the intercept, which is looked up beside the
  // slope.
  STRUCTOPS_INLINE bool by_ramps(const T* x, const T* g, T* d_x, Ramps* ramps) const {
    if constexpr (takes_ramps(0)) {
      V total{};
      const int last = padded_ - kW, taken = (padded_ - 1) / kW * kW;
      const Indices<T> places = whole(build<T>([](int lane) { return T(lane); })) + last;
      with_registers([&](const auto& slopes, const auto& intercepts) {
        each_piece<false>(x, [&](int64_t i, V, V piece) {
          const V mass = load<V>(g + i), term = mass * from_registers(intercepts, whole(piece));
          if (d_x) store(d_x + i, mass * from_registers(slopes, whole(piece)));
          total += i < last ? term : (places >= taken) & (places < count_) ? term : V{};
        });
      });
      Ramps& own = ramps[f_.offsets[0] / f_.pieces];
      return own.add(x, g, count_, f_.spacings[0], f_.pieces / 2, total);
    }
    return false;
  }

  STRUCTOPS_INLINE static Sums widened(const T* pair) {
#ifdef __AVX2__  // GCC converts two floats one at a time
    if constexpr (std::is_same_v<T, float>) return _mm_cvtps_pd(__m128(_mm_loadu_si64(pair)));
#endif
    return __builtin_convertvector(load<Vec<T, 2>>(pair), Sums);
  }

  __attribute__((noinline)) void add_terms(Histograms histograms, const int32_t* index,
                                           const T* terms) const {
    double* copies[Histograms::kCopies];
#pragma GCC unroll 4
    for (int copy = 0; copy < Histograms::kCopies; ++copy) {
      copies[copy] = &histograms.bins[copy * histograms.stride].mass;
    }
    const auto add = [&](int copy, int64_t i) {
      double* const bin = copies[copy] + index[i];
      store(bin, load<Sums>(bin) + widened(terms + 2 * i));
    };
    const int64_t count = count_;
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) add(j % Histograms::kCopies, i + j);
    }
    for (; i < count; ++i) add(0, i);
  }

  // Calls body(slopes, intercepts) with a plain run's table in registers, if it fits.
  template <class Body>
  STRUCTOPS_INLINE bool with_registers(Body body) const {
    if constexpr (kPermutes && std::is_same_v<T, float>) {
      if (f_.mixed || !holds_table(f_.pieces)) return false;
      if (f_.pieces <= kW) {
        in_registers<1>(body);
      } else if (f_.pieces <= 2 * kW) {
        in_registers<2>(body);
      } else {
        in_registers<4>(body);
      }
      return true;
    }
    return false;
  }

  // Reads past the channel's own lines, into lanes that no index picks. See `kTableMargin`.
  template <int R, class Body>
  STRUCTOPS_INLINE void in_registers(Body body) const {
    const Line<T>* const middle = f_.lines + f_.offsets[0];
    V slopes[R], intercepts[R];
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) {
      const auto half = [&](int h) { return load<V>(middle + (h < R ? h : h - 2 * R) * (kW / 2)); };
      slopes[r] = shuffle<every_other<0>>(half(2 * r), half(2 * r + 1));
      intercepts[r] = shuffle<every_other<1>>(half(2 * r), half(2 * r + 1));
    }
    body(slopes, intercepts);
  }

  // A flat outer piece stays flat at infinity, where slope times x is NaN.
  __attribute__((noinline)) void mend_infinities(const T* x, T* y) const {
    for (int i = 0; i < count_; ++i) {
      if (!std::isinf(x[i])) continue;
      const int at = f_.mixed ? i : 0, half = f_.pieces / 2;
      const Line<T> line =
          f_.lines[f_.offsets[at] + (x[i] / f_.spacings[at] < 0 ? -half : half - 1)];
      if (line.slope == 0) y[i] = line.intercept;
    }
  }

  const Functions<T> f_;
  const int count_, padded_;
};

// The lines before and after a table that must be readable.
constexpr int kTableMargin = 2 * kLanes<float>;

}  // namespace structops::piecewise
