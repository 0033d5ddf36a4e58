// Layer normalisation of one sample's rows, for the jobs of jobs.h.
// Derived in nbs/recurrent/14_norm.ipynb.
#pragma once

#include "recurrent/jobs.h"

namespace structops::recurrent {

// The mean of `count` rows together, and the inverse of their deviation.
template <class T>
struct Moments {
  T mean, scale, share;

  template <class Each>
  STRUCTOPS_DEVICE Moments(PerGate<const T> x, int count, int64_t width, Each each)
      : share(1 / T(count * width)) {
    T sum = 0, squares = 0;
    for (int g = 0; g < count; ++g) sum += each.sum([row = x[g]](auto at) { return at.load(row); });
    mean = share * sum;
    for (int g = 0; g < count; ++g) {
      squares += each.sum([row = x[g], centre = mean](auto at) {
        const auto centred = at.only(at.load(row) - centre);
        return centred * centred;
      });
    }
    scale = 1 / root(share * squares + T(1e-5));
  }

  template <class Number>
  STRUCTOPS_DEVICE Number standardised(Number x) const {
    return (x - mean) * scale;
  }

  // Replaces d, the gradient of gain * standardised(x) + bias, by that of x, and adds to the sums
  // for the gain and the bias.
  template <class Each>
  STRUCTOPS_DEVICE void backward(PerGate<T> d, PerGate<const T> x, PerGate<const T> gain, int count,
                                 PerGate<T> d_gain, PerGate<T> d_bias, Each each) const {
    const Moments own = *this;
    T along = 0, common = 0;
    for (int g = 0; g < count; ++g) {
      along += each.sum([own, to = d[g], raw = x[g], by = gain[g], gains = d_gain[g],
                         biases = d_bias[g]](auto at) {
        const auto given = at.load(to), term = given * own.standardised(at.load(raw)),
                   factor = at.load(by);
        const auto for_gain = at.load(gains) + term, for_bias = at.load(biases) + given;
        at.store(gains, for_gain), at.store(biases, for_bias), at.store(to, given * factor);
        return term * factor;
      });
      common += each.sum([row = d[g]](auto at) { return at.load(row); });
    }
    for (int g = 0; g < count; ++g) {
      each([own, to = d[g], raw = x[g], along = share * along, common = share * common](auto at) {
        at.store(to, (at.load(to) - common - along * own.standardised(at.load(raw))) * own.scale);
      });
    }
  }
};

// body(first, count) for each group of gates that is normalised together: all of an LSTM's, and a
// GRU's r and z, and its n.
template <class Body>
STRUCTOPS_DEVICE void for_each_group(int gates, Body body) {
  for (int first = 0, count = gates == kLstmGates ? 4 : 2; first < gates;
       first += count, count = 1) {
    body(first, count);
  }
}

// Replaces a product x by gain * standardised(x), and keeps it in `raw` if that is given.
template <class T, class Each>
STRUCTOPS_DEVICE void normalise(PerGate<T> x, const T* gain, PerGate<T> raw, int gates,
                                int64_t width, Each each) {
  for_each_group(gates, [&](int first, int count) {
    const Moments<T> moments(x.from(first), count, width, each);
    for (int g = first; g < first + count; ++g) {
      each([moments, row = x[g], copy = within(raw.data, g * raw.apart),
            by = gain + g * width](auto at) {
        const auto value = at.load(row), factor = at.load(by);
        if (copy) at.store(copy, value);
        at.store(row, moments.standardised(value) * factor);
      });
    }
  });
}

template <class T, class Each>
STRUCTOPS_DEVICE void normalise_backward(PerGate<T> d, const T* gain, PerGate<const T> raw,
                                         PerGate<T> sums, int gates, int64_t width, Each each) {
  for_each_group(gates, [&](int first, int count) {
    Moments<T>(raw.from(first), count, width, each)
        .backward(d.from(first), raw.from(first), {gain + first * width, width}, count,
                  sums.from(first), sums.from(gates + first), each);
  });
}

}  // namespace structops::recurrent
