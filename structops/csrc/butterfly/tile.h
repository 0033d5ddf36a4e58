// Copies between tensors and tiles. All that is awkward about a tensor ends here: strides,
// alignment, half precision, interleaved complex numbers and zero padding.
//
// A tile holds `lines` lines of vectors, vector-major: vector v of line l is tile[v * lines + l].
// A line is one row, or several rows side by side if rows are too short to fill vectors.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#pragma once

#include "common/cpu/vec.h"
#include "common/strided_rows.h"

namespace structops::butterfly {

// The part of a tensor that a tile holds.
struct Window {
  int64_t plane;
  int64_t first_row, end_row;  // rows from end_row on read as zeros, and are not written
  int64_t lines;
  int64_t width;  // lanes per row: a multiple of the vector's, or a power of two if fold > 1
  int fold;       // rows per line
  int64_t first_column = 0;  // 0 if fold > 1
};

// A tile's vectors are the Real or Complex that with_numbers() gives for the rows' dtype.
void gather(const Rows& rows, const Window& window, void* tile);
void scatter(const Rows& rows, const Window& window, void* tile);

// Calls body(P{}) with the numbers that `dtype` is computed in.
template <class Body>
auto with_numbers(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat64:
      return body(Real<double>{});
    case Dtype::kComplex64:
      return body(Complex<float>{});
    case Dtype::kComplex128:
      return body(Complex<double>{});
    default:
      return body(Real<float>{});
  }
}

// The sizes of those numbers, for code that moves them about and so need not be a template.
struct Numbers {
  int scalar_bytes, parts, lanes, vector_bytes;

  static Numbers of(Dtype dtype) {
    return with_numbers(dtype, [](auto p) {
      return Numbers{sizeof(typename decltype(p)::Scalar), p.parts, p.lanes, sizeof(p)};
    });
  }
};

// sum[i] += term[i] for `count` scalars of these numbers.
void add_scalars(Numbers numbers, void* sum, const void* term, int64_t count);

}  // namespace structops::butterfly
