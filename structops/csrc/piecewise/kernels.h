// What the piecewise-linear kernels of either device offer to the binding.
// Derived in nbs/piecewise/10_nonlin.ipynb.
#pragma once

#include "common/executor.h"
#include "common/strided_rows.h"

namespace structops::piecewise {

// All data is contiguous, (outer, channels, inner), and not empty. `params` is (channels,
// pieces + 1), contiguous, and float32 if the data is half precision.
struct Problem {
  const void* params;
  int64_t outer, channels, inner;
  int pieces;
  Dtype dtype;

  int64_t elements() const { return outer * channels * inner; }
};

void forward(const Problem& problem, const void* input, void* output, Executor on);

// Gradients with a null pointer are not computed. d_params is laid out as `params` is.
void backward(const Problem& problem, const void* input, const void* grad, void* d_input,
              void* d_params, Executor on);

}  // namespace structops::piecewise
