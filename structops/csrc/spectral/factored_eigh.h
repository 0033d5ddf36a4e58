// The eigensolver for large matrices: M = G J G^T with J a diagonal of signs, and then one-sided
// Jacobi on the columns of G. It branches on its data, so its team must have a single matrix.
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/jacobi.h"
#include "spectral/one_sided.h"

namespace structops::spectral {

// Cholesky's factorisation with the largest diagonal entry as the pivot. Where that is too small
// for its column, which never happens in a definite matrix, a rook's search finds a 2x2 pivot.
template <class T, class Team>
struct SignedCholesky {
  Team& team;
  LocalMatrix<T> a;
  LocalMatrix<T> terms;  // a row of `a`, and then the columns of G
  LocalMatrix<T> work, weights;
  int done = 0;
  T shift = 0;  // the factor is that of the matrix plus this times the identity

  STRUCTOPS_DEVICE SignedCholesky(Team& owner, LocalMatrix<T> matrix)
      : team(owner),
        a(matrix),
        terms(team.local(a.rows + 1, a.rows)),
        work(team.local(7, a.rows)),
        weights(team.local(1, a.rows + 1)) {}

  // Column k's share of its eigenvalue is its square, over squares[k], times pivots[k]. That undoes
  // the rounding of a root, so a diagonal matrix is solved exactly.
  STRUCTOPS_DEVICE LocalMatrix<T> signs() const { return work.row(0); }
  STRUCTOPS_DEVICE LocalMatrix<T> pivots() const { return work.row(1); }
  STRUCTOPS_DEVICE LocalMatrix<T> squares() const { return work.row(2); }

  // Leaves G in `a`.
  STRUCTOPS_DEVICE void factorise() {
    do {
      eliminate();
    } while (shifts_further());
    team.each(a.rows, a.rows, [&](int i) { return [&, i](int k) { a(i, k) = terms(k + 1, i); }; });
  }

 private:
  // Of what is still to be factorised: its diagonal, and 1 for each of its channels.
  STRUCTOPS_DEVICE LocalMatrix<T> diagonal() const { return work.row(3); }
  STRUCTOPS_DEVICE LocalMatrix<T> left() const { return work.row(4); }

  STRUCTOPS_DEVICE void eliminate() {
    const int n = a.rows;
    team.each(n, [&](int j) { diagonal()[j] = a(j, j) + shift, left()[j] = 1; });
    for (done = 0; done < n;) {
      const auto size = [&](auto j) {
        return magnitude(diagonal()[j]) * left()[j] + (left()[j] - 1);
      };
      const Pivot<T, T> first(team, n, size);
      const int p = first.index;
      const Pivot<T, T> other = column(p, work.row(5));
      if (larger(first.score, other.score) < kFloor<T>) {
        append_axis(p);
      } else if (first.score >= T(0.64) * other.score) {
        append_column(p, work.row(5), first.score);
      } else {
        append_pair(p, other);
      }
    }
  }

  // Errors are in proportion to the factor's square. With both signs that can be far above the
  // matrix, and then a shift towards definite costs less, unless the matrix is graded.
  STRUCTOPS_DEVICE bool shifts_further() {
    const int n = a.rows;
    if (!team.any(n, [&](int k) { return signs()[k] < 0; })) return false;
    const LocalMatrix<T> rows = work.row(5), factor = work.row(6);
    team.across(n, [&](auto j) {
      rows[j] = sum_of_squares(n, [&](int i) { return a(i, j); });
      factor[j] = sum_of_squares(n, [&](int k) { return terms(k + 1, j); });
    });
    const T usual = root(team.sum(n, [&](int j) { return rows[j]; }) / n);
    if (team.any(n, [&](int j) { return kGraded<T> * root(rows[j]) < usual; })) return false;
    const T square = team.sum(n, [&](int j) { return factor[j]; }) / n;
    if (square <= 3 * (usual + shift)) return false;
    shift += T(1.125) * usual;  // enough if all eigenvalues have one magnitude
    return true;
  }

  // Column p of that, and its largest entry off the diagonal. The sum starts from the matrix's
  // entry, so that it shrinks as it goes, and its rounding errors with it.
  STRUCTOPS_DEVICE Pivot<T, T> column(int p, LocalMatrix<T> w) const {
    const int n = a.rows;
    team.across(n, [&](auto j) { terms(0, j) = a(p, j); });
    team.each(done + 1, [&](int k) { weights[k] = k ? -signs()[k - 1] * terms(k, p) : 1; });
    team.template product<1, 4>(1, n, done + 1, weights, terms,
                                [=](int, int j, T sum) { w[j] = sum; });
    team.across(n, [&](auto j) {
      const auto entry = w[j] * left()[j];
      w[j] = index_like(entry, j) == T(p) ? decltype(+entry){} + diagonal()[p] : entry;
    });
    return {team, n, [=](auto j) {
              return index_like(w[j], j) == T(p) ? decltype(+w[j]){} : magnitude(w[j]);
            }};
  }

  STRUCTOPS_DEVICE void note(int p, T sign, T pivot, T square) {
    team.each(1, [&](int) {
      signs()[done] = sign, pivots()[done] = pivot, squares()[done] = square, left()[p] = 0;
    });
    ++done;
  }

  STRUCTOPS_DEVICE void append_axis(int p) {
    team.each(a.rows, [&](int j) { terms(done + 1, j) = j == p ? root(kFloor<T>) : 0; });
    note(p, 1, 0, 1);
  }

  // w over the root of `size`. Returns that root.
  STRUCTOPS_DEVICE T append(LocalMatrix<T> w, T sign, T size) const {
    const T length = root(size);
    team.across(a.rows, [&](auto j) {
      const auto g = terms(done + 1, j) = w[j] / length;
      diagonal()[j] -= sign * g * g;
    });
    return length;
  }

  STRUCTOPS_DEVICE void append_column(int p, LocalMatrix<T> w, T size) {
    const T pivot = w[p], sign = pivot < 0 ? -1 : 1, g = pivot / append(w, sign, size);
    note(p, sign, pivot, g * g);
  }

  // Walks to an entry that is about the largest in both its row and its column. Its 2x2 block has
  // one eigenvalue of each sign, and neither is small.
  STRUCTOPS_DEVICE void append_pair(int p, Pivot<T, T> q) {
    LocalMatrix<T> w = work.row(5), z = work.row(6);
    for (;;) {
      const Pivot<T, T> next = column(q.index, z);
      if (next.score <= T(1.1) * q.score) break;
      T* const spare = w.data;
      w.data = z.data, z.data = spare, p = q.index, q = next;
    }
    const int r = q.index;
    T pp = diagonal()[p] / q.score, pq = w[r] / q.score, qq = diagonal()[r] / q.score;
    const Turn<T> turn = Jacobi<T>::annihilate(pp, pq, qq);
    team.each(a.rows, [&](int j) {
      terms(0, j) = w[j], weights[j] = z[j];
      turn.swap_turned(terms(0, j), weights[j]);
    });
    for (int second = 0; second < 2; ++second) {
      const T pivot = second ? qq : pp, sign = pivot < 0 ? -1 : 1;
      append(second ? weights : terms.row(0), sign, magnitude(pivot) * q.score);
      note(second ? r : p, sign, sign, 1);
    }
  }
};

// `Shortcut::solve` may take a matrix instead.
template <class T, class Rotations = Sweeps, class Shortcut = void>
struct FactoredEigh {
  static constexpr bool kBounded = false;

  static int64_t numbers(const Eigh<T>& job) {
    return local_numbers((std::is_void_v<Shortcut> ? 2 : 3) * job.n + 13, job.n) +
           Rotations::numbers(job.n);
  }

  template <class Team>
  STRUCTOPS_DEVICE static void run(Team& team, const Eigh<T>& job) {
    const int n = job.n;
    const LocalMatrix<T> a = team.local(n, n), values = team.local(1, n), places = team.local(1, n);
    const T unscale = 1 / load_symmetric<true>(team, a, values, job, kUnit<T> * kUnit<T>);
    bool solved = false;
    if constexpr (!std::is_void_v<Shortcut>) solved = Shortcut::solve(team, a, values);
    SignedCholesky<T, Team> factor(team, a);
    if (!solved) {
      factor.factorise();
      Rotations::template orthogonalise<T>(team, a, factor.signs());
    }
    peak_signs(team, a, places, 0 * unscale);
    normalise(team, a, places, solved ? places : values);
    if (!solved)
      team.each(n, [&](int j) {
        values[j] = values[j] / factor.squares()[j] * factor.pivots()[j] - factor.shift;
      });
    rank(team, values, 1, places);
    team.each(n, [=](int j) { values[j] *= unscale; });
    team.store(job.values, values, places);
    team.store(job.vectors, a, places);
  }
};

}  // namespace structops::spectral
