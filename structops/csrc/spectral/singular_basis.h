// The orthogonal polar factor, and the gradients that go through singular vectors, for a team of
// either device.
// Derived in nbs/spectral/17_svd.ipynb and nbs/spectral/18_polar.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/matrix_team.h"

namespace structops::spectral {

// `Rule` in structops.spectral.svd, for one term. `blur` is as it is there.
template <class T, class N, class Mask>
STRUCTOPS_DEVICE N divisor(N top, N gap, N scale, N size, Mask even, T blur,
                           const Singular<T>& job) {
  const auto tied = magnitude(gap) <= job.tolerance * scale;
  const N resolved =
      job.tolerance + (magnitude(gap) <= blur * scale ? N{} + job.rounding / 2 : N{});
  const N noise = (tied ? N{} + larger(root(kEpsilon<T>), 2 * job.rounding) : resolved) * size;
  const auto dropped =
      (magnitude(gap) <= larger(job.near, blur) * scale) & (magnitude(top) <= noise) & even;
  return dropped ? N{} + kInfinity<T> : tied ? N{} + kNaN<T> : gap;
}

template <class T, class Team>
struct SingularBasis {
  using N = typename Team::Number;
  Team& team;
  int m, n;
  LocalMatrix<N> u, v, tall, spare;

  STRUCTOPS_DEVICE SingularBasis(Team& owner, const Singular<T>& job)
      : team(owner),
        m(job.m),
        n(job.n),
        u(team.local(m, n)),
        v(team.local(n, n)),
        tall(team.local(m, n)),
        spare(team.local(m, n)) {
    team.load(u, job.left);
    team.load(v, job.right);
  }

  STRUCTOPS_DEVICE void set(LocalMatrix<N> to, int depth, MatrixView<N> a, MatrixView<N> b) const {
    team.template product<2, 4>(to.rows, n, depth, a, b,
                                [=](int i, int j, N sum) { to(i, j) = sum; });
  }

  // Stores left V^T.
  STRUCTOPS_DEVICE void store(T* result, LocalMatrix<N> left) const {
    set(spare, n, left, v.transposed());
    team.store(result, spare);
  }

  STRUCTOPS_DEVICE void load_or_zero(LocalMatrix<N> to, const T* tensor) const {
    if (tensor) return team.load(to, tensor);
    team.each(to.rows, n, [=](int i) { return [=](int j) { to(i, j) = N{}; }; });
  }

  // Adds each column's largest magnitude to `sizes`.
  STRUCTOPS_DEVICE void add_peaks(LocalMatrix<N> x, LocalMatrix<N> sizes) const {
    team.across(n, [=](auto j) {
      auto most = magnitude(x(0, j));
      for (int i = 1; i < x.rows; ++i) most = larger(most, magnitude(x(i, j)));
      sizes[j] += most;
    });
  }

  // `singular_scales` in structops.spectral.svd.
  STRUCTOPS_DEVICE void own_scales(LocalMatrix<N> values, LocalMatrix<N> scales) const {
    const LocalMatrix<N> squares = team.local(1, n), channels = team.local(1, m);
    const N unit = larger(magnitude(values[0]), N{} + kTiny<T>);
    team.each(n, [=](int j) { squares[j] = values[j] / unit * (values[j] / unit); });
    const T tallness = T(m) / n;
    for (int side = 0; side < 2; ++side) {
      const LocalMatrix<N> w = side ? v : u;
      team.each(w.rows, [=, n = n](int k) {
        N sum{};
        for (int j = 0; j < n; ++j) sum += w(k, j) * w(k, j) * squares[j];
        channels[k] = sum;
      });
      team.across(n, [=](auto j) {
        auto sum = w(0, j) * w(0, j) * channels[0];
        for (int k = 1; k < w.rows; ++k) sum += w(k, j) * w(k, j) * channels[k];
        scales[j] = side ? root(sum < scales[j] ? sum : scales[j]) * unit : sum * tallness;
      });
    }
  }
};

struct InSingularBasis {
  static constexpr bool kBounded = false;

  template <class T>
  static int64_t numbers(const Singular<T>& job) {
    return local_numbers(3 * job.m + 3 * job.n + 6, job.n) + local_numbers(1, job.m);
  }

  template <class Team, class T>
  STRUCTOPS_DEVICE static void run(Team& team, const Singular<T>& job) {
    using N = typename Team::Number;
    const int m = job.m, n = job.n;
    const SingularBasis<T, Team> basis(team, job);
    if (job.polar && !job.d_left) return basis.store(job.result, basis.u);

    const LocalMatrix<N> x = team.local(n, n), y = team.local(n, n), tall = basis.tall;
    const LocalMatrix<N> values = team.local(1, n), g = team.local(1, n), sizes = team.local(1, n);
    const LocalMatrix<N> scales = team.local(1, n);
    team.load(values, job.values);
    basis.load_or_zero(g, job.d_values);
    basis.load_or_zero(sizes, nullptr);
    basis.own_scales(values, scales);
    if (job.polar) {
      team.load(basis.spare, job.d_left);
      basis.set(tall, n, basis.spare, basis.v);
    } else {
      basis.load_or_zero(tall, job.d_left);
      basis.load_or_zero(x, job.d_right);
      basis.add_peaks(x, sizes);
      basis.set(y, n, basis.v.transposed(), x);
    }
    basis.add_peaks(tall, sizes);
    basis.set(x, m, basis.u.transposed(), tall);
    const N least = team.largest(job.polar ? n : 0, [=](int j) { return sizes[j]; });
    const N largest_g = team.largest(n, [=](int j) { return magnitude(g[j]); });
    const auto even = [&](N a, N b) {
      const N own =
          larger(root(kEpsilon<T>), 2 * job.rounding) * larger(magnitude(a), magnitude(b));
      return magnitude(a - b) <= own + job.tolerance * largest_g;
    };

    const T fine =
        larger(job.rounding * job.rounding, job.rounding < T(0x1p-20) ? job.rounding : T(0x1p-20));

    // What lies outside the span of U.
    if (m > n) {
      team.template product<2, 4>(m, n, n, basis.u, x,
                                  [=](int i, int j, N sum) { tall(i, j) -= sum; });
      team.each(n, [&](int j) {
        N top{};
        for (int i = 0; i < m; ++i) top = larger(top, magnitude(tall(i, j)));
        const N by =
            divisor(top, values[j], scales[j], larger(least, sizes[j]), even(g[j], N{}), fine, job);
        for (int i = 0; i < m; ++i) tall(i, j) /= by;
      });
    }
    team.each_above(n, 0, [&](int i) {
      return [&, i](int j) {
        if (i == j) return void(x(i, i) = g[i] + 0 * x(i, i));
        const N scale = larger(scales[i], scales[j]), a = x(i, j) - x(j, i);
        const N size = larger(least, sizes[i]) + larger(least, sizes[j]);
        const N b = job.polar ? -a : y(i, j) - y(j, i);
        const auto term = [&](N top, N gap, N other, T blur) {
          return top / divisor(top, gap, scale, size, even(g[j], other), blur, job);
        };
        const N skew = term((a - b) / 2, values[j] + values[i], -g[i], fine);
        const N same =
            job.polar ? N{} : term((a + b) / 2, values[j] - values[i], g[i], job.rounding);
        x(i, j) = same + skew, x(j, i) = same - skew;
      };
    });
    team.template product<2, 4>(m, n, n, basis.u, x, [=](int i, int j, N sum) {
      tall(i, j) = m > n ? tall(i, j) + sum : sum;
    });
    basis.store(job.result, tall);
  }
};

}  // namespace structops::spectral
