// Jacobi's rounds for one matrix at a time, on a CPU, with its columns in the lanes.
//
// A batch that is shorter than a vector would leave most lanes idle. Each number here goes through
// the arithmetic of jacobi.h, so a matrix gets the same bits alone as in any batch.
//
// Explained in nbs/spectral/30_kernels.ipynb.
#pragma once

#include "spectral/jacobi.h"

namespace structops::spectral {

template <class T>
struct LoneJacobi : Jacobi<T> {
  using V = Vec<T>;
  static constexpr int kW = kLanes<T>;

  template <class Team>
  static void run(Team& team, const Eigh<T>& job) {
    Jacobi<T>::template solve<LoneJacobi>(team, job);
  }

  template <class Team>
  static void round(Team&, LocalMatrix<T> a, LocalMatrix<T> v, LocalMatrix<T>, int first) {
    const int n = a.rows, pairs = (n - first) / 2;
    V sines[2 * kLargestHeld / kW + 2], halves[2 * kLargestHeld / kW + 2];  // each twice
    for (int pair = 0; pair < pairs; pair += kW) {
      const Turn<V> turn = annihilate_some(a, first + 2 * pair, std::min(kW, pairs - pair));
      const auto twice = [at = 2 * pair / kW](V* to, V x) {
        to[at] = shuffle<doubled<0>>(x, x), to[at + 1] = shuffle<doubled<1>>(x, x),
        to[at + 2] = V{};
      };
      twice(sines, turn.sine), twice(halves, turn.half);
    }
    const T *const sine = reinterpret_cast<T*>(sines), *const half = reinterpret_cast<T*>(halves);
    for (int k = 0; k < 2 * pairs; k += 2) {
      const int p = first + k;
      const Turn<T> turn{sine[k], half[k]};
      const Turn<V> rows{load_repeated<1>(sine + k), load_repeated<1>(half + k)};
      if (first == 1) turn.swap_turned(a(0, p), a(0, p + 1));
      if (first + 2 * pairs < n) turn.swap_turned(a(p, n - 1), a(p + 1, n - 1));
      along(&v(p, 0), v.stride, 0, n,
            [&](int, V& top, V& bottom) { rows.swap_turned(top, bottom); });
      along(&a(p, first), a.stride, k + 2, 2 * pairs, [&](int j, V& top, V& bottom) {
        rows.swap_turned(top, bottom);
        V left = shuffle<mixed<0>>(top, bottom), right = shuffle<mixed<1>>(top, bottom);
        Turn<V>{load<V>(sine + j), load<V>(half + j)}.swap_turned(left, right);
        top = shuffle<mixed<0>>(left, right), bottom = shuffle<mixed<1>>(left, right);
      });
    }
  }

 private:
  template <int Second>
  static constexpr int doubled(int lane) {
    return (Second * kW + lane) / 2;
  }

  // Transposes the 2x2 blocks of two rows.
  template <int Second>
  static constexpr int mixed(int lane) {
    return lane % 2 * kW + lane / 2 * 2 + Second;
  }

  // The rotations of `count` diagonal blocks from (p, p) on, which are also applied to those.
  static Turn<V> annihilate_some(LocalMatrix<T> a, int p, int count) {
    V pp{}, pq{}, qq{};
    T* const block = &a(p, p);
    const int next = 2 * a.stride + 2;
    for (int i = 0; i < count; ++i) {
      const T* const from = block + i * next;
      pp[i] = from[0], pq[i] = from[1], qq[i] = from[a.stride + 1];
    }
    const Turn<V> turn = Jacobi<T>::annihilate(pp, pq, qq);
    for (int i = 0; i < count; ++i) {
      T* const to = block + i * next;
      to[0] = pp[i], to[1] = pq[i], to[a.stride + 1] = qq[i];
    }
    return turn;
  }

  // Has body(column, top, bottom) change columns [begin, end) of two rows.
  template <class Body>
  STRUCTOPS_INLINE static void along(T* row, int stride, int begin, int end, Body body) {
    for (; begin + kW <= end; begin += kW) {
      V top = load<V>(row + begin), bottom = load<V>(row + stride + begin);
      body(begin, top, bottom);
      store(row + begin, top), store(row + stride + begin, bottom);
    }
    if (const int count = end - begin; count > 0) {
      V top = load_first(row + begin, count), bottom = load_first(row + stride + begin, count);
      body(begin, top, bottom);
      store_first(row + begin, top, count), store_first(row + stride + begin, bottom, count);
    }
  }
};

}  // namespace structops::spectral
