// Jacobi's eigensolver, for a team of either device.
//
// A round rotates the pairs (0, 1), (2, 3), ... or (1, 2), (3, 4), ..., and each rotation also
// swaps its pair. After n such rounds every two indices have been neighbours once, and their order
// is reversed (the odd-even ordering of Luk and Park, 1989). So a round's rotations are
// independent, no index is looked up, and the upper triangle is updated in place, in 2x2 blocks.
//
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#include "spectral/scaling.h"

namespace structops::spectral {

// A rotation as three shears, by its sine and by tan(angle / 2): three multiply-adds where the
// usual form has four. A small rotation is then a small correction, with next to no rounding error.
template <class N>
struct Turn {
  N sine, half;

  STRUCTOPS_DEVICE void swap_turned(N& x, N& y) const {
    const N sheared = x - half * y, second = y + sine * sheared;
    x = second, y = sheared - half * second;
  }
};

template <class T>
struct Jacobi {
  static constexpr bool kBounded = true;
  static constexpr int kMostSweeps = 60;  // five or six are usual

  // The largest entry is scaled to about this, so that squares neither overflow nor underflow.
  static constexpr T kScale = sizeof(T) == 4 ? 0x1p50 : 0x1p498;

  static int64_t numbers(const Eigh<T>& job) {
    return 2 * local_numbers(job.n, job.n) + 4 * local_numbers(1, job.n);
  }

  // An entry is measured against its own two diagonal entries, not against the whole matrix. That
  // is what gets the small eigenvalues of a graded matrix right (Demmel and Veselić, 1992).
  template <class N>
  STRUCTOPS_DEVICE static auto matters(N pp, N pq, N qq) {
    return pq * pq > kEpsilon<T> * kEpsilon<T> / 4 * magnitude(pp * qq) + kTiny<T>;
  }

  // The smaller rotation that zeroes pq, applied to that pair's block. If pq does not matter it is
  // the identity, exactly.
  template <class N>
  STRUCTOPS_DEVICE static Turn<N> annihilate(N& pp, N& pq, N& qq) {
    const N gap = qq - pp, twice = pq + pq, rise = gap < 0 ? -twice : twice;
    // Each sum here has one bare product. With two, a compiler may fuse either.
    const N square = gap * gap + magnitude(twice * twice), radius = root(square);
    const N run = magnitude(gap) + radius;
    const N length = root(2 * (radius * magnitude(gap) + square));  // of (run, rise)
    const auto turns = matters(pp, pq, qq);  // asked last, so that the roots need not wait for it
    const N shift = turns ? rise / run * pq : N{}, first = pp - shift, second = qq + shift;
    pp = second, qq = first, pq = turns ? N{} : pq;
    return {turns ? rise / length : N{}, turns ? rise / (run + length) : N{}};
  }

  // The index that `rounds` rounds have brought to place j. Each travels a loop of 2n steps, to the
  // right end and back.
  STRUCTOPS_DEVICE static int origin(int j, int rounds, int n) {
    const int now = (j ^ rounds) & 1 ? 2 * n - 1 - j : j;
    const int start = (now + 2 * n - rounds % (2 * n)) % (2 * n);
    return start < n ? start : 2 * n - 1 - start;
  }

  // The rows of `v` are the eigenvectors. The pairs start at `first`, which is 0 or 1. `turns` has
  // their sines and halves as its rows.
  template <class Team, class N>
  STRUCTOPS_DEVICE static void round(Team& team, LocalMatrix<N> a, LocalMatrix<N> v,
                                     LocalMatrix<N> turns, int first) {
    const int n = a.rows, pairs = (n - first) / 2;
    team.each(pairs, [=](int pair) {
      const int p = first + 2 * pair, q = p + 1;
      const Turn<N> turn = annihilate(a(p, p), a(p, q), a(q, q));
      turns(0, pair) = turn.sine, turns(1, pair) = turn.half;
      if (first == 1) turn.swap_turned(a(0, p), a(0, q));
      if (first + 2 * pairs < n) turn.swap_turned(a(p, n - 1), a(q, n - 1));
    });
    team.each_above(pairs, 1, [=](int pair) {
      const N sine = turns(0, pair), half = turns(1, pair);
      N *top = &a(first + 2 * pair, first), *bottom = top + a.stride;
      return [=](int other) {
        const Turn<N> rows{sine, half}, columns{turns(0, other), turns(1, other)};
        const int j = 2 * other;
        N w = top[j], x = top[j + 1], y = bottom[j], z = bottom[j + 1];
        rows.swap_turned(w, y), rows.swap_turned(x, z);
        columns.swap_turned(w, x), columns.swap_turned(y, z);
        top[j] = w, top[j + 1] = x, bottom[j] = y, bottom[j + 1] = z;
      };
    });
    team.each(pairs, n, [=](int pair) {
      const N sine = turns(0, pair), half = turns(1, pair);
      N *left = &v(first + 2 * pair, 0), *right = left + v.stride;
      return [=](int i) { Turn<N>{sine, half}.swap_turned(left[i], right[i]); };
    });
  }

  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const Eigh<T>& job) {
    using N = typename Team::Number;
    const int n = job.n;
    const LocalMatrix<N> a = team.local(n, n), v = team.local(n, n), turns = team.local(2, n);
    const LocalMatrix<N> values = team.local(1, n), places = team.local(1, n);
    const N unscale = 1 / load_symmetric<false>(team, a, values, job, kScale);
    team.each(n, n, [=](int i) { return [=](int j) { v(i, j) = N{} + T(i == j); }; });

    const auto unfinished = [=](int i) {
      auto found = N{} > 0;
      for (int j = i + 1; j < n; ++j) found |= matters(a(i, i), a(i, j), a(j, j));
      return found;
    };
    int rounds = 0;
    while (rounds < kMostSweeps * n && team.any(n - 1, unfinished)) {
      for (int r = 0; r < n; r += 4, ++rounds) round(team, a, v, turns, rounds & 1);
    }

    // Equal eigenvalues keep their first order, however many rounds the other matrices took.
    const LocalMatrix<N> origins = turns.row(0);
    team.each(n, [=](int j) { origins[j] = N{} + T(origin(j, rounds, n)), values[j] = a(j, j); });
    team.each(n, [=](int j) {
      const N value = values[j], one = N{} + 1;
      N place{}, peak{};
      for (int i = 0; i < n; ++i) {
        place +=
            (values[i] < value) | ((values[i] == value) & (origins[i] < origins[j])) ? one : N{};
        peak = magnitude(v(j, i)) > magnitude(peak) ? v(j, i) : peak;
      }
      const N sign = (peak < 0 ? -one : one) + 0 * unscale;
      for (int i = 0; i < n; ++i) a(i, j) = v(j, i) * sign;
      places[j] = place;
    });
    team.each(n, [=](int j) { values[j] *= unscale; });
    team.store(job.values, values, places);
    team.store(job.vectors, a, places);
  }
};

}  // namespace structops::spectral
