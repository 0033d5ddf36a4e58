// The SVD and the work in its bases: small matrices one to a lane, and large ones one at a time.
// Derived in nbs/spectral/17_svd.ipynb and nbs/spectral/18_polar.ipynb, and explained in
// nbs/spectral/32_one_sided.ipynb.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("peel-loops")  // unrolls loops of a known size, as clang does unasked
#endif

#include "spectral/matrix_per_thread.h"
#include "spectral/one_sided_in_lanes.h"
#include "spectral/singular_basis.h"
#include "spectral/svd.h"

namespace structops::spectral {

template <template <class> class Job, class T>
void decompose(const Job<T>& job, Threads threads) {
  constexpr bool kSolves = std::is_same_v<Job<T>, Svd<T>>;
  using Work = std::conditional_t<kSolves, JacobiSvd<T>, InSingularBasis>;
  const double n = job.n, work = (kSolves ? 20 : 4) * n * (n + 4) * job.m;
  if (job.m == 3 && job.n == 3) return run_teams<Fixed<Work, 3>, SimdTeam<T>>(job, work, threads);
  if (job.n < RowTeam<T>::kShortest || fills_lanes<T>(job, threads)) {
    return run_teams<Work, SimdTeam<T>>(job, work, threads);
  }
  using Alone = std::conditional_t<kSolves, JacobiSvd<T, BlockSweeps<T>>, InSingularBasis>;
  run_teams<Alone, RowTeam<T>>(job, 2 * work / kLanes<T>, threads);
}

STRUCTOPS_INSTANTIATE(decompose, Svd);
STRUCTOPS_INSTANTIATE(decompose, Singular);

}  // namespace structops::spectral
