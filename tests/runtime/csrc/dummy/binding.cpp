// The kernels of a dummy family: |x| for float64, whose gradient is by design tanh(x).
#include "common/binding/operator.h"

#include <cmath>

namespace structops {
namespace {

template <class F>
Tensor elementwise(const Tensor& first, const Tensor& second, F f) {
  const Tensor a = contiguous_as(first, ScalarType::Double);
  const Tensor b = contiguous_as(second, ScalarType::Double);
  Tensor result = empty(shape_of(a), ScalarType::Double, a);
  for (int64_t i = 0; i < a.numel(); ++i) {
    result.mutable_data_ptr<double>()[i] =
        f(a.const_data_ptr<double>()[i], b.const_data_ptr<double>()[i]);
  }
  return result;
}

Tensor forward(Tensor x) {
  return elementwise(x, x, [](double value, double) { return std::abs(value); });
}
STRUCTOPS_BIND(forward, "dummy_abs", "(Tensor x) -> Tensor");

Tensor backward(Tensor grad, Tensor x, int64_t) {
  return elementwise(grad, x, [](double g, double value) { return g * std::tanh(value); });
}
STRUCTOPS_BIND(backward, "dummy_abs_vjp", "(Tensor grad, Tensor x, int needs) -> Tensor");

Tensor fail(Tensor x) {
  Device(x).executor().run(4, [](int64_t job) {
    if (job > 0) throw std::runtime_error("a job's own words");
  });
  return x;
}
STRUCTOPS_BIND(fail, "dummy_fail", "(Tensor x) -> Tensor");

}  // namespace
}  // namespace structops
