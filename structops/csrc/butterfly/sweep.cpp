// The sweeps of sweep.h: every multiplication of a butterfly chain happens in this file's loops.
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#include "butterfly/sweep.h"

#include <algorithm>

#include "butterfly/mixer.h"
#include "butterfly/tile.h"

namespace structops::butterfly {
namespace {

// Calls body(stride), with the stride in lanes as a constant, or 0 if it spans whole vectors.
template <int Lanes, int Stride = 1, class Body>
STRUCTOPS_INLINE void with_stride(int log_stride, Body body) {
  if constexpr (Stride == Lanes) {
    body(std::integral_constant<int, 0>{});
  } else if (log_stride == __builtin_ctz(Stride)) {
    body(std::integral_constant<int, Stride>{});
  } else {
    with_stride<Lanes, 2 * Stride>(log_stride, body);
  }
}

// A view with its type: groups[i] is the start of group i.
template <class P>
struct Groups {
  STRUCTOPS_INLINE Groups(View view) : view(view) {}
  STRUCTOPS_INLINE P* operator[](int64_t group) const {
    return reinterpret_cast<P*>(view.first + group * view.pitch);
  }

  View view;
};

// Finds, for one factor, the two groups of a panel that make each pair, and their twiddles.
template <class P>
struct Pairs {
  STRUCTOPS_INLINE Pairs(const Factor& factor, const Panel& panel)
      : twiddle(static_cast<const typename P::Scalar*>(factor.twiddle)),
        mask(factor.mask),
        low(panel.low) {
    constexpr int kLogLanes = __builtin_ctz(P::lanes);
    const int bit = factor.log_stride > kLogLanes ? factor.log_stride - kLogLanes : 0;
    const int64_t below = panel.origin & ((int64_t{1} << low) - 1);
    apart = int64_t{1} << (bit - low);
    first = (panel.origin - below) / 2 + below;
  }

  // The lower group of a pair; the upper one is `apart` further on.
  STRUCTOPS_INLINE int64_t group(int64_t pair) const { return pair + (pair & -apart); }
  STRUCTOPS_INLINE int64_t pair(int64_t group) const {
    return (group >> 1 & -apart) + (group & (apart - 1));
  }
  // Of the twiddles for vector i of a pair's runs, in scalars.
  STRUCTOPS_INLINE int64_t offset(int64_t pair, int64_t i) const {
    return ((first + (pair << low) + i) * P::lanes & mask) * 4 * P::parts;
  }
  template <int Stride>
  STRUCTOPS_INLINE Mixer<P, Stride> mixer(int64_t pair, int64_t i, bool adjoint) const {
    return Mixer<P, Stride>::from_matrices(twiddle + offset(pair, i), adjoint);
  }

  const typename P::Scalar* twiddle;
  int64_t mask;
  int low;
  int64_t apart, first;
};

// A single contiguous line uses each twiddle once, so finding things costs more than the
// arithmetic. The sweeps are compiled a second time for it, `Flat`, with these sizes as constants.
template <class P, bool Flat, class... G>
STRUCTOPS_INLINE void assume(Panel& panel, G&... groups) {
  if constexpr (Flat) {
    panel.lines = panel.run = 1, panel.low = 0;
    ((groups.view.pitch = sizeof(P)), ...);
  }
}

template <class P, class Body>
STRUCTOPS_INLINE void with_flatness(const Panel& panel, Body body) {
  if constexpr (P::parts == 1) {
    if (panel.is_flat()) return body(std::true_type{});
  }
  body(std::false_type{});
}

template <class P, int Stride, bool Flat>
void sweep_one(const Factor& factor, Panel panel, bool adjoint, Groups<P> x, Groups<P> y) {
  assume<P, Flat>(panel, x, y);
  const Pairs<P> pairs(factor, panel);
  for (int64_t pair = 0; pair < panel.pairs(); ++pair) {
    const int64_t lower = pairs.group(pair), upper = lower + pairs.apart;
    for (int64_t i = 0, at = 0; i < panel.run; ++i, at += panel.lines) {
      pairs.template mixer<Stride>(pair, i, adjoint)
          .apply(x[lower] + at, x[upper] + at, y[lower] + at, y[upper] + at, panel.lines);
    }
  }
}

// Two factors with neighbouring strides of whole vectors, on four vectors at a time.
template <class P>
void sweep_two(const Pairs<P> one, const Pairs<P> two, const Panel panel, bool adjoint, Groups<P> x,
               Groups<P> y) {
  const int64_t nearer = std::min(one.apart, two.apart);
  for (int64_t quad = 0; quad < panel.pairs() / 2; ++quad) {
    const int64_t g0 = quad + 3 * (quad & -nearer), g1 = g0 + one.apart, g2 = g0 + two.apart;
    const int64_t g3 = g1 + two.apart;
    for (int64_t i = 0, at = 0; i < panel.run; ++i) {
      const auto m01 = one.template mixer<0>(one.pair(g0), i, adjoint);
      const auto m23 = one.template mixer<0>(one.pair(g2), i, adjoint);
      const auto m02 = two.template mixer<0>(two.pair(g0), i, adjoint);
      const auto m13 = two.template mixer<0>(two.pair(g1), i, adjoint);
      for (const int64_t end = at + panel.lines; at < end; ++at) {
        P v0 = x[g0][at], v1 = x[g1][at], v2 = x[g2][at], v3 = x[g3][at];
        m01.mix(v0, v1), m23.mix(v2, v3), m02.mix(v0, v2), m13.mix(v1, v3);
        y[g0][at] = v0, y[g1][at] = v1, y[g2][at] = v2, y[g3][at] = v3;
      }
    }
  }
}

// All the factors whose strides lie within a vector, upwards or downwards.
template <class P, bool Up, int... K>
void sweep_lanes(const Factor* factors, const Panel panel, bool adjoint, Groups<P> x, Groups<P> y,
                 std::integer_sequence<int, K...>) {
  const Pairs<P> pairs[] = {{factors[adjoint ? -K : K], panel}...};
  for (int64_t pair = 0; pair < panel.pairs(); ++pair) {
    const auto run = [&](const auto... mixers) __attribute__((always_inline)) {
      for (int64_t line = 0; line < panel.lines; ++line) {
        P v0 = x[2 * pair][line], v1 = x[2 * pair + 1][line];
        (mixers.mix(v0, v1), ...);
        y[2 * pair][line] = v0, y[2 * pair + 1][line] = v1;
      }
    };
    run(pairs[K].template mixer<(Up ? 1 << K : P::lanes / 2 >> K)>(pair, 0, adjoint)...);
  }
}

template <class P, int Stride, bool Flat>
void sweep_one_backward(const Factor factor, Panel panel, Groups<P> x, Groups<P> g, Groups<P> dx) {
  assume<P, Flat>(panel, x, g, dx);
  using T = typename P::Scalar;
  const Pairs<P> pairs(factor, panel);
  T* const own = static_cast<T*>(factor.wide_sum ? factor.wide_sum : factor.sum);
  for (int64_t pair = 0; pair < panel.pairs(); ++pair) {
    const int64_t lower = pairs.group(pair), upper = lower + pairs.apart;
    for (int64_t i = 0, at = 0; i < panel.run; ++i, at += panel.lines) {
      const auto sum = pairs.template mixer<Stride>(pair, i, true)
                           .accumulate(x[lower] + at, x[upper] + at, g[lower] + at, g[upper] + at,
                                       dx[lower] + at, dx[upper] + at, panel.lines);
      if (std::is_same_v<T, float> && factor.wide_sum) {
        sum.add_to_matrices(factor.wide_sum + pairs.offset(pair, i));
      } else {
        sum.add_to_matrices(own + pairs.offset(pair, i));
      }
    }
  }
}

template <class P>
void one(const Factor& factor, const Panel& panel, bool adjoint, View x, View y) {
  with_stride<P::lanes>(factor.log_stride, [&](auto stride) {
    with_flatness<P>(panel, [&](auto flat) {
      sweep_one<P, decltype(stride)::value, flat>(factor, panel, adjoint, x, y);
    });
  });
}

template <class P>
void stage(const Factor* factors, int64_t count, const Panel& panel, bool adjoint, View x, View via,
           View y) {
  const int step = adjoint ? -1 : 1;
  for (int64_t done = 0, taken; done < count; done += taken, x = via) {
    const Factor* next = factors + (adjoint ? count - 1 - done : done);
    const int64_t left = count - done;
    if constexpr (P::parts == 1) {
      constexpr int kInLane = __builtin_ctz(P::lanes);
      constexpr auto each = std::make_integer_sequence<int, kInLane>{};
      if (left >= kInLane && next->log_stride < kInLane) {
        taken = kInLane;
        if (next->log_stride == 0) {
          sweep_lanes<P, true>(next, panel, adjoint, x, taken == left ? y : via, each);
        } else {
          sweep_lanes<P, false>(next, panel, adjoint, x, taken == left ? y : via, each);
        }
        continue;
      }
      if (left >= 2 && !panel.is_flat() && next->log_stride >= kInLane &&
          next[step].log_stride >= kInLane) {
        taken = 2;
        sweep_two<P>({*next, panel}, {next[step], panel}, panel, adjoint, x,
                     taken == left ? y : via);
        continue;
      }
    }
    taken = 1;
    one<P>(*next, panel, adjoint, x, taken == left ? y : via);
  }
}

template <class P>
void backward(const Factor& factor, const Panel& panel, View x, View g, View dx) {
  with_stride<P::lanes>(factor.log_stride, [&](auto stride) {
    with_flatness<P>(panel, [&](auto flat) {
      sweep_one_backward<P, decltype(stride)::value, flat>(factor, panel, x, g, dx);
    });
  });
}

template <class P>
constexpr Sweeps kSweeps{one<P>, stage<P>, backward<P>};

}  // namespace

const Sweeps& Sweeps::of(Dtype dtype) {
  return *with_numbers(dtype, [](auto p) { return &kSweeps<decltype(p)>; });
}

}  // namespace structops::butterfly
