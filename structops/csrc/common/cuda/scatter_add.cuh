// Scatter-add: sums whose places depend on the data.
//
// Such a sum goes to copies of the result, which a second kernel adds in a fixed order, in float64.
// Ordinarily items take the copies in turn, by atomicAdd; more copies mean less contention and less
// rounding. In the deterministic form a copy's items are walked in order by one thread for each
// column, and so no two threads ever meet.
#pragma once

#include <cassert>

#include "common/cuda/elementwise.cuh"
#include "common/cuda/reduce.cuh"

namespace structops {

template <class T>
struct Scattered {
  T* data;
  int64_t copies, length;
  int64_t walkers;  // walker w takes items w, w + walkers, ...
  bool atomic;

  STRUCTOPS_DEVICE T* copy_for(int64_t walker) const {
    return data + DivMod(walker, copies).remainder * length;
  }

  STRUCTOPS_DEVICE void add(T* total, T value) const {
    if (atomic) {
      atomicAdd(total, value);
    } else {
      *total += value;
    }
  }
};

// Sets `result` to the sum of what contribute(sums) adds for `items` items. An entry gets about
// `terms` terms.
template <class T, class Contribute>
void sum_scattered(const Gpu& gpu, T* result, int64_t length, int64_t items, int64_t terms,
                   Contribute contribute) {
  const int64_t room = (gpu.deterministic ? 256 << 20 : 8 << 20) / (length * sizeof(T));
  const int64_t wanted = gpu.deterministic ? std::min(4 * terms, items / 8) : terms / 128;
  const int64_t copies = std::max<int64_t>(1, std::min({wanted, room, int64_t{1024}}));
  const auto sums = [&](T* data) {
    return Scattered<T>{data, copies, length, gpu.deterministic ? copies : items,
                        !gpu.deterministic};
  };
  fill_with_zeros(gpu, result, length * sizeof(T));
  if (copies == 1) return contribute(sums(result));
  const auto memory = gpu.allocate(gpu.device, copies * length * sizeof(T));
  T* const data = reinterpret_cast<T*>(memory->data);
  fill_with_zeros(gpu, data, copies * length * sizeof(T));
  contribute(sums(data));
  add_up(gpu, Copies<T>{data, result, copies, 1, length, 0});
}

}  // namespace structops
