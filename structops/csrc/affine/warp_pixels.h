// Fetching and storing vectors of pixels of any dtype, on a CPU. Lanes are as wide as T.
//
// A vector is put together from scalar loads. AMD's gather instruction takes several times as long,
// as does Intel's since its microcode was patched, and ARM has none.
//
// Explained in nbs/affine/30_kernels.ipynb.
#pragma once

#include "affine/warp_taps.h"
#include "common/cpu/half_precision.h"

namespace structops::affine {

template <class T>
using Integers = Vec<BitsOf<T>>;

// Reads the pixels at `count` vectors of offsets, as numbers N.
template <class N>
using Fetch = void (*)(const char* pixels, const Integers<N>* at, int count, Vec<N>* found);

// A vector in memory. Otherwise the compiler takes each lane out of a register, which is slower.
template <class N>
struct Lanes {
  N lane[kLanes<N>];

  STRUCTOPS_INLINE explicit Lanes(Vec<N> value) {
    store(lane, value);
    asm("" : "+m"(lane));
  }
};

template <class N, class S, int Step, class Word, size_t... Lane>
STRUCTOPS_INLINE Vec<N> gather(const char* pixels, const Word* at, std::index_sequence<Lane...>) {
  return Vec<N>{N(load<S>(pixels + int64_t{at[Lane]} * Step))...};
}

template <class N, class S, int Step = sizeof(S), class Word>
STRUCTOPS_INLINE Vec<N> gather(const char* pixels, const Word* at) {
  return gather<N, S, Step>(pixels, at, std::make_index_sequence<kLanes<N>>{});
}

template <class N, class S>
void fetch(const char* pixels, const Integers<N>* at, int count, Vec<N>* found) {
  for (int i = 0; i < count; ++i) {
    const Lanes<BitsOf<N>> own(at[i]);
    if constexpr (std::is_class_v<S>) {
      found[i] =
          S::widen(__builtin_convertvector(gather<int32_t, uint16_t>(pixels, own.lane), Halves));
    } else if constexpr (std::is_integral_v<S>) {
      found[i] = __builtin_convertvector(gather<BitsOf<N>, S>(pixels, own.lane), Vec<N>);
    } else {
      found[i] = gather<N, S>(pixels, own.lane);
    }
  }
}

STRUCTOPS_INLINE void gather_pairs(const char* pixels, const int32_t* at, Vec<float>& left,
                                   Vec<float>& right) {
  const auto a = Vec<float>(gather<double, double, 4>(pixels, at));
  const auto b = Vec<float>(gather<double, double, 4>(pixels, at + kLanes<double>));
  left = shuffle<every_other<0>>(a, b), right = shuffle<every_other<1>>(a, b);
}

// `fetch` for float32 rows of two or more. Two taps along x are then side by side, or the same,
// and one load gets both.
inline void fetch_pairs(const char* pixels, const Integers<float>* at, int count,
                        Vec<float>* found) {
  for (int i = 0; i < count; i += 2) {
    const Integers<float> start = larger(larger(at[i], at[i + 1]) - 1, Integers<float>{});
    const Lanes<int32_t> own(start);
    Vec<float> left, right;
    gather_pairs(pixels, own.lane, left, right);
    found[i] = at[i] == start ? left : right, found[i + 1] = at[i + 1] == start ? left : right;
  }
}

// With an integer N, a floating-point pixel gives its bits. With double, none is in half precision.
template <class N>
Fetch<N> fetch_for(const Warp& warp) {
  const auto [kind, bytes] = warp.pixel;
  if constexpr (std::is_same_v<N, float>) {
    if (bytes == 4) return warp.strides[0] == 1 ? fetch_pairs : fetch<N, float>;
    if (!warp.pixel.is_integer())
      return kind == Pixel::kFloat ? fetch<N, Float16> : fetch<N, BFloat16>;
  } else {
    if constexpr (std::is_same_v<N, double>) {
      if (kind == Pixel::kFloat) return bytes == 4 ? fetch<N, float> : fetch<N, double>;
    }
    if (bytes >= 4) return bytes == 4 ? fetch<N, int32_t> : fetch<N, int64_t>;
  }
  if (kind == Pixel::kSigned) return bytes == 1 ? fetch<N, int8_t> : fetch<N, int16_t>;
  return bytes == 1 ? fetch<N, uint8_t> : fetch<N, uint16_t>;
}

// The first `count` lanes.
template <class V>
STRUCTOPS_INLINE void store_lanes(void* to, V value, int count) {
  if (count * sizeof(value[0]) == sizeof(V)) return store(to, value);
  const V copy = value;  // so that the usual case keeps it in a register
  std::memcpy(to, &copy, count * sizeof(value[0]));
}

template <class I>
STRUCTOPS_INLINE void store_integers(char* to, int bytes, I value, int count) {
  constexpr int kCount = kLanes<ScalarOf<I>>;
  if (bytes == 8) return store_lanes(to, value, count);
  // By halves, which the compiler has instructions for.
  const auto words = __builtin_convertvector(value, Vec<int32_t, kCount>);
  if (bytes == 4) return store_lanes(to, words, count);
  const auto shorts = __builtin_convertvector(words, Vec<int16_t, kCount>);
  if (bytes == 2) return store_lanes(to, shorts, count);
  store_lanes(to, __builtin_convertvector(shorts, Vec<int8_t, kCount>), count);
}

template <class T>
STRUCTOPS_INLINE void store_values(char* to, Pixel pixel, Vec<T> value, int count) {
  if (pixel.is_integer()) {
    store_integers(to, pixel.bytes,
                   __builtin_convertvector(saturated<T>(value, pixel), Integers<T>), count);
  } else if (pixel.bytes == sizeof(T)) {
    count == kLanes<T> ? store(to, value) : store_first(reinterpret_cast<T*>(to), value, count);
  } else if constexpr (sizeof(T) == 4) {
    store_lanes(to, pixel.kind == Pixel::kBFloat ? BFloat16::narrow(value) : Float16::narrow(value),
                count);
  } else {
    store_lanes(to, __builtin_convertvector(value, Vec<float, kLanes<T>>), count);
  }
}

}  // namespace structops::affine
