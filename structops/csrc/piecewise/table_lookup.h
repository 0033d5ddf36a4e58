// Looking up a table with a vector of indices: by permuting registers if the table is small, and
// else by one load for each lane. Gather instructions are not used, as many CPUs run them slower
// than those loads.
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

#include "common/cpu/vec.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace structops::piecewise {

template <class T>
using Indices = Vec<int32_t, kLanes<T>>;

// Whether a register of floats can be permuted by a register of indices in one instruction.
#if defined(__clang__) && defined(__AVX512F__)
constexpr bool kPermutes = kVectorBytes == 64;
#elif defined(__clang__) && defined(__AVX2__)
constexpr bool kPermutes = kVectorBytes == 32;
#elif defined(__clang__)
constexpr bool kPermutes = false;
#elif defined(__aarch64__)
constexpr bool kPermutes = true;
#else
constexpr bool kPermutes = kVectorBytes > 16;
#endif

// Lane i of the result is table[index[i] mod the number of lanes].
template <class V, class I>
STRUCTOPS_INLINE V permute(V table, I index) {
#if defined(__clang__) && defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(index), table);
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
  return _mm256_permutevar8x32_ps(table, __m256i(index));
#elif defined(__clang__)
  static_assert(sizeof(I) == 0, "check kPermutes first");
#else
  return __builtin_shuffle(table, index);
#endif
}

// Entry index[i] of a table in R registers. Indices run from -size / 2 to size / 2 - 1, and the
// negative ones count from the table's end.
template <int R>
STRUCTOPS_INLINE Vec<float> from_registers(const Vec<float> (&table)[R], Indices<float> index) {
  if constexpr (R == 1) {
    return permute(table[0], index);
  } else if constexpr (R == 2) {
#if defined(__AVX512F__) && !defined(__clang__)
    return __builtin_shuffle(table[0], table[1], index);
#else
    return index < 0 ? permute(table[1], index) : permute(table[0], index);
#endif
  } else {
    static_assert(R == 4);
    constexpr int kToSign = 31 - __builtin_ctz(kLanes<float>);
    const auto odd = Indices<float>(Vec<uint32_t>(index) << kToSign) < 0;
    const Vec<float> first = odd ? permute(table[1], index) : permute(table[0], index);
    const Vec<float> last = odd ? permute(table[3], index) : permute(table[2], index);
    return index < 0 ? last : first;
  }
}

template <class V, class Entry, int... Lane>
STRUCTOPS_INLINE V build_lanes(Entry entry, std::integer_sequence<int, Lane...>) {
  return V{entry(Lane)...};
}

// The vector whose lane i is entry(i).
template <class T, class Entry>
STRUCTOPS_INLINE Vec<T> build(Entry entry) {
  return build_lanes<Vec<T>>(entry, std::make_integer_sequence<int, kLanes<T>>{});
}

template <int kPart>
constexpr int unzip_within_fours(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + kPart + lane % 4 / 2 * kLanes<float>;
}

// The numbers pairs[index[i]] and the ones after them. Two floats are fetched by one load, in the
// order that leaves only shuffles within 16 bytes to do.
template <class T>
STRUCTOPS_INLINE void from_pairs(const T* pairs, const int32_t* index, Vec<T>& first,
                                 Vec<T>& second) {
  if constexpr (std::is_same_v<T, float>) {
    const auto fetch = [&](int shift) {
      return Vec<float>(build<double>(
          [&](int i) { return load<double>(pairs + index[i / 2 * 4 + i % 2 + shift]); }));
    };
    const Vec<float> a = fetch(0), b = fetch(2);
    first = shuffle<unzip_within_fours<0>>(a, b);
    second = shuffle<unzip_within_fours<1>>(a, b);
  } else {
    first = build<T>([&](int i) { return pairs[index[i]]; });
    second = build<T>([&](int i) { return pairs[index[i] + 1]; });
  }
}

// Rounds down. The values must fit an int32.
template <class T>
STRUCTOPS_INLINE Vec<T> round_down(Vec<T> value) {
#if defined(__AVX512F__) && STRUCTOPS_VECTOR_BYTES == 64
  constexpr int kMode = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_roundscale_ps(0xffff, value, kMode);
#elif defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, float>) return _mm256_floor_ps(value);
#endif
  const Vec<T> cut = __builtin_convertvector(__builtin_convertvector(value, Indices<T>), Vec<T>);
  return cut > value ? cut - 1 : cut;
}

}  // namespace structops::piecewise
