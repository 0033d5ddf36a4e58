// The eigensolvers and the work in their basis: small matrices one to a lane, and large ones
// one at a time.
// Derived in nbs/spectral/13_eigh.ipynb, nbs/spectral/14_functions.ipynb and
// nbs/spectral/12_dominant.ipynb, and explained in nbs/spectral/30_kernels.ipynb.
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("peel-loops")  // unrolls loops of a known size, as clang does unasked
#endif

#include "spectral/dominant.h"
#include "spectral/eigenbasis.h"
#include "spectral/factored_eigh.h"
#include "spectral/matrix_per_thread.h"
#include "spectral/one_sided_in_lanes.h"
#include "spectral/tridiagonal.h"

namespace structops::spectral {
namespace {

// The solver for one matrix is a faster kind, so it pays from smaller sizes than other work does:
// if most lanes would be idle, or in float64, which has few.
template <class T>
bool one_at_a_time(const Batch& job, Threads threads, bool solves) {
  const bool idle = job.n >= 12 && 96 * ceil_div(job.count, threads.count) <= job.n * kLanes<T>;
  if (solves && (idle || (sizeof(T) == 8 && job.n >= 20))) return true;
  return job.n > kLargestHeld && !fills_lanes<T>(job, threads);
}

}  // namespace

template <template <class> class Job, class T>
void decompose(const Job<T>& job, Threads threads) {
  constexpr bool kSolves = std::is_same_v<Job<T>, Eigh<T>>;
  constexpr bool kSquares = std::is_same_v<Job<T>, Dominant<T>>;
  using Work = std::conditional_t<kSolves, Jacobi<T>,
                                  std::conditional_t<kSquares, Squaring<T>, InEigenbasis>>;
  const double n = job.n,
               work = kSolves ? 20 * n * n * n + 500 : (kSquares ? 8 : 3) * n * n * (n + 8);
  if constexpr (!kSquares) {
    if (one_at_a_time<T>(job, threads, kSolves)) {
      using Alone = std::conditional_t<kSolves, FactoredEigh<T, BlockSweeps<T>, Tridiagonal<T>>,
                                       InEigenbasis>;
      return run_teams<Alone, RowTeam<T>>(job, work / kLanes<T>, threads);
    }
  }
  if constexpr (kSolves) {
    if (job.n == 3) return run_teams<Fixed<Work, 3>, SimdTeam<T>>(job, work, threads);
  }
  run_teams<Work, SimdTeam<T>>(job, work, threads);
}

STRUCTOPS_INSTANTIATE(decompose, Eigh);
STRUCTOPS_INSTANTIATE(decompose, EighGradient);
STRUCTOPS_INSTANTIATE(decompose, Map);
STRUCTOPS_INSTANTIATE(decompose, Dominant);

}  // namespace structops::spectral
