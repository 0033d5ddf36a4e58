// Between a tensor and a run's loops, which want arrays of T that are at least a vector long.
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

#include "common/cpu/deinterleave.h"
#include "common/cpu/load_store.h"
#include "piecewise/runs.h"

namespace structops::piecewise {

// Neighbours in memory. They are copied only if they are too few, or in half precision.
template <class T>
class Stretch {
  static constexpr int kW = kLanes<T>;

 public:
  using Buffer = T[kLongestRun];

  Stretch(Dtype dtype, int64_t offset, int count)
      : dtype_(dtype),
        offset_(offset),
        count_(count),
        direct_(bytes_of(dtype) == sizeof(T) && count >= kW) {}

  const T* read(const void* data, T* buffer) const {
    if (direct_) return static_cast<const T*>(data) + offset_;
    with_storage<T>(dtype_, [&](auto storage) {
      const auto* const from =
          static_cast<const typename decltype(storage)::Stored*>(data) + offset_;
      if (count_ < kW) return store(buffer, storage.first(from, count_));
      each_vector([&](int i) { store(buffer + i, storage.whole(from + i)); });
    });
    return buffer;
  }

  // Calls body(where to write), and sees that this reaches `data`, unless that is null.
  template <class Body>
  void write(void* data, Body body) const {
    Buffer buffer;
    body(!data ? nullptr : direct_ ? static_cast<T*>(data) + offset_ : buffer);
    if (direct_ || !data) return;
    with_storage<T>(dtype_, [&](auto storage) {
      auto* const to = static_cast<typename decltype(storage)::Stored*>(data) + offset_;
      if (count_ < kW) return storage.put_first(to, load<Vec<T>>(buffer), count_);
      each_vector([&](int i) { storage.put(to + i, load<Vec<T>>(buffer + i)); });
    });
  }

  void prefetch(const void*, int) const {}

 private:
  template <class Body>
  STRUCTOPS_INLINE void each_vector(Body body) const {
    for (int i = 0; i < count_; i += kW) body(std::min(i, count_ - kW));
  }

  Dtype dtype_;
  int64_t offset_;
  int count_;
  bool direct_;
};

// Some rows of up to a vector's worth of columns. They are transposed on the way in and out, so
// that each column is an array, kRows from the next.
template <class T>
class Tile {
  static constexpr int kW = kLanes<T>, kShortRow = 128;

 public:
  static constexpr int kRows = 128;
  using Buffer = Vec<T>[kRows];

  Tile(Dtype dtype, int64_t offset, int64_t stride, int rows, int columns)
      : dtype_(dtype),
        offset_(offset),
        stride_(stride),
        left_(offset % stride),
        rows_(rows),
        columns_(columns) {}

  __attribute__((noinline, flatten)) const T* read(const void* data, Vec<T>* buffer) const {
    with_storage<T>(dtype_, [&](auto storage) {
      const auto* from = static_cast<const typename decltype(storage)::Stored*>(data) + offset_;
      for (int top = 0; top < rows_; top += kW) {
        Vec<T> rows[kW], columns[kW];
        for (int r = 0; r < kW; ++r) {
          const auto* const row = from + std::min(top + r, rows_ - 1) * stride_;
          rows[r] = columns_ == kW ? storage.whole(row) : storage.first(row, columns_);
        }
        load_fields<T>(rows, columns);
#pragma GCC unroll 16
        for (int c = 0; c < kW; ++c) buffer[(c * kRows + top) / kW] = columns[c];
      }
    });
    return reinterpret_cast<const T*>(buffer);
  }

  // As Stretch::write.
  template <class Body>
  void write(void* data, Body body) const {
    Buffer buffer;
    body(data ? reinterpret_cast<T*>(buffer) : nullptr);
    if (data) put(data, buffer);
  }

  // Asks for a share of later tiles, beside the work on the column that starts `at`: a processor
  // cannot follow so many rows at once. Short rows are asked for whole, in the order of memory.
  STRUCTOPS_INLINE void prefetch(const void* data, int at) const {
    const int64_t bytes = bytes_of(dtype_);
    const bool whole = stride_ <= kShortRow;
    const int64_t step = (whole ? kW : stride_) * bytes;
    int64_t next = whole ? (offset_ + kRows * stride_ + left_ * (kRows - 1) + at) * bytes
                         : (offset_ + at / kW * stride_) * bytes + 128;
    for (int r = 0; data && r < kRows / kW; ++r, next += step) prefetch_beyond<2>(data, next);
  }

 private:
  __attribute__((noinline, flatten)) void put(void* data, const Vec<T>* buffer) const {
    with_storage<T>(dtype_, [&](auto storage) {
      auto* const to = static_cast<typename decltype(storage)::Stored*>(data) + offset_;
      for (int top = 0; top < rows_; top += kW) {
        Vec<T> rows[kW];
        load_records<T>(rows, [&](int c) -> const void* {
          return buffer + (std::min(c, columns_ - 1) * kRows + top) / kW;
        });
        for (int r = 0; r < std::min(+kW, rows_ - top); ++r) {
          auto* const row = to + (top + r) * stride_;
          columns_ == kW ? storage.put(row, rows[r]) : storage.put_first(row, rows[r], columns_);
        }
      }
    });
  }

  Dtype dtype_;
  int64_t offset_, stride_, left_;
  int rows_, columns_;
};

}  // namespace structops::piecewise
