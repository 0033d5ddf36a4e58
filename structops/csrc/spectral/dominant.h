// The dominant eigenvector by repeated squaring, and its gradient, for a team of either device.
//
// The matrix and its power stay in working memory. A matrix that has converged is left as it is
// while its neighbours finish, so its bits do not depend on the rest of the batch.
//
// Derived in nbs/spectral/12_dominant.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/matrix_team.h"

namespace structops::spectral {

template <class T>
struct Squaring {
  static constexpr bool kBounded = true;
  static constexpr int kMostSquarings = std::numeric_limits<T>::digits - 3;

  static int64_t numbers(const Batch& job) {
    return 3 * local_numbers(job.n, job.n) + 3 * local_numbers(1, job.n);
  }

  template <class Team>
  struct Work {
    using N = typename Team::Number;
    Team& team;
    int n;
    LocalMatrix<N> m, a, square, v, u, w;

    STRUCTOPS_DEVICE Work(Team& owner, const Dominant<T>& job)
        : team(owner),
          n(job.n),
          m(team.local(n, n)),
          a(team.local(n, n)),
          square(team.local(n, n)),
          v(team.local(1, n)),
          u(team.local(1, n)),
          w(team.local(1, n)) {
      team.load(m, job.matrix);
      team.load(v, job.vector);
    }

    // Of entry(j), for j below n.
    template <class F>
    STRUCTOPS_DEVICE N along(F entry) const {
      N sum{};
      for (int j = 0; j < n; ++j) sum += entry(j);
      return sum;
    }

    // The sum of the magnitudes of entry(i, j).
    template <class F>
    STRUCTOPS_DEVICE N total(F entry) const {
      return team.sum(n,
                      [&](int i) { return along([&](int j) { return magnitude(entry(i, j)); }); });
    }

    template <class F>
    STRUCTOPS_DEVICE void set(LocalMatrix<N> to, F entry) const {
      team.each(n, n, [&](int i) { return [&, i](int j) { to(i, j) = entry(i, j); }; });
    }

    STRUCTOPS_DEVICE void times(MatrixView<N> matrix, LocalMatrix<N> x, LocalMatrix<N> y) const {
      team.template product<4, 1>(n, 1, n, matrix, x.transposed(),
                                  [=](int i, int, N sum) { y[i] = sum; });
    }

    STRUCTOPS_DEVICE void set_square() const {
      team.template product<2, 4>(n, n, n, a, a,
                                  [to = square](int i, int j, N sum) { to(i, j) = sum; });
    }

    STRUCTOPS_DEVICE N dot(LocalMatrix<N> x, LocalMatrix<N> y) const {
      return team.sum(n, [=](int i) { return x[i] * y[i]; });
    }

    // v = x / |x|, unless x is zero.
    STRUCTOPS_DEVICE void point_along(LocalMatrix<N> x) const {
      const N scale =
          1 / larger(team.largest(n, [=](int i) { return binade(x[i]); }), N{} + kTiny<T>);
      const N length = root(team.sum(n, [=](int i) { return (x[i] * scale) * (x[i] * scale); }));
      team.each(n, [&](int i) { v[i] = length == 0 ? v[i] : x[i] * scale / length; });
    }

    // Squares `a` until it has rank one. Returns 1 where it has not, and else 0.
    STRUCTOPS_DEVICE N raise() const {
      const T allowed = root(kEpsilon<T>);
      N active = N{} + 1;
      for (int k = 0; k < kMostSquarings && team.any(1, [&](int) { return active > 0; }); ++k) {
        set_square();
        const N trace = team.sum(n, [&](int i) { return a(i, i); }), size = total(square);
        const N excess = team.sum(n, [&](int i) { return square(i, i); }) - trace * trace;
        const N miss = total([&](int i, int j) { return square(i, j) - trace * a(i, j); });
        const N scale = 1 / larger(binade(size), N{} + kTiny<T>);
        const auto kept = (active == 0) | (size == 0);
        set(a, [&](int i, int j) { return kept ? a(i, j) : square(i, j) * scale; });
        active =
            (miss > allowed * size) | (magnitude(excess) > allowed * trace * trace) ? active : N{};
      }
      return active;
    }

    // u = a v; or the largest column of `a`, if that product is next to nothing.
    STRUCTOPS_DEVICE void project_start() const {
      times(a, v, u);
      team.each(n, [&](int j) { w[j] = along([&](int i) { return magnitude(a(i, j)); }); });
      const N best = team.largest(n, [&](int j) { return w[j]; });
      const auto weak =
          team.sum(n, [&](int i) { return magnitude(u[i]); }) <= root(kEpsilon<T>) * best;
      team.each(n, [&](int i) {
        for (int j = n - 1; j >= 0; --j) u[i] = weak & (w[j] == best) ? a(i, j) : u[i];
      });
    }

    STRUCTOPS_DEVICE void converge(T* result) const {
      const N peak = team.largest(n, [&](int i) {
        N most{};
        for (int j = 0; j < n; ++j) most = larger(most, binade(m(i, j)));
        return most;
      });
      const N scale = 1 / larger(peak, N{} + kTiny<T>);
      set(a, [&](int i, int j) { return m(i, j) *= scale; });
      const N unfinished = raise();
      point_along(v);
      project_start();
      point_along(u);
      times(a, v, u);
      point_along(u);

      // u becomes the residual's magnitude, and w the most that it may be.
      times(m, v, u);
      const N value = dot(v, u);
      team.each(n, [&](int i) {
        u[i] = magnitude(u[i] - value * v[i]);
        w[i] = root(kEpsilon<T>) * along([&](int j) { return magnitude(m(i, j) * v[j]); });
      });
      const N excess = team.sum(n, [&](int i) { return u[i] - w[i]; });
      const N worst = team.largest(n, [&](int i) { return u[i] - w[i]; });
      const auto right = (excess <= 0) & ((unfinished == 0) | (worst <= 0));
      team.each(n, [&](int i) { v[i] = right ? v[i] : N{} + kNaN<T>; });
      team.store(result, v);
    }

    // With B = P M^T / value and a = (I + B) / 2, the inverse of I - B is half that of I - a. The
    // shift keeps an eigenvalue near -value from slowing the series, and from cancelling in it.
    STRUCTOPS_DEVICE void differentiate(const T* grad, T* result) const {
      times(m, v, u);
      const N value = dot(v, u), inverse = value == 0 ? N{} : T(0.5) / value;
      set(a, [&](int i, int j) { return (m(j, i) - v[i] * u[j]) * inverse + T(i == j) / 2; });
      team.load(w, grad);
      const N part = dot(v, w);
      team.each(n, [&](int i) { w[i] = (w[i] - part * v[i]) * inverse; });
      N active = N{} + 1;
      for (int k = 0; k <= kMostSquarings && team.any(1, [&](int) { return active > 0; }); ++k) {
        times(a, w, u);
        team.each(n, [&](int i) { w[i] = active > 0 ? w[i] + u[i] : w[i]; });
        active = total(a) > root(kEpsilon<T>) ? active : N{};
        set_square();
        set(a, [&](int i, int j) { return active > 0 ? square(i, j) : N{}; });
      }
      const N poison = active > 0 ? N{} + kNaN<T> : N{};
      set(m, [&](int i, int j) { return (w[i] + poison) * v[j]; });
      team.store(result, m);
    }
  };

  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const Dominant<T>& job) {
    const Work<Team> work(team, job);
    job.grad ? work.differentiate(job.grad, job.result) : work.converge(job.result);
  }
};

}  // namespace structops::spectral
