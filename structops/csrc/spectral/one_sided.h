// One-sided Jacobi, for a team of either device: rotates pairs of columns until all are orthogonal.
//
// Each column has a sign. Two of opposite signs get a hyperbolic rotation, so that the sum of
// sign * column * column^T stays as it is.
//
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/matrix_team.h"

namespace structops::spectral {

// A factor's largest entry is scaled to about kUnit. A column whose square is below kFloor counts
// as zero, and is replaced by a multiple of an axis, which the rotations turn into a null vector.
template <class T>
constexpr T kUnit = 0x1p20;
template <class T>
constexpr T kFloor = sizeof(T) == 4 ? 0x1p-64 : 0x1p-860;

constexpr int kMostOneSidedSweeps = 40;  // three to nine are usual

// A rotation as three shears (see jacobi.h).
template <class N>
struct Shears {
  N sine, half;

  STRUCTOPS_DEVICE void apply(N& x, N& y) const {
    const N sheared = x - half * y, second = y + sine * sheared;
    x = sheared - half * second, y = second;
  }
};

// The most that a sweep has met of two squares: the cosine between two columns, in units of the
// machine epsilon, and the sine of a rotation.
template <class T, class N>
struct Disturbance {
  N cosine, sine;

  // A rotation spoils a finished pair by at most its sine times another pair's cosine.
  STRUCTOPS_DEVICE auto matters(int n) const {
    const T allowed = 1 + root(T(n)) / 3;
    return cosine * larger(sine, cosine * (kEpsilon<T> * kEpsilon<T>)) > allowed * allowed;
  }

  // The rotation for columns with the squares xx and yy, which it updates, and the product xy.
  // `kind` is the product of their signs. It is exactly the identity unless `active` is positive.
  STRUCTOPS_DEVICE Shears<N> plan(N& xx, N xy, N& yy, N kind, N active) {
    const N unit = 1 / (xx + yy), a = xx * unit, b = yy * unit, gap = b - kind * a;
    const N most = kind < 0 ? N{} + T(0.999) : N{} + 2;  // or a hyperbolic angle could be infinite
    const N free = xy * (gap < 0 ? -2 * unit : 2 * unit);
    const N rise = larger(-most, free < most ? free : most);
    const N radius = root(gap * gap + kind * rise * rise), run = magnitude(gap) + radius;
    const N length = root(2 * radius * run);
    const N found = free / (2 * kEpsilon<T>), square = active * found * found / (a * b);
    const auto turns = square > 1;
    const N s = turns ? rise / length : N{}, shift = turns ? rise / run * xy : N{};
    xx = larger(xx - shift, kEpsilon<T> * xx), yy = larger(yy + kind * shift, kEpsilon<T> * yy);
    cosine = larger(square, cosine), sine = larger(s * s, sine);
    return {kind * s, turns ? rise / (run + length) : N{}};
  }
};

// Round r of n has the disjoint pairs whose indices add up to r + 1, modulo n.
struct Round {
  int n, r;

  STRUCTOPS_DEVICE int pairs() const { return (n - r % 2) / 2; }
  STRUCTOPS_DEVICE int left(int pair) const { return r / 2 - pair + (pair > r / 2 ? n : 0); }
  STRUCTOPS_DEVICE int right(int pair) const {
    const int q = r + 1 - r / 2 + pair;
    return q < n ? q : q - n;
  }
};

struct Sweeps {
  static int64_t numbers(int n) { return 4 * local_numbers(1, n); }

  // Makes the columns of x orthogonal in their first n rows. Further rows are rotated along.
  // `signs` has no data if all are positive.
  template <class T, class Team, class N>
  STRUCTOPS_DEVICE static void orthogonalise(Team& team, LocalMatrix<N> x, LocalMatrix<N> signs) {
    const int n = x.columns;
    const LocalMatrix<N> turns = team.local(2, n / 2), met = team.local(2, n / 2);
    N active = N{} + 1;  // a finished matrix keeps its bits while its neighbours go on
    for (int sweep = 0; sweep < kMostOneSidedSweeps; ++sweep) {
      team.each(n / 2, [=](int pair) { met(0, pair) = met(1, pair) = N{}; });
      for (int r = 0; r < n; ++r) {
        const Round round{n, r};
        team.each(round.pairs(), [=](int pair) {
          const int p = round.left(pair), q = round.right(pair);
          N xx{}, xy{}, yy{};
          for (int i = 0; i < n; ++i) {
            xx += x(i, p) * x(i, p), xy += x(i, p) * x(i, q), yy += x(i, q) * x(i, q);
          }
          Disturbance<T, N> own{met(0, pair), met(1, pair)};
          const N kind = signs.data ? signs[p] * signs[q] : N{} + 1;
          const Shears<N> turn = own.plan(xx, xy, yy, kind, active);
          turns(0, pair) = turn.sine, turns(1, pair) = turn.half;
          met(0, pair) = own.cosine, met(1, pair) = own.sine;
        });
        team.each(round.pairs(), x.rows, [=](int pair) {
          const N sine = turns(0, pair), half = turns(1, pair);
          N *left = &x[round.left(pair)], *right = &x[round.right(pair)];
          return
              [=](int i) { Shears<N>{sine, half}.apply(left[i * x.stride], right[i * x.stride]); };
        });
      }
      const Disturbance<T, N> all{team.largest(n / 2, [=](int pair) { return met(0, pair); }),
                                  team.largest(n / 2, [=](int pair) { return met(1, pair); })};
      active = all.matters(n) ? active : N{};
      if (!team.any(1, [=](int) { return active > 0; })) break;
    }
  }
};

// The sign of each column's entry of largest magnitude, plus `poison`.
template <class Team, class N>
STRUCTOPS_DEVICE void peak_signs(Team& team, LocalMatrix<N> x, LocalMatrix<N> signs, N poison) {
  team.across(x.columns, [=](auto j) {
    auto peak = x(0, j);
    for (int i = 1; i < x.rows; ++i) peak = magnitude(x(i, j)) > magnitude(peak) ? x(i, j) : peak;
    const auto one = decltype(peak){} + 1;
    signs[j] = (peak < 0 ? -one : one) + poison;
  });
}

// Divides each column by its length and its sign. `squares` gets the lengths' squares.
template <class Team, class N>
STRUCTOPS_DEVICE void normalise(Team& team, LocalMatrix<N> x, LocalMatrix<N> signs,
                                LocalMatrix<N> squares) {
  team.across(x.columns, [=](auto j) {
    auto sum = x(0, j) * x(0, j);
    for (int i = 1; i < x.rows; ++i) sum += x(i, j) * x(i, j);
    const auto length = root(sum) * signs[j];
    for (int i = 0; i < x.rows; ++i) x(i, j) /= length;
    squares[j] = sum;
  });
}

// Where each of the values belongs, in ascending order if `direction` is 1, and descending if -1.
template <class Team, class N>
STRUCTOPS_DEVICE void rank(Team& team, LocalMatrix<N> values, int direction,
                           LocalMatrix<N> places) {
  team.across(values.columns, [=](auto j) {
    const auto value = values[j];
    using Same = std::decay_t<decltype(value)>;
    const Same one = Same{} + 1, own = index_of<Same>(j);
    Same place{}, other{};
    for (int i = 0; i < values.columns; ++i, other += 1) {
      const auto before = direction > 0 ? values[i] < value : values[i] > value;
      place += before | ((values[i] == value) & (other < own)) ? one : Same{};
    }
    places[j] = place;
  });
}

// The first i with the largest score(i). Some score must be at least 0.
template <class T, class N>
struct Pivot {
  N score, index;

  template <class Team, class F>
  STRUCTOPS_DEVICE Pivot(Team& team, int n, F score_of) : score(team.largest(n, score_of)) {
    const N best = score;
    index =
        T(n) - team.largest(n, [=](int i) { return score_of(i) == best ? N{} + T(n - i) : N{}; });
  }

  // f(index), where that is below n.
  template <class F>
  STRUCTOPS_DEVICE N pick(int n, F f) const {
    if constexpr (std::is_same_v<T, N>) {
      return f(static_cast<int>(index));
    } else {
      N found = f(0);
      for (int i = 1; i < n; ++i) found = index == T(i) ? f(i) : found;
      return found;
    }
  }
};

}  // namespace structops::spectral
