// Brings a matrix into the range where its squares are safe, for a team of either device.
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#include "spectral/symmetry.h"

namespace structops::spectral {

// Infinity if some entry is not finite.
template <class Team, class N>
STRUCTOPS_DEVICE N largest_entry(Team& team, LocalMatrix<N> a) {
  return team.largest_across(a.columns, [=](auto j) {
    decltype(+a[j]) most{};  // an entry's binade is at most its magnitude, but is infinite for NaN
    for (int i = 0; i < a.rows; ++i)
      most = larger(most, larger(magnitude(a(i, j)), binade(a(i, j))));
    return most;
  });
}

// The power of two that takes `largest` to about `target`, or NaN if it is not finite.
template <class N, class T>
STRUCTOPS_DEVICE N scale_to(T target, N largest) {
  const N peak = binade(largest);
  return peak < kInfinity<T> ? target / larger(peak, N{} + target * kTiny<T>) : N{} + kNaN<T>;
}

// Loads the scaled symmetric part into `a`, or into its upper triangle, and returns the scale. A
// matrix that is not finite becomes zero. `spare` is overwritten.
template <bool Whole, class Team, class N, class T>
STRUCTOPS_DEVICE N load_symmetric(Team& team, LocalMatrix<N> a, LocalMatrix<N> spare,
                                  const Eigh<T>& job, T target) {
  team.load(a, job.matrix);
  const N largest = largest_entry(team, a);
  require_symmetric(team, a, spare, largest, job.skew);
  const N scale = scale_to(target, largest), half = scale / 2;
  team.each_above(job.n, 0, [=](int i) {
    return [=](int j) {
      a(i, j) = half > 0 ? a(i, j) * half + a(j, i) * half : N{};
      if (Whole) a(j, i) = a(i, j);
    };
  });
  return scale;
}

}  // namespace structops::spectral
