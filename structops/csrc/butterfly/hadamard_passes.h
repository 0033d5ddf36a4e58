// The Walsh-Hadamard transform of numbers in a CPU's cache.
//
// The data is one flat array, so short rows share vectors with no special case. A pass holds up to
// 8 or 16 vectors in registers, and serves 3 or 4 bits of the index. The first also serves the bits
// that count lanes, by shuffles. Long rows are finished piece by piece, each while it is in cache.
//
// Derived in nbs/butterfly/14_hadamard.ipynb.
#pragma once

#include "butterfly/kernels.h"
#include "common/cpu/vec_ops.h"

namespace structops::butterfly {

constexpr int kPassBits = kMasks ? 4 : 3, kCachedBits = 12;

template <int Bit>
constexpr int partner(int lane) {
  return lane ^ 1 << Bit;
}

template <class T>
class WalshHadamard {
 public:
  // Over bits [low, high) of the index.
  WalshHadamard(int low, int high, T scale) : low_(low), high_(high), scale_(scale) {
    for (int bit = 0; bit < kLaneBits; ++bit) {
      for (int lane = 0; lane < kLanes<T>; ++lane) signs_[bit][lane] = lane >> bit & 1 ? -1 : 1;
    }
  }

  // `count` numbers, in whole rows and whole vectors. `to` may be `from`.
  void operator()(const T* from, T* to, int64_t count) const {
    below(std::max(high_, kLaneBits), from, to, count);
  }

 private:
  static constexpr int kLaneBits = ceil_log2(kLanes<T>);

  // A first pass loads the input, and serves all the lanes' bits or only some.
  enum Kind { kAllLanes, kSomeLanes, kLater };

  // Serves all the bits below `end`.
  void below(int end, const T* from, T* to, int64_t count) const {
    if (end <= kLaneBits + kPassBits) {
      const bool all = low_ == 0 && high_ >= kLaneBits;
      return all ? pass<kAllLanes>(end - kLaneBits, kLaneBits, from, to, count)
                 : pass<kSomeLanes>(end - kLaneBits, kLaneBits, from, to, count);
    }
    const int left = end - kLaneBits, bits = left / ceil_div(left, kPassBits), first = end - bits;
    const int64_t piece = first < kCachedBits ? count : int64_t{1} << first;
    for (int64_t i = 0; i < count; i += piece) below(first, from + i, to + i, piece);
    pass<kLater>(bits, first, to, to, count);
  }

  template <Kind K, int Bit = 0>
  STRUCTOPS_INLINE Vec<T> across_lanes(Vec<T> x) const {
    if constexpr (Bit < kLaneBits - (K == kAllLanes)) {
      if (K == kAllLanes || (low_ <= Bit && Bit < high_)) {
        x = shuffle<partner<Bit>>(x, x) + signs_[Bit] * x;
      }
      return across_lanes<K, Bit + 1>(x);
    }
    return x;
  }

  template <Kind K>
  STRUCTOPS_INLINE Vec<T> read(const T* from) const {
    if constexpr (K == kLater) return load<Vec<T>>(from);
    if constexpr (K == kSomeLanes) return across_lanes<K>(scale_ * load<Vec<T>>(from));
    // Shuffles between a vector's halves are slow, so that step is done as they are loaded.
    constexpr int kHalf = kLanes<T> / 2;
    const Vec<T> low = load_repeated<kHalf>(from), high = load_repeated<kHalf>(from + kHalf);
    return across_lanes<K>(scale_ * low + signs_[kLaneBits - 1] * scale_ * high);
  }

  // Serves `bits` bits, from `first` on.
  template <Kind K, int Bits = kPassBits>
  void pass(int bits, int first, const T* from, T* to, int64_t count) const {
    if constexpr (Bits > (K == kLater ? 1 : 0)) {
      if (bits < Bits) return pass<K, Bits - 1>(bits, first, from, to, count);
    }
    constexpr int kHeld = 1 << Bits;
    const int64_t stride = K == kLater ? int64_t{1} << first : kLanes<T>;
    const WalshHadamard own = *this;  // which no store can change, so it stays in registers
    const T minus = signs_[0][1];  // a difference as a multiply-add leaves the adders to the sums
    for (int64_t group = 0; group < count; group += kHeld * stride) {
      for (int64_t i = group; i < group + stride; i += kLanes<T>) {
        Vec<T> x[kHeld];
#pragma GCC unroll 16
        for (int k = 0; k < kHeld; ++k)
          x[k] = own.read<K>((K == kLater ? to : from) + i + k * stride);
#pragma GCC unroll 4
        for (int apart = 1; apart < kHeld; apart *= 2) {
#pragma GCC unroll 16
          for (int k = 0; k < kHeld; ++k) {
            if (k & apart) continue;
            const Vec<T> top = x[k], bottom = x[k | apart];
            x[k] = top + bottom, x[k | apart] = K == kLater ? top + minus * bottom : top - bottom;
          }
        }
#pragma GCC unroll 16
        for (int k = 0; k < kHeld; ++k) store(to + i + k * stride, x[k]);
      }
    }
  }

  int low_, high_;
  T scale_;
  Vec<T> signs_[kLaneBits];
};

}  // namespace structops::butterfly
