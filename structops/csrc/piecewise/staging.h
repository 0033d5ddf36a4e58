// Between a tensor and a run's loops, which want arrays of T that are at least a vector long.
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#pragma once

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

}  // namespace structops::piecewise
