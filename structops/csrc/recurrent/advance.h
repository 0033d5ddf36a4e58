// The jobs (see jobs.h) of one step forward.
// Derived in nbs/recurrent/10_gates.ipynb and nbs/recurrent/11_through_time.ipynb.
#pragma once

#include "recurrent/activations.h"
#include "recurrent/norm.h"

namespace structops::recurrent {

// Writes the left factor of the step after `place`, if there is one.
template <class T, class Each>
STRUCTOPS_DEVICE void begin_next(Place<T> place, T* next, Each each) {
  const Layer<T>& layer = place.layer;
  if (place.t == layer.last) return;
  spread_hidden(Place<T>{layer, place.t + layer.ahead, place.b},
                PerGate<T>{next + place.b * layer.depth, layer.batch * layer.depth}, each);
}

// From step t's two products to its state, and on to the next step. With a projection it ends at
// `unprojected`.
template <class T, bool Norm>
struct Advance {
  static constexpr bool kSums = Norm;
  int64_t rows, width;
  Layer<T> layer;
  int64_t t;
  PerGate<T> of_input, of_hidden;
  T *c, *unprojected, *next;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Place<T> place{layer, t, b};
    const int64_t H = width;
    const int G = layer.gates;
    const bool live = place.live();
    const T *const old_h = unprojected ? nullptr : place.previous(), *const b_ih = layer.b_ih,
                   *const b_hh = layer.b_hh;
    T* const h = unprojected ? unprojected + b * H : layer.output + place.row() * H;
    const PerGate<T> kept{within(layer.reserve, place.row() * layer.kept * H), H};
    if constexpr (Norm) {
      normalise(of_input + b * H, layer.gain_ih, kept.from(G + 1), G, H, each);
      normalise(of_hidden + b * H, layer.gain_hh, kept.from(2 * G + 1), G, H, each);
    }
    const auto p = [=, from = of_input + b * H](auto at, int g) {
      return at.load(from[g]) + or_zero(at, within(b_ih, g * H));
    };
    const auto q = [=, from = of_hidden + b * H](auto at, int g) {
      return at.load(from[g]) + or_zero(at, within(b_hh, g * H));
    };
    if (G == kLstmGates) {
      const T* const old_c = place.resets() ? nullptr : (t == layer.first ? layer.c : c) + b * H;
      T* const new_c = c + b * H;
      each([=](auto at) {
        const auto i = sigmoid(p(at, 0) + q(at, 0)), f = sigmoid(p(at, 1) + q(at, 1));
        const auto g = hyperbolic_tangent(p(at, 2) + q(at, 2)), o = sigmoid(p(at, 3) + q(at, 3));
        const auto before = or_zero(at, old_c);
        at.store(new_c, live ? f * before + i * g : before);
        at.store(h, o);
        if (!kept.data) return;
        at.store(kept[0], i), at.store(kept[1], f), at.store(kept[2], g), at.store(kept[3], o);
        at.store(kept[4], before);
      });
      // Apart, so that a processor works on several of these long chains at once.
      const auto finish = [&](auto seen) {
        each([=](auto at) {
          at.store(h, live ? at.load(h) * hyperbolic_tangent(seen(at, at.load(new_c)))
                           : or_zero(at, old_h));
        });
      };
      if constexpr (Norm) {
        const Moments<T> moments({new_c, 0}, 1, H, each);
        finish([=, gain = layer.gain_c, bias = layer.b_c](auto at, auto value) {
          return moments.standardised(value) * at.load(gain) + or_zero(at, bias);
        });
      } else {
        finish([](auto, auto value) { return value; });
      }
    } else {
      each([=](auto at) {
        const auto r = sigmoid(p(at, 0) + q(at, 0)), z = sigmoid(p(at, 1) + q(at, 1));
        const auto u = q(at, 2), n = hyperbolic_tangent(p(at, 2) + r * u),
                   before = or_zero(at, old_h);
        at.store(h, live ? n + z * (before - n) : before);
        if (!kept.data) return;
        at.store(kept[0], r), at.store(kept[1], z), at.store(kept[2], n), at.store(kept[3], u);
      });
    }
    if (!unprojected) begin_next(place, next, each);
  }
};

// Ends a step whose projection has been written to its output.
template <class T>
struct Emit {
  int64_t rows, width;
  Layer<T> layer;
  int64_t t;
  T* next;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Place<T> place{layer, t, b};
    if (!place.live())
      spread(place.previous(), {}, 1, PerGate<T>{layer.output + place.row() * width, 0}, each);
    begin_next(place, next, each);
  }
};

}  // namespace structops::recurrent
