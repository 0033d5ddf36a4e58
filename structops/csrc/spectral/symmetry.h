// Refuses a matrix that is plainly not symmetric, for a team of either device. The test is that of
// `skewed_entries` in structops.spectral.arguments. One cheap pass clears nearly every matrix.
// Derived in nbs/spectral/90_arguments.ipynb.
#pragma once

#include <cassert>
#include <stdexcept>

#include "spectral/kernels.h"
#include "spectral/matrix_team.h"

// Unrolled on a GPU, these loops would take registers that the solver needs.
#ifdef __CUDACC__
#define STRUCTOPS_ROLLED _Pragma("unroll 1")
#else
#define STRUCTOPS_ROLLED
#endif

namespace structops::spectral {

// `peak` is the largest magnitude in `a`, or infinity if it is not finite. `roots` is overwritten.
template <class Team, class N, class T>
STRUCTOPS_DEVICE void require_symmetric(Team& team, LocalMatrix<N> a, LocalMatrix<N> roots, N peak,
                                        const Skew<T>& skew) {
  const int n = a.rows;
  const N plain = skew.of_largest * peak, noise = skew.noise * peak;
  const auto any_pair = [&](auto test) {
    return team.any(n - 1, [&](int i) {
      auto found = N{} > 0;
      STRUCTOPS_ROLLED
      for (int j = i + 1; j < n; ++j) found |= test(i, j, magnitude(a(i, j) - a(j, i)));
      return found;
    });
  };
  const auto suspect = [&](int i, int j, N d) {
    return (d > noise) | (d > plain) | ((a(i, j) == 0) != (a(j, i) == 0));
  };
  if (!any_pair(suspect)) return;
  team.each(n, [=](int i) { roots[i] = root(magnitude(a(i, i))); });
  const auto is_empty = [&](MatrixView<N> x) {  // above the diagonal
    return team.largest(n, [=](int i) {
      N most{};
      STRUCTOPS_ROLLED
      for (int j = i + 1; j < n; ++j) most = larger(most, magnitude(x(i, j)));
      return most;
    }) == 0;
  };
  const auto lower = is_empty(a), upper = is_empty(a.transposed());
  const auto triangle = (lower | upper) & (peak < kInfinity<T>);
  const bool matrix_is_symmetric = !any_pair([&](int i, int j, N d) {
    const N own = roots[i] * roots[j];
    const auto large = ((d > skew.of_own * own) & (d > noise)) | (triangle & (d > T(0x1p-9) * own));
    return (d > plain) | (large & (d <= 4 * own));
  });
#ifdef STRUCTOPS_CUDA
  assert(matrix_is_symmetric);
#else
  if (!matrix_is_symmetric) throw std::runtime_error("structops kernel needs a symmetric matrix");
#endif
}

}  // namespace structops::spectral
