// The operator on many small matrices. For binding.cpp alone.
// Derived in nbs/affine/10_baddbmm.ipynb.
#pragma once

#include "affine/kernels.h"
#include "common/binding/operator.h"

namespace structops::affine {
namespace {

// Matrices at one stride from each other: the tensor itself if it is such, or a copy.
class Batch {
 public:
  explicit Batch(const Tensor& tensor)
      : tensor_(batch_of_matrices(tensor).inner.empty() ? tensor : dense(tensor)) {}

  template <class T>
  Matrices<T> as() const {
    const auto strides = tensor_.strides();
    const int64_t last = strides.size() - 1;
    return {read<T>(tensor_), batch_of_matrices(tensor_).outer_stride, strides[last - 1],
            strides[last]};
  }

 private:
  Tensor tensor_;
};

struct Sides {
  Shape result;
  int64_t count;
  int m, k, n;

  Sides(const Tensor& input, const Tensor& batch1, const Tensor& batch2) : result(shape_of(input)) {
    require_real(input);
    STRUCTOPS_REQUIRE(input.dim() >= 2 && batch1.dim() == input.dim() && input.numel() > 0);
    const int64_t last = result.size() - 1, depth = batch1.size(last);
    STRUCTOPS_REQUIRE(depth > 0 &&
                      std::max({result[last - 1], depth, result[last]}) <= kLargestSide);
    m = result[last - 1], k = depth, n = result[last], count = input.numel() / (m * n);
    require_alike(batch1, input, ending(result, 2, {m, k}));
    require_alike(batch2, input, ending(result, 2, {k, n}));
  }
};

#define STRUCTOPS_PRODUCT "Tensor input, Tensor batch1, Tensor batch2, float beta, float alpha"

Tensor baddbmm(Tensor input, Tensor batch1, Tensor batch2, double beta, double alpha) {
  const Sides s(input, batch1, batch2);
  const Device device(input);
  const Tensor result = empty(s.result, input.scalar_type(), input);
  const Batch a(batch1), b(batch2), c(beta == 0 ? result : input);
  with_real(input, [&](auto zero) {
    using T = decltype(zero);
    Baddbmm<T>{s.count,   s.m,       s.k,     s.n,      c.as<T>(),
               a.as<T>(), b.as<T>(), T(beta), T(alpha), written<T>(result)}
        .run(device.executor());
  });
  return result;
}
STRUCTOPS_BIND(baddbmm, "baddbmm", "(" STRUCTOPS_PRODUCT ") -> Tensor");

std::tuple<Gradient, Gradient, Gradient> baddbmm_backward(Tensor grad, Tensor input, Tensor batch1,
                                                          Tensor batch2, double beta, double alpha,
                                                          int64_t needs) {
  const Sides s(input, batch1, batch2);
  require_alike(grad, input, s.result);
  const Device device(input);
  Gradient d[3];
  with_real(input, [&](auto zero) {
    using T = decltype(zero);
    const Batch held[] = {Batch(grad), Batch(batch1), Batch(batch2)};
    const Matrices<T> g = held[0].as<T>(), a = held[1].as<T>(), b = held[2].as<T>();
    Baddbmm<T> jobs[] = {{s.count, s.m, 0, s.n, g, g, g, T(beta), 0, nullptr},
                         {s.count, s.m, s.n, s.k, g, g, b.transposed(), 0, T(alpha), nullptr},
                         {s.count, s.k, s.m, s.n, g, a.transposed(), g, 0, T(alpha), nullptr}};
    for (int i = 0; i < 3; ++i) {
      if (!(needs >> i & 1)) continue;
      d[i] =
          empty(ending(s.result, 2, {jobs[i].rows, jobs[i].columns}), input.scalar_type(), input);
      jobs[i].result = written<T>(d[i]);
      jobs[i].run(device.executor());
    }
  });
  return {d[0], d[1], d[2]};
}
STRUCTOPS_BIND(baddbmm_backward, "baddbmm_vjp",
               "(Tensor grad, " STRUCTOPS_PRODUCT ", int needs) -> (Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::affine
