// Gaussian conditionals on a few neighbours. Everything is contiguous, and in float64.
// Derived in nbs/vecchia/10_conditional.ipynb.
#pragma once

#include <cstdint>

#include "common/executor.h"

namespace structops::vecchia {

// The packed covariance of this many, and three vectors, fill a GPU's 64 KB of shared memory.
constexpr int kMostNeighbors = 120;
constexpr double kLeastNoise = 1e-10;  // as a share of the output scale

// The gradients that are summed over the conditionals lie end to end in one array. Each starts at
// its offset, which is negative if nobody asked for it.
struct SummedGradients {
  int64_t points, values, lengthscale, outputscale, noise, length;
};

struct Conditionals {
  int64_t count, sites, dims, columns;
  int size, kernel;           // neighbours for each, and a Kernel of correlation.h
  const double* x;            // (count, dims)
  const double* points;       // (sites, dims)
  const double* values;       // (sites, columns)
  const int64_t* neighbors;   // (count, size), where -1 is none
  const double* lengthscale;  // (dims)
  const double* outputscale;  // (1)
  const double* noise;        // (sites), or (1) if noise_stride is 0
  int64_t noise_stride;

  void forward(double* mean, double* variance, Executor on) const;

  // Either incoming gradient may be null, and so may d_x.
  void backward(const double* d_mean, const double* d_variance, double* d_x, double* sums,
                const SummedGradients& at, Executor on) const;
};

}  // namespace structops::vecchia
