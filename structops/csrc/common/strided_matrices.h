// A batch of matrices with any strides.
#pragma once

#include <cstdint>

namespace structops {

// Entry (i, j) of matrix b is data[b * apart + i * down + j * across].
template <class T>
struct Matrices {
  const T* data;
  int64_t apart, down, across;

  Matrices transposed() const { return {data, apart, across, down}; }
};

}  // namespace structops
