// Runs a plan: hands each tile to a kernel with its stack's factors, and sums the twiddle gradient.
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#pragma once

#include "butterfly/plan.h"

namespace structops::butterfly {

// body(the factors in the order applied, the tile's window, scratch memory)
using TileBody = void (*)(const void* context, const Factor*, const Window&, char*);

// Calls the body for every tile. If d_twiddle is not null, it ends up with what the body added to
// the factors' gradients.
void for_each_tile(const Chain& chain, const Plan& plan, int64_t scratch_bytes, void* d_twiddle,
                   TileBody body, const void* context);

template <class F>
void for_each_tile(const Chain& chain, const Plan& plan, int64_t scratch_bytes, void* d_twiddle,
                   const F& body) {
  const TileBody call = [](const void* f, const Factor* factors, const Window& window,
                           char* scratch) {
    (*static_cast<const F*>(f))(factors, window, scratch);
  };
  for_each_tile(chain, plan, scratch_bytes, d_twiddle, call, &body);
}

}  // namespace structops::butterfly
