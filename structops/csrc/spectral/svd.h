// The SVD, for a team of either device: A = Q R by reflections, and then one-sided Jacobi on the
// columns of R^T, which takes those of Q along.
//
// Each reflection takes the longest column that is left onto the row where it is largest. Nothing
// is moved for that, so R is triangular only up to the order of its columns.
//
// Derived in nbs/spectral/17_svd.ipynb, and explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/one_sided.h"
#include "spectral/scaling.h"

namespace structops::spectral {

template <class T, class Team>
struct PivotedQr {
  using N = typename Team::Number;
  Team& team;
  int m, n;
  LocalMatrix<N> r, a;     // R^T; and the matrix, which becomes Q
  LocalMatrix<N> mirrors;  // row k is the normal of reflection k; the last marks the rows left
  LocalMatrix<N> work;

  STRUCTOPS_DEVICE PivotedQr(Team& owner, LocalMatrix<N> top, LocalMatrix<N> bottom)
      : team(owner),
        m(bottom.rows),
        n(bottom.columns),
        r(top),
        a(bottom),
        mirrors(team.local(n + 1, m)),
        work(team.local(5, n)) {}

  // 1 for a row of R that is real, and 0 for an axis that stands in for zeros.
  STRUCTOPS_DEVICE LocalMatrix<N> real() const { return work.row(0); }

  // Returns the sign of a square matrix's determinant, if that is `wanted`.
  STRUCTOPS_DEVICE N factorise(bool wanted) const {
    const LocalMatrix<N> rows_left = mirrors.row(n);
    team.each(m, [=](int i) { rows_left[i] = N{} + 1; });
    team.across(n,
                [&](auto j) { squares()[j] = sum_of_squares(m, [&](int i) { return a(i, j); }); });
    N sign = N{} + 1;
    for (int k = 0; k < n; ++k) sign *= reflect(k, wanted);
    team.each(m, n, [&](int i) {
      return [&, i](int k) { a(i, k) = rows()[k] == T(i) ? N{} + 1 : N{}; };
    });
    for (int k = n - 1; k >= 0; --k) {
      project(k);
      team.across(n, [&](auto j) {
        const auto w = shares()[j];
        for (int i = 0; i < m; ++i) a(i, j) -= mirrors(k, i) * w;
      });
    }
    return sign;
  }

 private:
  // Of each column that is left, and negative for the others.
  STRUCTOPS_DEVICE LocalMatrix<N> squares() const { return work.row(1); }
  STRUCTOPS_DEVICE LocalMatrix<N> shares() const { return work.row(2); }
  // Reflection k is I - strengths[k] h h^T, and h is 1 in rows[k].
  STRUCTOPS_DEVICE LocalMatrix<N> strengths() const { return work.row(3); }
  STRUCTOPS_DEVICE LocalMatrix<N> rows() const { return work.row(4); }

  STRUCTOPS_DEVICE void project(int k) const {
    team.template product<1, 4>(
        1, n, m, mirrors.row(k), a,
        [w = shares(), strength = strengths()[k]](int, int j, N sum) { w[j] = strength * sum; });
  }

  // Step k. Returns its factor in the determinant's sign.
  STRUCTOPS_DEVICE N reflect(int k, bool signs) const {
    const LocalMatrix<N> h = mirrors.row(k), rows_left = mirrors.row(n);
    const N one = N{} + 1;
    const Pivot<T, N> column(team, n, [&](auto j) { return squares()[j]; });
    const auto is_real = column.score >= kFloor<T>;
    team.each(m, [&](int i) { h[i] = column.pick(n, [&](int j) { return a(i, j); }); });
    const Pivot<T, N> row(team, m, [=](auto i) { return magnitude(h[i]) + (rows_left[i] - 1); });
    const N length = root(larger(column.score, N{} + kFloor<T>));
    const N lead = is_real ? row.score : length;
    const N side = row.pick(m, [=](int i) { return h[i]; }) < 0 ? -one : one;
    N sign = side;
    if (signs) {  // the rows and columns that the pivot passes over
      const N passed = team.sum(n, [&](int i) {
        return ((T(i) < row.index) & (rows_left[i] > 0) ? one : N{}) +
               ((T(i) < column.index) & (squares()[i] >= 0) ? one : N{});
      });
      constexpr T kRounder = 1 / kEpsilon<T>;
      sign = (passed / 2 + kRounder - kRounder) * 2 == passed ? side : -side;
    }
    const N inverse = is_real ? side / (lead + length) : N{};
    team.each(1, [&](int) {
      strengths()[k] = 1 + lead / length, rows()[k] = row.index, real()[k] = is_real ? one : N{};
    });
    team.each(m, [=](int i) {
      h[i] = row.index == T(i) ? one : h[i] * inverse;
      rows_left[i] = row.index == T(i) ? N{} : rows_left[i];
    });
    project(k);
    team.each(n, [&](int j) {
      const N entry = row.pick(m, [&](int i) { return a(i, j); }) - shares()[j];
      const auto own = column.index == T(j);
      r(j, k) = own ? -side * length : is_real & (squares()[j] >= 0) ? entry : N{};
      squares()[j] = own ? -one : squares()[j];
    });
    if (k + 1 == n) return sign;
    team.across(n, [&](auto j) {
      const auto w = shares()[j];
      const auto sum =
          sum_of_squares(m, [&](int i) { return a(i, j) = (a(i, j) - h[i] * w) * rows_left[i]; });
      squares()[j] = squares()[j] < 0 ? squares()[j] : sum;
    });
    return sign;
  }
};

template <class T, class Rotations = Sweeps>
struct JacobiSvd {
  static constexpr bool kBounded = false;

  static int64_t numbers(const Svd<T>& job) {
    return local_numbers(job.m + job.n + 8, job.n) + local_numbers(job.n + 1, job.m) +
           Rotations::numbers(job.n);
  }

  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const Svd<T>& job) {
    using N = typename Team::Number;
    const int m = job.m, n = job.n;
    const LocalMatrix<N> x = team.local(n + m, n), v = x.some(0, n), u = x.some(n, m);
    const LocalMatrix<N> values = team.local(1, n), signs = team.local(1, n),
                         places = team.local(1, n);
    team.load(u, job.matrix);
    const N scale = scale_to(kUnit<T>, largest_entry(team, u)), unscale = 1 / scale;
    team.each(m, n,
              [=](int i) { return [=](int j) { u(i, j) = scale > 0 ? u(i, j) * scale : N{}; }; });

    const PivotedQr<T, Team> qr(team, v, u);
    const N sign = qr.factorise(job.proper);
    Rotations::template orthogonalise<T>(team, x, LocalMatrix<N>{});

    peak_signs(team, v, signs, 0 * unscale);
    normalise(team, v, signs, values);
    team.each(n, [&](int j) { values[j] = root(values[j]) * qr.real()[j]; });
    rank(team, values, -1, places);
    team.each(n, [&](int j) {
      const N flip = job.proper ? (places[j] == T(n - 1) ? sign : N{} + 1) : N{} + 1;
      values[j] *= flip * unscale, signs[j] *= flip;
    });
    team.store(job.values, values, places);
    normalise(team, u, signs, values);
    team.store(job.left, u, places);
    team.store(job.right, v, places);
  }
};

}  // namespace structops::spectral
