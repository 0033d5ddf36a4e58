// All of a layer but its matrix products, written once for both devices.
//
// A job covers `rows` rows of `width` columns. job(row, each) finds the row's addresses, and hands
// `each` the work for some columns, `at`: a vector after another on the CPU, and the thread's own
// column on a GPU. Column j of a sample depends only on column j of that sample, at any time. So
// one job can end a step and begin the next, and a skip's gradient needs no atomic addition.
//
// Derived in nbs/recurrent/10_gates.ipynb and nbs/recurrent/11_through_time.ipynb, and explained in
// nbs/recurrent/30_kernels.ipynb.
#pragma once

#include <cassert>

#include "common/scalar_math.h"
#include "recurrent/activations.h"
#include "recurrent/kernels.h"

namespace structops::recurrent {

// Where `offset` is in an array that may be absent.
template <class T>
STRUCTOPS_DEVICE T* within(T* array, int64_t offset) {
  return array ? array + offset : nullptr;
}

template <class At, class T>
STRUCTOPS_DEVICE auto or_zero(At at, const T* row) {
  return row ? at.load(row) : at.zero();
}

// Sample b at time t.
template <class T>
struct Place {
  const Layer<T>& layer;
  int64_t t, b;

  // Row `row` of those that start at time `start`.
  STRUCTOPS_DEVICE static Place of(const Layer<T>& layer, int64_t start, int64_t row) {
    const int64_t later = row < layer.batch ? 0 : row / layer.batch;
    return {layer, start + later, row - later * layer.batch};
  }

  STRUCTOPS_DEVICE int64_t row() const { return t * layer.batch + b; }
  STRUCTOPS_DEVICE bool live() const { return !layer.mask || layer.mask[row()]; }
  STRUCTOPS_DEVICE const T* input() const {
    return live() ? layer.input + row() * layer.inputs : nullptr;
  }

  STRUCTOPS_DEVICE const T* previous() const {
    if (t == layer.first) return layer.h + b * layer.width;
    return layer.output + (row() - layer.ahead * layer.batch) * layer.width;
  }

  // The row that its skip reads: in `outputs` (T, B, H), or else in `initial` (B, H).
  template <class U>
  STRUCTOPS_DEVICE U* skipped(U* outputs, U* initial) const {
    if (layer.skip_connect) {
      const int64_t k = layer.skip_connect[row()];
      assert(k >= 0 && k <= layer.steps && "skip_connect must be between 0 and T");
      if (layer.ahead > 0 ? k > 0 && k <= t : k > t && k < layer.steps) {
        return outputs + ((k - (layer.ahead > 0)) * layer.batch + b) * layer.width;
      }
    }
    return within(initial, b * layer.width);
  }
};

// A row of each gate's array.
template <class T>
struct PerGate {
  T* data;
  int64_t apart;

  STRUCTOPS_DEVICE T* operator[](int gate) const { return data + gate * apart; }
  STRUCTOPS_DEVICE PerGate operator+(int64_t offset) const { return {within(data, offset), apart}; }
};

// to[g] = from * noise[g]. Without noise, one copy serves all gates. A masked row is zeros.
template <class T, class Each>
STRUCTOPS_DEVICE void spread(const T* from, PerGate<const T> noise, int gates, PerGate<T> to,
                             Each each) {
  each([=](auto at) {
    const auto value = or_zero(at, from);
    if (!noise.data) return at.store(to[0], value);
    for (int g = 0; g < gates; ++g) at.store(to[g], value * at.load(noise[g]));
  });
}

// Its transpose: the sum of from[g] * noise[g].
template <class T, class At>
STRUCTOPS_DEVICE auto folded(PerGate<const T> from, PerGate<const T> noise, int gates, At at) {
  auto sum = at.zero();
  for (int g = 0; g < gates; ++g) {
    sum += noise.data ? at.load(from[g]) * at.load(noise[g]) : at.load(from[g]);
  }
  return sum;
}

// The noise's gradient gains from[g] * value.
template <class T, class Each>
STRUCTOPS_DEVICE void add_products(PerGate<const T> from, const T* value, int gates, PerGate<T> to,
                                   Each each) {
  each([=](auto at) {
    for (int g = 0; g < gates; ++g) {
      at.store(to[g], at.load(to[g]) + at.load(from[g]) * or_zero(at, value));
    }
  });
}

// to = from, or to += from. An absent `from` is zeros.
template <class T>
struct Assign {
  int64_t rows, width;
  const T* from;
  T* to;
  bool adds;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t row, Each each) const {
    const T *const source = within(from, row * width), *const old =
                                                           adds ? to + row * width : nullptr;
    each([=, target = to + row * width](auto at) {
      at.store(target, or_zero(at, old) + or_zero(at, source));
    });
  }
};

// The left factor of the input's product, (G or 1, rows, I), from time `start` on.
template <class T>
struct SpreadInput {
  int64_t rows, width;
  Layer<T> layer;
  int64_t start;
  T* to;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t row, Each each) const {
    const auto place = Place<T>::of(layer, start, row);
    const PerGate<const T> noise{layer.noise_in, layer.batch * width};
    spread(place.input(), noise + place.b * width, layer.gates,
           PerGate<T>{to + row * width, rows * width}, each);
  }
};

template <class T, class Each>
STRUCTOPS_DEVICE void spread_hidden(Place<T> place, PerGate<T> to, Each each) {
  const Layer<T>& layer = place.layer;
  const auto noise =
      PerGate<const T>{layer.noise_hidden, layer.batch * layer.depth} + place.b * layer.depth;
  const bool live = place.live();
  spread(live ? place.previous() : nullptr, noise, layer.gates, to, each);
  if (!layer.hidden_skip) return;
  const T* const skipped = place.template skipped<const T>(layer.output, layer.hidden_skip);
  spread(live ? skipped : nullptr, noise + layer.width, layer.gates, to + layer.width, each);
}

// The left factor of the recurrent product, (G or 1, rows, K), from time `start` on.
template <class T>
struct SpreadHidden {
  int64_t rows, width;
  Layer<T> layer;
  int64_t start;
  T* to;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t row, Each each) const {
    spread_hidden(Place<T>::of(layer, start, row),
                  PerGate<T>{to + row * layer.depth, rows * layer.depth}, each);
  }
};

// From step t's two products to its state, and on to the left factor of the next step.
template <class T>
struct Advance {
  int64_t rows, width;
  Layer<T> layer;
  int64_t t;
  PerGate<const T> of_input, of_hidden;
  T *c, *next;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Place<T> place{layer, t, b};
    const int64_t H = width;
    const bool live = place.live();
    const T *const old_h = place.previous(), *const b_ih = layer.b_ih, *const b_hh = layer.b_hh;
    T* const h = layer.output + place.row() * H;
    const PerGate<T> kept{within(layer.reserve, place.row() * layer.kept * H), H};
    const auto p = [=, from = of_input + b * H](auto at, int g) {
      return at.load(from[g]) + or_zero(at, within(b_ih, g * H));
    };
    const auto q = [=, from = of_hidden + b * H](auto at, int g) {
      return at.load(from[g]) + or_zero(at, within(b_hh, g * H));
    };
    if (layer.gates == kLstmGates) {
      const T* const old_c = (t == layer.first ? layer.c : c) + b * H;
      each([=, new_c = c + b * H](auto at) {
        const auto i = sigmoid(p(at, 0) + q(at, 0)), f = sigmoid(p(at, 1) + q(at, 1));
        const auto g = hyperbolic_tangent(p(at, 2) + q(at, 2)), o = sigmoid(p(at, 3) + q(at, 3));
        const auto before = at.load(old_c);
        at.store(new_c, live ? f * before + i * g : before);
        at.store(h, o);
        if (!kept.data) return;
        at.store(kept[0], i), at.store(kept[1], f), at.store(kept[2], g), at.store(kept[3], o);
        at.store(kept[4], before);
      });
      // Apart, so that a processor works on several of these long chains at once.
      each([=, new_c = c + b * H](auto at) {
        at.store(h, live ? at.load(h) * hyperbolic_tangent(at.load(new_c)) : at.load(old_h));
      });
    } else {
      each([=](auto at) {
        const auto r = sigmoid(p(at, 0) + q(at, 0)), z = sigmoid(p(at, 1) + q(at, 1));
        const auto u = q(at, 2), n = hyperbolic_tangent(p(at, 2) + r * u), before = at.load(old_h);
        at.store(h, live ? n + z * (before - n) : before);
        if (!kept.data) return;
        at.store(kept[0], r), at.store(kept[1], z), at.store(kept[2], n), at.store(kept[3], u);
      });
    }
    if (t == layer.last) return;
    spread_hidden(Place<T>{layer, t + layer.ahead, b},
                  PerGate<T>{next + b * layer.depth, rows * layer.depth}, each);
  }
};

// What the backward carries from step to step.
template <class T>
struct Carried {
  T *h, *c;                       // (B, H): the state's gradient
  T* pending;                     // (T, B, H): the output's, with what skips have sent back
  T *hidden_skip, *noise_hidden;  // sums so far
  const T* factor;                // (G, B, K): the gradient of the last recurrent left factor
};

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
    send(0, place.previous(), carried.h + b * width);
    if (!layer.hidden_skip) return;
    send(width, place.template skipped<const T>(layer.output, layer.hidden_skip),
         place.skipped(carried.pending, carried.hidden_skip));
  }
};

// Collects from the step after t, and finds the gradients of step t's two products. For an LSTM
// they are one array.
template <class T>
struct Retreat {
  int64_t rows, width;
  Collect<T> after;
  const T* incoming;  // (T, B, H)
  PerGate<T> of_input, of_hidden;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    const Layer<T>& layer = after.layer;
    const Place<T> place{layer, after.t - layer.ahead, b};
    if (place.t != layer.last) after(b, each);
    const int64_t H = width;
    const bool live = place.live();
    const T *const from_output = within(incoming, place.row() * H), *const old_h = place.previous();
    T* const to_h = after.carried.h + b * H;
    const PerGate<const T> kept{layer.reserve + place.row() * layer.kept * H, H};
    const PerGate<T> p = of_input + b * H, q = of_hidden + b * H;
    // A vanishing gradient would stay among the slow denormal numbers, as rounding holds it there.
    const auto normal = [](auto at, auto x) { return magnitude(x) < kTiny<T> ? at.zero() : x; };
    if (layer.gates == kLstmGates) {
      each([=, to_c = after.carried.c + b * H](auto at) {
        const auto i = at.load(kept[0]), f = at.load(kept[1]), g = at.load(kept[2]);
        const auto o = at.load(kept[3]), before = at.load(kept[4]), zero = at.zero();
        const auto all_h = normal(at, at.load(to_h) + or_zero(at, from_output));
        const auto all_c = normal(at, at.load(to_c)), y = hyperbolic_tangent(f * before + i * g);
        const auto h = live ? all_h : zero, c = (live ? all_c : zero) + h * o * (1 - y * y);
        at.store(p[0], c * g * (i * (1 - i))), at.store(p[1], c * before * (f * (1 - f)));
        at.store(p[2], c * i * (1 - g * g)), at.store(p[3], h * y * (o * (1 - o)));
        at.store(to_h, live ? zero : all_h), at.store(to_c, live ? c * f : all_c);
      });
    } else {
      each([=](auto at) {
        const auto r = at.load(kept[0]), z = at.load(kept[1]), n = at.load(kept[2]);
        const auto all_h = normal(at, at.load(to_h) + or_zero(at, from_output));
        const auto h = live ? all_h : at.zero(), of_n = h * (1 - z) * (1 - n * n);
        const auto of_r = of_n * at.load(kept[3]) * (r * (1 - r));
        const auto of_z = h * (at.load(old_h) - n) * (z * (1 - z));
        at.store(p[0], of_r), at.store(p[1], of_z), at.store(p[2], of_n);
        at.store(q[0], of_r), at.store(q[1], of_z), at.store(q[2], of_n * r);
        at.store(to_h, live ? h * z : all_h);
      });
    }
  }
};

// From the gradient of the input's left factor, (G, rows, I), to that of the input.
template <class T>
struct FoldInput {
  int64_t rows, width;
  Layer<T> layer;
  int64_t start;
  const T* factor;
  T* to;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t row, Each each) const {
    const auto place = Place<T>::of(layer, start, row);
    const auto noise = PerGate<const T>{layer.noise_in, layer.batch * width} + place.b * width;
    const PerGate<const T> from{factor + row * width, rows * width};
    each([=, live = place.live(), gates = layer.gates, target = to + place.row() * width](auto at) {
      at.store(target, live ? folded(from, noise, gates, at) : at.zero());
    });
  }
};

// From the same to that of the input's noise, which gains the terms of `steps` steps.
template <class T>
struct FoldNoise {
  int64_t rows, width;
  Layer<T> layer;
  int64_t start, steps;
  const T* factor;
  T* to;

  template <class Each>
  STRUCTOPS_DEVICE void operator()(int64_t b, Each each) const {
    for (int64_t s = 0; s < steps; ++s) {
      add_products(PerGate<const T>{factor + (s * rows + b) * width, steps * rows * width},
                   Place<T>{layer, start + s, b}.input(), layer.gates,
                   PerGate<T>{to + b * width, rows * width}, each);
    }
  }
};

}  // namespace structops::recurrent
