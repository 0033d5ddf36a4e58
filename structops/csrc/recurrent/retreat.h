// The jobs (see jobs.h) of one step backward.
// Derived in nbs/recurrent/10_gates.ipynb and nbs/recurrent/11_through_time.ipynb.
#pragma once

#include "recurrent/activations.h"
#include "recurrent/norm.h"

namespace structops::recurrent {

// What the backward carries from step to step.
template <class T>
struct Carried {
  T *h, *c;                       // (B, P) and (B, H): the state's gradient
  T* pending;                     // (T, B, H): the output's, with what skips have sent back
  T *hidden_skip, *noise_hidden;  // sums so far
  T* norm;          // (B, 4G + 2, H): those for the gain and the bias of the input, h and c
  const T* factor;  // (G, B, K): the gradient of the last recurrent left factor
};

// A vanishing gradient would stay among the slow denormal numbers, as rounding holds it there.
template <class T, class At, class Number>
STRUCTOPS_DEVICE Number normal(At at, Number x) {
  return magnitude(x) < kTiny<T> ? at.zero() : x;
}

// Sends the gradient of step t's left factor back to where that came from.
template <class T>
struct Collect {
  int64_t rows, width;
  Layer<T> layer;
  int64_t t;
  Carried<T> carried;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Place<T> place{layer, t, b};
    const bool live = place.live();
    const int gates = layer.gates;
    const int64_t apart = rows * layer.depth, offset = b * layer.depth;
    const auto send = [&](int64_t half, const T* value, T* to) {
      const auto from = PerGate<const T>{carried.factor, apart} + (offset + half);
      const auto noise = PerGate<const T>{layer.noise_hidden, apart} + (offset + half);
      if (carried.noise_hidden) {
        add_products(from, live ? value : nullptr, gates,
                     PerGate<T>{carried.noise_hidden + offset + half, apart}, each);
      }
      if (!live || !to) return;
      each([=](auto at) { at.store(to, at.load(to) + folded(from, noise, gates, at)); });
    };
    send(0, place.previous(), place.resets() ? nullptr : carried.h + b * width);
    if (!layer.hidden_skip) return;
    send(width, place.template skipped<const T>(layer.output, layer.hidden_skip),
         place.skipped(carried.pending, carried.hidden_skip));
  }
};

// Begins a step that has a projection: collects from the step after it, and finds the gradient of
// that projection.
template <class T>
struct Receive {
  int64_t rows, width;
  Collect<T> after;
  const T* incoming;  // (T, B, P)
  T* of_projection;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Place<T> place{after.layer, after.t - after.layer.ahead, b};
    if (place.t != after.layer.last) after(b, each);
    const T* const from_output = within(incoming, place.row() * width);
    T *const to_h = after.carried.h + b * width, *const to = of_projection + b * width;
    each([=, live = place.live(), resets = place.resets()](auto at) {
      const auto all = normal<T>(at, at.load(to_h) + or_zero(at, from_output));
      at.store(to, live ? all : at.zero()), at.store(to_h, live || resets ? at.zero() : all);
    });
  }
};

// Collects from the step after t, and finds the gradients of step t's two products. For an LSTM
// without a norm they are one array. After a Receive it starts from `of_unprojected` instead, and
// also writes `unprojected`, for the gradient of the projection's weights.
template <class T, bool Norm>
struct Retreat {
  static constexpr bool kSums = Norm;
  int64_t rows, width;
  Collect<T> after;
  const T* incoming;  // (T, B, H)
  PerGate<T> of_input, of_hidden;
  T *of_unprojected, *unprojected;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Layer<T>& layer = after.layer;
    const Place<T> place{layer, after.t - layer.ahead, b};
    if (place.t != layer.last && !unprojected) after(b, each);
    const int64_t H = width;
    const int G = layer.gates;
    const bool live = place.live(), resets = place.resets();
    const T* const from_output = unprojected ? nullptr : within(incoming, place.row() * H);
    T *const to_h = (unprojected ? of_unprojected : after.carried.h) + b * H, *const m = within(
                                                                                  unprojected,
                                                                                  b * H);
    const PerGate<const T> kept{layer.reserve + place.row() * layer.kept * H, H};
    const PerGate<T> p = of_input + b * H, q = of_hidden + b * H;
    const auto sums = PerGate<T>{after.carried.norm, H} + b * (4 * G + 2) * H;

    // The gradient of a live step's h. A padded step hands it on.
    const auto take_h = [=](auto at) {
      const auto all = normal<T>(at, at.load(to_h) + or_zero(at, from_output));
      at.store(to_h, live || resets ? at.zero() : all);
      return live ? all : at.zero();
    };
    if (G == kLstmGates) {
      const auto new_c = [=](auto at) {
        return at.load(kept[1]) * at.load(kept[4]) + at.load(kept[0]) * at.load(kept[2]);
      };
      // From what tanh saw to that one's gradient.
      const auto output_gate = [=](auto at, auto seen) {
        const auto o = at.load(kept[3]), y = hyperbolic_tangent(seen), h = take_h(at);
        at.store(p[3], h * y * (o * (1 - o)));
        if (m) at.store(m, live ? o * y : at.zero());
        return h * o * (1 - y * y);
      };
      const auto other_gates = [=, to_c = after.carried.c + b * H](auto at, auto through_h) {
        const auto i = at.load(kept[0]), f = at.load(kept[1]), g = at.load(kept[2]);
        const auto all = normal<T>(at, at.load(to_c)), c = (live ? all : at.zero()) + through_h;
        at.store(p[0], c * g * (i * (1 - i))), at.store(p[2], c * i * (1 - g * g));
        at.store(p[1], c * at.load(kept[4]) * (f * (1 - f)));
        at.store(to_c, resets ? at.zero() : live ? c * f : all);
      };
      if constexpr (Norm) {  // the rows of q are free until they get a copy of p
        each([=](auto at) { at.store(q[0], new_c(at)); });
        const Moments<T> moments(q, 1, H, each);
        each([=, gain = layer.gain_c, bias = layer.b_c](auto at) {
          at.store(q[1], output_gate(at, moments.standardised(at.load(q[0])) * at.load(gain) +
                                             or_zero(at, bias)));
        });
        moments.backward(q.from(1), q, {layer.gain_c, 0}, 1, sums.from(4 * G), sums.from(4 * G + 1),
                         each);
        each([=](auto at) {
          other_gates(at, at.load(q[1]));
          for (int g = 0; g < kLstmGates; ++g) at.store(q[g], at.load(p[g]));
        });
      } else {
        each([=](auto at) { other_gates(at, output_gate(at, new_c(at))); });
      }
    } else {
      each([=, old_h = place.previous()](auto at) {
        const auto r = at.load(kept[0]), z = at.load(kept[1]), n = at.load(kept[2]);
        const auto h = take_h(at), of_n = h * (1 - z) * (1 - n * n);
        const auto of_r = of_n * at.load(kept[3]) * (r * (1 - r));
        const auto of_z = h * (or_zero(at, old_h) - n) * (z * (1 - z));
        at.store(p[0], of_r), at.store(p[1], of_z), at.store(p[2], of_n);
        at.store(q[0], of_r), at.store(q[1], of_z), at.store(q[2], of_n * r);
        if (live && !resets) at.store(to_h, h * z);
      });
    }
    if constexpr (Norm) {
      normalise_backward(p, layer.gain_ih, kept.from(G + 1), sums, G, H, each);
      normalise_backward(q, layer.gain_hh, kept.from(2 * G + 1), sums.from(2 * G), G, H, each);
    }
  }
};

}  // namespace structops::recurrent
