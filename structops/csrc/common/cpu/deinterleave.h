// Arrays of records to vectors of fields, and back: (re, im) pairs, or the entries of 2x2 matrices.
//
// K vectors of K-field records become one vector per field in log2(K) rounds of unzips. AVX2 has
// no general shuffle of two registers, so there the 16-byte halves are first paired up as they are
// loaded, and every unzip then stays within a half.
#pragma once

#include "common/cpu/vec.h"

#if defined(__AVX2__) && STRUCTOPS_VECTOR_BYTES == 32
#define STRUCTOPS_SPLIT_HALVES
#endif

namespace structops {
namespace records {

// The lanes that an unzip stays within.
template <class T>
#ifdef STRUCTOPS_SPLIT_HALVES
constexpr int kSpan = kLanes<T> / 2;
#else
constexpr int kSpan = kLanes<T>;
#endif

// Lane patterns for shuffle(). `Second` picks the second of the two results.
template <class T, int Second>
constexpr int unzipped(int lane) {
  const int source = 2 * (lane % kSpan<T>)+Second;
  return source / kSpan<T> * kLanes<T> + lane / kSpan<T> * kSpan<T> + source % kSpan<T>;
}

template <class T, int Second>
constexpr int zipped(int lane) {
  const int target = lane % kSpan<T> + Second * kSpan<T>;
  return target % 2 * kLanes<T> + lane / kSpan<T> * kSpan<T> + target / 2;
}

#ifdef STRUCTOPS_SPLIT_HALVES
// Builtins, as <immintrin.h> takes a second to parse in every file.
using Whole = Vec<float, 8>;
using Half = Vec<float, 4>;
#ifdef __clang__
STRUCTOPS_INLINE Whole join(Half a, Half b) {
  return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
}
STRUCTOPS_INLINE Half low(Whole a) { return __builtin_shufflevector(a, a, 0, 1, 2, 3); }
STRUCTOPS_INLINE Half high(Whole a) { return __builtin_shufflevector(a, a, 4, 5, 6, 7); }
#else
STRUCTOPS_INLINE Whole join(Half a, Half b) {
  return __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(a), b, 1);
}
STRUCTOPS_INLINE Half low(Whole a) { return __builtin_ia32_ps_ps256(a); }
STRUCTOPS_INLINE Half high(Whole a) { return __builtin_ia32_vextractf128_ps256(a, 1); }
#endif
#endif

}  // namespace records

// Reads kLanes<T> records of K scalars each. `at(i)` is the address of their i-th vector's worth.
template <class T, int K, class At>
STRUCTOPS_INLINE void load_records(Vec<T> (&field)[K], At at) {
  using namespace records;
#pragma GCC unroll 16
  for (int k = 0; k < K; ++k) {
#ifdef STRUCTOPS_SPLIT_HALVES
    if constexpr (K > 1) {
      const auto half = [&](int i) {
        return load<Half>(static_cast<const char*>(at(i / 2)) + i % 2 * 16);
      };
      field[k] = Vec<T>(join(half(k), half(k + K)));
      continue;
    }
#endif
    field[k] = load<Vec<T>>(at(k));
  }
#pragma GCC unroll 4
  for (int round = 1; round < K; round *= 2) {
    Vec<T> next[K];
#pragma GCC unroll 8
    for (int k = 0; k < K / 2; ++k) {
      next[k] = shuffle<unzipped<T, 0>>(field[2 * k], field[2 * k + 1]);
      next[k + K / 2] = shuffle<unzipped<T, 1>>(field[2 * k], field[2 * k + 1]);
    }
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) field[k] = next[k];
  }
}

// The same, for records that are contiguous.
template <class T, int K>
STRUCTOPS_INLINE void load_fields(const void* from, Vec<T> (&field)[K]) {
  load_records<T>(field, [from](int i) -> const void* {
    return static_cast<const char*>(from) + i * kVectorBytes;
  });
}

// The inverse of load_fields. `put(i, piece)` gets the records in pieces: short vectors, each with
// the index of its first scalar.
template <class T, int K, class Put>
STRUCTOPS_INLINE void put_fields(Vec<T> (&field)[K], Put put) {
  using namespace records;
#pragma GCC unroll 3
  for (int round = 1; round < K; round *= 2) {
    Vec<T> next[K];
#pragma GCC unroll 4
    for (int k = 0; k < K / 2; ++k) {
      next[2 * k] = shuffle<zipped<T, 0>>(field[k], field[k + K / 2]);
      next[2 * k + 1] = shuffle<zipped<T, 1>>(field[k], field[k + K / 2]);
    }
#pragma GCC unroll 8
    for (int k = 0; k < K; ++k) field[k] = next[k];
  }
#pragma GCC unroll 8
  for (int k = 0; k < K; ++k) {
#ifdef STRUCTOPS_SPLIT_HALVES
    if constexpr (K > 1) {
      using Piece = Vec<T, kSpan<T>>;
      put(k * kSpan<T>, Piece(low(Whole(field[k]))));
      put((k + K) * kSpan<T>, Piece(high(Whole(field[k]))));
      continue;
    }
#endif
    put(k * kLanes<T>, field[k]);
  }
}

// Adds the records to an array of them, whose scalars `Sum` may be wider than T.
template <class T, class Sum, int K>
STRUCTOPS_INLINE void add_fields(Sum* to, Vec<T> (&field)[K]) {
  put_fields<T>(field, [to](int i, auto piece) {
    using Wide = Vec<Sum, sizeof(piece) / sizeof(T)>;
    store(to + i, load<Wide>(to + i) + __builtin_convertvector(piece, Wide));
  });
}

// One vector of real or interleaved complex numbers.
template <class P>
STRUCTOPS_INLINE P load_numbers(const void* from) {
  Vec<typename P::Scalar> part[P::parts];
  load_fields<typename P::Scalar>(from, part);
  return P::from(part);
}

template <class P>
STRUCTOPS_INLINE void store_numbers(void* to, P numbers) {
  using T = typename P::Scalar;
  Vec<T> part[P::parts];
  numbers.to(part);
  put_fields<T>(part,
                [to](int i, auto piece) { store(static_cast<char*>(to) + i * sizeof(T), piece); });
}

}  // namespace structops
