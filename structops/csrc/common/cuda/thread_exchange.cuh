// Passing numbers between the threads of a block: by shuffles within a warp, and through shared
// memory between warps. Every thread of the block must take part.
#pragma once

#include "common/cuda/scalar_types.cuh"

namespace structops {

constexpr int kLaneBits = 5, kWarp = 1 << kLaneBits;

// The value held by the lane whose number differs in `bit`.
template <class R>
STRUCTOPS_DEVICE R from_lane(R value, int bit) {
  return __shfl_xor_sync(0xffffffff, value, 1 << bit);
}

template <class R>
STRUCTOPS_DEVICE Complex<R> from_lane(Complex<R> value, int bit) {
  return {from_lane(value.re, bit), from_lane(value.im, bit)};
}

// Every lane gets the sum over its warp.
template <class R>
STRUCTOPS_DEVICE R warp_sum(R value) {
  for (int bit = 0; bit < kLaneBits; ++bit) value += from_lane(value, bit);
  return value;
}

constexpr int kPacketBytes = 16;
extern __shared__ __align__(kPacketBytes) unsigned char shared_memory[];

// The widest access to shared memory. Consecutive lanes on consecutive packets, or on any
// permutation of them within groups of eight, meet no bank conflict.
template <class T>
struct alignas(kPacketBytes) Packet {
  static constexpr int kSize = kPacketBytes / sizeof(T);
  T values[kSize];

  STRUCTOPS_DEVICE static void put(int index, const T* from) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kSize; ++i) packet.values[i] = from[i];
    reinterpret_cast<Packet*>(shared_memory)[index] = packet;
  }

  STRUCTOPS_DEVICE static void get(int index, T* to) {
    const Packet packet = reinterpret_cast<const Packet*>(shared_memory)[index];
#pragma unroll
    for (int i = 0; i < kSize; ++i) to[i] = packet.values[i];
  }
};

// Swaps N numbers with the thread whose number differs in one bit. It takes turns between two
// buffers, so one barrier is enough: whoever reaches the next has finished reading this one's.
// N and the block's size must be powers of two.
template <class T, int N>
class Partners {
  static constexpr int kSize = Packet<T>::kSize, kPackets = N / kSize;
  static_assert(N % kSize == 0);

 public:
  static constexpr int shared_bytes(int threads) { return 2 * kPackets * kPacketBytes * threads; }

  STRUCTOPS_DEVICE void swap(const T (&own)[N], T (&other)[N], int bit) {
    if (bit < kLaneBits) {
#pragma unroll
      for (int i = 0; i < N; ++i) other[i] = from_lane(own[i], bit);
      return;
    }
    const int threads = blockDim.x;
#pragma unroll
    for (int p = 0; p < kPackets; ++p) Packet<T>::put(place_ + p * threads, own + p * kSize);
    __syncthreads();
#pragma unroll
    for (int p = 0; p < kPackets; ++p) {
      Packet<T>::get((place_ ^ 1 << bit) + p * threads, other + p * kSize);
    }
    place_ ^= kPackets * threads;
  }

  // Adds up the values of all threads whose numbers agree below `bit`, always in the same order.
  STRUCTOPS_DEVICE void sum_from(T (&values)[N], int bit) {
    for (; blockDim.x >> bit > 1; ++bit) {
      T others[N];
      swap(values, others, bit);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = values[i] + others[i];
    }
  }

 private:
  int place_ = threadIdx.x;
};

}  // namespace structops
