// The Hadamard rotation on a GPU.
//
// A block of threads reads a tile of whole blocks into shared memory, with their signs, and serves
// the lowest bits by shuffles as it does. It serves the others two at a time, and mixes the lines
// on their way out. A tile that is too large for shared memory lies in global memory.
//
// Derived in nbs/butterfly/16_rotation.ipynb.
#include "butterfly/kernels.h"
#include "common/cuda/half_precision.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/thread_exchange.cuh"

namespace structops::butterfly {
namespace {

constexpr int kThreads = 256;

template <class T>
struct Job : Rotation {
  int tile;  // in numbers
  int64_t tiles, spread;
  T scale;
  T* overflow;
  T hartley[kLargestOrder];
};

template <class S, class T>
STRUCTOPS_DEVICE T with_sign(T x, const Job<T>& job, bool wanted, unsigned place) {
  if (!job.signs || !wanted) return x;
  return T(static_cast<const S*>(job.signs)[place % unsigned(job.width)]) < 0 ? -x : x;
}

// Serves `Bits` bits of the index, from `bit` on.
template <int Bits, class T>
STRUCTOPS_DEVICE void pass(T* tile, int count, int bit) {
  for (int group = threadIdx.x; group < count >> Bits; group += kThreads) {
    T* const at = tile + (group >> bit << (bit + Bits)) + (group & ((1 << bit) - 1));
    T x[1 << Bits];
#pragma unroll
    for (int k = 0; k < 1 << Bits; ++k) x[k] = at[k << bit];
#pragma unroll
    for (int k = 0; k < 1 << Bits; k += 2) {
      const T top = x[k];
      x[k] = top + x[k + 1], x[k + 1] = top - x[k + 1];
    }
    if constexpr (Bits == 1) {
      at[0] = x[0], at[1 << bit] = x[1];
    } else {
#pragma unroll
      for (int k = 0; k < 2; ++k)
        at[k << bit] = x[k] + x[k + 2], at[(k + 2) << bit] = x[k] - x[k + 2];
    }
  }
}

template <class S, class T>
STRUCTOPS_DEVICE void rotate_tile(const Job<T>& job, int64_t start, const T* hartley, T* tile) {
  const int K = job.order, bits = job.bits, block = K << bits;
  const int64_t left = job.blocks * block - start;
  const int count = left < job.tile ? left : job.tile;
  const unsigned place = start % job.width;
  const S* const from = static_cast<const S*>(job.input) + start;
  S* const to = static_cast<S*>(job.output) + start;
  for (int i = threadIdx.x; i - int(threadIdx.x) < count; i += kThreads) {
    T x = i < count ? with_sign<S>(T(from[i]) * job.scale, job, !job.inverse, place + i) : T{};
    for (int bit = 0; bit < kLaneBits && bit < bits; ++bit)
      x = from_lane(x, bit) + (i >> bit & 1 ? -x : x);
    if (i < count) tile[i] = x;
  }
  for (int bit = kLaneBits;; bit += 2) {
    __syncthreads();  // the tile is written
    if (bit >= bits) break;
    bit + 1 < bits ? pass<2>(tile, count, bit) : pass<1>(tile, count, bit);
  }
  // A thread makes one number of line k, and that of line K - k.
  const int pairs = K / 2 + 1;
  for (int task = threadIdx.x; task < count / K * pairs; task += kThreads) {
    const int line = task >> bits, k = line % pairs;
    const int first = line / pairs * block + (task & ((1 << bits) - 1));
    T own = 0, mirrored = 0;
    for (int j = 0, i = 0; j < K; ++j, i += i + k < K ? k : k - K) {
      const T x = tile[first + (j << bits)];
      own += hartley[i] * x, mirrored += hartley[K - i] * x;
    }
    const auto put = [&](int i, T y) { to[i] = S(with_sign<S>(y, job, job.inverse, place + i)); };
    put(first + (k << bits), own);
    if (k) put(first + ((K - k) << bits), mirrored);
  }
}

template <class S, class T, bool Shared>
__global__ void __launch_bounds__(kThreads) rotation_kernel(Job<T> job, int64_t blocks) {
  T* const hartley = reinterpret_cast<T*>(shared_memory);  // with its first number again at the end
  if (int(threadIdx.x) <= job.order) hartley[threadIdx.x] = job.hartley[threadIdx.x % job.order];
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    T* const tile = Shared ? hartley + kThreads : job.overflow + block * job.tile;
    for (int64_t index = block; index < job.tiles; index += job.spread) {
      rotate_tile<S>(job, index * job.tile, hartley, tile);
      __syncthreads();  // the tile has been read
    }
  }
}

template <class S, class T>
void run(const Rotation& rotation, const Gpu& gpu) {
  constexpr int64_t kLeastTile = 2048, kOverflowBytes = 256 << 20,
                    kTableBytes = kThreads * sizeof(T);
  const int64_t block = rotation.block(), together = std::max<int64_t>(1, kLeastTile / block);
  const int64_t tiles = ceil_div(rotation.blocks, together), bytes = together * block * sizeof(T);
  Job<T> job{
      rotation, int(together * block), tiles, tiles, T(1 / std::sqrt(double(block))), nullptr, {}};
  for (int i = 0; i < job.order; ++i)
    job.hartley[i] = std::cos(job.angle(i)) + std::sin(job.angle(i));
  if (kTableBytes + bytes <= attribute(gpu, cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
    return launch(gpu, rotation_kernel<S, T, true>, tiles, {kThreads, int(kTableBytes + bytes)},
                  job);
  }
  job.spread = std::clamp<int64_t>(kOverflowBytes / bytes, 1, tiles);
  const auto memory = gpu.allocate(gpu.device, job.spread * bytes);
  job.overflow = reinterpret_cast<T*>(memory->data);
  launch(gpu, rotation_kernel<S, T, false>, job.spread, {kThreads, int(kTableBytes)}, job);
}

}  // namespace

void rotate(const Rotation& job, Gpu gpu) {
  with_real_storage(job.dtype, [&](auto s, auto t) { run<decltype(s), decltype(t)>(job, gpu); });
}

}  // namespace structops::butterfly
