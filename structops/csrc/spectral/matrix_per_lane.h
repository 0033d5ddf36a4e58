// The CPU's team (see matrix_team.h): one thread, with a matrix in each lane of its vectors.
//
// Entry (i, j) of all those matrices is one vector, so a kernel needs no shuffle and no branch.
// Tensors are transposed into that layout on the way in, and back on the way out. With a plain
// number for N, the team has a single matrix.
//
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#include <algorithm>

#include "common/cpu/deinterleave.h"
#include "common/cpu/scratch.h"
#include "common/cpu/threads.h"
#include "common/cpu/vec_ops.h"
#include "common/strided_rows.h"
#include "spectral/kernels.h"
#include "spectral/local_matrix.h"

namespace structops::spectral {

template <class T, class N = Vec<T>>
class SimdTeam {
 public:
  using Number = N;
  static constexpr int kCount = sizeof(N) / sizeof(T), kPadding = 1;

  // Lanes past the last of `count` matrices repeat it, and are not stored.
  SimdTeam(N* memory, int64_t first, int64_t count)
      : memory_(memory), first_(first), live_(std::min<int64_t>(kCount, count - first)) {}

  int64_t index() const { return first_; }

  // Long strides are made odd, or a column would fall into a few sets of the cache.
  LocalMatrix<N> local(int rows, int columns) {
    const int stride = columns + (kCount > 1 && columns % 16 == 0);
    return {std::exchange(memory_, memory_ + rows * stride), rows, columns, stride};
  }

  void load(LocalMatrix<N> matrix, const T* tensor) const { copy(matrix, tensor); }
  void store(T* tensor, LocalMatrix<N> matrix) const { copy(matrix, tensor); }

  void store(T* tensor, LocalMatrix<N> matrix, LocalMatrix<N> places) const {
    const int64_t rows = matrix.rows, columns = matrix.columns, stride = matrix.stride * kCount;
    for (int j = 0; j < columns; ++j) {
      const auto place = __builtin_convertvector(structops::load<Vec<T, kCount>>(&places[j]),
                                                 Vec<int32_t, kCount>);
      const T* from = reinterpret_cast<const T*>(&matrix[j]);
      for (int lane = 0; lane < live_; ++lane) {
        T* to = tensor + (first_ + lane) * rows * columns + place[lane];
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; ++i) to[i * columns] = from[i * stride + lane];
      }
    }
  }

  template <class F>
  void each(int n, F f) const {
    for (int i = 0; i < n; ++i) f(i);
  }

  template <class F>
  void across(int n, F f) const {
    each(n, f);
  }

  template <class F>
  void each(int m, int n, F f) const {
    for (int i = 0; i < m; ++i) {
      const auto in_row = f(i);
#pragma GCC unroll 4
      for (int j = 0; j < n; ++j) in_row(j);
    }
  }

  template <class F>
  void each_above(int n, int gap, F f) const {
    for (int i = 0; i + gap < n; ++i) {
      const auto in_row = f(i);
      for (int j = i + gap; j < n; ++j) in_row(j);
    }
  }

  template <class F>
  N sum(int n, F f) const {
    return fold(n, f, [](N a, N b) { return a + b; });
  }

  template <class F>
  N largest(int n, F f) const {
    return fold(n, f, [](N a, N b) { return larger(a, b); });
  }

  template <class F>
  N largest_across(int n, F f) const {
    return largest(n, f);
  }

  template <class F>
  bool any(int n, F f) const {
    for (int i = 0; i < n; ++i) {
      if (any_lane(f(i))) return true;
    }
    return false;
  }

  template <int R, int C, bool Upper = false, class F>
  void product(int m, int n, int depth, MatrixView<N> a, MatrixView<N> b, F f) const {
    for (int i = 0; i < m; i += R) {
      for (int j = Upper ? i : 0; j < n; j += C) {
        const N *rows[R], *columns[C];  // past an edge, they repeat the first
#pragma GCC unroll 8
        for (int r = 0; r < R; ++r) rows[r] = &a(i + r < m ? i + r : i, 0);
#pragma GCC unroll 8
        for (int c = 0; c < C; ++c) columns[c] = &b(0, j + c < n ? j + c : j);
        N sums[R * C] = {};
        for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
          for (int s = 0; s < R * C; ++s) {
            sums[s] += rows[s / C][k * a.across] * columns[s % C][k * b.down];
          }
        }
#pragma GCC unroll 16
        for (int s = 0; s < R * C; ++s) {
          const int row = i + s / C, column = j + s % C;
          if (row < m && column < n && (!Upper || column >= row)) f(row, column, sums[s]);
        }
      }
    }
  }

 protected:
  N* memory_;

 private:
  template <class F, class Join>
  static N fold(int n, F f, Join join) {
    N a{}, b{}, c{}, d{};
    int i = 0;
    for (; i + 4 <= n; i += 4) {
      a = join(a, f(i)), b = join(b, f(i + 1)), c = join(c, f(i + 2)), d = join(d, f(i + 3));
    }
    for (; i < n; ++i) a = join(a, f(i));
    return join(join(a, b), join(c, d));
  }

  // Into the matrix if the tensor is const, and else out of it.
  template <class Stored>
  __attribute__((noinline)) void copy(LocalMatrix<N> matrix, Stored* tensor) const {
    const int size = matrix.rows * matrix.columns;
    const int run = matrix.stride == matrix.columns ? size : matrix.columns;
    tensor += first_ * size;
    for (int i = 0; i * run < size; ++i) transpose(&matrix(i, 0), tensor + i * run, run, size);
  }

  // The last block of a run overlaps the one before it.
  template <class Stored>
  STRUCTOPS_INLINE void transpose(N* numbers, Stored* run, int length, int64_t size) const {
    constexpr bool kIn = std::is_const_v<Stored>;
    if constexpr (kCount > 1) {
      if (length >= kCount && live_ == kCount) {
        for (int start = 0; start < length; start += kCount) {
          const int first = std::min(start, length - kCount);
          transpose_block(numbers + first, run + first, size);
        }
        return;
      }
    }
    for (int lane = 0; lane < (kIn ? kCount : live_); ++lane) {
      Stored* own = run + std::min(lane, live_ - 1) * size;
      T* scalars = reinterpret_cast<T*>(numbers) + lane;
      for (int k = 0; k < length; ++k) {
        if constexpr (kIn) {
          scalars[k * kCount] = own[k];
        } else {
          own[k] = scalars[k * kCount];
        }
      }
    }
  }

  template <class Stored>
  STRUCTOPS_INLINE static void transpose_block(N* numbers, Stored* rows, int64_t size) {
    constexpr bool kIn = std::is_const_v<Stored>;
    const auto place = [&](int lane) { return rows + lane * size; };
    N turned[kCount];
    load_records<T>(turned, [&](int lane) -> const void* {
      return kIn ? static_cast<const void*>(place(lane)) : numbers + lane;
    });
#pragma GCC unroll 16
    for (int k = 0; k < kCount; ++k) {
      if constexpr (kIn) {
        numbers[k] = turned[k];
      } else {
        structops::store(place(k), turned[k]);
      }
    }
  }

  int64_t first_;
  int live_;
};

// The same work, compiled for one size. With 3x3 matrices, loops cost more than their bodies.
template <class Work, int Size>
struct Fixed : Work {
  template <class Team, class Job>
  static void run(Team& team, Job job) {
    job.n = Size;
    if constexpr (std::is_base_of_v<Tall, Job>) job.m = Size;
    Work::run(team, job);
  }
};

// Whether a matrix to a lane beats one at a time. Larger ones would leave the cache.
template <class T>
bool fills_lanes(const Batch& job, Threads threads) {
  constexpr int kLargest = 40;
  return job.n <= kLargest && 64 * ceil_div(job.count, threads.count) > job.n * kLanes<T>;
}

// `work` is roughly how many vector multiply-adds one team does.
template <class Work, class Team, class Job>
void run_teams(const Job& job, double work, Threads threads) {
  using N = typename Team::Number;
  const int64_t teams = ceil_div(job.count, Team::kCount);
  threads = threads.for_work(work * teams);
  threads.count = std::min<int64_t>(threads.count, teams);
  threads.split(teams, [&](int, int64_t begin, int64_t end) __attribute__((flatten)) {
    const Scratch memory(Work::numbers(job) * Team::kPadding * sizeof(N));
    for (int64_t index = begin; index < end; ++index) {
      Team team(memory.as<N>(), index * Team::kCount, job.count);
      Work::run(team, job);
    }
  });
}

}  // namespace structops::spectral
