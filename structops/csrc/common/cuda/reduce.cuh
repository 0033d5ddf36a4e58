// Reductions: sums that several blocks contribute to, such as a parameter's gradient.
//
// A block first adds up its own rows on chip. Its totals then go to the result by atomicAdd, in
// whatever order blocks finish. In the deterministic form each contributor writes a copy of its
// own, and a second kernel adds the copies in a fixed order, in float64.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_exchange.cuh"

namespace structops {

// Among how many blocks to share `trips` loop trips, if `room` blocks would fill the device.
// Rounding grows with the length of a sum, so very many trips are cut into about as many shares as
// each has trips.
inline int64_t shares_for(int64_t trips, int64_t room) {
  const int64_t accurate = std::min<int64_t>(trips / 256, std::sqrt(static_cast<double>(trips)));
  return std::max<int64_t>(1, std::min(trips, std::max(room, accurate)));
}

// Where a kernel sends its totals. Indices count numbers T.
template <class T>
struct Sums {
  T* data;
  int64_t plane_stride, copy_stride;  // all copies are the result itself if copy_stride is zero

  // Each copy must be given each of its entries exactly once.
  STRUCTOPS_DEVICE void add(int64_t copy, int64_t plane, int64_t index, T value) const {
    T* const entry = data + copy * copy_stride + plane * plane_stride + index;
    if (copy_stride) {
      *entry = value;
    } else if constexpr (std::is_same_v<T, Real<T>>) {
      add_atomically(entry, value);
    } else {
      add_atomically(&entry->re, value.re);
      add_atomically(&entry->im, value.im);
    }
  }

  STRUCTOPS_DEVICE static void add_atomically(Real<T>* total, Real<T> value) {
    atomicAdd(total, value);
  }
};

template <class R>
struct Copies {
  static constexpr int kWarps = 8;
  const R* data;  // (count, planes, length)
  R* result;
  int64_t count, planes, length, plane_stride;
};

// A lane takes an entry, and the warps share out its copies.
template <class R>
static __global__ void add_copies(Copies<R> copies, int64_t blocks) {
  Partners<double, 2> partners;
  const int64_t entries = copies.planes * copies.length;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t entry = block * kWarp + threadIdx.x % kWarp;
    double total[2] = {};  // a packet's worth, of which one is used
    if (entry < entries) {
      for (int64_t copy = threadIdx.x / kWarp; copy < copies.count; copy += copies.kWarps) {
        total[0] += copies.data[copy * entries + entry];
      }
    }
    partners.sum_from(total, kLaneBits);
    if (entry < entries && threadIdx.x < kWarp) {
      R& sum = copies.result[entry / copies.length * copies.plane_stride + entry % copies.length];
      sum = static_cast<R>(sum + total[0]);
    }
  }
}

// Adds the copies to the result.
template <class R>
static void add_up(const Gpu& gpu, const Copies<R>& copies) {
  constexpr int kThreads = Copies<R>::kWarps * kWarp;
  launch(gpu, add_copies<R>, ceil_div(copies.planes * copies.length, kWarp),
         {kThreads, Partners<double, 2>::shared_bytes(kThreads)}, copies);
}

inline void fill_with_zeros(const Gpu& gpu, void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(gpu.stream)));
}

// Adds to `result`, (planes, length), what the kernel that contribute(sums) launches sends to
// `copies` copies of it.
template <class T, class Contribute>
static void accumulate(const Gpu& gpu, T* result, int64_t planes, int64_t length,
                       int64_t plane_stride, int64_t copies, Contribute contribute) {
  constexpr int64_t kMostAtomic = 2048;  // beyond this, their rounding would show in float32
  if (copies <= (gpu.deterministic ? 1 : kMostAtomic)) {
    return contribute(Sums<T>{result, plane_stride, 0});
  }
  using R = Real<T>;
  constexpr int kParts = std::is_same_v<T, R> ? 1 : 2;
  const auto memory = gpu.allocate(gpu.device, copies * planes * length * sizeof(T));
  contribute(Sums<T>{reinterpret_cast<T*>(memory->data), length, planes * length});
  const Copies<R> job{reinterpret_cast<const R*>(memory->data),
                      reinterpret_cast<R*>(result),
                      copies,
                      planes,
                      length * kParts,
                      plane_stride * kParts};
  add_up(gpu, job);
}

}  // namespace structops
