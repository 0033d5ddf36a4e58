// Power iteration: a thread for each row of a small matrix, which stays in shared memory; a block
// for a larger one, whose warps always read along its rows.
// Derived in nbs/spectral/10_power.ipynb and nbs/spectral/11_series.ipynb, and explained in
// nbs/spectral/30_kernels.ipynb.
#include "spectral/power.h"

namespace structops::spectral {
namespace {

template <class Team>
struct Streamed {
  using T = typename Team::Number;
  Team& team;
  int64_t offset;
  int n;
  MatrixView<T> m;

  STRUCTOPS_DEVICE Streamed(Team& owner, const Iteration<T>& job)
      : team(owner), offset(team.index() * job.n * job.n), n(job.n), m{job.matrix + offset, n, 1} {}

  STRUCTOPS_DEVICE void times(LocalMatrix<T> x, LocalMatrix<T> y) const {
    team.row_sums(
        n, n, [&](int i, int k) { return m(i, k) * x[k]; }, [&](int i, T sum) { y[i] = sum; });
  }

  STRUCTOPS_DEVICE void transposed_times(LocalMatrix<T> x, LocalMatrix<T> y) const {
    team.template product<1, 1>(1, n, n, x, m, [&](int, int j, T sum) { y[j] = sum; });
  }

  // The team is a whole block, and so never a spare one.
  STRUCTOPS_DEVICE void store_outer(T* result, LocalMatrix<T> left, LocalMatrix<T> right) const {
    team.template product<1, 1>(n, n, left.rows, left.transposed(), right,
                                [&](int i, int j, T sum) { result[offset + i * n + j] = sum; });
  }
};

}  // namespace

template <template <class> class Job, class T>
void iterate(const Job<T>& job, Gpu gpu) {
  if (job.n <= kLargestHeld) {
    run_teams<Iterate<T, Held>, T>(job, job.n, gpu);
  } else {
    run_teams<Iterate<T, Streamed>, T>(job, kWidestTeam, gpu);
  }
}

STRUCTOPS_INSTANTIATE(iterate, Power);
STRUCTOPS_INSTANTIATE(iterate, UnrolledGradient);
STRUCTOPS_INSTANTIATE(iterate, SeriesGradient);

}  // namespace structops::spectral
