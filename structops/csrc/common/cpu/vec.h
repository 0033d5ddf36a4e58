// One vector type for every instruction set.
//
// Vec<T> is the compiler's own vector extension, as wide as the target allows, so one source
// becomes AVX-512, AVX2, SSE2 or NEON code. Real<T> and Complex<T> wrap it with the same few
// operations, so one kernel also serves real and complex numbers. Complex keeps real and imaginary
// parts in separate registers: its products are then plain multiply-adds, with no shuffles.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// Overriding the width runs the code of a wider instruction set on any machine, slowly.
#ifndef STRUCTOPS_VECTOR_BYTES
#if defined(__AVX512F__)
#define STRUCTOPS_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define STRUCTOPS_VECTOR_BYTES 32
#else
#define STRUCTOPS_VECTOR_BYTES 16
#endif
#endif

#define STRUCTOPS_INLINE inline __attribute__((always_inline))

namespace structops {

constexpr int kVectorBytes = STRUCTOPS_VECTOR_BYTES;

// Whether an instruction can be confined to some lanes at no cost, as with AVX-512.
constexpr bool kMasks = kVectorBytes == 64;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

// Loads and stores accept any address.
template <class V>
STRUCTOPS_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
STRUCTOPS_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// sum[i] += term[i] for each i below `count`.
template <class T>
void add_arrays(T* sum, const T* term, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    store(sum + i, load<Vec<T>>(sum + i) + load<Vec<T>>(term + i));
  }
  for (; i < count; ++i) sum[i] += term[i];
}

template <int (*From)(int), class V, int... Lane>
STRUCTOPS_INLINE V shuffle_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, From(Lane)...);
#else
  return __builtin_shuffle(a, b,
                           decltype(a < b){std::integral_constant<int, From(Lane)>::value...});
#endif
}

// Lane i of the result is lane From(i) of a and b laid end to end.
template <int (*From)(int), class V>
STRUCTOPS_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<From>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <class T>
struct Real {
  using Scalar = T;
  static constexpr int parts = 1, lanes = kLanes<T>;
  Vec<T> re;

  STRUCTOPS_INLINE static Real from(const Vec<T>* part) { return {part[0]}; }
  STRUCTOPS_INLINE void to(Vec<T>* part) const { part[0] = re; }
  STRUCTOPS_INLINE Real conj() const { return *this; }
  STRUCTOPS_INLINE Real operator+(Real b) const { return {re + b.re}; }
  STRUCTOPS_INLINE Real operator*(Real b) const { return {re * b.re}; }
  // this + a * b, and this + a * conj(b)
  STRUCTOPS_INLINE Real plus_product(Real a, Real b) const { return {re + a.re * b.re}; }
  STRUCTOPS_INLINE Real plus_product_conj(Real a, Real b) const { return plus_product(a, b); }
  template <int (*From)(int)>
  STRUCTOPS_INLINE Real shuffled(Real b) const {
    return {shuffle<From>(re, b.re)};
  }
};

template <class T>
struct Complex {
  using Scalar = T;
  static constexpr int parts = 2, lanes = kLanes<T>;
  Vec<T> re, im;

  STRUCTOPS_INLINE static Complex from(const Vec<T>* part) { return {part[0], part[1]}; }
  STRUCTOPS_INLINE void to(Vec<T>* part) const { part[0] = re, part[1] = im; }
  STRUCTOPS_INLINE Complex conj() const { return {re, -im}; }
  STRUCTOPS_INLINE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  STRUCTOPS_INLINE Complex operator*(Complex b) const {
    return {re * b.re - im * b.im, re * b.im + im * b.re};
  }
  STRUCTOPS_INLINE Complex plus_product(Complex a, Complex b) const {
    return {re + a.re * b.re - a.im * b.im, im + a.re * b.im + a.im * b.re};
  }
  STRUCTOPS_INLINE Complex plus_product_conj(Complex a, Complex b) const {
    return {re + a.re * b.re + a.im * b.im, im + a.im * b.re - a.re * b.im};
  }
  template <int (*From)(int)>
  STRUCTOPS_INLINE Complex shuffled(Complex b) const {
    return {shuffle<From>(re, b.re), shuffle<From>(im, b.im)};
  }
};

}  // namespace structops
