// Power iteration: small matrices one to a lane, and larger ones where they lie, with vectors along
// their rows. Four rows go at a time, so that they share the loads of the other operand.
// Derived in nbs/spectral/10_power.ipynb and nbs/spectral/11_series.ipynb, and explained in
// nbs/spectral/30_kernels.ipynb.
#include "spectral/power.h"

namespace structops::spectral {
namespace {

template <class Team>
struct Streamed {
  using T = typename Team::Number;
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>, kRows = 4;
  const T* m;
  int64_t offset;
  int n, whole;  // the columns that fill vectors

  Streamed(Team& team, const Iteration<T>& job)
      : m(job.matrix), offset(team.index() * job.n * job.n), n(job.n), whole(n / kWidth * kWidth) {}

  // A row past the last repeats it.
  int row(int i) const { return std::min(i, n - 1) * n; }

  void times(LocalMatrix<T> x, LocalMatrix<T> y) const {
    const T* matrix = m + offset;
    for (int i = 0; i < n; i += kRows) {
      V sums[kRows] = {};
      for (int j = 0; j < whole; j += kWidth) {
        const V factor = load<V>(&x[j]);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) sums[r] += load<V>(matrix + row(i + r) + j) * factor;
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        T sum = lane_sum(sums[r]);
        for (int j = whole; j < n; ++j) sum += matrix[row(i + r) + j] * x[j];
        if (i + r < n) y[i + r] = sum;
      }
    }
  }

  void transposed_times(LocalMatrix<T> x, LocalMatrix<T> y) const {
    combine(y.data, n, m + offset, n, [=](int k) { return x[k]; });
  }

  void store_outer(T* result, LocalMatrix<T> left, LocalMatrix<T> right) const {
    for (int i = 0; i < n; ++i) {
      combine(result + offset + i * n, left.rows, right.data, right.stride,
              [=](int k) { return left(k, i); });
    }
  }

  // The sum of `count` rows, each times its weight.
  template <class Weight>
  void combine(T* sum, int count, const T* rows, int stride, Weight weight) const {
    std::fill_n(sum, n, T{0});
    int k = 0;
    for (; k + kRows <= count; k += kRows) add<kRows>(sum, rows, stride, k, weight);
    for (; k < count; ++k) add<1>(sum, rows, stride, k, weight);
  }

  template <int Count, class Weight>
  void add(T* sum, const T* rows, int stride, int first, Weight weight) const {
    T weights[Count];
#pragma GCC unroll 4
    for (int r = 0; r < Count; ++r) weights[r] = weight(first + r);
    rows += first * stride;
    const auto add_at = [&](auto part, int j) {
#pragma GCC unroll 4
      for (int r = 0; r < Count; ++r)
        part += weights[r] * load<decltype(part)>(rows + r * stride + j);
      store(sum + j, load<decltype(part)>(sum + j) + part);
    };
    const int end = n, vectors_end = whole;  // which the stores cannot change
    for (int j = 0; j < vectors_end; j += kWidth) add_at(V{}, j);
    for (int j = vectors_end; j < end; ++j) add_at(T{}, j);
  }
};

}  // namespace

template <template <class> class Job, class T>
void iterate(const Job<T>& job, Threads threads) {
  const double work = (job.steps + 2.0) * job.n * (job.n + 12);
  if (job.n <= kLargestHeld) {
    run_teams<Iterate<T, Held>, SimdTeam<T>>(job, work, threads);
  } else {
    run_teams<Iterate<T, Streamed>, SimdTeam<T, T>>(job, work / kLanes<T>, threads);
  }
}

STRUCTOPS_INSTANTIATE(iterate, Power);
STRUCTOPS_INSTANTIATE(iterate, UnrolledGradient);
STRUCTOPS_INSTANTIATE(iterate, SeriesGradient);

}  // namespace structops::spectral
