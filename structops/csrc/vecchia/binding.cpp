// The conditionals as an operator in torch.ops.structops_cpu or structops_cuda.
// Derived in nbs/vecchia/10_conditional.ipynb.
#include <utility>

#include "common/binding/operator.h"
#include "vecchia/kernels.h"

namespace structops::vecchia {
namespace {

Tensor wide(const Tensor& tensor) { return contiguous_as(tensor, ScalarType::Double); }

// The arguments, checked, and then as the kernels read them.
struct Call {
  Tensor x, points, values, neighbors, lengthscale, outputscale, noise;
  int64_t kernel;
  Shape means = {}, variances = {};

  void check() {
    STRUCTOPS_REQUIRE(compute_type(x) == ScalarType::Float ||
                      compute_type(x) == ScalarType::Double);
    STRUCTOPS_REQUIRE(points.dim() == 2 && values.dim() == 2 && neighbors.dim() >= 1);
    STRUCTOPS_REQUIRE(points.numel() > 0 && values.numel() > 0 && neighbors.numel() > 0);
    STRUCTOPS_REQUIRE(shape_of(neighbors).back() <= kMostNeighbors && kernel >= 0 && kernel <= 3);
    const ScalarType type = neighbors.scalar_type();
    STRUCTOPS_REQUIRE(type == ScalarType::Long || type == ScalarType::Int);
    const int64_t sites = points.size(0), dims = points.size(1);
    variances = ending(shape_of(neighbors), 1, {});
    means = ending(variances, 0, {values.size(1)});
    require_together(neighbors, points);
    require_alike(x, points, ending(variances, 0, {dims}));
    require_alike(values, points, {sites, values.size(1)});
    require_alike(lengthscale, points, {dims});
    require_alike(outputscale, points, {1});
    require_alike(noise, points, {noise.numel() == 1 ? 1 : sites});
  }

  Conditionals prepare() {
    neighbors = contiguous_as(neighbors, ScalarType::Long);
    for (Tensor* t : {&x, &points, &values, &lengthscale, &outputscale, &noise}) *t = wide(*t);
    const int64_t sites = points.size(0), size = shape_of(neighbors).back();
    const int64_t* const first = read<int64_t>(neighbors);
    if (!std::is_same_v<Executor, Gpu>) {  // there the kernel asserts it
      bool outside = false;
      for (int64_t i = 0, end = neighbors.numel(); i < end; ++i) {
        outside |= uint64_t(first[i]) + 1 > uint64_t(sites);
      }
      STRUCTOPS_REQUIRE(!outside);
    }
    return {neighbors.numel() / size,
            sites,
            points.size(1),
            values.size(1),
            int(size),
            int(kernel),
            read<double>(x),
            read<double>(points),
            read<double>(values),
            first,
            read<double>(lengthscale),
            read<double>(outputscale),
            read<double>(noise),
            noise.numel() > 1};
  }
};

#define STRUCTOPS_CALL                                                             \
  "Tensor x, Tensor points, Tensor values, Tensor neighbors, Tensor lengthscale, " \
  "Tensor outputscale, Tensor noise, int kernel"

std::tuple<Tensor, Tensor> conditional(Tensor x, Tensor points, Tensor values, Tensor neighbors,
                                       Tensor lengthscale, Tensor outputscale, Tensor noise,
                                       int64_t kernel) {
  Call call{x, points, values, neighbors, lengthscale, outputscale, noise, kernel};
  call.check();
  const Device device(x);
  const Tensor mean = empty(call.means, ScalarType::Double, x);
  const Tensor variance = empty(call.variances, ScalarType::Double, x);
  call.prepare().forward(written<double>(mean), written<double>(variance), device.executor());
  return {contiguous_as(mean, x.scalar_type()), contiguous_as(variance, x.scalar_type())};
}
STRUCTOPS_BIND(conditional, "vecchia_conditional", "(" STRUCTOPS_CALL ") -> (Tensor, Tensor)");

std::tuple<Gradient, Gradient, Gradient, Gradient, Gradient, Gradient, Gradient>
conditional_backward(Optional d_mean, Optional d_variance, Tensor x, Tensor points, Tensor values,
                     Tensor neighbors, Tensor lengthscale, Tensor outputscale, Tensor noise,
                     int64_t kernel, int64_t needs, bool deterministic) {
  Call call{x, points, values, neighbors, lengthscale, outputscale, noise, kernel};
  call.check();
  STRUCTOPS_REQUIRE(d_mean || d_variance);
  if (d_mean) require_alike(*d_mean, x, call.means);
  if (d_variance) require_alike(*d_variance, x, call.variances);
  const Device device(x, deterministic);
  if (d_mean) d_mean = wide(*d_mean);
  if (d_variance) d_variance = wide(*d_variance);

  int64_t length = 1;  // never none
  const auto place = [&](int bit, const Tensor& like) {
    return needs >> bit & 1 ? std::exchange(length, length + like.numel()) : -1;
  };
  const SummedGradients at{place(1, points),      place(2, values), place(4, lengthscale),
                           place(5, outputscale), place(6, noise),  length};
  Tensor sums = empty({length}, ScalarType::Double, x);
  const Gradient d_x = needs & 1 ? empty(shape_of(x), ScalarType::Double, x) : Gradient{};
  const auto given = [](const Optional& grad) { return grad ? read<double>(*grad) : nullptr; };
  call.prepare().backward(given(d_mean), given(d_variance), written<double>(d_x),
                          written<double>(sums), at, device.executor());

  const auto cut = [&](int64_t offset, const Tensor& like) -> Gradient {
    if (offset < 0) return std::nullopt;
    const Tensor flat = torch::stable::narrow(sums, 0, offset, like.numel());
    return copy_as(torch::stable::view(flat, shape_of(like)), x.scalar_type());
  };
  return {d_x ? contiguous_as(*d_x, x.scalar_type()) : d_x,
          cut(at.points, points),
          cut(at.values, values),
          {},
          cut(at.lengthscale, lengthscale),
          cut(at.outputscale, outputscale),
          cut(at.noise, noise)};
}
STRUCTOPS_BIND(conditional_backward, "vecchia_conditional_vjp",
               "(Tensor? d_mean, Tensor? d_variance, " STRUCTOPS_CALL
               ", int needs, bool deterministic) -> "
               "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::vecchia
