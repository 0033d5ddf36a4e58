// Matrix functions and the gradients that go through eigenvectors, for a team of either device.
//
// Each changes to the eigenbasis, multiplies by weights, and changes back, without leaving the
// team's working memory. A symmetric product is computed above the diagonal and mirrored.
//
// Derived in nbs/spectral/13_eigh.ipynb and nbs/spectral/14_functions.ipynb.
#pragma once

#include "spectral/functions.h"

namespace structops::spectral {

template <class Team>
struct Eigenbasis {
  using N = typename Team::Number;
  Team& team;
  int n;
  LocalMatrix<N> values, diagonal, v, inner, half;

  template <class T>
  STRUCTOPS_DEVICE Eigenbasis(Team& owner, const Decomposed<T>& job)
      : team(owner),
        n(job.n),
        values(team.local(1, n)),
        diagonal(team.local(1, n)),
        v(team.local(n, n)),
        inner(team.local(n, n)),
        half(team.local(n, n)) {
    team.load(values, job.values);
    team.load(v, job.vectors);
  }

  STRUCTOPS_DEVICE void set_half(MatrixView<N> a, MatrixView<N> b) const {
    team.template product<2, 4>(n, n, n, a, b,
                                [half = half](int i, int j, N sum) { half(i, j) = sum; });
  }

  STRUCTOPS_DEVICE void set_inner(MatrixView<N> a, MatrixView<N> b) const {
    team.template product<2, 4, true>(
        n, n, n, a, b, [inner = inner](int i, int j, N sum) { inner(i, j) = inner(j, i) = sum; });
  }

  // inner(i, j) = inner(j, i) = entry(i, j), for j >= i.
  template <class F>
  STRUCTOPS_DEVICE void set_inner(F entry) const {
    team.each_above(
        n, 0, [&](int i) { return [&, i](int j) { inner(i, j) = inner(j, i) = entry(i, j); }; });
  }

  // Stores V X V^T, where X is `diagonal` or else `inner`.
  template <class T>
  STRUCTOPS_DEVICE void store(T* result, bool of_diagonal) const {
    if (of_diagonal) {
      team.across(n, [&](auto j) {
        for (int i = 0; i < n; ++i) half(i, j) = v(i, j) * diagonal[j];
      });
    } else {
      set_half(v, inner);
    }
    set_inner(half, v.transposed());
    team.store(result, inner);
  }
};

struct InEigenbasis {
  static constexpr bool kBounded = false;

  static int64_t numbers(const Batch& job) {
    return 3 * local_numbers(job.n, job.n) + 5 * local_numbers(1, job.n);
  }

  template <class Team, class T>
  STRUCTOPS_DEVICE static void run(Team& team, const EighGradient<T>& job) {
    using N = typename Team::Number;
    const Eigenbasis<Team> basis(team, job);
    const LocalMatrix<N> values = basis.values, g = basis.diagonal, x = basis.half;
    if (job.d_values) {
      team.load(g, job.d_values);
    } else {
      team.each(job.n, [=](int i) { g[i] = N{}; });
    }
    if (job.d_vectors) {
      const Spectrum<T, N> spectrum(values, job);
      team.load(basis.inner, job.d_vectors);
      basis.set_half(basis.v.transposed(), basis.inner);
      const auto weigh = [&](auto term) {
        basis.set_inner([&](int i, int j) {
          const N top = (x(i, j) - x(j, i)) / 2;  // on the diagonal, 0 or NaN
          return i == j ? top + g[i] : term(i, j, top);
        });
      };
      const N close = Ties<T, N>::close_gap(spectrum, job);
      if (job.terms) {
        weigh([&](int i, int j, N top) { return spectrum.series(i, j, job.terms) * top; });
        team.each(1, [&](int) { basis.inner(0, 0) += spectrum.poison; });
      } else if (team.any(job.n - 1, [=](int i) { return values[i + 1] - values[i] <= close; })) {
        const Ties<T, N> ties(team, spectrum, basis.v, x, g, job);
        weigh([&](int i, int j, N top) { return top / ties.divisor(i, j); });
      } else {
        weigh([&](int i, int j, N top) { return top / (values[j] - values[i]); });
      }
    }
    basis.store(job.d_matrix, !job.d_vectors);
  }

  template <class Team, class T>
  STRUCTOPS_DEVICE static void run(Team& team, const Map<T>& job) {
    const Eigenbasis<Team> basis(team, job);
    const Mapped<T, typename Team::Number> mapped(team, basis.values, basis.v, basis.diagonal, job);
    if (job.grad) {
      const auto inner = basis.inner;
      team.load(inner, job.grad);
      basis.set_inner([&](int i, int j) { return inner(i, j) / 2 + inner(j, i) / 2; });
      basis.set_half(inner, basis.v);
      basis.set_inner(basis.v.transposed(), basis.half);
      basis.set_inner([&](int i, int j) { return inner(i, j) * mapped.slope(i, j); });
    }
    basis.store(job.result, !job.grad);
  }
};

}  // namespace structops::spectral
