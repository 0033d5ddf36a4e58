// What a gradient is multiplied by in the eigenbasis: one weight for each pair of eigenvalues.
// The notebooks on eigh and on matrix functions derive them.
#pragma once

#include "common/team.h"
#include "spectral/kernels.h"

namespace structops::spectral {

template <class T, class N>
struct Spectrum {
  Grid<N> values;
  N tolerance;
  N poison;  // 0, or NaN if the matrix is indefinite

  STRUCTOPS_TEAM Spectrum(Grid<N> ascending, const Decomposed<T>& job) : values(ascending) {
    const N size = larger(-values[0], values[job.n - 1]);
    tolerance = job.tolerance * size;
    poison = values[0] < -job.slack * size ? N{} + kNaN<T> : N{};
  }

  STRUCTOPS_TEAM N clamped(int i) const { return larger(N{}, values[i]) + poison; }

  // 1 / (values[j] - values[i]) for j >= i, or `otherwise` if the two are equal within rounding.
  STRUCTOPS_TEAM N inverse_gap(int i, int j, T otherwise) const {
    const N gap = values[j] - values[i];
    return gap <= tolerance ? N{} + otherwise : 1 / gap;
  }

  // The first `terms` of that quotient's geometric series, by doubling.
  STRUCTOPS_TEAM N series(int i, int j, int64_t terms) const {
    const N inverse = values[j] <= tolerance ? poison : 1 / clamped(j);
    const N ratio = values[j] <= tolerance ? N{} : clamped(i) / clamped(j);
    N total{}, power = ratio, block = N{} + 1;  // `block` is the sum of the terms below `power`
    for (; terms > 0; terms >>= 1, block += block * power, power *= power) {
      power = power < kEpsilon<T> / 4 ? N{} : power;  // it is on its way to a slow denormal
      if (terms & 1) total = block + power * total;
    }
    return total * inverse;
  }
};

// A function of the eigenvalues, and its divided differences.
template <class T, class N>
struct Mapped {
  Spectrum<T, N> spectrum;
  Grid<N> arguments;  // the eigenvalues after clamping and shifting, or the roots of those
  Function function;
  int first_kept;

  template <class Team>
  STRUCTOPS_TEAM Mapped(Team& team, Grid<N> values, const Map<T>& job)
      : spectrum(values, job),
        arguments(team.grid(1, job.n)),
        function(job.function),
        first_kept(job.n - job.rank) {
    team.each(job.n, [&](int i) {
      const N shifted = spectrum.clamped(i) + job.eps;
      arguments[i] = function == Function::kLog ? shifted : root(shifted);
    });
  }

  STRUCTOPS_TEAM N image(int i) const {
    if (function == Function::kSqrt) return arguments[i];
    if (function == Function::kInverseSqrt) return 1 / arguments[i];
    if (function == Function::kLog) return by_lane(arguments[i], [](T x) { return std::log(x); });
    return N{} + T(i >= first_kept);
  }

  // For j >= i.
  STRUCTOPS_TEAM N slope(int i, int j) const {
    const N low = arguments[i], high = arguments[j];
    if (function == Function::kSqrt) return low + high == 0 ? N{} : 1 / (low + high);
    if (function == Function::kInverseSqrt) return -1 / (low * high) / (low + high);
    if (function == Function::kLog) {
      const N gap = high - low;
      return gap == 0 ? 1 / low : by_lane(gap / low, [](T x) { return std::log1p(x); }) / gap;
    }
    return i < first_kept && j >= first_kept ? spectrum.inverse_gap(i, j, kNaN<T>) : N{};
  }
};

}  // namespace structops::spectral
