// The arithmetic of a factor, on two vectors of neighbouring positions.
//
// A factor sends x to same * x + cross * partner(x), where partner exchanges positions i and
// i + stride. A stride of a vector or more exchanges two whole vectors, which is free; a shorter
// one is a single shuffle within each. Either way the twiddles stay in four registers while the
// loop runs down the batch, and their gradients are sums down the batch too: no lane is ever
// added to another.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#pragma once

#include "common/cpu/deinterleave.h"

namespace structops::butterfly {

// Lane patterns for shuffle().
template <int Stride>
constexpr int partner_lane(int lane) {
  return lane ^ Stride;
}

template <int Lanes, int Stride, int Second>
constexpr int position_to_pair(int lane) {
  const int position = lane + Second * Lanes;
  return (position & Stride ? Lanes : 0) + position / (2 * Stride) * Stride + position % Stride;
}

template <int Stride, int Second>
constexpr int pair_to_position(int pair) {
  return pair / Stride * 2 * Stride + pair % Stride + Second * Stride;
}

// `Stride` is in lanes, or 0 if the partners are the two vectors.
template <class P, int Stride>
struct Mixer {
  using T = typename P::Scalar;
  P same0, cross0, cross1, same1;  // for Stride 0, the entries a, b, c and d of each lane's matrix

  // The partners of (x0, x1), in place.
  STRUCTOPS_INLINE static void exchange(P& x0, P& x1) {
    if constexpr (Stride == 0) {
      std::swap(x0, x1);
    } else {
      x0 = x0.template shuffled<partner_lane<Stride>>(x0);
      x1 = x1.template shuffled<partner_lane<Stride>>(x1);
    }
  }

  // From a value per pair for its lower and for its upper position, to the positions in order.
  STRUCTOPS_INLINE static void spread(P& lower, P& upper) {
    if constexpr (Stride > 0) {
      const P first = lower.template shuffled<position_to_pair<P::lanes, Stride, 0>>(upper);
      upper = lower.template shuffled<position_to_pair<P::lanes, Stride, 1>>(upper);
      lower = first;
    }
  }

  STRUCTOPS_INLINE static void collect(P& first, P& second) {
    if constexpr (Stride > 0) {
      const P lower = first.template shuffled<pair_to_position<Stride, 0>>(second);
      second = first.template shuffled<pair_to_position<Stride, 1>>(second);
      first = lower;
    }
  }

  // From P::lanes 2x2 matrices in memory, or from their conjugate transposes.
  STRUCTOPS_INLINE static Mixer from_matrices(const T* matrices, bool adjoint) {
    Vec<T> field[4 * P::parts];
    load_fields<T>(matrices, field);
    Mixer m{P::from(field), P::from(field + P::parts), P::from(field + 2 * P::parts),
            P::from(field + 3 * P::parts)};
    if (adjoint) m = m.adjoint();
    spread(m.same0, m.same1);
    spread(m.cross0, m.cross1);
    return m;
  }

  // Valid while the members are still a, b, c and d.
  STRUCTOPS_INLINE Mixer adjoint() const {
    return {same0.conj(), cross1.conj(), cross0.conj(), same1.conj()};
  }

  // Adds sums made by accumulate() to P::lanes 2x2 matrices in memory.
  template <class Sum>
  STRUCTOPS_INLINE void add_to_matrices(Sum* matrices) const {
    P a = same0, b = cross1, c = cross0, d = same1;
    collect(a, d);
    collect(c, b);
    Vec<T> field[4 * P::parts];
    a.to(field), b.to(field + P::parts), c.to(field + 2 * P::parts), d.to(field + 3 * P::parts);
    add_fields<T>(matrices, field);
  }

  STRUCTOPS_INLINE void mix(P& x0, P& x1) const {
    P partner0 = x0, partner1 = x1;
    exchange(partner0, partner1);
    x0 = (same0 * x0).plus_product(cross0, partner0);
    x1 = (same1 * x1).plus_product(cross1, partner1);
  }

  // mix() on every line. y may be x.
  STRUCTOPS_INLINE void apply(const P* x0, const P* x1, P* y0, P* y1, int64_t lines) const {
    for (int64_t line = 0; line < lines; ++line) {
      P first = x0[line], second = x1[line];
      mix(first, second);
      y0[line] = first, y1[line] = second;
    }
  }

  // For an adjoint mixer: sends the gradient g back to dx, which may be g, and returns the sums of
  // g * conj(x) over the lines. Their cross terms are kept at the position of x, not of g, which
  // saves shuffling x.
  STRUCTOPS_INLINE Mixer accumulate(const P* x0, const P* x1, const P* g0, const P* g1, P* dx0,
                                    P* dx1, int64_t lines) const {
    Mixer sum{};
    for (int64_t line = 0; line < lines; ++line) {
      const P first = g0[line], second = g1[line], input0 = x0[line], input1 = x1[line];
      P partner0 = first, partner1 = second;
      exchange(partner0, partner1);
      sum.same0 = sum.same0.plus_product_conj(first, input0);
      sum.cross0 = sum.cross0.plus_product_conj(partner0, input0);
      sum.cross1 = sum.cross1.plus_product_conj(partner1, input1);
      sum.same1 = sum.same1.plus_product_conj(second, input1);
      dx0[line] = (same0 * first).plus_product(cross0, partner0);
      dx1[line] = (same1 * second).plus_product(cross1, partner1);
    }
    return sum;
  }
};

}  // namespace structops::butterfly
