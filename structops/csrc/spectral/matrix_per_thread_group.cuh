// A GPU's team (see matrix_team.h): 1 to 256 threads on one matrix, which is in shared memory.
//
// A block holds as many teams as fill 128 threads, so tiny matrices share a warp. All of its teams
// take the same steps, and so one barrier serves them all.
//
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_exchange.cuh"
#include "common/scalar_math.h"
#include "spectral/local_matrix.h"

namespace structops::spectral {

constexpr int kWidestTeam = 256;

template <class T>
class ThreadGroupTeam {
 public:
  using Number = T;

  // A team past the last of `count` matrices repeats it, and stores nothing.
  STRUCTOPS_DEVICE ThreadGroupTeam(T* memory, int width, int64_t index, int64_t count)
      : memory_(memory),
        index_(index < count ? index : count - 1),
        live_(index < count),
        width_(width),
        member_(threadIdx.x & (width - 1)) {}

  STRUCTOPS_DEVICE int64_t index() const { return index_; }

  // With an odd stride, a column lies in different banks.
  STRUCTOPS_DEVICE LocalMatrix<T> local(int rows, int columns) {
    const LocalMatrix<T> taken{memory_, rows, columns, columns | 1};
    memory_ += rows * taken.stride;
    return taken;
  }

  STRUCTOPS_DEVICE void load(LocalMatrix<T> matrix, const T* tensor) const {
    const T* own = tensor + index_ * matrix.rows * matrix.columns;
    cells(matrix.rows, matrix.columns,
          [&](int i, int j) { matrix(i, j) = own[i * matrix.columns + j]; });
  }

  STRUCTOPS_DEVICE void store(T* tensor, LocalMatrix<T> matrix) const {
    store_at(tensor, matrix, [](int j) { return j; });
  }

  STRUCTOPS_DEVICE void store(T* tensor, LocalMatrix<T> matrix, LocalMatrix<T> places) const {
    store_at(tensor, matrix, [&](int j) { return static_cast<int>(places[j]); });
  }

  template <class F>
  STRUCTOPS_DEVICE void each(int n, F f) const {
    for (int i = member_; i < n; i += width_) f(i);
    meet();
  }

  template <class F>
  STRUCTOPS_DEVICE void across(int n, F f) const {
    each(n, f);
  }

  template <class F>
  STRUCTOPS_DEVICE void each(int m, int n, F f) const {
    cells(m, n, [&](int i, int j) { f(i)(j); });
  }

  template <class F>
  STRUCTOPS_DEVICE void each_above(int n, int gap, F f) const {
    cells(n, n, [&](int i, int j) {
      if (j >= i + gap) f(i)(j);
    });
  }

  template <class F>
  STRUCTOPS_DEVICE T sum(int n, F f) const {
    return fold(n, f, [](T a, T b) { return a + b; });
  }

  template <class F>
  STRUCTOPS_DEVICE T largest(int n, F f) const {
    // Members must agree, whichever of them holds a NaN.
    return fold(n, f, [](T a, T b) { return std::fmax(a, b); });
  }

  template <class F>
  STRUCTOPS_DEVICE T largest_across(int n, F f) const {
    return largest(n, f);
  }

  template <class F>
  STRUCTOPS_DEVICE bool any(int n, F f) const {
    bool found = false;
    for (int i = member_; i < n; i += width_) found |= f(i);
    return __syncthreads_or(found);
  }

  template <int, int, bool Upper = false, class F>
  STRUCTOPS_DEVICE void product(int m, int n, int depth, MatrixView<T> a, MatrixView<T> b,
                                F f) const {
    cells(m, n, [&](int i, int j) {
      if (Upper && j < i) return;
      T total = 0;
#pragma unroll 4
      for (int k = 0; k < depth; ++k) total += a(i, k) * b(k, j);
      f(i, j, total);
    });
  }

  // f(i, the sum over k of term(i, k)), with a warp along each row. The team must be whole warps.
  template <class Term, class F>
  STRUCTOPS_DEVICE void row_sums(int m, int depth, Term term, F f) const {
    for (int i = member_ / kWarp; i < m; i += width_ / kWarp) {
      T total = 0;
#pragma unroll 4
      for (int k = member_ % kWarp; k < depth; k += kWarp) total += term(i, k);
      total = warp_sum(total);
      if (member_ % kWarp == 0) f(i, total);
    }
    meet();
  }

  // The start of shared memory holds a number for each warp.
  static constexpr int kReserved = kWidestTeam / kWarp;

 private:
  STRUCTOPS_DEVICE static void meet() { __syncthreads(); }

  // The quotient comes from a float product, which is far faster than integer division. With the
  // half added it is exact for m n up to 2^20.
  template <class F>
  STRUCTOPS_DEVICE void cells(int m, int n, F f) const {
    const float inverse = 1.0f / n;
    each(m * n, [&](int cell) {
      const int i = static_cast<int>((cell + 0.5f) * inverse);
      f(i, cell - i * n);
    });
  }

  template <class Place>
  STRUCTOPS_DEVICE void store_at(T* tensor, LocalMatrix<T> matrix, Place place) const {
    T* own = tensor + index_ * matrix.rows * matrix.columns;
    cells(live_ ? matrix.rows : 0, matrix.columns,
          [&](int i, int j) { own[i * matrix.columns + place(j)] = matrix(i, j); });
  }

  template <class F, class Join>
  STRUCTOPS_DEVICE T fold(int n, F f, Join join) const {
    T total = 0;
    for (int i = member_; i < n; i += width_) total = join(total, f(i));
    for (int bit = 0; bit < kLaneBits && width_ >> bit > 1; ++bit) {
      total = join(total, from_lane(total, bit));
    }
    if (width_ > kWarp) {
      T* by_warp = reinterpret_cast<T*>(shared_memory) + (threadIdx.x - member_) / kWarp;
      if (member_ % kWarp == 0) by_warp[member_ / kWarp] = total;
      meet();
      total = by_warp[0];
      for (int warp = 1; warp < width_ / kWarp; ++warp) total = join(total, by_warp[warp]);
    }
    meet();
    return total;
  }

  T* memory_;
  int64_t index_;
  bool live_;
  int width_, member_;
};

template <class T, class Job>
struct TeamJob {
  Job job;
  T* overflow;      // the teams' memory, if shared memory is too small for it
  int64_t numbers;  // for each team
  int64_t spread;   // the teams that have memory of their own
  int width;
};

// The blocks that share a multiprocessor's registers. Large matrices leave room for few anyway.
template <class Work, bool Shared>
constexpr int kResident = Work::kBounded ? 3
                          : Shared       ? 2
                                         : 1;

template <class Work, class T, class Job, bool Shared>
__global__ void __launch_bounds__(kWidestTeam, (kResident<Work, Shared>))
    team_kernel(TeamJob<T, Job> all, int64_t blocks) {
  const int teams = blockDim.x / all.width, own = threadIdx.x / all.width;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    T* memory = Shared ? reinterpret_cast<T*>(shared_memory) + ThreadGroupTeam<T>::kReserved +
                             own * all.numbers
                       : all.overflow + (block * teams + own) * all.numbers;
    for (int64_t first = block * teams; first < all.job.count; first += all.spread) {
      ThreadGroupTeam<T> team(memory, all.width, first + own, all.job.count);
      Work::run(team, all.job);
    }
  }
}

// A team has about `members` threads. Work::kBounded says that its memory is always small.
template <class Work, class T, class Job>
void run_teams(const Job& job, int members, const Gpu& gpu) {
  constexpr int64_t kOverflowBytes = 256 << 20;
  const int width = std::min(1 << ceil_log2(members), kWidestTeam);
  const int threads = std::max(width, 128), teams = threads / width;
  const int64_t numbers = Work::numbers(job) | 1, bytes = teams * numbers * sizeof(T);
  const int reserved = ThreadGroupTeam<T>::kReserved * sizeof(T);
  int64_t blocks = ceil_div(job.count, teams);
  if constexpr (!Work::kBounded) {
    if (reserved + bytes > attribute(gpu, cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
      blocks = std::clamp<int64_t>(kOverflowBytes / bytes, 1, blocks);
      const auto memory = gpu.allocate(gpu.device, blocks * bytes);
      return launch(gpu, team_kernel<Work, T, Job, false>, blocks, {threads, reserved},
                    {job, reinterpret_cast<T*>(memory->data), numbers, blocks * teams, width});
    }
  }
  launch(gpu, team_kernel<Work, T, Job, true>, blocks,
         {threads, static_cast<int>(reserved + bytes)},
         {job, nullptr, numbers, blocks * teams, width});
}

}  // namespace structops::spectral
