// The eigensolvers and the work in their basis, with a thread for each 2x2 block of a matrix: a
// 3x3 matrix has four threads, and a 32x32 one a block.
// Derived in nbs/spectral/13_eigh.ipynb, nbs/spectral/14_functions.ipynb and
// nbs/spectral/12_dominant.ipynb, and explained in nbs/spectral/30_kernels.ipynb.
#include "spectral/dominant.h"
#include "spectral/eigenbasis.h"
#include "spectral/factored_eigh.h"

namespace structops::spectral {

template <template <class> class Job, class T>
void decompose(const Job<T>& job, Gpu gpu) {
  using Work = std::conditional_t<
      std::is_same_v<Job<T>, Eigh<T>>, Jacobi<T>,
      std::conditional_t<std::is_same_v<Job<T>, Dominant<T>>, Squaring<T>, InEigenbasis>>;
  if constexpr (std::is_same_v<Job<T>, Eigh<T>>) {
    if (job.n > kLargestHeld) return run_teams<FactoredEigh<T>, T>(job, kWidestTeam, gpu);
  }
  run_teams<Work, T>(job, ceil_div(job.n * job.n, 4), gpu);
}

STRUCTOPS_INSTANTIATE(decompose, Eigh);
STRUCTOPS_INSTANTIATE(decompose, EighGradient);
STRUCTOPS_INSTANTIATE(decompose, Map);
STRUCTOPS_INSTANTIATE(decompose, Dominant);

}  // namespace structops::spectral
