// Loads and stores of vectors, for an array of real numbers that may be in half precision.
//
// `whole` and `put` take a full vector. `first` and `put_first` touch only `count` numbers.
#pragma once

#include "common/cpu/half_precision.h"
#include "common/cpu/vec_ops.h"
#include "common/strided_rows.h"

namespace structops {

template <class T>
struct FullPrecision {
  using Stored = T;

  STRUCTOPS_INLINE static Vec<T> whole(const T* from) { return load<Vec<T>>(from); }
  STRUCTOPS_INLINE static Vec<T> first(const T* from, int count) { return load_first(from, count); }
  STRUCTOPS_INLINE static T one(const T* from) { return *from; }
  STRUCTOPS_INLINE static void put(T* to, Vec<T> value) { store(to, value); }
  STRUCTOPS_INLINE static void put_first(T* to, Vec<T> value, int count) {
    store_first(to, value, count);
  }
};

template <class Format>
struct HalfPrecision {
  using Stored = uint16_t;

  STRUCTOPS_INLINE static Vec<float> whole(const Stored* from) {
    return Format::widen(load<Halves>(from));
  }
  static Vec<float> first(const Stored* from, int count) {
    Halves halves = {};
    std::memcpy(&halves, from, 2 * count);
    return Format::widen(halves);
  }
  static float one(const Stored* from) { return Format::widen(Halves{*from})[0]; }
  STRUCTOPS_INLINE static void put(Stored* to, Vec<float> value) {
    store(to, Format::narrow(value));
  }
  static void put_first(Stored* to, Vec<float> value, int count) {
    const Halves halves = Format::narrow(value);
    std::memcpy(to, &halves, 2 * count);
  }
};

// Calls body(FullPrecision or HalfPrecision), for vectors of T.
template <class T, class Body>
void with_storage(Dtype stored, Body body) {
  if constexpr (sizeof(T) == 4) {
    if (stored == Dtype::kBFloat16) return body(HalfPrecision<BFloat16>{});
    if (stored == Dtype::kFloat16) return body(HalfPrecision<Float16>{});
  }
  body(FullPrecision<T>{});
}

}  // namespace structops
