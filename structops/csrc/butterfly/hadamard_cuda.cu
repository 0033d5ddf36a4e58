// The Walsh-Hadamard transform on a GPU.
//
// A block holds 8192 numbers of the flat array. Of a slot's 13 bits, two count within a thread's
// run of four neighbours, five its lane, three its runs and three its warp. One trip through shared
// memory swaps the last two groups. For longer rows, later passes put those six bits higher up.
//
// Derived in nbs/butterfly/14_hadamard.ipynb.
#include "butterfly/kernels.h"
#include "common/cuda/half_precision.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/thread_exchange.cuh"

namespace structops::butterfly {
namespace {

constexpr int kRunBits = 2, kRun = 1 << kRunBits, kColumnBits = kRunBits + kLaneBits;
constexpr int kGroupBits = 3, kGroup = 1 << kGroupBits, kThreads = kGroup * kWarp;

struct Job {
  const void* input;
  void* output;
  int64_t count;
  double scale;
  int shift;       // the index's bit for the slot's eighth
  unsigned steps;  // the slot's bits to serve
};

template <class S>
struct alignas(sizeof(S) == 2 ? 8 : 16) Run {
  S values[kRun];
};

// Steps on the bits of a register's number from `First` on, if `steps` has them.
template <int First, class T>
STRUCTOPS_DEVICE void across_registers(T (&x)[kGroup * kRun], unsigned steps) {
#pragma unroll
  for (int bit = First; bit < kRunBits + kGroupBits; ++bit) {
    if (!(steps >> bit & 1)) continue;
#pragma unroll
    for (int k = 0; k < kGroup * kRun; ++k) {
      if (k >> bit & 1) continue;
      const T top = x[k], bottom = x[k | 1 << bit];
      x[k] = top + bottom, x[k | 1 << bit] = top - bottom;
    }
  }
}

template <class From, class T, class To>
__global__ void __launch_bounds__(kThreads) hadamard_pass(Job job, int64_t blocks) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, gap = job.shift - kColumnBits;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t origin = (block >> gap << (job.shift + 2 * kGroupBits)) +
                           ((block & ((int64_t{1} << gap) - 1)) << kColumnBits) + lane * kRun;
    int64_t stride = int64_t{1} << job.shift, first = origin + warp * kGroup * stride;
    Run<From> runs[kGroup] = {};
#pragma unroll
    for (int r = 0; r < kGroup; ++r) {
      const int64_t at = first + r * stride;
      const From* const input = static_cast<const From*>(job.input);
      if (at + kRun <= job.count) {
        runs[r] = *reinterpret_cast<const Run<From>*>(input + at);
      } else {
#pragma unroll
        for (int k = 0; k < kRun - 1; ++k) {
          if (at + k < job.count) runs[r].values[k] = input[at + k];
        }
      }
    }
    T x[kGroup * kRun];
#pragma unroll
    for (int k = 0; k < kGroup * kRun; ++k)
      x[k] = T(runs[k / kRun].values[k % kRun]) * T(job.scale);

    across_registers<0>(x, job.steps % kRun | job.steps >> kColumnBits << kRunBits);
    for (int bit = 0; bit < kLaneBits; ++bit) {
      if (!(job.steps >> (kRunBits + bit) & 1)) continue;
      const T sign = lane >> bit & 1 ? -1 : 1;
#pragma unroll
      for (T& value : x) value = multiply_add(sign, value, from_lane(value, bit));
    }
    if (const unsigned steps = job.steps >> (kColumnBits + kGroupBits)) {
#pragma unroll
      for (int k = 0; k < kRun; k += Packet<T>::kSize) {
        __syncthreads();  // the last packets have been read
#pragma unroll
        for (int r = 0; r < kGroup; ++r)
          Packet<T>::put(r * kThreads + threadIdx.x, x + r * kRun + k);
        __syncthreads();  // these have been written
#pragma unroll
        for (int r = 0; r < kGroup; ++r) {
          Packet<T>::get(warp * kThreads + r * kWarp + lane, x + r * kRun + k);
        }
      }
      across_registers<kRunBits>(x, steps << kRunBits);
      first = origin + warp * stride, stride *= kGroup;
    }

#pragma unroll
    for (int r = 0; r < kGroup; ++r) {
      const int64_t at = first + r * stride;
      To* const output = static_cast<To*>(job.output);
      Run<To> run;
#pragma unroll
      for (int k = 0; k < kRun; ++k) run.values[k] = To(x[r * kRun + k]);
      if (at + kRun <= job.count) {
        *reinterpret_cast<Run<To>*>(output + at) = run;
      } else {
#pragma unroll
        for (int k = 0; k < kRun - 1; ++k) {
          if (at + k < job.count) output[at + k] = run.values[k];
        }
      }
    }
  }
}

// Numbers are stored as S, and go from pass to pass as T.
template <class S, class T>
void run(const Hadamard& job, const Gpu& gpu) {
  constexpr int kRowBits = 2 * kGroupBits, kTileBits = kColumnBits + kRowBits;
  std::unique_ptr<Gpu::Memory> wide;
  if (!std::is_same_v<S, T> && job.high > kTileBits) {
    wide = gpu.allocate(gpu.device, job.count * sizeof(T));
  }
  void* const between = wide ? wide->data : job.output;
  for (int shift = kColumnBits;; shift += kRowBits) {
    const bool first = shift == kColumnBits, last = job.high <= shift + kRowBits;
    const int low = first ? job.low : kColumnBits;
    const int high = std::min(kTileBits, job.high - shift + kColumnBits);
    const auto kernel = first  ? last ? hadamard_pass<S, T, S> : hadamard_pass<S, T, T>
                        : last ? hadamard_pass<T, T, S>
                               : hadamard_pass<T, T, T>;
    const int64_t blocks = ceil_div(job.count, int64_t{1} << (shift + kRowBits))
                           << (shift - kColumnBits);
    launch(gpu, kernel, blocks, {kThreads, kGroup * kThreads * kPacketBytes},
           Job{first ? job.input : between, last ? job.output : between, job.count,
               first ? job.scale : 1, shift, (1u << high) - (1u << low)});
    if (last) return;
  }
}

}  // namespace

void hadamard(const Hadamard& job, Gpu gpu) {
  with_real_storage(job.dtype, [&](auto s, auto t) { run<decltype(s), decltype(t)>(job, gpu); });
}

}  // namespace structops::butterfly
