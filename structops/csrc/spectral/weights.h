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
    team.each(n, [&](int i) {
      N sum{};
      for (int k = 0; k < n; ++k) sum += v(k, i) * v(k, i) * spare[k];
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

// A function of the eigenvalues, and its divided differences.
template <class T, class N>
struct Mapped {
  Spectrum<T, N> spectrum;
  LocalMatrix<N> arguments;  // of the function, or their roots
  Function function;
  int first_kept;

  // As `arguments_of` in structops.spectral.functions. It overwrites `spare`.
  template <class Team>
  STRUCTOPS_DEVICE Mapped(Team& team, LocalMatrix<N> values, LocalMatrix<N> v, LocalMatrix<N> spare,
                          const Map<T>& job)
      : spectrum(values, job),
        arguments(team.local(1, job.n)),
        function(job.function),
        first_kept(job.n - job.rank) {
    if (function == Function::kProjector) return;
    if (job.trusted) spectrum.poison = N{};
    const bool needs_rank = function != Function::kSqrt && !job.trusted && !(job.eps > 0);
    const T singular = needs_rank ? 4 * job.noise + job.slack * job.slack : job.noise;
    const N reach = job.reach * spectrum.size;
    const auto shifted = [&](int i) { return spectrum.clamped(i) + job.eps; };

    // No own scale is above the largest eigenvalue, so most teams need none.
    const LocalMatrix<N> scales = team.local(1, job.n);
    if (team.any(1, [&](int) { return shifted(0) <= 2 * singular * spectrum.size + reach; })) {
      spectrum.own_scales(team, v, spare, scales);
    } else {
      team.each(job.n, [&](int i) { scales[i] = N{}; });
    }
    const N poison = team.sum(needs_rank ? job.n : 0, [&](int i) {
      return shifted(i) <= singular * scales[i] + reach ? N{} + kNaN<T> : N{};
    });
    team.each(job.n, [&](int i) {
      const N noise = job.noise * scales[i] + reach, lost = job.trusted ? noise : N{} + job.eps;
      const N x = (shifted(i) <= noise ? lost : shifted(i)) + poison;
      arguments[i] = function == Function::kLog ? x : root(x);
    });
  }

  STRUCTOPS_DEVICE N image(int i) const {
    if (function == Function::kSqrt) return arguments[i];
    if (function == Function::kInverseSqrt) return 1 / arguments[i];
    if (function == Function::kLog) return by_lane(arguments[i], [](T x) { return std::log(x); });
    return N{} + T(i >= first_kept);
  }

  // For j >= i.
  STRUCTOPS_DEVICE N slope(int i, int j) const {
    if (function == Function::kProjector) {
      if (i >= first_kept || j < first_kept) return N{};
      const N gap = spectrum.values[j] - spectrum.values[i];
      return gap <= spectrum.tolerance ? N{} + kNaN<T> : 1 / gap;
    }
    // An eigenvalue that counts as zero may come after a smaller one that does not.
    const N a = arguments[i], b = arguments[j], low = b < a ? b : a, high = b < a ? a : b;
    if (function == Function::kSqrt) return low + high == 0 ? N{} : 1 / (low + high);
    if (function == Function::kInverseSqrt) return -1 / (low * high) / (low + high);
    const N gap = high - low;
    return gap == 0 ? 1 / low : by_lane(gap / low, [](T x) { return std::log1p(x); }) / gap;
  }
};

}  // namespace structops::spectral
