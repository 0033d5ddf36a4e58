// Operations on vectors: those of scalar_math.h, sums across lanes, and masked or broadcast loads.
#pragma once

#include "common/cpu/vec.h"
#include "common/scalar_math.h"

// The instruction set whose registers are as wide as our vectors, if there is one.
#if defined(__AVX512DQ__) && STRUCTOPS_VECTOR_BYTES == 64
#include <immintrin.h>
#define STRUCTOPS_SQRT(suffix, neon, x) _mm512_maskz_sqrt_##suffix(-1, x)  // GCC warns of the other
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
#include <immintrin.h>
#define STRUCTOPS_SQRT(suffix, neon, x) _mm256_sqrt_##suffix(x)
#elif defined(__SSE2__) && STRUCTOPS_VECTOR_BYTES == 16
#include <emmintrin.h>
#define STRUCTOPS_SQRT(suffix, neon, x) _mm_sqrt_##suffix(x)
#elif defined(__aarch64__) && STRUCTOPS_VECTOR_BYTES == 16
#include <arm_neon.h>
#define STRUCTOPS_SQRT(suffix, neon, x) vsqrtq_##neon(x)
#endif

namespace structops {

template <class V>
using ScalarOf = std::decay_t<decltype(std::declval<V>()[0])>;

template <class V, class T = ScalarOf<V>>
STRUCTOPS_INLINE V binade(V x) {
  return V(Vec<BitsOf<T>>(x) & kExponentBits<T>);
}

template <class V, class T = ScalarOf<V>>
STRUCTOPS_INLINE V rough_quotient(V a, V b) {
  using Bits = Vec<BitsOf<T>>;
  return V(Bits(a) + (Bits(V{} + 1) - Bits(b)));
}

template <class V, class T = ScalarOf<V>>
STRUCTOPS_INLINE V magnitude(V x) {
  return V(Vec<BitsOf<T>>(x) & std::numeric_limits<BitsOf<T>>::max());
}

template <class V, class F, class T = ScalarOf<V>>
STRUCTOPS_INLINE V by_lane(V x, F f) {
  for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = f(x[lane]);
  return x;
}

template <class V, class T = ScalarOf<V>>
STRUCTOPS_INLINE V root(V x) {
#ifdef STRUCTOPS_SQRT
  if constexpr (sizeof(T) == 4) {
    return STRUCTOPS_SQRT(ps, f32, x);
  } else {
    return STRUCTOPS_SQRT(pd, f64, x);
  }
#else
  return by_lane(x, [](T value) { return std::sqrt(value); });
#endif
}

// Adds the halves of a vector until one number is left.
template <class V, class T = ScalarOf<V>>
STRUCTOPS_INLINE T lane_sum(V x) {
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return x[0] + x[1];
  } else {
    using Half = Vec<T, sizeof(V) / sizeof(T) / 2>;
    return lane_sum(load<Half>(&x) + load<Half>(reinterpret_cast<char*>(&x) + sizeof(Half)));
  }
}

template <class V, class T = ScalarOf<V>>
STRUCTOPS_INLINE T lane_max(V x) {
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return larger<T>(x[0], x[1]);
  } else {
    using Half = Vec<T, sizeof(V) / sizeof(T) / 2>;
    return lane_max(larger(load<Half>(&x), load<Half>(reinterpret_cast<char*>(&x) + sizeof(Half))));
  }
}

template <int Part>
constexpr int every_other(int lane) {
  return 2 * lane + Part;
}

// The lanes of two vectors by turns: the first half of them, or the second.
template <class T, int Half>
constexpr int in_turn(int lane) {
  return Half * kLanes<T> / 2 + lane / 2 + lane % 2 * kLanes<T>;
}

// Lane k of the result is the sum of the lanes of x[k]. There are as many vectors as lanes.
template <class V, int Count>
STRUCTOPS_INLINE V lane_sums(const V (&x)[Count]) {
  if constexpr (Count == 1) {
    return x[0];
  } else {
    V pairs[Count / 2];
#pragma GCC unroll 8
    for (int k = 0; k < Count / 2; ++k) {
      pairs[k] = shuffle<every_other<0>>(x[2 * k], x[2 * k + 1]) +
                 shuffle<every_other<1>>(x[2 * k], x[2 * k + 1]);
    }
    return lane_sums(pairs);
  }
}

// The address need not be that of any object.
template <int Locality = 3>
STRUCTOPS_INLINE void prefetch_beyond(const void* from, uintptr_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + bytes), 0, Locality);
}

// The first `count` lanes from memory, and zeros in the rest, whose memory is not touched.
template <class T>
STRUCTOPS_INLINE Vec<T> load_first(const T* from, int count) {
  const int words = count * sizeof(T) / 4;
#if defined(__AVX512DQ__) && STRUCTOPS_VECTOR_BYTES == 64
  return Vec<T>(_mm512_maskz_loadu_epi32((1 << words) - 1, from));
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
  const auto mask = __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < words);
  return Vec<T>(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), mask));
#else
  Vec<T> value = {};
  std::memcpy(&value, from, 4 * words);
  return value;
#endif
}

template <class T>
STRUCTOPS_INLINE void store_first(T* to, Vec<T> value, int count) {
  const int words = count * sizeof(T) / 4;
#if defined(__AVX512DQ__) && STRUCTOPS_VECTOR_BYTES == 64
  _mm512_mask_storeu_epi32(to, (1 << words) - 1, __m512i(value));
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
  // AMD's masked store takes longer than all of these.
  char* at = reinterpret_cast<char*>(to);
  if (words & 8) return store(at, value);
  __m128i rest = _mm256_castsi256_si128(__m256i(value));
  if (words & 4) store(at, rest), at += 16, rest = _mm256_extracti128_si256(__m256i(value), 1);
  if (words & 2) store(at, rest[0]), at += 8, rest = _mm_unpackhi_epi64(rest, rest);
  if (words & 1) store(at, _mm_cvtsi128_si32(rest));
#else
  std::memcpy(to, &value, 4 * words);
#endif
}

template <class T, size_t... Lane>
STRUCTOPS_INLINE Vec<T> splat(T value, std::index_sequence<Lane...>) {
  return Vec<T>{(void(Lane), value)...};
}

// `Count` numbers from memory, again and again across a vector. It is one load wherever the
// instruction set allows.
template <int Count, class T>
STRUCTOPS_INLINE Vec<T> load_repeated(const T* from) {
  constexpr int kBytes = Count * sizeof(T);
  if constexpr (Count == kLanes<T>) {
    return load<Vec<T>>(from);  // GCC would copy it in halves, and the load would stall on those
  } else if constexpr (kBytes <= 8) {
    using Word = std::conditional_t<kBytes == 4, float, double>;
    return Vec<T>(splat(load<Word>(from), std::make_index_sequence<kLanes<Word>>{}));
#if defined(__AVX512DQ__) && STRUCTOPS_VECTOR_BYTES == 64
  } else if constexpr (kBytes == 16) {
    return Vec<T>(_mm512_maskz_broadcast_f32x4(-1, load<__m128>(from)));
  } else if constexpr (kBytes == 32) {
    return Vec<T>(_mm512_maskz_broadcast_f32x8(-1, load<__m256>(from)));
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
  } else if constexpr (kBytes == 16) {
    return Vec<T>(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)));
#endif
  } else {
    T lanes[kLanes<T>];
    for (int lane = 0; lane < kLanes<T>; lane += Count) std::memcpy(lanes + lane, from, kBytes);
    return load<Vec<T>>(lanes);
  }
}

STRUCTOPS_INLINE bool any_lane(bool mask) { return mask; }

template <class Mask>
STRUCTOPS_INLINE bool any_lane(Mask mask) {
#if defined(__AVX512DQ__) && STRUCTOPS_VECTOR_BYTES == 64
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
  const auto words = Vec<uint64_t>(mask);
  uint64_t all = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kLanes<uint64_t>; ++i) all |= words[i];
  return all != 0;
#endif
}

}  // namespace structops
