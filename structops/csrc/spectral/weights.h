// What a gradient is multiplied by in the eigenbasis: one weight for each pair of eigenvalues.
// Derived in nbs/spectral/13_eigh.ipynb and nbs/spectral/14_functions.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/matrix_team.h"

namespace structops::spectral {

template <class T, class N>
struct Spectrum {
  LocalMatrix<N> values;
  N size, tolerance;
  N poison;  // 0, or NaN if the matrix is indefinite

  STRUCTOPS_DEVICE Spectrum(LocalMatrix<N> ascending, const Decomposed<T>& job)
      : values(ascending) {
    size = larger(-values[0], values[job.n - 1]);
    tolerance = job.tolerance * size;
    poison = values[0] < -job.slack * size ? N{} + kNaN<T> : N{};
  }

  STRUCTOPS_DEVICE N clamped(int i) const { return larger(N{}, values[i]) + poison; }

  // The variance of the channels that each eigenvector lies in. It overwrites `spare`.
  template <class Team>
  STRUCTOPS_DEVICE void own_scales(Team& team, LocalMatrix<N> v, LocalMatrix<N> spare,
                                   LocalMatrix<N> scales) const {
    const int n = v.rows;
    team.each(n, [&](int k) {
      N sum{};
      for (int j = 0; j < n; ++j) sum += v(k, j) * v(k, j) * magnitude(values[j]);
      spare[k] = sum;
    });
    team.across(n, [&](auto i) {
      auto sum = v(0, i) * v(0, i) * spare[0];
      for (int k = 1; k < n; ++k) sum += v(k, i) * v(k, i) * spare[k];
      scales[i] = sum;
    });
  }

  // The first `terms` of the geometric series of 1 / (values[j] - values[i]), by doubling.
  STRUCTOPS_DEVICE N series(int i, int j, int64_t terms) const {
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

// The table of `pair_terms` in structops.spectral.eigh, for teams that have a close pair.
template <class T, class N>
struct Ties {
  LocalMatrix<N> values, x, g, blur, sizes, on_axis;
  N close, largest_g;
  T tolerance, stored, rounding;

  template <class Team>
  STRUCTOPS_DEVICE Ties(Team& team, const Spectrum<T, N>& spectrum, LocalMatrix<N> v,
                        LocalMatrix<N> products, LocalMatrix<N> d_values,
                        const EighGradient<T>& job)
      : values(spectrum.values),
        x(products),
        g(d_values),
        blur(team.local(1, job.n)),
        sizes(team.local(1, job.n)),
        on_axis(team.local(1, job.n)),
        close(close_gap(spectrum, job)),
        largest_g(team.largest(job.n, [=](int i) { return magnitude(d_values[i]); })),
        tolerance(job.tolerance),
        stored(job.slack * job.slack),
        rounding(job.rounding) {
    spectrum.own_scales(team, v, sizes, blur);
    team.each(job.n, [&](int j) {
      const N value = magnitude(values[j]), one = N{} + 1;
      const N whole = 4 * kEpsilon<T> * spectrum.size, own = root(kEpsilon<T>) * value;
      blur[j] = 8 * kEpsilon<T> * blur[j] + 16 * kEpsilon<T> * value + (own < whole ? own : whole);
      N size{}, entries{};
      for (int i = 0; i < job.n; ++i) {
        size = larger(size, magnitude(x(i, j)));
        entries += v(i, j) == 0 ? N{} : one;
      }
      sizes[j] = size, on_axis[j] = entries == 1 ? one : N{};
    });
  }

  STRUCTOPS_DEVICE static N close_gap(const Spectrum<T, N>& spectrum, const EighGradient<T>& job) {
    return spectrum.tolerance + job.slack * job.slack * spectrum.size;
  }

  // What divides x(i, j) - x(j, i), for j > i: the gap, infinity or NaN.
  STRUCTOPS_DEVICE N divisor(int i, int j) const {
    const N gap = values[j] - values[i], top = magnitude(x(i, j) - x(j, i));
    const N size = sizes[i] + sizes[j], larger_g = larger(magnitude(g[i]), magnitude(g[j]));
    const T share = larger(root(kEpsilon<T>), 2 * stored);
    const T negligible = larger(root(kEpsilon<T>), 0x1p16f * kEpsilon<T>);
    const auto blurred = (gap <= close) & (gap <= larger(blur[i], blur[j]));
    const N level = tolerance + 2 * (blurred ? N{} + rounding : N{} + stored);
    const auto noise = (gap <= close) & (top <= level * size);
    const auto even = magnitude(g[j] - g[i]) <= share * larger_g + tolerance * largest_g;
    const N usual = gap * largest_g;
    const auto doubtful = (top > 32 * usual) | (rounding * size >= negligible * usual);
    const auto repeated = blurred & (noise | (gap == 0) | (on_axis[i] * on_axis[j] == 0));
    const auto swamped = noise & (kEpsilon<T> * size > 4 * usual);
    return noise & even                      ? N{} + kInfinity<T>
           : (repeated & doubtful) | swamped ? N{} + kNaN<T>
                                             : gap;
  }
};

}  // namespace structops::spectral
