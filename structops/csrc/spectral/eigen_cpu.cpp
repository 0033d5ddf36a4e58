// The eigensolver and the work in its basis, with one matrix in each lane.
#include "spectral/eigenbasis.h"
#include "spectral/jacobi.h"

namespace structops::spectral {

template <template <class> class Job, class T>
void decompose(const Job<T>& job, Threads threads) {
  const double n = job.n;
  if constexpr (std::is_same_v<Job<T>, Eigh<T>>) {
    run_teams<Jacobi<T>, Lanes<T>>(job, 24 * n * n * n + 500, threads);
  } else {
    run_teams<InEigenbasis, Lanes<T>>(job, 3 * n * n * (n + 8), threads);
  }
}

STRUCTOPS_INSTANTIATE(decompose, Eigh);
STRUCTOPS_INSTANTIATE(decompose, EighGradient);
STRUCTOPS_INSTANTIATE(decompose, Map);

}  // namespace structops::spectral
