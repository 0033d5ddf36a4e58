// One factor of any width m, with its four diagonals stored apart: (2, 2, m) times (..., 2, m).
//
// This is a streaming kernel. A job takes a strip of columns, keeps that strip of the diagonals
// (and of their gradient, in double) in cache, and passes its rows through L1 a few lines at a
// time.
//
// Derived in nbs/butterfly/10_factor.ipynb.
#include "butterfly/kernels.h"
#include "butterfly/mixer.h"
#include "butterfly/tile.h"
#include "common/cpu/scratch.h"

namespace structops::butterfly {
namespace {

template <class P>
class Strips {
  using T = typename P::Scalar;
  using Diagonals = Mixer<P, 0>;
  static constexpr int64_t kStripVectors = 4096 / sizeof(P), kTileVectors = 2 * kStripVectors;
  static constexpr int64_t kSumsPerVector = 4 * P::parts * P::lanes;

 public:
  Strips(const Rows& abcd, int64_t rows, Threads available) : abcd_(abcd), rows_(rows) {
    const int64_t all_vectors = ceil_div(abcd.length, P::lanes);
    fold_ = std::max<int64_t>(1, P::lanes >> ceil_log2(abcd.length));
    strips_ = ceil_div(all_vectors, kStripVectors);
    vectors_ = ceil_div(all_vectors, strips_);
    lines_ = std::min<int64_t>(32, kTileVectors / vectors_);
    threads_ = available.for_work(16.0 * P::parts * all_vectors * ceil_div(rows, fold_));
    shares_ = strips_ >= 4 * threads_.count ? 1 : std::min<int64_t>(threads_.count, rows);
    abcd_.outer_stride = 0;  // so that a folded line gets a copy for each of its rows
  }

  // output = F input, or its adjoint.
  void apply(const Rows& input, const Rows& output, bool adjoint) const {
    for_each_tile(adjoint, [&](int64_t, const Window& window, const Diagonals* mixers, P* x) {
      copy_halves(gather, input, window, x);
      for (int64_t v = 0; v < vectors_; ++v) {
        P *x0 = x + v * window.lines, *x1 = x0 + kTileVectors;
        Diagonals(mixers[v]).apply(x0, x1, x0, x1, window.lines);
      }
      copy_halves(scatter, output, window, x);
    });
  }

  void backward(const Rows& input, const Rows& grad, const Rows& d_abcd,
                const Rows& d_input) const {
    // A set of sums for full lines and, if rows are folded, one for the last line with its padding.
    const int64_t set_size = strips_ * vectors_ * kSumsPerVector, sets = shares_ + (fold_ > 1);
    std::vector<double> sums(sets * set_size);
    for_each_tile(true, [&](int64_t share, const Window& window, const Diagonals* mixers, P* g) {
      P* const x = g + 2 * kTileVectors;
      const bool padded = (window.end_row - window.first_row) % fold_ != 0;
      double* sum = sums.data() + (padded ? shares_ : share) * set_size +
                    window.first_column / P::lanes * kSumsPerVector;
      copy_halves(gather, grad, window, g);
      copy_halves(gather, input, window, x);
      for (int64_t v = 0; v < vectors_; ++v) {
        P *g0 = g + v * window.lines, *g1 = g0 + kTileVectors, *x0 = x + v * window.lines;
        Diagonals(mixers[v])
            .accumulate(x0, x0 + kTileVectors, g0, g1, g0, g1, window.lines)
            .add_to_matrices(sum + v * kSumsPerVector);
      }
      if (d_input.data) copy_halves(scatter, d_input, window, g);
    });
    threads_.run(4, [&](int64_t diagonal) {
      T* out = reinterpret_cast<T*>(d_abcd.row(diagonal, 0));
      const int64_t copy_size = kSumsPerVector / fold_;
      for (int64_t i = 0; i < d_abcd.length * P::parts; ++i) {
        const double* entry = &sums[(i / P::parts * 4 + diagonal) * P::parts + i % P::parts];
        double total = 0;
        for (int64_t set = 0; set < sets; ++set) {
          const int64_t copies = set < shares_ ? fold_ : rows_ % fold_;
          for (int64_t copy = 0; copy < copies; ++copy)
            total += entry[set * set_size + copy * copy_size];
        }
        out[i] = static_cast<T>(total);
      }
    });
  }

 private:
  static void copy_halves(decltype(gather) copy, const Rows& rows, Window window, P* tiles) {
    for (window.plane = 0; window.plane < 2; ++window.plane) {
      copy(rows, window, tiles + window.plane * kTileVectors);
    }
  }

  // Calls body(share, window, the strip's diagonals, room for four tiles).
  template <class Body>
  void for_each_tile(bool adjoint, Body body) const {
    threads_.run(shares_ * strips_, [&](int64_t job) {
      const int64_t share = job / strips_, width = vectors_ * P::lanes / fold_;
      const Scratch scratch((4 * kTileVectors + 4 * kStripVectors) * sizeof(P));
      P* const tiles = scratch.as<P>();
      Diagonals* const mixers = reinterpret_cast<Diagonals*>(tiles + 4 * kTileVectors);
      Window window{0, 0, fold_, 1, width, fold_, job % strips_ * width};
      for (; window.plane < 4; ++window.plane)
        gather(abcd_, window, tiles + window.plane * vectors_);
      for (int64_t v = 0; v < vectors_; ++v) {
        const Diagonals d{tiles[v], tiles[vectors_ + v], tiles[2 * vectors_ + v],
                          tiles[3 * vectors_ + v]};
        mixers[v] = adjoint ? d.adjoint() : d;
      }
      const auto visit = [&](int64_t first, int64_t last) {
        window.first_row = first, window.end_row = last,
        window.lines = ceil_div(last - first, fold_);
        body(share, window, mixers, tiles);
      };
      const int64_t full = rows_ / fold_, end = share_start(full, shares_, share + 1);
      for (int64_t line = share_start(full, shares_, share); line < end; line += lines_) {
        visit(line * fold_, std::min(end, line + lines_) * fold_);
      }
      if (share == 0 && full * fold_ < rows_) visit(full * fold_, rows_);
    });
  }

  Rows abcd_;
  int64_t rows_, strips_, vectors_, lines_, shares_;
  int fold_;
  Threads threads_;
};

}  // namespace

void factor_mult(const Rows& abcd, const Rows& input, const Rows& output, Threads threads) {
  with_numbers(input.dtype, [&](auto p) {
    Strips<decltype(p)>(abcd, input.count, threads).apply(input, output, false);
  });
}

void factor_mult_backward(const Rows& abcd, const Rows& input, const Rows& grad, const Rows& d_abcd,
                          const Rows& d_input, Threads threads) {
  with_numbers(input.dtype, [&](auto p) {
    const Strips<decltype(p)> strips(abcd, input.count, threads);
    if (d_abcd.data) {
      strips.backward(input, grad, d_abcd, d_input);
    } else if (d_input.data) {
      strips.apply(grad, d_input, true);
    }
  });
}

}  // namespace structops::butterfly
