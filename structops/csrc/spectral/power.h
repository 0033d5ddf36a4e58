// Power iteration and its two gradients, for a team of either device.
//
// They touch the matrix through three products of n^2 multiply-adds each. `Held` has those for a
// matrix that is copied into working memory, and each device has a `Streamed` for larger ones.
//
// Derived in nbs/spectral/10_power.ipynb and nbs/spectral/11_series.ipynb, and explained in
// nbs/spectral/30_kernels.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/matrix_team.h"

namespace structops::spectral {

template <class Team>
struct Held {
  using N = typename Team::Number;
  Team& team;
  LocalMatrix<N> m;

  template <class T>
  STRUCTOPS_DEVICE Held(Team& owner, const Iteration<T>& job)
      : team(owner), m(team.local(job.n, job.n)) {
    team.load(m, job.matrix);
  }

  // y = M x
  STRUCTOPS_DEVICE void times(LocalMatrix<N> x, LocalMatrix<N> y) const {
    team.template product<4, 1>(m.rows, 1, m.rows, m, x.transposed(),
                                [=](int i, int, N sum) { y[i] = sum; });
  }

  // y = M^T x
  STRUCTOPS_DEVICE void transposed_times(LocalMatrix<N> x, LocalMatrix<N> y) const {
    team.template product<1, 4>(1, m.rows, m.rows, x, m, [=](int, int j, N sum) { y[j] = sum; });
  }

  // Stores the sum of the outer products of left's rows with right's. The matrix is lost.
  template <class T>
  STRUCTOPS_DEVICE void store_outer(T* result, LocalMatrix<N> left, LocalMatrix<N> right) const {
    team.template product<2, 4>(m.rows, m.rows, left.rows, left.transposed(), right,
                                [m = m](int i, int j, N sum) { m(i, j) = sum; });
    team.store(result, m);
  }
};

template <class T, template <class> class Matrix>
struct Iterate {
  static constexpr bool kBounded = false;

  template <class Job>
  static int64_t numbers(const Job& job) {
    const int64_t kept = std::is_same_v<Job, UnrolledGradient<T>> ? job.steps + 1 : 1;
    const int64_t matrix = job.n <= kLargestHeld ? local_numbers(job.n, job.n) : 0;
    return matrix + local_numbers(2 * kept + 2, job.n) + local_numbers(1, kept);
  }

  template <class Team, class N>
  STRUCTOPS_DEVICE static N dot(Team& team, LocalMatrix<N> x, LocalMatrix<N> y) {
    return team.sum(x.columns, [=](int i) { return x[i] * y[i]; });
  }

  // Sets v = u / |u| and returns 1 / |u|; or, if u is zero, sets v = otherwise and returns 0.
  template <class Team, class N>
  STRUCTOPS_DEVICE static N normalise(Team& team, LocalMatrix<N> u, LocalMatrix<N> otherwise,
                                      LocalMatrix<N> v) {
    const int n = u.columns;
    const N peak = team.largest(n, [=](int i) { return binade(u[i]); });
    const N scale = 1 / larger(peak, N{} + kTiny<T>);
    const N length = root(team.sum(n, [=](int i) { return (u[i] * scale) * (u[i] * scale); }));
    team.each(n, [=](int i) { v[i] = length == 0 ? otherwise[i] : u[i] * scale / length; });
    return length == 0 ? N{} : scale / length;
  }

  // result = (g - v v^T g) * factor
  template <class Team, class N>
  STRUCTOPS_DEVICE static void reject(Team& team, LocalMatrix<N> g, LocalMatrix<N> v, N factor,
                                      LocalMatrix<N> result) {
    const N along = dot(team, v, g);
    team.each(g.columns, [=](int i) { result[i] = (g[i] - along * v[i]) * factor; });
  }

  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const Power<T>& job) {
    const Matrix<Team> matrix(team, job);
    const auto u = team.local(1, job.n), v = team.local(1, job.n);
    team.load(u, job.vector);
    for (int k = 0; k <= job.steps; ++k) {
      if (k > 0) matrix.times(v, u);
      normalise(team, u, k > 0 ? v : u, v);
    }
    team.store(job.result, v);
  }

  // The steps are taken again, which costs less than saving them would.
  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const UnrolledGradient<T>& job) {
    using N = typename Team::Number;
    const int n = job.n, steps = job.steps;
    const Matrix<Team> matrix(team, job);
    const LocalMatrix<N> v = team.local(steps + 1, n), h = team.local(steps, n);
    const LocalMatrix<N> u = team.local(1, n), g = team.local(1, n),
                         inverse = team.local(1, steps + 1);
    team.load(u, job.vector);
    for (int k = 0; k <= steps; ++k) {
      if (k > 0) matrix.times(v.row(k - 1), u);
      const N found = normalise(team, u, k > 0 ? v.row(k - 1) : u, v.row(k));
      team.each(1, [=](int) { inverse[k] = found; });
    }
    team.load(g, job.grad);
    for (int k = steps; k > 0; --k) {
      reject(team, g, v.row(k), inverse[k], h.row(k - 1));
      if (k == 1 && !job.d_vector) break;
      matrix.transposed_times(h.row(k - 1), u);
      team.each(n, [=](int i) { g[i] = inverse[k] == 0 ? g[i] : u[i]; });
    }
    if (job.d_vector) {
      reject(team, g, v.row(0), inverse[0], g);
      team.store(job.d_vector, g);
    }
    if (job.d_matrix) matrix.store_outer(job.d_matrix, h, v);
  }

  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const SeriesGradient<T>& job) {
    using N = typename Team::Number;
    const int n = job.n;
    const Matrix<Team> matrix(team, job);
    const LocalMatrix<N> v = team.local(1, n), u = team.local(1, n);
    const LocalMatrix<N> term = team.local(1, n), total = team.local(1, n);
    team.load(v, job.vector);
    matrix.times(v, u);
    const N value = dot(team, v, u), inverse = value == 0 ? N{} : 1 / value;
    team.load(u, job.grad);
    for (int k = 0; k <= job.steps; ++k) {
      if (k > 0) matrix.transposed_times(term, u);
      reject(team, u, v, inverse, term);
      team.each(n, [=](int i) { total[i] = k > 0 ? total[i] + term[i] : term[i]; });
    }
    matrix.store_outer(job.d_matrix, total, v);
  }
};

}  // namespace structops::spectral
