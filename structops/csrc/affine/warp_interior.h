// The usual case of a warp on a CPU: float32 rows, two taps on each axis, and no padding in reach.
//
// A row's vectors are first placed, and then read. So the loads do not wait for the coordinates,
// and neither loop runs out of registers.
//
// Derived in nbs/affine/14_warp.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#pragma once

#include "affine/warp_sampler.h"

namespace structops::affine {

template <int D>
class Interior {
  using V = Vec<float>;
  static constexpr int kMost = 16, kW = kLanes<float>;

 public:
  explicit Interior(const Warp& warp) : warp_(warp) {}

  bool empty() const { return size_ == 0; }

  // Takes `count` pixels from column x on, which are `all_within`. Returns whether it is full.
  STRUCTOPS_INLINE bool place(int64_t x, int count, const V (&at)[D]) {
    Integers<float> offset = {};
    STRUCTOPS_UNROLL
    for (int a = 0; a < D; ++a) {
      const auto index = __builtin_convertvector(at[a], Integers<float>);
      fractions_[size_][a] = at[a] - __builtin_convertvector(index, V);
      offset += a ? index * int32_t(warp_.strides[a]) : index;
    }
    store(offsets_[size_], offset), columns_[size_] = x, counts_[size_] = count;
    return ++size_ == kMost;
  }

  // Writes what they read of one sample's `image` into a row of the output, and forgets them.
  __attribute__((noinline)) void interpolate(const float* image, float* row, uintptr_t ahead) {
    for (int64_t c = 0; c < warp_.channels; ++c, row += warp_.pixels()) {
      for (int i = 0; i < size_; ++i) {
        const V value = read(image + c * warp_.channel_stride, i, ahead).value;
        counts_[i] == kW ? store(row + columns_[i], value)
                         : store_first(row + columns_[i], value, counts_[i]);
      }
    }
    size_ = 0;
  }

  // Likewise calls take(column, pulls), with the gradient by the coordinates.
  template <class Take>
  STRUCTOPS_INLINE void pull(const float* image, const float* grad, uintptr_t ahead, Take take) {
    V pulls[kMost][D];
    if (size_) sum_pulls(image, grad, ahead, pulls);
    for (int i = 0; i < size_; ++i) take(columns_[i], pulls[i]);
    size_ = 0;
  }

 private:
  __attribute__((noinline)) void sum_pulls(const float* image, const float* grad, uintptr_t ahead,
                                           V (*pulls)[D]) {
    for (int64_t c = 0; c < warp_.channels; ++c, grad += warp_.pixels()) {
      for (int i = 0; i < size_; ++i) {
        const auto found = read(image + c * warp_.channel_stride, i, ahead);
        const V g = load_first(grad + columns_[i], counts_[i]);
        STRUCTOPS_UNROLL
        for (int a = 0; a < D; ++a) pulls[i][a] = (c ? pulls[i][a] : V{}) + g * found.slopes[a];
      }
    }
  }

  // Along the first A axes. Each pair of taps is at a fixed distance from the first.
  template <int A = D>
  STRUCTOPS_INLINE Reading<V, D> read(const float* pixels, int i, uintptr_t ahead) {
    Reading<V, D> low, high;
    if constexpr (A == D) {
      STRUCTOPS_UNROLL
      for (int k = 0; k < kW; k += 2) {
        const int64_t at = offsets_[i][k] + warp_.strides[D - 1];
        prefetch_beyond(pixels + at, ahead);
      }
    }
    if constexpr (A == 1) {
      asm volatile("" : "+m"(offsets_[i]));  // loading them again beats keeping so many addresses
      gather_pairs(reinterpret_cast<const char*>(pixels), offsets_[i], low.value, high.value);
    } else {
      low = read<A - 1>(pixels, i, ahead);
      high = read<A - 1>(pixels + warp_.strides[A - 1], i, ahead);
    }
    const auto mixed = [far = fractions_[i][A - 1]](V a, V b) {
      return V{} + (1 - far) * a +
             far * b;  // rounded as in `Taps`, for the same bits in any layout
    };
    STRUCTOPS_UNROLL
    for (int a = 0; a < A - 1; ++a) low.slopes[a] = mixed(low.slopes[a], high.slopes[a]);
    low.slopes[A - 1] = high.value - low.value, low.value = mixed(low.value, high.value);
    return low;
  }

  const Warp& warp_;
  int size_ = 0, counts_[kMost];
  int64_t columns_[kMost];
  alignas(V) int32_t offsets_[kMost][kW];
  V fractions_[kMost][D];
};

}  // namespace structops::affine
