// A chain whose every level is written out, and the backward that reads those levels.
//
// Memory traffic is the cost here, log n + 1 rows for each row of input. The running value stays in
// a small tile, in full precision, and each level crosses to or from memory exactly once.
//
// Derived in nbs/butterfly/13_intermediates.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#include "butterfly/jobs.h"

namespace structops::butterfly {
namespace {

Panel whole_tile(const Plan& plan, const Window& window) {
  return {0, 0, ceil_log2(plan.vectors), 1, window.lines, plan.numbers.vector_bytes};
}

}  // namespace

void intermediates(const Chain& chain, const Rows& input, const Levels& output, Threads threads) {
  const Plan plan(chain, input.count, Plan::Pass::kLevels, threads);
  const Sweeps& sweeps = Sweeps::of(chain.dtype);
  for_each_tile(chain, plan, plan.tile_bytes, nullptr,
                [&](const Factor* factors, const Window& window, char* tile) {
                  const Panel panel = whole_tile(plan, window);
                  const View x = View::in_tile(tile, panel);
                  gather(input, window, tile);
                  scatter(output[0], window, tile);
                  for (int k = 0; k < chain.log_n; ++k) {
                    sweeps.one(factors[k], panel, false, x, x);
                    scatter(output[k + 1], window, tile);
                  }
                });
}

void intermediates_backward(const Chain& chain, const Levels& saved, const Levels& grad,
                            bool every_level, void* d_twiddle, const Rows& d_input,
                            Threads threads) {
  const Plan plan(chain, saved.first.count, Plan::Pass::kLevelsBackward, threads);
  const Sweeps& sweeps = Sweeps::of(chain.dtype);
  for_each_tile(chain, plan, 2 * plan.tile_bytes, d_twiddle,
                [&](const Factor* factors, const Window& window, char* tile) {
                  char* const other = tile + plan.tile_bytes;
                  const Panel panel = whole_tile(plan, window);
                  const View g = View::in_tile(tile, panel);
                  gather(grad[every_level ? chain.log_n : 0], window, tile);
                  for (int k = chain.log_n; k-- > 0;) {
                    if (d_twiddle) {
                      gather(saved[k], window, other);
                      sweeps.backward(factors[k], panel, View::in_tile(other, panel), g, g);
                    } else {
                      sweeps.one(factors[k], panel, true, g, g);
                    }
                    if (!every_level) continue;
                    gather(grad[k], window, other);
                    add_scalars(plan.numbers, tile, other,
                                window.lines * window.fold * window.width * plan.numbers.parts);
                  }
                  if (d_input.data) scatter(d_input, window, tile);
                });
}

}  // namespace structops::butterfly
