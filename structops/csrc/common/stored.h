// Vectors from and to an array of real numbers, which may be stored in half precision.
//
// `whole` and `put` take a full vector. `first` and `put_first` touch only `count` numbers.
#pragma once

#include "common/half.h"
#include "common/lanewise.h"
#include "common/rows.h"

namespace structops {

template <class T>
struct Plain {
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
struct Widened {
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

// Calls body(Plain or Widened), for vectors of T.
template <class T, class Body>
void with_storage(Dtype stored, Body body) {
  if constexpr (sizeof(T) == 4) {
    if (stored == Dtype::kBFloat16) return body(Widened<BFloat16>{});
    if (stored == Dtype::kFloat16) return body(Widened<Float16>{});
  }
  body(Plain<T>{});
}

}  // namespace structops
