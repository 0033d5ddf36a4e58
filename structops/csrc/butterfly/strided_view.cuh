// Reading and writing a strided tensor from a CUDA kernel.
//
// Threads move single elements, and neighbouring threads neighbouring ones. That coalesces at any
// alignment and length, and a thread's loads are independent, so they are all in flight together.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/31_cuda_kernel.ipynb.
#pragma once

#include <stdexcept>

#include "common/cuda/half_precision.cuh"

namespace structops::butterfly {

// Rows at one stride from each other. All strides are in bytes.
struct StridedView {
  char* data;  // null for a result that nobody asked for
  Dtype dtype;
  int64_t length, step, row_stride, plane_stride;

  static StridedView of(const Rows& rows) {
    if (!rows.inner.empty()) throw std::invalid_argument("expected rows at a single stride");
    return {rows.data, rows.dtype, rows.length, rows.step, rows.outer_stride, rows.plane_stride};
  }

  StridedView from_row(int64_t row) const {
    StridedView rest = *this;
    if (data) rest.data += row * row_stride;
    return rest;
  }

  STRUCTOPS_HOST_DEVICE int64_t offset(int64_t plane, int64_t row, int64_t column) const {
    return plane * plane_stride + row * row_stride + column * step;
  }
};

// Reads `count` numbers that are stored as S, `stride` bytes apart. The other values become zero.
template <class S, class T, int N>
STRUCTOPS_DEVICE void load_as(T (&values)[N], const char* data, int64_t offset, int64_t stride,
                              int count) {
  S stored[N] = {};  // converted afterwards, so that no load waits for the one before
  data += offset;
#pragma unroll
  for (int i = 0; i < N; ++i, data += stride) {
    if (i < count) stored[i] = *reinterpret_cast<const S*>(data);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = T(stored[i]);
}

template <class S, class T, int N>
STRUCTOPS_DEVICE void store_as(const T (&values)[N], char* data, int64_t offset, int64_t stride,
                               int count) {
  data += offset;
#pragma unroll
  for (int i = 0; i < N; ++i, data += stride) {
    if (i < count) *reinterpret_cast<S*>(data) = S(values[i]);
  }
}

// One column of `count` rows, from `row` on and 2^spacing rows apart.
struct Column {
  int64_t plane, row, column;
  int spacing, count;

  // Of at most `most` such rows, those that come before row `end`.
  STRUCTOPS_DEVICE static Column before(int64_t end, int most, int64_t plane, int64_t row,
                                        int64_t column, int spacing) {
    const int64_t left = row < end ? ((end - row - 1) >> spacing) + 1 : 0;
    return {plane, row, column, spacing, left < most ? static_cast<int>(left) : most};
  }

  STRUCTOPS_DEVICE int64_t offset(const StridedView& view) const {
    return view.offset(plane, row, column);
  }

  // A column past the view's length reads as zeros, and is not written.
  STRUCTOPS_DEVICE int lines_in(const StridedView& view) const {
    return column < view.length ? count : 0;
  }

  template <class S, class T, int N>
  STRUCTOPS_DEVICE void read_as(const StridedView& view, T (&values)[N], int64_t shift = 0) const {
    load_as<S>(values, view.data, offset(view) + shift, view.row_stride << spacing, lines_in(view));
  }

  template <class S, class T, int N>
  STRUCTOPS_DEVICE void write_as(const StridedView& view, const T (&values)[N],
                                 int64_t shift = 0) const {
    store_as<S>(values, view.data, offset(view) + shift, view.row_stride << spacing,
                lines_in(view));
  }

  template <class T, int N>
  STRUCTOPS_DEVICE void read(const StridedView& view, T (&values)[N], int64_t shift = 0) const {
    with_storage<T>(view.dtype, [&](auto s) { read_as<decltype(s)>(view, values, shift); });
  }

  template <class T, int N>
  STRUCTOPS_DEVICE void write(const StridedView& view, const T (&values)[N]) const {
    with_storage<T>(view.dtype, [&](auto s) { write_as<decltype(s)>(view, values); });
  }
};

}  // namespace structops::butterfly
