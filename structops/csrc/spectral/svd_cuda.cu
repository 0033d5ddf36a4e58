// The SVD and the work in its bases, with a thread for every three or so entries of a matrix.
// Derived in nbs/spectral/17_svd.ipynb and nbs/spectral/18_polar.ipynb, and explained in
// nbs/spectral/32_one_sided.ipynb.
#include "spectral/singular_basis.h"
#include "spectral/svd.h"

namespace structops::spectral {

template <template <class> class Job, class T>
void decompose(const Job<T>& job, Gpu gpu) {
  using Work = std::conditional_t<std::is_same_v<Job<T>, Svd<T>>, JacobiSvd<T>, InSingularBasis>;
  run_teams<Work, T>(job, ceil_div(job.m * job.n, 3), gpu);
}

STRUCTOPS_INSTANTIATE(decompose, Svd);
STRUCTOPS_INSTANTIATE(decompose, Singular);

}  // namespace structops::spectral
