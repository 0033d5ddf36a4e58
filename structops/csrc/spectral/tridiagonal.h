// The CPU's shortcut for a large matrix that is not graded: Householder's reduction to a
// tridiagonal matrix, and the implicit QL iteration. Its errors are in proportion to the whole
// matrix, so it declines one that has a channel far below that.
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/matrix_per_thread.h"
#include "spectral/one_sided.h"

namespace structops::spectral {

template <class T>
class Tridiagonal {
  using V = Vec<T>;

 public:
  // Replaces `matrix` by its eigenvectors, or else returns false and leaves it. The team is a copy,
  // so its memory is free again afterwards.
  __attribute__((noinline)) static bool solve(RowTeam<T> team, LocalMatrix<T> matrix,
                                              LocalMatrix<T> values) {
    Tridiagonal solver(team, values);
    const T least = solver.least_channel(matrix);
    if (!(least > 0)) return false;
    solver.reduce(matrix);
    if (!solver.iterate(kEpsilon<T> / 2 * least)) return false;

    // Beside a large eigenvalue, one near zero could be mistaken for more than noise.
    T smallest = kInfinity<T>, largest = 0;
    for (int j = 0; j < values.columns; ++j) {
      smallest = std::min(smallest, magnitude(values[j])),
      largest = larger(largest, magnitude(values[j]));
    }
    if (smallest < 64 * kEpsilon<T> * largest && largest > 4 * least) return false;
    team.transpose(matrix, solver.a_);
    return true;
  }

 private:
  Tridiagonal(RowTeam<T>& team, LocalMatrix<T> values)
      : team_(team),
        n_(values.columns),
        d_(values),
        e_(team.local(1, n_)),
        w_(team.local(1, n_)),
        strengths_(team.local(1, n_)),
        a_(team.local(n_, n_)),
        q_(team.local(n_, n_)) {}

  // The least variance, or the shortest row if the diagonal has both signs. It is 0 if that is far
  // below the rows' usual length.
  T least_channel(LocalMatrix<T> m) const {
    team_.across(n_, [&](auto j) { w_[j] = sum_of_squares(n_, [&](int i) { return m(i, j); }); });
    T total = 0, row = kInfinity<T>, low = kInfinity<T>, high = -kInfinity<T>;
    for (int j = 0; j < n_; ++j) {
      total += w_[j], row = std::min(row, w_[j]);
      low = std::min(low, m(j, j)), high = std::max(high, m(j, j));
    }
    const T least = low < 0 && high > 0 ? root(row) : std::min(magnitude(low), magnitude(high));
    return root(total / n_) <= kGraded<T> * least ? least : 0;
  }

  // The dot product of two rows that are zero from k to the end of a vector.
  T dot(int k, LocalMatrix<T> x, LocalMatrix<T> y) const {
    V sum{};
    team_.across(k, [&](auto j) { sum += x[j] * y[j]; });
    return lane_sum(sum);
  }

  // w = strength * h^T m, in the first k rows and columns.
  void project(int k, LocalMatrix<T> m) const {
    w_[Columns<V>{(k - 1) / kLanes<T> * kLanes<T>}] = V{};
    team_.template product<1, 4>(
        1, k, k, a_.row(k), m,
        [w = w_, strength = strengths_[k]](int, int j, T sum) { w[j] = strength * sum; });
  }

  // Leaves the diagonal in d, its neighbours in e, and the basis in the rows of a. Reflection k
  // clears row k up to column k - 1, and its normal h takes that row's place.
  void reduce(LocalMatrix<T> matrix) const {
    std::copy_n(matrix.data, n_ * matrix.stride, a_.data);
    for (int k = n_ - 1; k > 0; --k) {
      const LocalMatrix<T> h = a_.row(k);
      const T lead = e_[k - 1] = h[k - 1];
      d_[k] = h[k], strengths_[k] = 0;
      std::fill(&h[k - 1], &h[ceil_div(k, kLanes<T>) * kLanes<T>], T{});
      const T rest = dot(k, h, h);
      if (rest < kFloor<T>) continue;
      const T length = std::copysign(root(rest + lead * lead), lead), inverse = 1 / (lead + length);
      team_.across(k, [&](auto j) { h[j] *= inverse; });
      h[k - 1] = 1, e_[k - 1] = -length, strengths_[k] = 1 + lead / length;
      project(k, a_);
      const T along = strengths_[k] / 2 * dot(k, w_, h);
      team_.across(k, [&](auto j) { w_[j] -= along * h[j]; });
      team_.across(k, [k, h, a = a_, w = w_](auto j) {
        const V h_j = h[j], w_j = w[j];
#pragma GCC unroll 2
        for (int i = 0; i < k; ++i) a(i, j) = a(i, j) - h[i] * w_j - w[i] * h_j;
      });
    }
    d_[0] = a_(0, 0), e_[n_ - 1] = 0;

    std::fill_n(q_.data, n_ * q_.stride, T{});
    for (int k = 0; k < n_; ++k) q_(k, k) = 1;
    for (int k = 2; k < n_; ++k) {
      if (strengths_[k] == 0) continue;
      project(k, q_);
      team_.across(k, [k, h = a_.row(k), q = q_, w = w_](auto j) {
        const V w_j = w[j];
#pragma GCC unroll 2
        for (int i = 0; i < k; ++i) q(i, j) -= h[i] * w_j;
      });
    }
    team_.transpose(a_, q_);
  }

  // Returns whether every neighbour has fallen to `noise`. The diagonals are held in float64, as
  // each step rounds all of them.
  bool iterate(T noise) const {
    double d[kLargestSolved], e[kLargestSolved];
    std::copy_n(d_.data, n_, d), std::copy_n(e_.data, n_, e);
    for (int first = 0, steps = 0; first < n_;) {
      int last = first;
      while (magnitude(e[last]) > noise) ++last;
      if (last == first) {
        ++first;
      } else if (++steps > 8 * n_ || !chase(d, e, first, last)) {
        return false;
      }
    }
    std::copy_n(d, n_, d_.data);
    return true;
  }

  // One step with Wilkinson's shift: a bulge goes up from the last row to the first. Each rotation
  // waits for the root of the one before, and the basis turns in the meantime.
  bool chase(double* d, double* e, int first, int last) const {
    const double half = (d[first + 1] - d[first]) / 2;
    const double shift =
        d[first] -
        e[first] * e[first] / (half + std::copysign(root(half * half + e[first] * e[first]), half));
    double x = d[last] - shift, cosine = 1, sine = 1, moved = 0;
    const int vectors = ceil_div(n_, kLanes<T>), stride = a_.stride;
    for (int i = last - 1; i >= first; --i) {
      const double bulge = sine * e[i], beside = cosine * e[i], square = x * x + bulge * bulge;
      if (square < kFloor<T>) return false;
      const double length = e[i + 1] = root(square), below = d[i + 1] - moved;
      cosine = x / length, sine = bulge / length;
      const double mixed = (d[i] - below) * sine + (beside + beside) * cosine;
      moved = sine * mixed, d[i + 1] = below + moved, x = cosine * mixed - beside;
      V *const upper = reinterpret_cast<V*>(a_.data + i * stride), *const lower =
                                                                       upper + stride / kLanes<T>;
      const T c = cosine, s = sine;
      for (int j = 0; j < vectors; ++j) {
        const V u = upper[j], l = lower[j];
        upper[j] = c * u - s * l, lower[j] = s * u + c * l;
      }
    }
    d[first] -= moved, e[first] = x, e[last] = 0;
    return true;
  }

  RowTeam<T>& team_;
  int n_;
  LocalMatrix<T> d_, e_, w_, strengths_, a_, q_;
};

}  // namespace structops::spectral
