// A function of the eigenvalues, and the slopes of its chords, for a team of either device.
// Derived in nbs/spectral/14_functions.ipynb.
#pragma once

#include "spectral/weights.h"

namespace structops::spectral {

template <class T, class N>
struct Mapped {
  Spectrum<T, N> spectrum;
  LocalMatrix<N> arguments;  // of the function, or their roots
  LocalMatrix<N> kept;       // under an rtol: 1, or 0 for an eigenvalue that stays zero
  LocalMatrix<N> images, leads;
  const Map<T>& job;

  // As `arguments_of` in structops.spectral.functions. It overwrites `spare`.
  template <class Team>
  STRUCTOPS_DEVICE Mapped(Team& team, LocalMatrix<N> values, LocalMatrix<N> v, LocalMatrix<N> spare,
                          const Map<T>& map)
      : spectrum(values, map),
        arguments(team.local(1, map.n)),
        kept(team.local(1, map.n)),
        images(spare),
        leads(team.local(1, map.n)),
        job(map) {
    if (is(Function::kProjector) || is(Function::kExp)) {
      arguments = values;
    } else {
      find_arguments(team, v);
    }
    // A power's slope is a multiple of its lead, which is in range whenever the slope is.
    const bool has_images = !job.grad || drops() || is(Function::kExp);
    team.each(job.n, [&](int i) {
      if (has_images) images[i] = drops() ? (kept[i] > 0 ? image(i) : spectrum.poison) : image(i);
      if (job.grad && is(Function::kPower)) leads[i] = raised(i, job.power - (job.power > 0));
    });
  }

  // For j >= i.
  STRUCTOPS_DEVICE N slope(int i, int j) const {
    if (!drops()) return chord(i, j);
    const N gap = spectrum.values[j] - spectrum.values[i], count = kept[i] + kept[j];
    const N across =
        (images[j] - images[i]) / (gap <= job.tolerance * spectrum.values[j] ? N{} + kNaN<T> : gap);
    return count == 2 ? chord(i, j) : count == 1 ? across : spectrum.poison;
  }

 private:
  STRUCTOPS_DEVICE bool is(Function function) const { return job.function == function; }
  STRUCTOPS_DEVICE bool drops() const { return job.rtol >= 0; }

  template <class Team>
  STRUCTOPS_DEVICE void find_arguments(Team& team, LocalMatrix<N> v) {
    const LocalMatrix<N> values = spectrum.values, scales = leads;
    if (drops()) spectrum.poison = values[0] >= -job.rtol * spectrum.size ? N{} : spectrum.poison;
    if (job.trusted) spectrum.poison = N{};
    const bool has_pole = is(Function::kPower) ? job.power < 0 : !is(Function::kSqrt);
    const bool needs_rank = has_pole && !job.trusted && !(job.eps > 0) && !drops();
    const T singular = needs_rank || drops() ? 4 * job.noise + job.slack * job.slack : job.noise;
    const N reach = job.reach * spectrum.size;
    const auto shifted = [&](int i) { return spectrum.clamped(i) + job.eps; };

    // No own scale is above the largest eigenvalue, so most teams need none.
    const N least = drops() ? values[0] : shifted(0);
    if (team.any(1, [&](int) { return least <= 2 * singular * spectrum.size + reach; })) {
      spectrum.own_scales(team, v, images, scales);
    } else {
      team.each(job.n, [&](int i) { scales[i] = N{}; });
    }
    const N poison = team.sum(needs_rank ? job.n : 0, [&](int i) {
      return shifted(i) <= singular * scales[i] + reach ? N{} + kNaN<T> : N{};
    });
    team.each(job.n, [&](int i) {
      const N noise = job.noise * scales[i] + reach, lost = job.trusted ? noise : N{} + job.eps;
      const N x = (shifted(i) <= noise ? lost : shifted(i)) + poison;
      arguments[i] = is(Function::kSqrt) || is(Function::kInverseSqrt) ? root(x) : x;
      const N cut = larger(job.rtol * spectrum.size, singular * scales[i] + reach);
      kept[i] = values[i] <= cut ? N{} : N{} + 1;
    });
  }

  // In double, as the rounding of the exponent is multiplied by the argument's logarithm.
  STRUCTOPS_DEVICE N raised(int i, double p) const {
    return by_lane(arguments[i], [p](T x) { return x == x ? T(std::pow(double{x}, p)) : x; });
  }

  STRUCTOPS_DEVICE N image(int i) const {
    if (is(Function::kSqrt)) return arguments[i];
    if (is(Function::kInverseSqrt)) return 1 / arguments[i];
    if (is(Function::kLog)) return by_lane(arguments[i], [](T x) { return std::log(x); });
    if (is(Function::kExp)) return by_lane(arguments[i], [](T x) { return std::exp(x); });
    if (is(Function::kPower)) return raised(i, job.power);
    return N{} + T(i >= job.n - job.rank);
  }

  STRUCTOPS_DEVICE N chord(int i, int j) const {
    // An eigenvalue that counts as zero may come after a smaller one that does not.
    const N a = arguments[i], b = arguments[j], low = b < a ? b : a, high = b < a ? a : b;
    const N gap = high - low;
    if (is(Function::kProjector)) {
      if (i >= job.n - job.rank || j < job.n - job.rank) return N{};
      return gap <= spectrum.tolerance ? N{} + kNaN<T> : 1 / gap;
    }
    if (is(Function::kSqrt)) return low + high == 0 ? N{} : 1 / (low + high);
    if (is(Function::kInverseSqrt)) return -1 / (low * high) / (low + high);
    const T p = job.power;
    if (is(Function::kPower) && p == 0) return 0 * gap;
    const N span = is(Function::kExp) ? gap : by_lane(gap / low, [](T x) { return std::log1p(x); });
    if (is(Function::kLog)) return gap == 0 ? 1 / low : span / gap;
    const N fall = by_lane(is(Function::kExp) ? span : magnitude(p) * span,
                           [](T x) { return -std::expm1(-x); });
    if (is(Function::kExp)) return images[j] * (gap == 0 ? N{} + 1 : fall / gap);
    if (p < 0) return (b < a ? leads[j] : leads[i]) * (gap == 0 ? p / low : -fall / gap);
    const N slope = (b < a ? leads[i] : leads[j]) * (gap == 0 ? N{} + p : fall / (gap / high));
    return high == 0 ? N{} + T(p == 1) : slope;
  }
};

}  // namespace structops::spectral
