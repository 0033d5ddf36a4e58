// What code for both devices is written with: arrays, and arithmetic on plain numbers.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/marks.h"

namespace structops {

// A factor of a matrix product, with any two strides.
template <class N>
struct Factor {
  const N* data;
  int down, across;

  STRUCTOPS_TEAM const N& operator()(int i, int j) const { return data[i * down + j * across]; }
  STRUCTOPS_TEAM Factor transposed() const { return {data, across, down}; }
};

// A matrix in a team's working memory.
template <class N>
struct Grid {
  N* data;
  int rows, columns, stride;

  STRUCTOPS_TEAM N& operator()(int i, int j) const { return data[i * stride + j]; }
  STRUCTOPS_TEAM N& operator[](int j) const { return data[j]; }
  STRUCTOPS_TEAM Grid row(int i) const { return {data + i * stride, 1, columns, stride}; }
  STRUCTOPS_TEAM operator Factor<N>() const { return {data, stride, 1}; }
  STRUCTOPS_TEAM Factor<N> transposed() const { return {data, 1, stride}; }
};

// The most numbers that a team's grid of this size takes.
constexpr int64_t grid_numbers(int64_t rows, int64_t columns) { return rows * (columns + 1); }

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
STRUCTOPS_TEAM IfScalar<T> binade(T x) {
  BitsOf<T> bits;
  memcpy(&bits, &x, sizeof(T));
  bits &= kExponentBits<T>;
  memcpy(&x, &bits, sizeof(T));
  return x;
}

template <class T>
STRUCTOPS_TEAM IfScalar<T> magnitude(T x) {
  return std::fabs(x);
}

template <class T>
STRUCTOPS_TEAM IfScalar<T> root(T x) {
  return std::sqrt(x);
}

// f(x), for a function that has no vector form.
template <class T, class F>
STRUCTOPS_TEAM IfScalar<T> by_lane(T x, F f) {
  return f(x);
}

// It is b if either is NaN.
template <class N>
STRUCTOPS_TEAM N larger(N a, N b) {
  return a > b ? a : b;
}

}  // namespace structops
