// The sweeps of one_sided.h for one matrix at a time, on a CPU.
//
// The columns go in blocks, one to a lane. Lane k of one block meets lane k of another, and then
// the second block moves on by a lane. So no sum crosses lanes, a vector of rotations is planned at
// once, and one pass over two blocks applies a round and finds the products for the next.
//
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/one_sided.h"

namespace structops::spectral {

template <class T>
class BlockSweeps {
  using V = Vec<T>;
  static constexpr int kW = kLanes<T>, kCacheBytes = 24 << 10;

 public:
  static int64_t numbers(int) { return 0; }

  template <class, class Team>
  __attribute__((noinline)) static void orthogonalise(Team&, LocalMatrix<T> x,
                                                      LocalMatrix<T> signs) {
    const int n = x.columns, count = ceil_div(n, kW), even = count + count % 2;
    const Scratch memory(even * x.rows * sizeof(V));
    Block blocks[kLargestSolved / kW];
    for (int b = 0; b < even; ++b) {  // columns past the last are zero, and never turn
      const int first = std::min(b * kW, n), live = std::min(kW, n - first);
      blocks[b].rows = memory.as<V>() + b * x.rows;
      blocks[b].signs = signs.data ? load_first(&signs[first], live) : V{} + 1;
      for (int i = 0; i < x.rows; ++i) blocks[b].rows[i] = load_first(&x(i, first), live);
    }
    BlockSweeps sweeps(n, x.rows);
    for (int sweep = 0; sweep < kMostOneSidedSweeps && sweeps.sweep(blocks, count); ++sweep);
    for (int b = 0; b < count; ++b) {
      for (int i = 0; i < x.rows; ++i) store(&x(i, b * kW), blocks[b].rows[i]);
    }
  }

 private:
  struct Block {
    V* rows;
    V squares, signs;
  };

  struct Pair {
    Block *x, *y;
    Shears<V> turn;
  };

  // Two pairs of blocks take turns if they fit the cache, and each hides the other's roots.
  BlockSweeps(int n, int rows)
      : n_(n), rows_(rows), together_(4 * rows * sizeof(V) <= kCacheBytes ? 2 : 1) {}

  // Returns whether another is needed.
  bool sweep(Block* blocks, int count) {
    met_.cosine = met_.sine = V{};
    const auto some = [&](int total, auto pair_at, auto body) {
      for (int first = 0; first < total; first += together_) {
        Pair pairs[2] = {pair_at(first), pair_at(std::min(first + 1, total - 1))};
        body(pairs, std::min(together_, total - first));
      }
    };
    some((count + 1) / 2, [&](int k) { return Pair{blocks + 2 * k, blocks + 2 * k + 1, {}}; },
         [&](Pair* pairs, int size) { within<kW / 2>(pairs, size); });
    for (Round round{count, 0}; round.r < count; ++round.r) {
      some(
          round.pairs(),
          [&](int k) { return Pair{blocks + round.left(k), blocks + round.right(k), {}}; },
          [&](Pair* pairs, int size) { between(pairs, size); });
    }
    Disturbance<T, T> all{};
    for (int k = 0; k < kW; ++k) {
      all = {larger(met_.cosine[k], all.cosine), larger(met_.sine[k], all.sine)};
    }
    return all.matters(n_);
  }

  void plan(Pair& pair, V products) {
    const V kind = pair.x->signs * pair.y->signs;
    pair.turn = met_.plan(pair.x->squares, products, pair.y->squares, kind, V{} + 1);
  }

  // Every column of each pair's first block meets every column of its second.
  void between(Pair* pairs, int size) {
    for (Pair* pair = pairs; pair < pairs + size; ++pair) {
      const V *x = pair->x->rows, *y = pair->y->rows;
      plan(*pair, sum_of_rows([=](int i, V sum) { return sum + x[i] * y[i]; }));
    }
    rounds<kW>(pairs, size);
  }

  // Every two columns of the same block meet. Dealing two blocks' lanes out in turn splits each
  // group into its even and its odd members, and the last deal puts all back. It also renews the
  // squares, which are otherwise only updated.
  template <int Group>
  void within(Pair* pairs, int size) {
    for (Pair* pair = pairs; pair < pairs + size; ++pair) {
      V *const x = pair->x->rows, *const y = pair->y->rows;
      V xx{}, xy{}, yy{};
      for (int i = 0; i < n_; ++i) {
        deal(x[i], y[i]);
        xx += x[i] * x[i], xy += x[i] * y[i], yy += y[i] * y[i];
      }
      for (int i = n_; i < rows_; ++i) deal(x[i], y[i]);
      deal(pair->x->signs, pair->y->signs);
      pair->x->squares = xx, pair->y->squares = yy;
      if (Group > 0) plan(*pair, xy);
    }
    if constexpr (Group > 0) rounds<Group>(pairs, size), within<Group / 2>(pairs, size);
  }

  // As many rounds as take the second block once around each group of lanes.
  template <int Group>
  __attribute__((noinline)) void rounds(Pair* pairs, int size) {
    const auto moved = [](V y) { return shuffle<next_in<Group>>(y, y); };
    for (int round = 0; round < Group; ++round) {
      for (Pair* pair = pairs; pair < pairs + size; ++pair) {
        const Shears<V> turn = pair->turn;
        V *const x = pair->x->rows, *const y = pair->y->rows;
        const auto row = [&](int i, V sum) {
          V left = x[i], right = y[i];
          turn.apply(left, right);
          x[i] = left, y[i] = right = moved(right);
          return sum + left * right;
        };
        const V products = sum_of_rows(row);
        pair->y->squares = moved(pair->y->squares), pair->y->signs = moved(pair->y->signs);
        if (round + 1 < Group) plan(*pair, products);
        for (int i = n_, end = rows_; i < end; ++i) row(i, V{});
      }
    }
  }

  template <class Add>
  STRUCTOPS_INLINE V sum_of_rows(Add add) const {
    V a{}, b{}, c{}, d{};
    const int n = n_;
    int i = 0;
    for (; i + 4 <= n; i += 4)
      a = add(i, a), b = add(i + 1, b), c = add(i + 2, c), d = add(i + 3, d);
    for (; i < n; ++i) a = add(i, a);
    return (a + b) + (c + d);
  }

  STRUCTOPS_INLINE static void deal(V& x, V& y) {
    const V even = shuffle<every_other<0>>(x, y);
    y = shuffle<every_other<1>>(x, y), x = even;
  }

  template <int Group>
  static constexpr int next_in(int lane) {
    return lane / Group * Group + (lane + 1) % Group;
  }

  int n_, rows_, together_;
  Disturbance<T, V> met_;
};

}  // namespace structops::spectral
