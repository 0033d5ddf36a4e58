// The matrices that a team works on (see matrix_team.h), for both devices.
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#include <cstdint>

#include "common/host_device.h"

namespace structops::spectral {

// A matrix to read, with any two strides.
template <class N>
struct MatrixView {
  const N* data;
  int down, across;

  STRUCTOPS_DEVICE const N& operator()(int i, int j) const { return data[i * down + j * across]; }
  STRUCTOPS_DEVICE MatrixView transposed() const { return {data, across, down}; }
};

// The columns from `first` on that fill the vector V.
template <class V>
struct Columns {
  int first;
};

// The index j as a number of the first argument's type.
template <class N>
STRUCTOPS_DEVICE N index_like(N, int j) {
  return N{} + static_cast<float>(j);
}

// A matrix in a team's working memory.
template <class N>
struct LocalMatrix {
  N* data;
  int rows, columns, stride;

  STRUCTOPS_DEVICE N& operator()(int i, int j) const { return data[i * stride + j]; }
  STRUCTOPS_DEVICE N& operator[](int j) const { return data[j]; }
  template <class V>
  V& operator()(int i, Columns<V> j) const {
    return reinterpret_cast<V&>(data[i * stride + j.first]);
  }
  template <class V>
  V& operator[](Columns<V> j) const {
    return (*this)(0, j);
  }
  STRUCTOPS_DEVICE LocalMatrix some(int first, int count) const {
    return {data + first * stride, count, columns, stride};
  }
  STRUCTOPS_DEVICE LocalMatrix row(int i) const { return some(i, 1); }
  STRUCTOPS_DEVICE operator MatrixView<N>() const { return {data, stride, 1}; }
  STRUCTOPS_DEVICE MatrixView<N> transposed() const { return {data, 1, stride}; }
};

// The most numbers that a local matrix of this size takes.
constexpr int64_t local_numbers(int64_t rows, int64_t columns) { return rows * (columns + 1); }

}  // namespace structops::spectral
