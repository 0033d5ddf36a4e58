// The order of work in a forward and a backward pass, for both devices.
//
// Time is cut into chunks. Whatever does not wait for the step before is a large product for a
// whole chunk: the input's projection, and the gradients of input and weights. The noisy copies
// that those need are made again for each, so working memory does not grow with T.
//
// A Machine is a device's way to do these:
//   run(job), multiply(product)
//   prepared(product, steps)    the product, made ready for so many steps
//   loop(count, product, step)  step(i, worker) for each i below count. The worker has run and
//                               multiply, perhaps for only some samples. `product` is the largest
//   kChunkBytes                 how large a chunk's arrays should be
//
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#pragma once

#include <algorithm>
#include <utility>

#include "common/strided_rows.h"
#include "recurrent/advance.h"
#include "recurrent/retreat.h"

namespace structops::recurrent {

// torch's product, which adds by way of a term of its own.
template <class T>
class LibraryProduct {
 public:
  template <class Machine>
  void operator()(Host<T>& host, const Machine& machine, Product<T> p) {
    if (!p.adds) return host.multiply(p);
    const int64_t rows = p.count * p.rows;
    if (room_ < rows * p.columns) term_ = host.allocate(room_ = rows * p.columns);
    T* const sum = std::exchange(p.c, term_);
    host.multiply(p), machine.run(Assign<T>{rows, p.columns, term_, sum, true});
  }

 private:
  T* term_ = nullptr;
  int64_t room_ = 0;
};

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
    const int64_t row_bytes = G * std::max({I, K, H}) * sizeof(T);
    const int64_t rows = std::max(kLeastRows, Machine::kChunkBytes / row_bytes);
    chunks_ = ceil_div(layer.steps, ceil_div(rows, B));
    most_rows_ = ceil_div(layer.steps, chunks_) * B;
  }

  void forward(T* last_c) {
    const bool as_it_is = !layer_.noise_in && !layer_.mask, rising = layer_.ahead > 0;
    T* const spread =
        as_it_is ? nullptr : host_.allocate((layer_.noise_in ? G : 1) * most_rows_ * I);
    T* const of_input = host_.allocate(G * (most_rows_ * H + B * K + B * H));
    T *const next = of_input + G * most_rows_ * H, *const of_hidden = next + G * B * K;
    T* const unprojected = layer_.w_hr ? host_.allocate(B * H) : nullptr;
    const Product<T> recurrent = machine_.prepared(
        {G, B, K, H, factor(next, layer_.noise_hidden, B, K), weights(layer_.w_hh, K), of_hidden},
        layer_.steps);
    Product<T> projection{
        1, B, H, P, stack(unprojected, B, H), stack(layer_.w_hr, P, H).transposed(), nullptr};
    if (unprojected) projection = machine_.prepared(projection, layer_.steps);
    machine_.run(SpreadHidden<T>{B, P, layer_, layer_.first, next});
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index, rising);
      machine_.multiply(
          {G, chunk.rows, I, H, input_factor(chunk, spread), weights(layer_.w_ih, I), of_input});
      machine_.loop(chunk.steps, recurrent, [&](int64_t i, const auto& worker) {
        const int64_t t = chunk.time(i, rising);
        const PerGate<T> p{of_input + (t - chunk.start) * B * H, chunk.rows * H},
            q{of_hidden, B * H};
        worker.multiply(recurrent);
        run_either<Advance>(worker, B, H, layer_, t, p, q, last_c, unprojected, next);
        if (!unprojected) return;
        Product<T> own = projection;
        own.c = layer_.output + t * B * P;
        worker.multiply(own), worker.run(Emit<T>{B, P, layer_, t, next});
      });
    }
  }

  void backward(const Gradients<T>& d) {
    T* const of_factor = host_.allocate(G * B * K);
    const Carried<T> carried = start_carrying(d, of_factor);
    const T* const incoming = carried.pending ? carried.pending : d.output;
    Buffers all{host_.allocate(G * most_rows_ * H), nullptr,
                host_.allocate(G * most_rows_ * std::max(I, K))};
    all.of_hidden =
        G == kLstmGates && !layer_.gain_ih ? all.of_input : host_.allocate(G * most_rows_ * H);
    const bool to_the_start = d.h || d.hidden_skip || d.noise_hidden, rising = layer_.ahead < 0;
    const Product<T> recurrent =
        machine_.prepared({G, B, H, K, {}, weights(layer_.w_hh, K).transposed(), of_factor},
                          layer_.steps - !to_the_start);
    Product<T> projection{1, B, P, H, {}, stack(layer_.w_hr, P, H), nullptr};
    if (layer_.w_hr) {
      all.of_projection = host_.allocate(most_rows_ * P),
      all.unprojected = host_.allocate(most_rows_ * H);
      projection.c = host_.allocate(B * H),
      projection = machine_.prepared(projection, layer_.steps);
    }
    for (int64_t index = 0; index < chunks_; ++index) {
      const Chunk chunk = chunk_at(index, rising);
      machine_.loop(chunk.steps, recurrent, [&](int64_t i, const auto& worker) {
        const int64_t t = chunk.time(i, rising), row = (t - chunk.start) * B;
        const PerGate<T> p{all.of_input + row * H, chunk.rows * H},
            q{all.of_hidden + row * H, p.apart};
        const Collect<T> after{B, P, layer_, t + layer_.ahead, carried};
        if (layer_.w_hr) {
          Product<T> own = projection;
          own.a = stack(all.of_projection + row * P, B, P);
          worker.run(Receive<T>{B, P, after, incoming, all.of_projection + row * P}),
              worker.multiply(own);
        }
        run_either<Retreat>(worker, B, H, after, incoming, p, q, projection.c,
                            within(all.unprojected, row * H));
        Product<T> own = recurrent;
        own.a = {q.data, q.apart, H, 1};
        if (t != layer_.first || to_the_start) worker.multiply(own);
      });
      add_to_weights(d, chunk, index > 0, all);
      if (d.input || d.noise_in) find_inputs(d, chunk, all);
    }
    if (to_the_start) machine_.run(Collect<T>{B, P, layer_, layer_.first, carried});
    if (carried.norm) {
      T* from = host_.allocate((4 * G + 2) * H);
      host_.sum_rows(carried.norm, 1, B, (4 * G + 2) * H, from);
      T* const sums[] = {d.gain_ih, d.b_ih, d.gain_hh, d.b_hh, d.gain_c, d.b_c};
      for (int i = 0; i < 6; ++i) {
        const int rows = i < 4 ? G : 1;
        set(sums[i], rows, H, from);
        from += rows * H;
      }
    } else if (G == kLstmGates && d.b_ih && d.b_hh) {
      set(d.b_hh, G, H, d.b_ih);
    }
  }

 private:
  // The backward's arrays, with a row for each of a chunk's steps and samples.
  struct Buffers {
    T *of_input, *of_hidden, *spread, *of_projection = nullptr, *unprojected = nullptr;
  };

  template <template <class, bool> class Job, class Worker, class... Fields>
  void run_either(const Worker& worker, const Fields&... fields) const {
    layer_.gain_ih ? worker.run(Job<T, true>{fields...}) : worker.run(Job<T, false>{fields...});
  }

  static Matrices<T> stack(const T* data, int64_t rows, int64_t columns) {
    return {data, rows * columns, columns, 1};
  }

  // As (G, depth, H), however they are stored.
  Matrices<T> weights(const T* data, int64_t depth) const {
    return layer_.transposed ? stack(data, H, depth).transposed() : stack(data, depth, H);
  }

  // A left factor, whose gates share one copy unless there is noise.
  static Matrices<T> factor(const T* data, const T* noise, int64_t rows, int64_t columns) {
    return {data, noise ? rows * columns : 0, columns, 1};
  }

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
    const auto state = [&](T* wanted) {
      return wanted ? wanted : host_.allocate(B * std::max(H, P));
    };
    const int64_t rows = layer_.steps * B, sums = (4 * G + 2) * B;
    set(d.noise_in, G * B, I);
    Carried<T> carried{};
    carried.h = set(state(d.h), B, P);
    if (layer_.c) carried.c = set(state(d.c), B, H, d.last_c);
    if (layer_.skip_connect) carried.pending = set(host_.allocate(rows * H), rows, H, d.output);
    if (layer_.gain_ih) carried.norm = set(host_.allocate(sums * H), sums, H);
    carried.hidden_skip = set(d.hidden_skip, B, H);
    carried.noise_hidden = set(d.noise_hidden, G * B, K);
    carried.factor = of_factor;
    return carried;
  }

  void add_to_weights(const Gradients<T>& d, Chunk chunk, bool adds, const Buffers& all) {
    const int64_t rows = chunk.rows;
    const auto add = [&](T* sum, int64_t depth, Matrices<T> left, const T* of_product) {
      const Matrices<T> right = stack(of_product, rows, H);
      machine_.multiply(layer_.transposed
                            ? Product<T>{G, H, rows, depth, right.transposed(), left, sum, adds}
                            : Product<T>{G, depth, rows, H, left.transposed(), right, sum, adds});
    };
    if (d.w_hh) {
      machine_.run(SpreadHidden<T>{rows, P, layer_, chunk.start, all.spread});
      add(d.w_hh, K, factor(all.spread, layer_.noise_hidden, rows, K), all.of_hidden);
    }
    if (d.w_ih) add(d.w_ih, I, input_factor(chunk, all.spread), all.of_input);
    if (d.w_hr) {
      machine_.multiply({1, P, rows, H, stack(all.of_projection, rows, P).transposed(),
                         stack(all.unprojected, rows, H), d.w_hr, adds});
    }
    if (layer_.gain_ih) return;  // its biases come after the norms
    const auto add_rows = [&](T* sum, const T* from) {
      if (adds && !term_) term_ = host_.allocate(G * H);
      host_.sum_rows(from, G, rows, H, adds ? term_ : sum);
      if (adds) machine_.run(Assign<T>{G, H, term_, sum, true});
    };
    if (d.b_ih) add_rows(d.b_ih, all.of_input);
    if (d.b_hh && !(G == kLstmGates && d.b_ih))
      add_rows(d.b_hh, all.of_hidden);  // or it gets a copy
  }

  void find_inputs(const Gradients<T>& d, Chunk chunk, const Buffers& all) {
    machine_.multiply({G, chunk.rows, H, I, stack(all.of_input, chunk.rows, H),
                       weights(layer_.w_ih, I).transposed(), all.spread});
    if (d.input)
      machine_.run(FoldInput<T>{chunk.rows, I, layer_, chunk.start, all.spread, d.input});
    if (d.noise_in)
      machine_.run(FoldNoise<T>{B, I, layer_, chunk.start, chunk.steps, all.spread, d.noise_in});
  }

  const Layer<T>& layer_;
  const int64_t G = layer_.gates, B = layer_.batch, I = layer_.inputs, H = layer_.width,
                P = layer_.outputs, K = layer_.depth;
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
