// Batch dimensions that broadcast, for kernels that copy no shared operand. For binding.cpp alone.
// Derived in nbs/interpolation/10_products.ipynb.
#pragma once

#include "common/binding/operator.h"
#include "interpolation/kernels.h"

namespace structops::interpolation {
namespace {

// The size of the batch dimension that is `back` places before the innermost one.
int64_t batch_size(const Shape& shape, size_t back) {
  return back + 2 < shape.size() ? shape[shape.size() - 3 - back] : 1;
}

// The shape of `a`, with the batch dimensions that both broadcast to.
Shape broadcast(Shape a, const Shape& b) {
  if (a.size() < b.size()) a.insert(a.begin(), b.size() - a.size(), 1);
  for (size_t back = 0; back + 2 < a.size(); ++back) {
    int64_t &size = a[a.size() - 3 - back], other = batch_size(b, back);
    STRUCTOPS_REQUIRE(size == other || size == 1 || other == 1);
    size = std::max(size, other);
  }
  return a;
}

// An order for the matrices of a `whole` batch, in which those of one `result` are consecutive.
struct Walk {
  struct Dim {
    size_t back;
    int64_t size;
  };

  std::vector<Dim> dims;  // innermost first
  int64_t results = 1, summed = 1;

  Walk(const Shape& whole, const Shape& result) {
    for (const bool shared : {true, false}) {
      for (size_t back = 0; back + 2 < whole.size(); ++back) {
        const int64_t size = batch_size(whole, back);
        if ((batch_size(result, back) != size) != shared) continue;
        dims.push_back({back, size});
        (shared ? summed : results) *= size;
      }
    }
  }
};

// Contiguous matrices: the tensor itself if it has such, or a copy of those that differ.
class Stacked {
 public:
  Stacked(const Tensor& tensor, const Walk& walk) : tensor_(tensor) {
    const int64_t last = tensor.dim() - 1;
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    if ((sizes[last] > 1 && strides[last] != 1) ||
        (sizes[last - 1] > 1 && strides[last - 1] != sizes[last])) {
      for (int64_t dim = 0; dim < last - 1; ++dim) {
        if (strides[dim] == 0) tensor_ = torch::stable::narrow(tensor_, dim, 0, 1);
      }
      tensor_ = copy_as(tensor_, tensor.scalar_type());
    }
    for (const auto [back, size] : walk.dims) {
      const int64_t dim = last - 2 - int64_t(back);
      batch_.add_dim(size, dim < 0 || tensor_.size(dim) == 1 ? 0 : tensor_.strides()[dim]);
    }
  }

  template <class T>
  operator Stack<T>() const {
    Stack<T> stack{read<T>(tensor_), batch_.outer_stride, 0, {}, {}};
    for (const auto [size, stride] : batch_.inner) {
      stack.sizes[stack.dims] = size, stack.strides[stack.dims] = stride;
      ++stack.dims;
    }
    return stack;
  }

 private:
  Tensor tensor_;
  Rows batch_;
};

}  // namespace
}  // namespace structops::interpolation
