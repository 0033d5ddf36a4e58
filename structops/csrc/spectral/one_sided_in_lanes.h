// The sweeps of one_sided.h for one matrix at a time, on a CPU.
//
// The columns go in blocks, one to a lane. Lane k of one block meets lane k of another, and then
// its neighbour, k ^ 1; and then the second block moves on by two lanes. So no sum crosses lanes,
// and a vector of rotations is planned at once. Stores are what limit a pass over two blocks, so
// each applies both of those rounds, and finds the products for the next two.
//
// Explained in nbs/spectral/32_one_sided.ipynb.
#pragma once

#include "spectral/kernels.h"
#include "spectral/one_sided.h"

namespace structops::spectral {

template <class T>
class BlockSweeps {
  using V = Vec<T>;
  static constexpr int kW = kLanes<T>, kCacheBytes = 32 << 10;

 public:
  static int64_t numbers(int n) { return 2 * local_numbers(1, n); }

  template <class, class Team>
  __attribute__((noinline)) static void orthogonalise(Team& team, LocalMatrix<T> x,
                                                      LocalMatrix<T> signs) {
    const int n = x.columns, count = ceil_div(n, kW), even = count + count % 2;
    const Scratch memory(even * x.rows * sizeof(V));
    const Scales<Team, T> own(team, x.some(0, n), signs);
    Block blocks[kLargestSolved / kW];
    for (int b = 0; b < even; ++b) {  // columns past the last are zero, and never turn
      const int first = std::min(b * kW, n), live = std::min(kW, n - first);
      blocks[b].rows = memory.as<V>() + b * x.rows;
      blocks[b].scale = load_first(&own.scales[first], live);
      for (int i = 0; i < x.rows; ++i) blocks[b].rows[i] = load_first(&x(i, first), live);
    }
    BlockSweeps sweeps(n, x.rows);
    for (int sweep = 0; sweep < kMostOneSidedSweeps; ++sweep) {
      for (Block* block = blocks; block < blocks + count; ++block) {
        block->scale = own.renewed([=](int i) { return block->rows[i]; }, block->scale);
      }
      if (!sweeps.sweep(blocks, count)) break;
    }
    for (int b = 0; b < count; ++b) {
      for (int i = 0; i < x.rows; ++i) store(&x(i, b * kW), blocks[b].rows[i]);
    }
  }

 private:
  struct Block : Column<V> {
    V* rows;
    V neighbours;  // each column's product with its neighbour
  };

  // Of each column of x with its own lane of y, and with the neighbour of that.
  struct Products {
    V own, other;
  };

  struct Pair {
    Pair(Block* first, Block* second) : x(first), y(second) {}
    Block *x, *y;
    Products products;
    Shears<V> turns[2];
  };

  // Two pairs of blocks take turns if they fit the cache, so that their roots overlap.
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
    some((count + 1) / 2, [&](int k) { return Pair(blocks + 2 * k, blocks + 2 * k + 1); },
         [&](Pair* pairs, int size) { within<kW / 2>(pairs, size); });
    for (Round round{count, 0}; round.r < count; ++round.r) {
      some(
          round.pairs(),
          [&](int k) { return Pair(blocks + round.left(k), blocks + round.right(k)); },
          [&](Pair* pairs, int size) { between(pairs, size); });
    }
    return Disturbance<T, T>{lane_max(met_.cosine), lane_max(met_.sine)}.matters(n_);
  }

  // The second round's products are not measured. They follow from the first round's rotations.
  __attribute__((noinline)) void plan(Pair* pairs, int size, int rounds) {
    Disturbance<T, V> met = met_;
    const V least = V{} + met.least(n_);
    for (int round = 0; round < rounds; ++round) {
      for (Pair* pair = pairs; pair < pairs + size; ++pair) {
        Block &x = *pair->x, &y = *pair->y;
        auto [own, other] = pair->products;
        const Shears<V> turn = met.plan(x, own, y, least);
        pair->turns[round] = pair->turns[1] = turn;
        if (rounds == 1) continue;
        const Shears<V> beside{swapped(turn.sine), swapped(turn.half)};
        V mirrored = swapped(other);
        turn.apply(x.neighbours, mirrored), turn.apply(other, y.neighbours);
        beside.apply(x.neighbours, other), beside.apply(mirrored, y.neighbours);
        pair->products.own = other, pair->products.other = turn.sine == 0 ? own : V{};
        y.square = swapped(y.square), y.scale = swapped(y.scale);
      }
    }
    met_ = met;
  }

  // Every column of each pair's first block meets every column of its second.
  void between(Pair* pairs, int size) {
    for (Pair* pair = pairs; pair < pairs + size; ++pair) {
      pair->products = pass<0>(*pair, 0, n_, [](V&, V&) {});
    }
    rounds<kW>(pairs, size);
  }

  // Every two columns of the same block meet. Dealing two blocks' lanes out in turn splits each
  // group into its even and its odd members, and the last deal puts all back. It also renews what
  // is otherwise only updated.
  template <int Group>
  void within(Pair* pairs, int size) {
    for (Pair* pair = pairs; pair < pairs + size; ++pair) {
      V xx{}, yy{}, x_beside{}, y_beside{};
      pair->products = pass<2>(*pair, 0, n_, [&](V& x, V& y) {
        deal(x, y);
        xx += x * x, yy += y * y, x_beside += x * swapped(x), y_beside += y * swapped(y);
      });
      pass<2>(*pair, n_, rows_, [](V& x, V& y) { deal(x, y); });
      deal(pair->x->scale, pair->y->scale);
      pair->x->square = xx, pair->x->neighbours = x_beside;
      pair->y->square = yy, pair->y->neighbours = y_beside;
    }
    if constexpr (Group > 0) rounds<Group>(pairs, size), within<Group / 2>(pairs, size);
  }

  // As many rounds as take the second block once around each group of lanes.
  template <int Group>
  __attribute__((noinline)) void rounds(Pair* pairs, int size) {
    const auto moved = [](V y) { return shuffle<next_in<Group, 0>>(y, y); };
    for (int round = 0; round < Group; round += 2) {
      plan(pairs, size, Group > 1 ? 2 : 1);
      for (Pair* pair = pairs; pair < pairs + size; ++pair) {
        Block& y = *pair->y;
        y.scale = moved(y.scale), y.square = moved(y.square), y.neighbours = moved(y.neighbours);
        const auto turn = [first = pair->turns[0], second = pair->turns[1]](V& left, V& right) {
          first.apply(left, right);
          if constexpr (Group > 1) {
            second.apply(left, right = swapped(right));
            right = shuffle<next_in<Group, 1>>(right, right);
          }
        };
        const bool idle = !any_lane((pair->turns[0].sine != 0) | (pair->turns[1].sine != 0));
        const auto apply = [&](int begin, int end) __attribute__((always_inline)) {
          return idle ? pass<1>(*pair, begin, end, [=](V&, V& right) { right = moved(right); })
                      : pass<2>(*pair, begin, end, turn);
        };
        const bool goes_on = round + 2 < Group;
        if (goes_on) pair->products = apply(0, n_);
        apply(goes_on ? n_ : 0, rows_);
      }
    }
  }

  // Has change(x, y) work on these rows, and sums their new products. It stores neither, y or both.
  template <int Stores, class Change>
  STRUCTOPS_INLINE static Products pass(const Pair& pair, int begin, int end, Change change) {
    V *const x = pair.x->rows, *const y = pair.y->rows;
    V own[2] = {}, other[2] = {};
    const auto row = [&](int i, int half) __attribute__((always_inline)) {
      V left = x[i], right = y[i];
      change(left, right);
      if (Stores > 1) x[i] = left;
      if (Stores > 0) y[i] = right;
      own[half] += left * right, other[half] += left * swapped(right);
    };
    for (; begin + 2 <= end; begin += 2) row(begin, 0), row(begin + 1, 1);
    if (begin < end) row(begin, 0);
    return Products{own[0] + own[1], other[0] + other[1]};
  }

  STRUCTOPS_INLINE static V swapped(V x) { return shuffle<next_in<2, 1>>(x, x); }

  STRUCTOPS_INLINE static void deal(V& x, V& y) {
    const V even = shuffle<every_other<0>>(x, y);
    y = shuffle<every_other<1>>(x, y), x = even;
  }

  // Two lanes on within its group, and then perhaps the neighbour.
  template <int Group, int Swap>
  static constexpr int next_in(int lane) {
    return (lane / Group * Group + (lane + 2) % Group) ^ Swap;
  }

  int n_, rows_, together_;
  Disturbance<T, V> met_;
};

}  // namespace structops::spectral
