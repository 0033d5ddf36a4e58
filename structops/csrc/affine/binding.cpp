// The affine kernels as operators in torch.ops.structops_cpu or structops_cuda.
#include "common/binding.h"

#include "affine/kernels.h"

namespace structops::affine {
namespace {

using Optional = std::optional<Tensor>;

void require(const Tensor& tensor, const Tensor& like, const Shape& shape) {
  require_alike(tensor, like);
  STRUCTOPS_REQUIRE(shape_of(tensor) == shape);
}

// Matrices at one stride from each other: the tensor itself if it is such, or a copy.
class Batch {
 public:
  explicit Batch(const Tensor& tensor)
      : tensor_(merged(tensor).inner.empty() ? tensor : dense(tensor)) {}

  template <class T>
  Matrices<T> as() const {
    const auto strides = tensor_.strides();
    const int64_t last = strides.size() - 1;
    return {read<T>(tensor_), merged(tensor_).outer_stride, strides[last - 1], strides[last]};
  }

 private:
  static Rows merged(const Tensor& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    Rows batch;
    for (int64_t dim = int64_t(sizes.size()) - 3; dim >= 0; --dim)
      batch.add_dim(sizes[dim], strides[dim]);
    return batch;
  }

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
    require(batch1, input, ending(result, 2, {m, k}));
    require(batch2, input, ending(result, 2, {k, n}));
  }
};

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

std::tuple<Gradient, Gradient, Gradient> baddbmm_backward(Tensor grad, Tensor input, Tensor batch1,
                                                          Tensor batch2, double beta, double alpha,
                                                          int64_t needs) {
  const Sides s(input, batch1, batch2);
  require(grad, input, s.result);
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

// The conventions are those of structops.affine.grid: centres, corners and legacy.
struct Lattice {
  Shape result;
  int64_t count;
  int axes;
  Axis axis[3] = {{1, 0, 1}, {1, 0, 1}, {1, 0, 1}};

  Lattice(const Tensor& theta, const Shape& sizes, int64_t convention) : axes(sizes.size()) {
    require_real(theta);
    STRUCTOPS_REQUIRE(on_this_device_type(theta) && theta.dim() >= 2 && theta.numel() > 0);
    STRUCTOPS_REQUIRE((axes == 2 || axes == 3) && convention >= 0 && convention <= 2);
    STRUCTOPS_REQUIRE(theta.size(theta.dim() - 2) == axes &&
                      theta.size(theta.dim() - 1) == axes + 1);
    count = theta.numel() / (axes * (axes + 1));
    result = ending(shape_of(theta), 2, {});
    for (int a = 0; a < axes; ++a) {
      const int64_t n = sizes[a];
      STRUCTOPS_REQUIRE(n >= 1);
      axis[axes - 1 - a] = {n, (convention != 2) - n, convention == 1 && n > 1 ? n - 1 : n};
      result.push_back(n);
    }
    result.push_back(axes);
  }

  template <class T>
  Grids<T> grids() const {
    return {count, axes, axis[0], axis[1], axis[2]};
  }
};

Tensor grid(Tensor theta, Shape sizes, int64_t convention, double) {
  const Lattice lattice(theta, sizes, convention);
  const Device device(theta);
  const Tensor result = empty(lattice.result, theta.scalar_type(), theta), matrices = dense(theta);
  with_real(theta, [&](auto zero) {
    using T = decltype(zero);
    lattice.grids<T>().forward(read<T>(matrices), written<T>(result), device.executor());
  });
  return result;
}

Gradient grid_backward(Tensor grad, Tensor theta, Shape sizes, int64_t convention, double scale,
                       int64_t needs, bool deterministic) {
  const Lattice lattice(theta, sizes, convention);
  require(grad, theta, lattice.result);
  if (!(needs & 1)) return std::nullopt;
  const Device device(theta, deterministic);
  const Tensor result = empty(shape_of(theta), theta.scalar_type(), theta), d_grid = dense(grad);
  with_real(theta, [&](auto zero) {
    using T = decltype(zero);
    lattice.grids<T>().backward(read<T>(d_grid), scale, written<T>(result), device.executor());
  });
  return result;
}

// A table in half precision is read as it is. The other tensors are widened.
class Picks {
 public:
  Picks(const Tensor& input, const Tensor& weight, const Optional& bias, const Tensor& indices,
        bool deterministic)
      : device_(checked(input, weight, bias, indices), deterministic),
        input_(widened(input)),
        indices_(indices_below(indices, weight.size(0))),
        weight_(weight.strides()[1] == 1 ? weight : dense(weight)),
        bias_(bias ? Optional(dense(*bias)) : std::nullopt) {}

  static Tensor widened(const Tensor& tensor) {
    return contiguous_as(tensor, compute_type(tensor));
  }
  Tensor wide(const Tensor& like) const {
    return empty(shape_of(like), input_.scalar_type(), like);
  }
  Tensor rounded(const Tensor& result) const {
    return contiguous_as(result, weight_.scalar_type());
  }

  // Calls body(T{}, job, executor).
  template <class Body>
  void run(Body body) const {
    with_real(input_, [&](auto zero) {
      using T = decltype(zero);
      const int64_t width = weight_.size(1), rows = input_.numel() / width;
      const Indexed<T> job{rows,
                           indices_.numel() / rows,
                           weight_.size(0),
                           width,
                           read<int64_t>(indices_),
                           read<T>(input_),
                           dtype_of(weight_.scalar_type()),
                           weight_.const_data_ptr(),
                           bias_ ? bias_->const_data_ptr() : nullptr,
                           weight_.strides()[0]};
      body(zero, job, device_.executor());
    });
  }

 private:
  static const Tensor& checked(const Tensor& input, const Tensor& weight, const Optional& bias,
                               const Tensor& indices) {
    const ScalarType type = compute_type(weight);
    STRUCTOPS_REQUIRE(type == ScalarType::Float || type == ScalarType::Double);
    STRUCTOPS_REQUIRE(weight.dim() == 2 && weight.numel() > 0);
    STRUCTOPS_REQUIRE(indices.dim() >= 1 && indices.numel() > 0);
    require_together(indices, weight);
    require(input, weight, ending(shape_of(indices), 1, {weight.size(1)}));
    if (bias) require(*bias, weight, {weight.size(0)});
    return input;
  }

  Device device_;
  Tensor input_, indices_, weight_;
  Optional bias_;
};

Tensor index_linear(Tensor input, Tensor weight, Optional bias, Tensor indices) {
  const Picks picks(input, weight, bias, indices, false);
  const Tensor scores = picks.wide(indices);
  picks.run([&](auto zero, const auto& job, Executor on) {
    job.forward(written<decltype(zero)>(scores), on);
  });
  return picks.rounded(scores);
}

std::tuple<Gradient, Gradient, Gradient, Gradient> index_linear_backward(
    Tensor grad, Tensor input, Tensor weight, Optional bias, Tensor indices, int64_t needs,
    bool deterministic) {
  const Picks picks(input, weight, bias, indices, deterministic);
  require(grad, weight, shape_of(indices));
  const Tensor d_scores = Picks::widened(grad);
  Gradient d[] = {input, weight, bias};
  for (int i = 0; i < 3; ++i) d[i] = d[i] && needs >> i & 1 ? picks.wide(*d[i]) : Gradient{};
  picks.run([&](auto zero, const auto& job, Executor on) {
    using T = decltype(zero);
    job.backward(read<T>(d_scores), written<T>(d[0]), written<T>(d[1]), written<T>(d[2]), on);
  });
  for (Gradient& gradient : d) {
    if (gradient) gradient = picks.rounded(*gradient);
  }
  return {d[0], d[1], d[2], {}};
}

}  // namespace

#define STRUCTOPS_PRODUCT "Tensor input, Tensor batch1, Tensor batch2, float beta, float alpha"
#define STRUCTOPS_GRID "Tensor theta, int[] sizes, int convention, float grad_scale"
#define STRUCTOPS_PICKS "Tensor input, Tensor weight, Tensor? bias, Tensor indices"

STABLE_TORCH_LIBRARY_FRAGMENT(STRUCTOPS_LIBRARY, m) {
  m.def("baddbmm(" STRUCTOPS_PRODUCT ") -> Tensor");
  m.def("baddbmm_vjp(Tensor grad, " STRUCTOPS_PRODUCT
        ", int needs) -> (Tensor?, Tensor?, Tensor?)");
  m.def("affine_grid(" STRUCTOPS_GRID ") -> Tensor");
  m.def("affine_grid_vjp(Tensor grad, " STRUCTOPS_GRID
        ", int needs, bool deterministic) -> Tensor?");
  m.def("index_linear(" STRUCTOPS_PICKS ") -> Tensor");
  m.def("index_linear_vjp(Tensor grad, " STRUCTOPS_PICKS
        ", int needs, bool deterministic) -> (Tensor?, Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(STRUCTOPS_LIBRARY, STRUCTOPS_KEY, m) {
  m.impl("baddbmm", TORCH_BOX(&baddbmm));
  m.impl("baddbmm_vjp", TORCH_BOX(&baddbmm_backward));
  m.impl("affine_grid", TORCH_BOX(&grid));
  m.impl("affine_grid_vjp", TORCH_BOX(&grid_backward));
  m.impl("index_linear", TORCH_BOX(&index_linear));
  m.impl("index_linear_vjp", TORCH_BOX(&index_linear_backward));
}

}  // namespace structops::affine
