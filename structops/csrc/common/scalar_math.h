// Limits and functions of float and double, for both devices. cpu/vec_ops.h has them for vectors.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/host_device.h"

namespace structops {

template <class T>
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();
template <class T>
constexpr T kTiny = std::numeric_limits<T>::min();
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class T>
using IfScalar = std::enable_if_t<std::is_floating_point_v<T>, T>;

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
constexpr BitsOf<T> kExponentBits = sizeof(T) == 4 ? 0xffLL << 23 : 0x7ffLL << 52;

// The power of two at or below |x|: 0 for a denormal, and infinity for anything not finite.
template <class T>
STRUCTOPS_DEVICE IfScalar<T> binade(T x) {
  BitsOf<T> bits;
  memcpy(&bits, &x, sizeof(T));
  bits &= kExponentBits<T>;
  memcpy(&x, &bits, sizeof(T));
  return x;
}

// a / b to within an eighth, and exactly for powers of two, by subtracting their bits. Both are at
// least 0, and the quotient is in range.
template <class T>
STRUCTOPS_DEVICE IfScalar<T> rough_quotient(T a, T b) {
  const T numbers[] = {a, b, 1};
  BitsOf<T> bits[3];
  memcpy(bits, numbers, sizeof(bits));
  bits[0] += bits[2] - bits[1];
  memcpy(&a, bits, sizeof(T));
  return a;
}

template <class T>
STRUCTOPS_DEVICE IfScalar<T> magnitude(T x) {
  return std::fabs(x);
}

template <class T>
STRUCTOPS_DEVICE IfScalar<T> root(T x) {
  return std::sqrt(x);
}

// f(x), for a function that has no vector form.
template <class T, class F>
STRUCTOPS_DEVICE IfScalar<T> by_lane(T x, F f) {
  return f(x);
}

// It is b if either is NaN.
template <class N>
STRUCTOPS_DEVICE N larger(N a, N b) {
  return a > b ? a : b;
}

}  // namespace structops
