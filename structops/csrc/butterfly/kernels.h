// What the butterfly kernels of either device offer to the binding.
// Derived in nbs/butterfly/10_factor.ipynb, nbs/butterfly/11_multiply.ipynb,
// nbs/butterfly/14_hadamard.ipynb, nbs/butterfly/15_kronecker_sparse.ipynb and
// nbs/butterfly/16_rotation.ipynb.
#pragma once

#include <type_traits>

#include "common/executor.h"
#include "common/strided_rows.h"

namespace structops::butterfly {

// A product of factors. Its twiddles are contiguous, and float32 if the data is half precision:
// (nstack, n - 1, 2, 2) if tied, else (nstack, nblocks, log_n, n / 2, 2, 2).
struct Chain {
  const void* twiddle;
  int64_t nstack, nblocks;
  int log_n;
  bool tied, increasing_stride;
  Dtype dtype;
};

// The rows that enter each factor of a chain and leave the last: level k is `stride` bytes on from
// level k - 1.
struct Levels {
  Rows first;
  int64_t stride;

  Rows operator[](int64_t level) const {
    Rows rows = first;
    rows.data += level * stride;
    return rows;
  }
};

// Planes are stacks. Rows shorter than n are padded with zeros when read, and cut when written.
// Gradients with a null pointer are not computed. d_twiddle is laid out as the twiddles are.
void multiply(const Chain& chain, const Rows& input, const Rows& output, Executor on);
void multiply_backward(const Chain& chain, const Rows& input, const Rows& grad, void* d_twiddle,
                       const Rows& d_input, Executor on);

// `grad` has a gradient for every level if `every_level`, else its first level is the output's.
void intermediates(const Chain& chain, const Rows& input, const Levels& output, Executor on);
void intermediates_backward(const Chain& chain, const Levels& saved, const Levels& grad,
                            bool every_level, void* d_twiddle, const Rows& d_input, Executor on);

// One factor. The planes of the data are its two halves, and those of `abcd` its four diagonals.
void factor_mult(const Rows& abcd, const Rows& input, const Rows& output, Executor on);
void factor_mult_backward(const Rows& abcd, const Rows& input, const Rows& grad, const Rows& d_abcd,
                          const Rows& d_input, Executor on);

// A Walsh-Hadamard transform of contiguous real numbers, over bits [low, high) of their index.
// Complex numbers are pairs of reals, with low = 1.
struct Hadamard {
  const void* input;
  void* output;
  Dtype dtype;
  int64_t count;
  int low, high;
  double scale;
};

void hadamard(const Hadamard& job, Executor on);

constexpr int kLargestOrder = 255;

// A Hadamard rotation of contiguous real blocks, each of `order` lines of 2^bits numbers. There is
// a sign for each number of a row of `width`, unless `signs` is null. They come last if `inverse`.
struct Rotation {
  const void *input, *signs;
  void* output;
  Dtype dtype;
  int64_t blocks, width;
  int order, bits;
  bool inverse;

  int64_t block() const { return int64_t{order} << bits; }
  // Within half a turn of zero, where it rounds least.
  double angle(int i) const {
    return (2 * i > order ? i - order : i) * (6.283185307179586477 / order);
  }
};

void rotate(const Rotation& job, Executor on);

// Matrices that lie interleaved in memory: entry (r, c) of matrix (i, l) is at
// i block + r down + c across + l.
struct Interleaved {
  void* data;
  int64_t block, down, across;
};

// result = left right, for each of `blocks` x `width` real matrices. No size is zero.
struct Products {
  Interleaved left, right, result;
  Dtype dtype;
  int64_t blocks, width, rows, depth, columns;
};

// Whether those may be in half precision.
constexpr bool kMultipliesHalves = std::is_same_v<Executor, Gpu>;

// The batch is the rows.
void tall_products(const Products& job, Executor on);
// The batch is the depth. The result is contiguous, and never in half precision.
void deep_products(const Products& job, Executor on);

}  // namespace structops::butterfly
