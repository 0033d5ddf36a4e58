// Factors over one panel.
//
// A run of factors whose strides cover the bits low .. low + bits - 1 of the vector index only
// mixes vectors that differ in those bits. A panel is such a closed set, small enough for L1:
// 2^bits groups of `run` adjacent vectors, each for every line of the tile.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#pragma once

#include "common/strided_rows.h"

namespace structops::butterfly {

struct Panel {
  int64_t origin;  // the index of its first vector within a line
  int low, bits;
  int64_t run, lines;
  int vector_bytes;

  bool is_flat() const { return lines == 1 && low == 0; }
  int64_t pairs() const { return int64_t{1} << (bits - 1); }  // of groups
};

// Where a panel's groups start, in bytes.
struct View {
  char* first;
  int64_t pitch;

  static View in_tile(char* tile, const Panel& panel) {
    const int64_t column = panel.lines * panel.vector_bytes;
    return {tile + panel.origin * column, column << panel.low};
  }
  static View packed(char* buffer, const Panel& panel) {
    return {buffer, panel.run * panel.lines * panel.vector_bytes};
  }
};

// One factor of one stack. Pair p has matrix (p & mask) of `twiddle`, and at least a vector's worth
// of pairs have their own.
struct Factor {
  int log_stride;
  const void* twiddle;
  int64_t mask;
  void* sum = nullptr;  // its gradient is added here, or to wide_sum if that is set
  double* wide_sum = nullptr;
};

// The arithmetic for one dtype. A result may overwrite the view that it is computed from.
struct Sweeps {
  static const Sweeps& of(Dtype dtype);

  // y = F x, or adjoint(F) x.
  void (*one)(const Factor& factor, const Panel& panel, bool adjoint, View x, View y);

  // All `count` factors of a stage, or all their adjoints in reverse, with `via` in between. Real
  // factors are fused where their twiddles fit in registers together: one alone is bound by stores.
  void (*stage)(const Factor* factors, int64_t count, const Panel& panel, bool adjoint, View x,
                View via, View y);

  // dx = adjoint(F) g, and adds to the gradient of F, whose input was x.
  void (*backward)(const Factor& factor, const Panel& panel, View x, View g, View dx);
};

}  // namespace structops::butterfly
