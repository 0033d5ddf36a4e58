// Measuring, ordering and choosing the columns of a matrix, for a team of either device.
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/matrix_team.h"

namespace structops::spectral {

// In four parts, as the rounding errors of equal terms add up.
template <class F>
STRUCTOPS_DEVICE auto sum_of_squares(int n, F entry) {
  decltype(entry(0)) sums[4] = {};
  const auto add = [&](int part, int i) {
    const auto x = entry(i);
    sums[part] += x * x;
  };
  int i = 0;
  for (; i + 4 <= n; i += 4) add(0, i), add(1, i + 1), add(2, i + 2), add(3, i + 3);
  for (; i < n; ++i) add(0, i);
  return n < 4 ? sums[0] : (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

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
    const auto sum = sum_of_squares(x.rows, [=](int i) { return x(i, j); });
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
    using Same = decltype(+value);
    const Same one = Same{} + 1, own = index_like(value, j);
    Same place{}, other{};
    for (int i = 0; i < values.columns; ++i, other += 1) {
      const auto before = direction > 0 ? values[i] < value : values[i] > value;
      place += before | ((values[i] == value) & (other < own)) ? one : Same{};
    }
    places[j] = place;
  });
}

// The first column j with the largest score_of(j). Some score must be at least 0.
template <class T, class N>
struct Pivot {
  N score, index;

  template <class Team, class F>
  STRUCTOPS_DEVICE Pivot(Team& team, int n, F score_of) : score(team.largest_across(n, score_of)) {
    index = T(n) - team.largest_across(n, [=, best = score](auto j) {
      const auto own = score_of(j);
      return own == best ? T(n) - index_like(own, j) : decltype(+own){};
    });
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
