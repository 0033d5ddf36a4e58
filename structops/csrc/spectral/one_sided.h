// One-sided Jacobi, for a team of either device: rotates pairs of columns until all are orthogonal.
//
// Each column has a sign. Two of opposite signs get a hyperbolic rotation, so that the sum of
// sign * column * column^T stays as it is.
//
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/columns.h"

namespace structops::spectral {

// A factor's largest entry is scaled to about kUnit. A column whose square is below kFloor counts
// as zero, and is replaced by a multiple of an axis, which the rotations turn into a null vector.
template <class T>
constexpr T kUnit = 0x1p20;
template <class T>
constexpr T kFloor = sizeof(T) == 4 ? 0x1p-64 : 0x1p-860;

// A matrix is graded if it has a channel this many times smaller than its rows' usual length.
template <class T>
constexpr T kGraded = 2.5;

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

// What is known of a column. The magnitude of its `scale` is the mean square of the rows that it
// lies in, and the sign is the column's.
template <class N>
struct Column {
  N square, scale;
};

// The most that a sweep has met of two squares: the cosine between two columns, in units of what
// rounding allows for it, and the sine of a rotation.
template <class T, class N>
struct Disturbance {
  N cosine, sine;

  // The square of the least cosine that is worth a rotation.
  STRUCTOPS_DEVICE static T least(int n) { return larger(T(1), T(n) / 24); }

  // A rotation spoils a finished pair by at most its sine times another pair's cosine.
  STRUCTOPS_DEVICE auto matters(int n) const {
    const T allowed = 1 + root(T(n)) / 3;
    return cosine * larger(sine, cosine * (kEpsilon<T> * kEpsilon<T>)) > allowed * allowed;
  }

  // The rotation for two columns whose product is xy. It updates their squares. Below `least` it is
  // exactly the identity.
  STRUCTOPS_DEVICE Shears<N> plan(Column<N>& x, N xy, Column<N>& y, N least) {
    N &xx = x.square, &yy = y.square;
    const N kind = (x.scale < 0) ^ (y.scale < 0) ? N{} - 1 : N{} + 1;
    const N size = 2 * binade(xx + yy), unit = rough_quotient(N{} + 1, size);
    const N a = xx * unit, b = yy * unit, gap = b - kind * a, side = gap < 0 ? -unit : unit;
    const N most = kind < 0 ? T(0.999) * gap : N{} + 4;  // or a hyperbolic angle could be infinite
    const N free = (xy + xy) * side, rise = larger(-most, free < most ? free : most);
    const N radius = root(gap * gap + kind * rise * rise), run = magnitude(gap) + radius;
    const N length = root(2 * radius * run), found = magnitude(free) / (2 * kEpsilon<T>);
    // A column in tiny rows can be made far more orthogonal to a large one than the epsilon, and
    // whitening needs that.
    const N low = a < b ? a : b, high = larger(a, b),
            own = magnitude(a < b ? x.scale : y.scale) * unit;
    const N square = rough_quotient(found, low) * rough_quotient(found, own < high ? own : high);
    const auto turns = square > least;
    const N s = turns ? rise / length : N{}, shift = s * (gap < 0 ? -size : size) * s * radius;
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

// The `scale` of each column of a square matrix.
template <class Team, class N>
struct Scales {
  Team& team;
  LocalMatrix<N> x, rows, scales;

  // `signs` has no data if all are positive.
  STRUCTOPS_DEVICE Scales(Team& owner, LocalMatrix<N> square, LocalMatrix<N> signs)
      : team(owner), x(square), rows(team.local(1, x.rows)), scales(team.local(1, x.rows)) {
    team.each(x.rows, [&](int i) {
      rows[i] = sum_of_squares(x.rows, [&](int j) { return x(i, j); });
      scales[i] = signs.data ? signs[i] : N{} + 1;
    });
  }

  // For one column, or a vector of them, with its `old` scale.
  template <class Entry, class Same>
  STRUCTOPS_DEVICE Same renewed(Entry entry, Same old) const {
    const Same unit = rough_quotient(Same{} + 1, sum_of_squares(x.rows, entry));
    Same sum{};
    for (int i = 0; i < x.rows; ++i) sum += entry(i) * entry(i) * unit * rows[i];
    return old < 0 ? -sum : sum;
  }
};

struct Sweeps {
  static int64_t numbers(int n) { return 6 * local_numbers(1, n); }

  // Makes the columns of x orthogonal in their first n rows. Further rows are rotated along.
  template <class T, class Team, class N>
  STRUCTOPS_DEVICE static void orthogonalise(Team& team, LocalMatrix<N> x, LocalMatrix<N> signs) {
    const int n = x.columns;
    const LocalMatrix<N> turns = team.local(2, n / 2), met = team.local(2, n / 2);
    const Scales<Team, N> own(team, x.some(0, n), signs);
    const LocalMatrix<N> scales = own.scales;
    N least = N{} + Disturbance<T, N>::least(n);  // infinite once a matrix is finished
    for (int sweep = 0; sweep < kMostOneSidedSweeps; ++sweep) {
      team.each(n, [&](int j) {
        scales[j] = own.renewed([=](int i) { return x(i, j); }, scales[j]);
        if (j < n / 2) met(0, j) = met(1, j) = N{};
      });
      for (int r = 0; r < n; ++r) {
        const Round round{n, r};
        team.each(round.pairs(), [=](int pair) {
          const int p = round.left(pair), q = round.right(pair);
          N xx{}, xy{}, yy{};
          for (int i = 0; i < n; ++i) {
            xx += x(i, p) * x(i, p), xy += x(i, p) * x(i, q), yy += x(i, q) * x(i, q);
          }
          Disturbance<T, N> most{met(0, pair), met(1, pair)};
          Column<N> left{xx, scales[p]}, right{yy, scales[q]};
          const Shears<N> turn = most.plan(left, xy, right, least);
          turns(0, pair) = turn.sine, turns(1, pair) = turn.half;
          met(0, pair) = most.cosine, met(1, pair) = most.sine;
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
      least = all.matters(n) ? least : N{} + kInfinity<T>;
      if (!team.any(1, [=](int) { return least < kInfinity<T>; })) break;
    }
  }
};

}  // namespace structops::spectral
