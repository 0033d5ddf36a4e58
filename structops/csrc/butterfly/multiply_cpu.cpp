// A whole chain of factors, fused.
//
// A tile of 16 to 32 rows is copied into L2, vector-major, and leaves it only as the result. The
// factors run in stages, and a stage takes each panel through all its factors while it is in L1.
// The backward keeps only each stage's input, for one tile, and recomputes the rest panel by panel.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#include "butterfly/jobs.h"

namespace structops::butterfly {
namespace {

// The steps that one tile goes through. Each is shared out among the plan's panel threads, which
// have `buffer_bytes` of `buffers` apiece.
struct TileSteps {
  const Plan& plan;
  const Sweeps& sweeps;
  const Factor* factors;
  const Window& window;
  char* buffers;
  int64_t buffer_bytes;

  void copy(decltype(gather) direction, const Rows& rows, char* tile) const {
    if (plan.panel_threads.count == 1) return direction(rows, window, tile);
    plan.panel_threads.split(plan.vectors, [&](int64_t, int64_t begin, int64_t end) {
      Window part = window;
      part.first_column = begin * plan.numbers.lanes;
      part.width = (end - begin) * plan.numbers.lanes;
      direction(rows, part, tile + begin * window.lines * plan.numbers.vector_bytes);
    });
  }

  template <class Body>
  void for_each_panel(const Stage& stage, Body body) const {
    plan.panel_threads.split(
        stage.panels(plan.vectors), [&](int64_t worker, int64_t begin, int64_t end) {
          for (int64_t index = begin; index < end; ++index) {
            body(plan.panel(stage, index, window.lines), buffers + worker * buffer_bytes);
          }
        });
  }

  // Where a panel lives between factors. The groups of a scattered one would compete for the same
  // cache sets in the tile, so it moves to a packed buffer.
  static View between(const Panel& panel, char* tile, char* buffer) {
    return panel.low == 0 ? View::in_tile(tile, panel) : View::packed(buffer, panel);
  }

  // Takes the tile `from` through a stage, or back through its adjoint, into `to`.
  void apply(const Stage& stage, bool adjoint, char* from, char* to) const {
    for_each_panel(stage, [&](const Panel& panel, char* buffer) {
      sweeps.stage(factors + stage.first, stage.count, panel, adjoint, View::in_tile(from, panel),
                   between(panel, to, buffer), View::in_tile(to, panel));
    });
  }

  // Takes the tile `grad` back through a stage whose input was the tile `input`. A buffer holds the
  // gradient, then the inputs of all factors but the first.
  void backward(const Stage& stage, char* input, char* grad) const {
    for_each_panel(stage, [&](const Panel& panel, char* buffer) {
      const auto level = [&](int64_t k) {
        return k == 0 ? View::in_tile(input, panel)
                      : View::packed(buffer + k * plan.panel_bytes, panel);
      };
      for (int64_t k = 0; k + 1 < stage.count; ++k) {
        sweeps.one(factors[stage.first + k], panel, false, level(k), level(k + 1));
      }
      const View g = View::in_tile(grad, panel), via = between(panel, grad, buffer);
      for (int64_t k = stage.count; k-- > 0;) {
        sweeps.backward(factors[stage.first + k], panel, level(k), k + 1 == stage.count ? g : via,
                        k == 0 ? g : via);
      }
    });
  }
};

void apply(const Chain& chain, bool adjoint, const Rows& input, const Rows& output,
           Threads threads) {
  const Plan plan(chain, input.count, Plan::Pass::kForward, threads);
  const int64_t stages = plan.stages.size();
  const int64_t scratch_bytes = plan.tile_bytes + plan.panel_bytes * plan.panel_threads.count;
  for_each_tile(chain, plan, scratch_bytes, nullptr,
                [&](const Factor* factors, const Window& window, char* tile) {
                  const TileSteps steps{plan,   Sweeps::of(chain.dtype), factors,
                                        window, tile + plan.tile_bytes,  plan.panel_bytes};
                  steps.copy(gather, input, tile);
                  for (int64_t s = 0; s < stages; ++s) {
                    steps.apply(plan.stages[adjoint ? stages - 1 - s : s], adjoint, tile, tile);
                  }
                  steps.copy(scatter, output, tile);
                });
}

}  // namespace

void multiply(const Chain& chain, const Rows& input, const Rows& output, Threads threads) {
  apply(chain, false, input, output, threads);
}

void multiply_backward(const Chain& chain, const Rows& input, const Rows& grad, void* d_twiddle,
                       const Rows& d_input, Threads threads) {
  if (!d_twiddle) {
    if (d_input.data) apply(chain, true, grad, d_input, threads);
    return;
  }
  const Plan plan(chain, input.count, Plan::Pass::kBackward, threads);
  const int64_t stages = plan.stages.size(), buffer_bytes = plan.panel_bytes * plan.longest_stage;
  const int64_t scratch_bytes =
      (stages + 1) * plan.tile_bytes + buffer_bytes * plan.panel_threads.count;
  for_each_tile(chain, plan, scratch_bytes, d_twiddle,
                [&](const Factor* factors, const Window& window, char* scratch) {
                  const auto tile = [&](int64_t index) {
                    return scratch + index * plan.tile_bytes;
                  };
                  const TileSteps steps{plan,   Sweeps::of(chain.dtype), factors,
                                        window, tile(stages + 1),        buffer_bytes};
                  steps.copy(gather, input, tile(0));
                  for (int64_t s = 0; s + 1 < stages; ++s)
                    steps.apply(plan.stages[s], false, tile(s), tile(s + 1));
                  char* const g = tile(stages);
                  steps.copy(gather, grad, g);
                  for (int64_t s = stages; s-- > 0;) steps.backward(plan.stages[s], tile(s), g);
                  if (d_input.data) steps.copy(scatter, d_input, g);
                });
}

}  // namespace structops::butterfly
