// The pixels that a coordinate reads along one axis, and their weights. V is a number on a GPU, and
// a vector of T on a CPU, so choices between lanes are made with `?:`.
// Derived in nbs/affine/14_warp.ipynb.
#pragma once

#include "affine/warp.h"
#include "common/scalar_math.h"
#ifdef STRUCTOPS_CUDA
#define STRUCTOPS_TAP STRUCTOPS_DEVICE
#else
#include "common/cpu/vec_ops.h"
#define STRUCTOPS_TAP STRUCTOPS_INLINE
#endif

namespace structops::affine {

// To the nearest integer, and to the even one on a tie.
template <class T, class V>
STRUCTOPS_TAP V rounded(V x) {
  constexpr T kWhole = 1 / kEpsilon<T>;  // from here on there are no fractions
  const V shift = x < 0 ? V{} - kWhole : V{} + kWhole;
  return magnitude(x) < kWhole ? x + shift - shift : x;
}

template <class T, class V>
STRUCTOPS_TAP V floored(V x) {
  const V near = rounded<T>(x);
  return near > x ? near - 1 : near;
}

// Where a coordinate chooses between pixels, a tie must not depend on how it was rounded.
template <class V>
STRUCTOPS_TAP V snapped(V x) {
  return magnitude(x) < 0x1p30 ? rounded<double>(x * 0x1p30) * 0x1p-30 : x;
}

// NaN stays NaN.
template <class T, class V>
STRUCTOPS_TAP V clamped(V x, T low, T high) {
  const V above = x < low ? V{} + low : x;
  return above > high ? V{} + high : above;
}

// What an integer pixel holds of a value.
template <class T, class V>
STRUCTOPS_TAP V saturated(V x, Pixel pixel) {
  return x == x ? clamped(rounded<T>(x), T(pixel.least()), T(pixel.most())) : V{};
}

template <class V>
struct Tap {
  V index;  // the nearest that is inside, and 0 for NaN, so that it is always safe to convert
  V weight, slope;
  decltype(V{} < V{}) inside;
};

// An axis of `size` pixels, read at K taps.
template <class T, int K, class V>
class Stencil {
 public:
  STRUCTOPS_TAP Stencil(V x, int64_t size, Padding padding, bool align_corners)
      : last_(size - 1), margin_(align_corners ? 0 : 0.5), padding_(padding), direction_(V{} + 1) {
    if (padding == kReflection) x = reflected(x, direction_);
    if (padding == kZeros || K == 4) {
      x = clamped(x, T(-3), last_ + 3);  // beyond that nothing changes
    } else {
      direction_ = (x > 0) & (x < last_) ? direction_ : V{};
      x = clamped(x, T(0), last_);
    }
    first_ = K == 1 ? rounded<T>(x) : floored<T>(x);
    fraction_ = x - first_;
  }

  STRUCTOPS_TAP Tap<V> operator[](int k) const {
    V index = first_ + T(k - (K == 4)), weight = 1 + 0 * fraction_, slope = {};
    if (K == 2) weight = k ? fraction_ : 1 - fraction_, slope = k ? direction_ : -direction_;
    if (K == 4) {
      // Keys' kernel is symmetric, so the last two taps are the first two of 1 - t.
      const V t = k < 2 ? fraction_ : 1 - fraction_, rest = 1 - t;
      const bool outer = k == 0 || k == 3;
      weight = outer ? T(-0.75) * t * rest * rest : rest * (1 + t - T(1.25) * t * t);
      slope = outer ? T(-0.75) * rest * (1 - 3 * t) : t * (T(3.75) * t - T(4.5));
      slope *= k < 2 ? direction_ : -direction_;
      V unused = {};
      if (padding_ == kReflection) index = reflected(index, unused);
      if (padding_ != kZeros) index = clamped(index, T(0), last_);
    }
    const V above = larger(index, V{}), safe = above < last_ ? above : V{} + last_;
    return {safe, weight, slope, safe == index};
  }

 private:
  // Into [-margin, last + margin]. `direction` changes sign with each reflection.
  STRUCTOPS_TAP V reflected(V x, V& direction) const {
    const T span = last_ + 2 * margin_;
    if (span == 0) return direction = V{}, 0 * x;
    const V from = x + margin_, turns = rounded<T>(from / (2 * span)),
            rest = from - turns * (2 * span);
    direction = rest < 0 ? -direction : direction;
    return magnitude(rest) - margin_;
  }

  T last_, margin_;
  Padding padding_;
  V direction_, first_, fraction_;
};

// Of `Count` labels, the one whose weights sum to most, or the lowest of several such.
template <int Count, class I, class V>
STRUCTOPS_TAP I heaviest(const I (&labels)[Count], const V (&weights)[Count]) {
  I best = {};  // which stands if the weights are NaN
  V most = {};
  STRUCTOPS_UNROLL
  for (int i = 0; i < Count; ++i) {
    V sum = {};
    STRUCTOPS_UNROLL
    for (int j = 0; j < Count; ++j) sum += labels[j] == labels[i] ? weights[j] : V{};
    const auto wins = (sum > most) | ((sum == most) & (labels[i] < best));
    best = wins ? labels[i] : best, most = wins ? sum : most;
  }
  return best;
}

}  // namespace structops::affine
