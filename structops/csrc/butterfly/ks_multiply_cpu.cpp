// ks_multiply on a CPU, as products of interleaved matrices, with no transposition of the data.
//
// An ordinary product keeps a tile of its result in registers, and broadcasts one number of the
// left factor at a time. Here the unit is a piece: the same entry of G neighbouring matrices. A
// vector holds the pieces of several columns, and the left factor's piece is repeated across it. If
// G does not divide the width, the last group of matrices overlaps the one before.
//
// Derived in nbs/butterfly/15_kronecker_sparse.ipynb.
#include "butterfly/kernels.h"
#include "common/cpu/scratch.h"
#include "common/cpu/vec_ops.h"

namespace structops::butterfly {
namespace {

constexpr int kRows = 6, kVectors = 2;
constexpr int64_t kNearBytes = 18 << 10, kFarBytes = 192 << 10;  // to keep in L1, and in L2

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// The equal steps of at most `most` that cover `total`.
int64_t even_step(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

// Calls body(part) for parts of `step` numbers, the last perhaps shorter.
template <class Body>
STRUCTOPS_INLINE void in_steps(Range range, int64_t step, Body body) {
  for (int64_t i = range.begin; i < range.end; i += step)
    body(Range{i, std::min(range.end, i + step)});
}

// A unit is a block's group of G matrices. A tile has kRows rows, and a panel a tile's columns.
template <class T, int G>
class Multiplier {
 public:
  explicit Multiplier(const Products& job)
      : job_(job),
        groups_(ceil_div(job.width, G)),
        units_(job.blocks * groups_),
        tiles_(ceil_div(job.rows, kRows)),
        panels_(ceil_div(job.columns, kColumns)) {}

  // All of the right factor is packed first. Threads then share out the tiles, or for a short
  // batch the units.
  void tall(Threads threads) const {
    const int64_t depth = job_.depth, each = panels_ * depth;
    const Scratch scratch(units_ * each * sizeof(Line));
    Line* const packed = scratch.as<Line>();
    threads = threads.for_work(work());
    threads.split(units_ * panels_, [&](int64_t, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        pack_right(unit(i / panels_), i % panels_, {0, depth}, packed + i * depth);
      }
    });
    const int64_t deep = even_step(depth, kDepth);
    const int64_t wide =
        even_step(panels_, std::clamp<int64_t>(kFarBytes / sizeof(Line) / depth, 4, kMostPanels));
    // Small weights stay in cache, and so the batch is read in order.
    const int64_t high = int64_t(units_ * each * sizeof(Line)) <= kFarBytes ? 2 : 16;
    const bool by_tiles = tiles_ >= std::min<int64_t>(units_, 4 * threads.count);
    threads.split(by_tiles ? tiles_ : units_, [&](int64_t, int64_t begin, int64_t end) {
      const Range own{begin, end}, units = by_tiles ? Range{0, units_} : own;
      Tile totals[kMostPanels];
      in_steps(by_tiles ? own : Range{0, tiles_}, high, [&](Range tiles) {
        for (int64_t u = units.begin; u < units.end; ++u) {
          const Unit at = unit(u);
          in_steps({0, panels_}, wide, [&](Range panels) {
            for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
              in_steps({0, depth}, deep, [&](Range k) {
                const Line* const right = packed + u * each + panels.begin * depth + k.begin;
                multiply(at, tile, panels, k, right, depth, totals, k.begin > 0, k.end == depth);
              });
            }
          });
        }
      });
    });
  }

  // The batch goes by in slices, and the whole result is kept as tiles. Threads share out the
  // batch if that result is small, each with a copy of it, and else its rows.
  void deep(Threads threads) const {
    threads = threads.for_work(work());
    const int64_t strips = units_ * tiles_, all = strips * panels_;
    const bool by_batch = int64_t(all * sizeof(Tile)) <= kFarBytes;
    const int64_t copies = by_batch ? std::min<int64_t>(threads.count, job_.depth) : 1;
    const int64_t slice = std::clamp<int64_t>(
        kFarBytes / sizeof(Line) / (by_batch ? units_ * panels_ : panels_), 32, kDepth);
    const int64_t sums_bytes = copies * all * sizeof(Tile), lines = panels_ * slice;
    const Scratch scratch(sums_bytes + threads.count * lines * sizeof(Line));
    Tile* const sums = scratch.as<Tile>();
    threads.split(by_batch ? job_.depth : strips, [&](int64_t worker, int64_t begin, int64_t end) {
      const Range own{begin, end}, rows = by_batch ? Range{0, strips} : own;
      const Range batch = by_batch ? own : Range{0, job_.depth};
      Line* const packed = reinterpret_cast<Line*>(sums + copies * all) + worker * lines;
      in_steps(batch, slice, [&](Range k) {
        for (int64_t u = rows.begin / tiles_, strip = rows.begin; strip < rows.end; ++u) {
          const Unit at = unit(u);
          for (int64_t p = 0; p < panels_; ++p) pack_right(at, p, k, packed + p * slice);
          for (; strip < std::min(rows.end, (u + 1) * tiles_); ++strip) {
            Tile* const totals = sums + by_batch * worker * all + strip * panels_;
            multiply(at, strip - u * tiles_, {0, panels_}, k, packed, slice, totals,
                     k.begin > batch.begin, false);
          }
        }
      });
    });
    for (int64_t strip = 0; strip < strips; ++strip) {
      const Unit at = unit(strip / tiles_);
      for (int64_t p = 0; p < panels_; ++p) {
        Tile total = sums[strip * panels_ + p];
        for (int64_t copy = 1; copy < copies; ++copy)
          total += sums[copy * all + strip * panels_ + p];
        write(at, strip % tiles_, p, total);
      }
    }
  }

 private:
  static constexpr int kPieces = kLanes<T> / G, kColumns = kVectors * kPieces, kMostPanels = 32;
  static constexpr int kPieceBytes = G * sizeof(T);
  static constexpr int64_t kDepth = std::min<int64_t>(256, kNearBytes / (kRows * kPieceBytes));

  struct Line {
    Vec<T> v[kVectors];
  };

  struct Tile {
    Line rows[kRows];

    STRUCTOPS_INLINE void operator+=(const Tile& other) {
#pragma GCC unroll 12
      for (int i = 0; i < kRows * kVectors; ++i) {
        rows[i / kVectors].v[i % kVectors] += other.rows[i / kVectors].v[i % kVectors];
      }
    }
  };

  struct Unit {
    const T *left, *right;
    T* result;
  };

  Unit unit(int64_t index) const {
    const int64_t block = index / groups_, l = std::min(index % groups_ * G, job_.width - G);
    const auto start = [&](const Interleaved& m) {
      return static_cast<T*>(m.data) + block * m.block + l;
    };
    return {start(job_.left), start(job_.right), start(job_.result)};
  }

  double work() const { return 1.0 * units_ * job_.rows * panels_ * kVectors * job_.depth; }

  void pack_right(const Unit& unit, int64_t panel, Range k, Line* to) const {
    const int64_t down = job_.right.down, across = job_.right.across;
    const int64_t count = std::min<int64_t>(kColumns, job_.columns - panel * kColumns);
    const T* from = unit.right + k.begin * down + panel * kColumns * across;
    for (const Line* end = to + k.size(); to < end; ++to, from += down) {
      T* const pieces = reinterpret_cast<T*>(to);
      if (count < kColumns) {
        *to = {};
        for (int j = 0; j < count; ++j) std::memcpy(pieces + j * G, from + j * across, kPieceBytes);
      } else if (across == G) {
        *to = {{load<Vec<T>>(from), load<Vec<T>>(from + kLanes<T>)}};
      } else {
#pragma GCC unroll 32
        for (int j = 0; j < kColumns; ++j)
          store(pieces + j * G, load<Vec<T, G>>(from + j * across));
      }
    }
  }

  // The rows and columns of a tile that exist.
  __attribute__((noinline)) void write(const Unit& unit, int64_t tile, int64_t panel,
                                       const Tile& sums) const {
    const int64_t down = job_.result.down, across = job_.result.across;
    const int64_t rows = std::min<int64_t>(kRows, job_.rows - tile * kRows);
    const int64_t count = std::min<int64_t>(kColumns, job_.columns - panel * kColumns);
    T* to = unit.result + tile * kRows * down + panel * kColumns * across;
    for (int r = 0; r < rows; ++r, to += down) {
      const T* const pieces = reinterpret_cast<const T*>(sums.rows + r);
      if (count < kColumns) {
        for (int j = 0; j < count; ++j) std::memcpy(to + j * across, pieces + j * G, kPieceBytes);
      } else if (across == G) {
        store(to, sums.rows[r].v[0]), store(to + kLanes<T>, sums.rows[r].v[1]);
      } else {
#pragma GCC unroll 32
        for (int j = 0; j < kColumns; ++j) store(to + j * across, load<Vec<T, G>>(pieces + j * G));
      }
    }
  }

  // One tile's rows times some panels, `apart` lines from each other, over at most kDepth of the
  // depth. With `more` it adds the panels' `totals`. The sums go to the result if `last`, else
  // there.
  __attribute__((noinline)) void multiply(const Unit& unit, int64_t tile, Range panels, Range k,
                                          const Line* right, int64_t apart, Tile* totals, bool more,
                                          bool last) const {
    const T* left[kRows];  // rows past the end repeat the last
    int64_t step = job_.left.across;
    for (int r = 0; r < kRows; ++r) {
      left[r] =
          unit.left + std::min(tile * kRows + r, job_.rows - 1) * job_.left.down + k.begin * step;
    }
    // Pieces that are far apart would evict each other before they are used again.
    alignas(64) T near[kDepth * kRows * G];
    if (step > 2 * G && panels.size() > 2) {
      for (int64_t i = 0; i < k.size(); ++i) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r)
          store(near + (i * kRows + r) * G, load<Vec<T, G>>(left[r] + i * step));
      }
      for (int r = 0; r < kRows; ++r) left[r] = near + r * G;
      step = kRows * G;
    }
    for (int64_t panel = panels.begin; panel < panels.end; ++panel, right += apart, ++totals) {
      Vec<T> sums[kRows][kVectors] = {};
      int64_t offset = 0;
#pragma GCC unroll 2
      for (const Line *line = right, *end = right + k.size(); line < end; ++line, offset += step) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
          const Vec<T> piece = load_repeated<G>(left[r] + offset);
#pragma GCC unroll 2
          for (int v = 0; v < kVectors; ++v) sums[r][v] += piece * line->v[v];
        }
      }
#pragma GCC unroll 12
      for (int i = 0; i < kRows * kVectors; ++i) {
        Vec<T>& total = totals->rows[i / kVectors].v[i % kVectors];
        total = more ? total + sums[i / kVectors][i % kVectors] : sums[i / kVectors][i % kVectors];
      }
      if (last) write(unit, tile, panel, *totals);
    }
  }

  const Products job_;
  const int64_t groups_, units_, tiles_, panels_;
};

// The G that costs least, counting a multiply-add of vectors and the move of a piece as one each.
int best_piece(const Products& job, int lanes) {
  const auto cost = [&](int g) {
    const int columns = kVectors * lanes / g;
    const double moves = g == job.width ? 0 : 2.0 * columns * (1.0 / job.depth + 1.0 / job.rows);
    return ceil_div(job.width, g) * ceil_div(job.columns, columns) * (kVectors + moves);
  };
  int best = 1;
  for (int g = 2; g <= lanes && g <= job.width; g *= 2) best = cost(g) <= cost(best) ? g : best;
  return best;
}

template <class T, int G = kLanes<T>>
void run(const Products& job, bool deep, Threads threads) {
  if constexpr (G > 1) {
    if (best_piece(job, kLanes<T>) < G) return run<T, G / 2>(job, deep, threads);
  }
  const Multiplier<T, G> multiplier(job);
  deep ? multiplier.deep(threads) : multiplier.tall(threads);
}

}  // namespace

void tall_products(const Products& job, Threads threads) {
  (job.dtype == Dtype::kFloat64 ? run<double> : run<float>)(job, false, threads);
}

void deep_products(const Products& job, Threads threads) {
  (job.dtype == Dtype::kFloat64 ? run<double> : run<float>)(job, true, threads);
}

}  // namespace structops::butterfly
