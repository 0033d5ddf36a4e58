// How a call is cut up: into jobs for threads, tiles for L2, and stages of panels for L1.
// The plan depends only on sizes and the thread count, which is what makes results repeatable.
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#pragma once

#include <vector>

#include "butterfly/kernels.h"
#include "butterfly/sweep.h"
#include "butterfly/tile.h"

namespace structops::butterfly {

// Consecutive factors that run panel by panel.
struct Stage {
  int64_t first, count;  // of the chain's factors
  int low, bits;
  int64_t run;

  int64_t panels(int64_t vectors) const { return (vectors >> bits) / run; }
};

struct Plan {
  enum class Pass {
    kForward,   // one tile
    kBackward,  // a tile for each stage's input, and one for the gradient
    kLevels,    // every factor is a stage of its own, as its result is written out
    kLevelsBackward,
  };

  Plan(const Chain& chain, int64_t rows, Pass pass, Threads available);

  Numbers numbers;
  int64_t rows;     // of each stack
  int64_t width;    // n
  int fold;         // rows per line: more than one if n is under two vectors
  int64_t vectors;  // per line
  int64_t lines;    // per tile, at most
  int64_t tile_bytes, panel_bytes = 0;
  int64_t longest_stage = 0;
  std::vector<Stage> stages;

  // A job is a share of one stack's rows. Either the jobs run side by side, or one after another
  // with each stage's panels shared out: then no two threads touch the same twiddle.
  int64_t shares;
  Threads job_threads, panel_threads;

  int64_t first_row(int64_t share) const;

  Panel panel(const Stage& stage, int64_t index, int64_t tile_lines) const {
    const int64_t start = index * stage.run, below = start & ((int64_t{1} << stage.low) - 1);
    return {((start - below) << stage.bits) + below,
            stage.low,
            stage.bits,
            stage.run,
            tile_lines,
            numbers.vector_bytes};
  }

 private:
  void cut_stages(const Chain& chain, int64_t panel_vectors);
};

}  // namespace structops::butterfly
