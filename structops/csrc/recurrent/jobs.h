// All of a layer but its matrix products is written once for both devices, as jobs. This file has
// what they share, and those that only copy and sum; advance.h and retreat.h have the steps.
//
// A job covers `rows` rows of `width` columns. job(row, each) finds the row's addresses, and hands
// `each` the work for some columns, `at`: a vector after another on the CPU, and the thread's own
// column on a GPU. Column j of a sample depends only on column j of that sample, at any time. So
// one job can end a step and begin the next, and a skip's gradient needs no atomic addition. Layer
// normalisation is the exception: a job with kSums may also call each.sum(work).
//
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include <cassert>

#include "common/scalar_math.h"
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

  STRUCTOPS_DEVICE bool resets() const { return layer.reset && layer.reset[row()]; }

  // The h that the step starts from, or null for zeros.
  STRUCTOPS_DEVICE const T* previous() const {
    if (resets()) return nullptr;
    if (t == layer.first) return layer.h + b * layer.outputs;
    return layer.output + (row() - layer.ahead * layer.batch) * layer.outputs;
  }

  // The row that its skip reads: in `outputs` (T, B, H), or else in `initial` (B, H), or null.
  template <class U>
  STRUCTOPS_DEVICE U* skipped(U* outputs, U* initial) const {
    if (layer.skip_reset && layer.skip_reset[row()]) return nullptr;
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
  STRUCTOPS_DEVICE PerGate from(int gate) const { return *this + gate * apart; }
  template <class Same, class = std::enable_if_t<std::is_same_v<Same, const T>>>
  STRUCTOPS_DEVICE operator PerGate<Same>() const {
    return {data, apart};
  }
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
