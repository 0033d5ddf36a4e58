// Walking the output's rows on a CPU, a vector of pixels at a time. Their coordinates and taps stay
// in registers, and serve every channel.
// Derived in nbs/affine/14_warp.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#pragma once

#include "affine/warp_pixels.h"

namespace structops::affine {

// Rows of all the samples, one after another.
inline int64_t rows_of(const Warp& warp) { return warp.count * warp.out[1] * warp.out[2]; }

inline Threads workers_for(const Warp& warp, Threads on) {
  const double taps = warp.mode == kNearest   ? 2
                      : warp.mode == kBicubic ? 1 << 2 * warp.axes
                                              : 1 << warp.axes;
  on = on.for_work(taps / 2 * warp.channels * rows_of(warp) * warp.out[0]);
  on.count = std::min<int64_t>(on.count, rows_of(warp));
  return on;
}

// A row of the output, and the line in the input that it reads. Rows that would fill at most half a
// vector are folded: several make one line, as they lie side by side in the output.
//
// A volume is walked in bands of a few rows, each through all the planes. What one plane's rows
// read is then still in the cache for the next.
template <class T, int D>
class Line {
 public:
  using V = Vec<T>;

  // Rows are numbered in the order of that walk.
  Line(const Warp& warp, int64_t row) : warp_(warp) {
    const int64_t height = warp.out[1], depth = warp.out[2], width = warp.out[0];
    sample = row / height / depth, row %= height * depth;
    enter_band(D == 2 ? 0 : row / (kBand * depth) * kBand);
    row -= band_ * depth;
    at_[1] = band_ + row % (band_end_ - band_), at_[2] = row / (band_end_ - band_);
    fold_ = std::max<int64_t>(1, kLanes<T> / width);
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      lanes[lane] = lane;
      columns_[lane] = fold_ > 1 ? lane % width : lane;
      folded_rows[lane] = fold_ > 1 ? std::min(lane / width, fold_ - 1) : 0;
    }
    for (int a = 0; a < D; ++a) last_[a] = warp.in[a] - 1;
    read_theta();
  }

  int64_t sample, rows, pixels;
  V lanes, folded_rows;  // each lane's number, and how many rows past the first it is

  uintptr_t ahead() const { return ahead_; }  // in bytes, as in `prefetch`

  int64_t first_pixel() const { return (at_[2] * warp_.out[1] + at_[1]) * warp_.out[0]; }

  // An index of the output, less the middle one.
  double centred(int b) const { return at_[b] - 0.5 * (warp_.out[b] - 1); }

  // Takes as many rows as it can, of the next `most`.
  STRUCTOPS_INLINE void start(int64_t most) {
    rows = std::min({fold_, most, band_end_ - at_[1]}), pixels = rows * warp_.out[0];
    using Wide = Vec<double, kLanes<T>>;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) {
      double origin = matrix_[a][D] + 0.5 * (warp_.in[a] - 1);
      if (D == 3) origin += matrix_[a][2] * centred(2);
      if (fold_ == 1) {
        origin_[a] = V{} + T(origin + matrix_[a][1] * centred(1));
      } else {
        const Wide y = centred(1) + __builtin_convertvector(folded_rows, Wide);
        origin_[a] = __builtin_convertvector(origin + matrix_[a][1] * y, V);
      }
    }
    const int64_t* const strides = warp_.displacement_strides;
    moved_ = sample * warp_.displacement_sample_stride + at_[1] * strides[1] + at_[2] * strides[2];
  }

  // Past those rows. There must be more.
  void advance() {
    if ((at_[1] += rows) < band_end_) return;
    if (at_[1] = band_; ++at_[2] < warp_.out[2]) return;
    at_[2] = 0, enter_band(band_end_ < warp_.out[1] ? band_end_ : 0);
    if (band_ == 0) ++sample, read_theta();
  }

  STRUCTOPS_INLINE V centred_columns(int64_t x) const {
    return columns_ + T(x - 0.5 * (warp_.out[0] - 1));
  }

  // Coordinate a of `count` pixels from column x on.
  STRUCTOPS_INLINE V coordinate(int a, int64_t x, int count) const {
    const V affine = origin_[a] + step_[a] * centred_columns(x);
    if (!warp_.displacement) return affine;
    const int64_t stride = warp_.displacement_strides[0];
    const int64_t first = moved_ + x * stride + a * warp_.displacement_component_stride;
    const V moved = warp_.displacement_in_double ? strided<double>(first, stride, count)
                                                 : strided<float>(first, stride, count);
    return affine + T(warp_.unit(a)) * moved;
  }

  STRUCTOPS_INLINE void coordinates(int64_t x, int count, V (&found)[D]) const {
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) found[a] = coordinate(a, x, count);
  }

  // Whether all lanes lie between the outer pixels, where padding plays no part.
  STRUCTOPS_INLINE bool all_within(const V (&at)[D]) const {
    Integers<T> outside = {};
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) {  // as integers, a NaN or a negative number is above any size
      using Bits = Vec<std::make_unsigned_t<BitsOf<T>>>;
      outside |= Bits(at[a]) >= Bits(V{} + last_[a]);
    }
    return !any_lane(outside);
  }

  // Whether all lanes are beyond the reach of two taps, where zeros pad the image.
  STRUCTOPS_INLINE bool all_in_zeros(const V (&at)[D]) const {
    Integers<T> outside = {}, numbers = outside - 1;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) {
      outside |= (at[a] < -1) | (at[a] > last_[a] + 1), numbers &= at[a] == at[a];
    }
    return warp_.padding == kZeros && !any_lane(~(outside & numbers));
  }

  // A turned row runs across the input's, which no hardware prefetcher follows. So this asks for
  // what a few of these taps will read some rows or planes later.
  template <int Count>
  STRUCTOPS_INLINE void prefetch(const char* pixels, const Integers<T> (&offsets)[Count]) const {
    STRUCTOPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uintptr_t at = offsets[Count - 1][i * kLanes<T> / 4];
      prefetch_beyond(pixels, ahead_ + at * warp_.pixel.bytes);
    }
  }

 private:
  static constexpr int64_t kBand = 32;
  static constexpr double kAhead = D == 2 ? 8 : 2;  // rows, or planes

  void enter_band(int64_t first) {
    at_[1] = band_ = first;
    band_end_ = D == 2 ? warp_.out[1] : std::min(first + kBand, warp_.out[1]);
  }

  void read_theta() {
    ahead_ = 0;
    const double* const theta = warp_.theta + sample * D * (D + 1);
    for (int a = 0; a < D; ++a) {
      for (int b = 0; b <= D; ++b) matrix_[a][b] = warp_.in_pixels(theta[a * (D + 1) + b], a, b);
      step_[a] = matrix_[a][0];
      const double later = kAhead * matrix_[a][D - 1];
      if (std::fabs(later) < 1e6)
        ahead_ += uintptr_t(std::llround(later)) * warp_.strides[a] * warp_.pixel.bytes;
    }
  }

  template <class S, size_t... Lane>
  STRUCTOPS_INLINE static V every(const S* from, int64_t stride, std::index_sequence<Lane...>) {
    return V{T(from[int64_t{Lane} * stride])...};
  }

  template <class S>
  __attribute__((noinline)) V strided(int64_t first, int64_t stride, int count) const {
    const S* const from = static_cast<const S*>(warp_.displacement) + first;
    if (count == kLanes<T> && fold_ == 1) {
      if (stride == 1) return __builtin_convertvector(load<Vec<S, kLanes<T>>>(from), V);
      return every(from, stride, std::make_index_sequence<kLanes<T>>{});
    }
    V result = {};
    for (int lane = 0; lane < count; ++lane) {
      const int64_t row = folded_rows[lane], column = columns_[lane];
      result[lane] = from[column * stride + row * warp_.displacement_strides[1]];
    }
    return result;
  }

  const Warp& warp_;
  int64_t at_[3], band_, band_end_, fold_, moved_;
  uintptr_t ahead_;
  double matrix_[D][D + 1];
  V columns_, origin_[D];
  T step_[D], last_[D];
};

// A value, and its slopes along the axes.
template <class V, int D>
struct Reading {
  V value = {}, slopes[D] = {};
};

// The K^D taps of a vector of pixels. A tap's number has a digit for each axis, and x's is the
// last.
template <class T, int D, int K>
struct Taps {
  using V = Vec<T>;
  using I = Integers<T>;
  static constexpr int kCount = D == 2 ? K * K : K * K * K;

  I index[D][K], inside[D][K];
  V weight[D][K], slope[D][K];

  // Two taps on each axis, of coordinates that are `all_within` the image.
  STRUCTOPS_INLINE explicit Taps(const V (&coordinates)[D]) {
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) {
      index[a][0] = __builtin_convertvector(coordinates[a], I), index[a][1] = index[a][0] + 1;
      weight[a][1] = coordinates[a] - __builtin_convertvector(index[a][0], V),
      weight[a][0] = 1 - weight[a][1];
      inside[a][0] = inside[a][1] = I{} - 1, slope[a][0] = V{} - 1, slope[a][1] = V{} + 1;
    }
  }

  STRUCTOPS_INLINE Taps(const Warp& warp, V (&coordinates)[D]) {
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) {
      if constexpr (sizeof(T) == 8 && K < 4) {
        if (warp.chooses()) coordinates[a] = snapped(coordinates[a]);
      }
      const Stencil<T, K, V> stencil(coordinates[a], warp.in[a], warp.padding, warp.align_corners);
      STRUCTOPS_UNROLL
      for (int k = 0; k < K; ++k) {
        const Tap<V> tap = stencil[k];
        index[a][k] = __builtin_convertvector(tap.index, I);
        inside[a][k] = tap.inside, weight[a][k] = tap.weight, slope[a][k] = tap.slope;
      }
    }
  }

  // Writes every tap's offset in an image with these strides.
  template <int A = D>
  STRUCTOPS_INLINE void locate(const int64_t* strides, I* offsets, I from = I{}) const {
    if constexpr (A == 0) {
      *offsets = from;
    } else {
#pragma GCC unroll 2
      for (int k = 0; k < K; ++k) {
        locate<A - 1>(strides, offsets + k * span(A - 1),
                      from + index[A - 1][k] * BitsOf<T>(strides[A - 1]));
      }
    }
  }

  // Interpolates the taps' values along the first A axes. What is outside counts as zero.
  template <int A = D>
  STRUCTOPS_INLINE Reading<V, D> interpolate(const V* values, I all = I{} - 1) const {
    Reading<V, D> sum;
    if constexpr (A == 0) {
      sum.value = V(I(*values) & all);
    } else {
#pragma GCC unroll 2
      for (int k = 0; k < K; ++k) {
        const auto part = interpolate<A - 1>(values + k * span(A - 1), all & inside[A - 1][k]);
        sum.value += weight[A - 1][k] * part.value;
        sum.slopes[A - 1] += slope[A - 1][k] * part.value;
        STRUCTOPS_UNROLL
        for (int a = 0; a < A - 1; ++a) sum.slopes[a] += weight[A - 1][k] * part.slopes[a];
      }
    }
    return sum;
  }

  struct Corner {
    I inside = I{} - 1;
    V weight = V{} + 1;
  };

  STRUCTOPS_INLINE Corner corner(unsigned number) const {
    Corner found;
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a, number /= K) {
      found.inside &= inside[a][number % K], found.weight *= weight[a][number % K];
    }
    return found;
  }

 private:
  static constexpr int span(int axes) { return axes == 0 ? 1 : axes == 1 ? K : K * K; }
};

// Calls visit(line) for the rows in [begin, end), which is not empty.
template <class T, int D, class Visit>
STRUCTOPS_INLINE void each_row(const Warp& warp, int64_t begin, int64_t end, Visit visit) {
  for (Line<T, D> line(warp, begin);; line.advance()) {
    line.start(end - begin);
    visit(line);
    if ((begin += line.rows) == end) return;
  }
}

}  // namespace structops::affine
