// The slopes' gradient over a run of one channel, with no histogram.
//
// A slope's gradient is the sum of g times the length of its piece that lies between 0 and x. That
// length is a difference of two minima, and serves the piece and its mirror image.
//
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

#include "common/cpu/vec_ops.h"
#include "piecewise/pieces.h"

namespace structops::piecewise {

// One channel's sums, for up to kMostPieces.
struct Ramps {
  using V = Vec<float>;
  using Bits = Vec<int32_t>;
  static constexpr int kW = kLanes<float>, kMostPieces = 2 * kW;
  double sides[kMostPieces];  // from zero outwards: a piece on the right, and then its mirror image
  double d_log_spacing;

  // Adds a run, unless a sum is not finite: 0 times NaN would reach pieces that it must not.
  // A lane sums a run's few terms in float32.
  __attribute__((noinline)) bool add(const float* x, const float* g, int count, float spacing,
                                     int half, Vec<float> by_spacing) {
    const Vec<float> inner = group(x, g, count, spacing, 0, half);
    const Vec<float> outer = half > kW / 2 ? group(x, g, count, spacing, kW / 2, half) : V{};
    const Vec<float> all = 0 * (inner + outer + by_spacing);
    if (any_lane(all != all)) return false;
    using Wide = Vec<double, kW>;
    store(sides, load<Wide>(sides) + __builtin_convertvector(inner, Wide));
    if (half > kW / 2)
      store(sides + kW, load<Wide>(sides + kW) + __builtin_convertvector(outer, Wide));
    d_log_spacing += lane_sum(by_spacing);
    return true;
  }

  // To a bin's moment, which is its own slope's gradient and no other's.
  void move_to(Bin<double>* bins, int half) const {
    for (int k = 0; k < half; ++k) {
      bins[half + k].moment += sides[2 * k], bins[half - 1 - k].moment -= sides[2 * k + 1];
    }
  }

  // Adds to the sums of kW / 2 pieces on each side, from `first` on, over what each(take) passes to
  // take(x, g). Sizes are compared as integers, for which a processor has more units, and among
  // which NaN is the largest.
  template <class Each>
  STRUCTOPS_INLINE static void accumulate(V spacing, int first, int half, V* result, Each each) {
    Bits knots[kW / 2 + 1];
#pragma GCC unroll 9
    for (int k = 0; k <= kW / 2; ++k) {
      knots[k] = first + k < half ? Bits(spacing * float(first + k)) : Bits{} + INT32_MAX;
    }
    V sums[kW];
#pragma GCC unroll 16
    for (int k = 0; k < kW; ++k) sums[k] = result[k];
    each([&](V value, V mass) __attribute__((always_inline)) {
      const Bits size = Bits(magnitude(value)), negative = Bits(value) >> 31;
      const V right = V(Bits(mass) & ~negative), left = V(Bits(mass) & negative);
      V start = V(size < knots[0] ? size : knots[0]);
#pragma GCC unroll 8
      for (int k = 0; k < kW / 2; ++k) {
        const V end = V(size < knots[k + 1] ? size : knots[k + 1]), length = end - start;
        sums[2 * k] += right * length, sums[2 * k + 1] += left * length;
        start = end;
      }
    });
#pragma GCC unroll 16
    for (int k = 0; k < kW; ++k) result[k] = sums[k];
  }

 private:
  STRUCTOPS_INLINE static V group(const float* x, const float* g, int count, float spacing,
                                  int first, int half) {
    V sums[kW] = {};
    accumulate(V{} + spacing, first, half, sums, [&](auto take) __attribute__((always_inline)) {
      int i = 0;
      for (; i + kW <= count; i += kW) take(load<V>(x + i), load<V>(g + i));
      if (i < count) take(load_first(x + i, count - i), load_first(g + i, count - i));
    });
    return lane_sums(sums);
  }
};

}  // namespace structops::piecewise
