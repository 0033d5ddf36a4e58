// The order of work in a forward and a backward pass, for both devices.
//
// Time is cut into chunks. Whatever does not wait for the step before is a large product for a
// whole chunk: the input's projection, and the gradients of input and weights. The noisy copies
// that those need are made again for each, so working memory does not grow with T.
//
// A Machine is a device's way to do these:
//   run(job), multiply(product)
//   prepare(product, steps)  announces the product that each of so many steps will have
//   loop(count, step_at)     for each i below count, the job and then the product of step_at(i)
//   kChunkBytes              how large a chunk's arrays should be
//
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include <algorithm>

#include "common/strided_rows.h"
#include "recurrent/jobs.h"

namespace structops::recurrent {

template <class Job, class T>
struct Step {
  Job job;
  Product<T> product;  // none if its count is 0
};

// The plain form of a Machine's loop.
template <class Machine, class StepAt>
void step_by_step(const Machine& machine, int64_t count, StepAt step_at) {
  for (int64_t i = 0; i < count; ++i) {
    const auto step = step_at(i);
    machine.run(step.job);
    if (step.product.count) machine.multiply(step.product);
  }
}

// The times [start, start + steps).
struct Chunk {
  int64_t start, steps, rows;

  int64_t time(int64_t i, bool rising) const { return start + (rising ? i : steps - 1 - i); }
};

template <class Machine, class T>
class Passes {
 public:
  Passes(const Layer<T>& layer, Host<T>& host, Executor on)
      : layer_(layer), host_(host), machine_(host, on) {
    constexpr int64_t kLeastRows = 512;  // for a product to be worth a pass over its weights
    const int64_t row_bytes = G * std::max(I, K) * sizeof(T);
    const int64_t rows = std::max(kLeastRows, Machine::kChunkBytes / row_bytes);
    chunks_ = ceil_div(layer.steps, ceil_div(rows, B));
    most_rows_ = ceil_div(layer.steps, chunks_) * B;
  }

  void forward(T* last_c) {
    const bool as_it_is = !layer_.noise_in && !layer_.mask;
    T* const spread = as_it_is ? nullptr : host_.allocate(copies(layer_.noise_in) * most_rows_ * I);
    T* const of_input = host_.allocate(G * most_rows_ * H);
    T *const next = host_.allocate(G * B * K), *const of_hidden = host_.allocate(G * B * H);
    const Product<T> recurrent{
        G, B, K, H, factor(next, layer_.noise_hidden, B, K), stack(layer_.w_hh, K, H), of_hidden};
    machine_.prepare(recurrent, layer_.steps);
    machine_.loop(1, [&](int64_t) {
      return Step<SpreadHidden<T>, T>{{B, H, layer_, layer_.first, next}, recurrent};
    });
    const bool rising = layer_.ahead > 0;
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index, rising);
      machine_.multiply(
          {G, chunk.rows, I, H, input_factor(chunk, spread), stack(layer_.w_ih, I, H), of_input});
      machine_.loop(chunk.steps, [&](int64_t i) {
        const int64_t t = chunk.time(i, rising);
        const PerGate<const T> projected{of_input + (t - chunk.start) * B * H, chunk.rows * H};
        Step<Advance<T>, T> step{{B, H, layer_, t, projected, {of_hidden, B * H}, last_c, next},
                                 recurrent};
        if (t == layer_.last) step.product.count = 0;
        return step;
      });
    }
  }

  void backward(const Gradients<T>& d) {
    T* const of_factor = host_.allocate(G * B * K);
    const Carried<T> carried = start_carrying(d, of_factor);
    const T* const incoming = carried.pending ? carried.pending : d.output;
    T* const of_input = host_.allocate(G * most_rows_ * H);
    T* const of_hidden = G == kLstmGates ? of_input : host_.allocate(G * most_rows_ * H);
    T* const spread = host_.allocate(G * most_rows_ * std::max(I, K));
    if (chunks_ > 1) term_ = host_.allocate(G * std::max(I, K) * H);
    const Product<T> recurrent{G, B, H, K, {}, stack(layer_.w_hh, K, H).transposed(), of_factor};
    const bool to_the_start = d.h || d.hidden_skip || d.noise_hidden, rising = layer_.ahead < 0;
    machine_.prepare(recurrent, layer_.steps - !to_the_start);
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index, rising);
      machine_.loop(chunk.steps, [&](int64_t i) {
        const int64_t t = chunk.time(i, rising), offset = (t - chunk.start) * B * H;
        const PerGate<T> p{of_input + offset, chunk.rows * H}, q{of_hidden + offset, p.apart};
        const Collect<T> after{B, H, layer_, t + layer_.ahead, carried};
        Step<Retreat<T>, T> step{{B, H, after, incoming, p, q}, recurrent};
        step.product.a = {q.data, q.apart, H, 1};
        if (t == layer_.first && !to_the_start) step.product.count = 0;
        return step;
      });
      add_to_weights(d, chunk, index == 0, of_input, of_hidden, spread);
      if (!d.input && !d.noise_in) continue;
      machine_.multiply({G, chunk.rows, H, I, stack(of_input, chunk.rows, H),
                         stack(layer_.w_ih, I, H).transposed(), spread});
      if (d.input) machine_.run(FoldInput<T>{chunk.rows, I, layer_, chunk.start, spread, d.input});
      if (d.noise_in) {
        machine_.run(FoldNoise<T>{B, I, layer_, chunk.start, chunk.steps, spread, d.noise_in});
      }
    }
    if (to_the_start) machine_.run(Collect<T>{B, H, layer_, layer_.first, carried});
    if (G == kLstmGates && d.b_ih && d.b_hh) set(d.b_hh, G, H, d.b_ih);
  }

 private:
  static Matrices<T> stack(const T* data, int64_t rows, int64_t columns) {
    return {data, rows * columns, columns, 1};
  }

  // A left factor, whose gates share one copy unless there is noise.
  static Matrices<T> factor(const T* data, const T* noise, int64_t rows, int64_t columns) {
    return {data, noise ? rows * columns : 0, columns, 1};
  }

  int64_t copies(const T* noise) const { return noise ? G : 1; }

  Chunk chunk_at(int64_t index, bool rising) const {
    const int64_t k = rising ? index : chunks_ - 1 - index;
    const int64_t start = share_start(layer_.steps, chunks_, k);
    const int64_t steps = share_start(layer_.steps, chunks_, k + 1) - start;
    return {start, steps, steps * B};
  }

  Matrices<T> input_factor(Chunk chunk, T* spread) {
    if (!layer_.noise_in && !layer_.mask) return {layer_.input + chunk.start * B * I, 0, I, 1};
    machine_.run(SpreadInput<T>{chunk.rows, I, layer_, chunk.start, spread});
    return factor(spread, layer_.noise_in, chunk.rows, I);
  }

  T* set(T* to, int64_t rows, int64_t width, const T* from = nullptr) {
    if (to) machine_.run(Assign<T>{rows, width, from, to, false});
    return to;
  }

  Carried<T> start_carrying(const Gradients<T>& d, const T* of_factor) {
    const auto state = [&](T* wanted) { return wanted ? wanted : host_.allocate(B * H); };
    const int64_t rows = layer_.steps * B;
    set(d.noise_in, G * B, I);
    Carried<T> carried{};
    carried.h = set(state(d.h), B, H);
    if (layer_.c) carried.c = set(state(d.c), B, H, d.last_c);
    if (layer_.skip_connect) carried.pending = set(host_.allocate(rows * H), rows, H, d.output);
    carried.hidden_skip = set(d.hidden_skip, B, H);
    carried.noise_hidden = set(d.noise_hidden, G * B, K);
    carried.factor = of_factor;
    return carried;
  }

  void add_to_weights(const Gradients<T>& d, Chunk chunk, bool first, const T* of_input,
                      const T* of_hidden, T* spread) {
    const int64_t rows = chunk.rows;
    // find(to) writes this chunk's term of a sum that is (G, height, H).
    const auto add = [&](T* sum, int64_t height, auto find) {
      if (!sum) return;
      find(first ? sum : term_);
      if (!first) machine_.run(Assign<T>{G * height, H, term_, sum, true});
    };
    add(d.w_hh, K, [&](T* to) {
      machine_.run(SpreadHidden<T>{rows, H, layer_, chunk.start, spread});
      machine_.multiply({G, K, rows, H, factor(spread, layer_.noise_hidden, rows, K).transposed(),
                         stack(of_hidden, rows, H), to});
    });
    add(d.w_ih, I, [&](T* to) {
      machine_.multiply(
          {G, I, rows, H, input_factor(chunk, spread).transposed(), stack(of_input, rows, H), to});
    });
    add(d.b_ih, 1, [&](T* to) { host_.sum_rows(of_input, G, rows, H, to); });
    if (G == kLstmGates && d.b_ih) return;  // the other bias gets a copy
    add(d.b_hh, 1, [&](T* to) { host_.sum_rows(of_hidden, G, rows, H, to); });
  }

  const Layer<T>& layer_;
  const int64_t G = layer_.gates, B = layer_.batch, I = layer_.inputs, H = layer_.width,
                K = layer_.depth;
  Host<T>& host_;
  Machine machine_;
  int64_t chunks_, most_rows_;
  T* term_ = nullptr;
};

// The functions of kernels.h, on the including file's Machine<T>.
#define STRUCTOPS_DEFINE_PASSES(T)                                                          \
  template <>                                                                               \
  void forward(const Layer<T>& layer, T* last_c, Host<T>& host, Executor on) {              \
    Passes<Machine<T>, T>(layer, host, on).forward(last_c);                                 \
  }                                                                                         \
  template <>                                                                               \
  void backward(const Layer<T>& layer, const Gradients<T>& d, Host<T>& host, Executor on) { \
    Passes<Machine<T>, T>(layer, host, on).backward(d);                                     \
  }

}  // namespace structops::recurrent
