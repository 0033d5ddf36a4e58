// The interpolation kernels as operators in torch.ops.structops_cpu or structops_cuda.
#include "common/binding.h"

#include "interpolation/kernels.h"

namespace structops::interpolation {
namespace {

// Contiguous matrices at one stride from each other: the tensor itself if it is such, or a copy.
class Stacked {
 public:
  explicit Stacked(const Tensor& tensor) : tensor_(tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t last = sizes.size() - 1, columns = sizes[last], rows = sizes[last - 1];
    const Rows batch = batch_of_matrices(tensor);
    stride_ = batch.outer_stride;
    if (!batch.inner.empty() || (columns > 1 && strides[last] != 1) ||
        (rows > 1 && strides[last - 1] != columns)) {
      tensor_ = copy_as(tensor, tensor.scalar_type());
      stride_ = rows * columns;
    }
  }

  template <class T>
  operator Stack<T>() const {
    return {static_cast<const T*>(tensor_.const_data_ptr()), stride_};
  }

 private:
  Tensor tensor_;
  int64_t stride_;
};

// One W, for operands with the columns of `dense`. Empty work is left to torch.
class Matrix {
 public:
  Matrix(const Tensor& indices, const Tensor& values, const Tensor& dense, int64_t size,
         bool deterministic)
      : indices_(checked(indices, values, dense, size)),
        values_(values),
        device_(values, deterministic),
        like_(values),
        narrow_(indices.scalar_type() == ScalarType::Int) {
    const int64_t columns = dense.size(dense.dim() - 1);
    taps = shape_of(values);
    on_rows = ending(taps, 1, {columns});
    on_grid = ending(taps, 2, {size, columns});
  }

  void require(const Tensor& tensor, const Shape& shape) const {
    require_alike(tensor, like_, shape);
  }

  Tensor gather(const Tensor& dense) const {
    return run(on_rows, [&](auto kernels, auto w, auto* result) {
      kernels.gather(w, Stacked(dense), result, device_.executor());
    });
  }

  Tensor scatter(const Tensor& dense) const {
    return run(on_grid, [&](auto kernels, auto w, auto* result) {
      kernels.scatter(w, Stacked(dense), result, device_.executor());
    });
  }

  Tensor sample(const Tensor& by_row, const Tensor& by_node) const {
    return run(taps, [&](auto kernels, auto w, auto* result) {
      kernels.sample(w, Stacked(by_row), Stacked(by_node), result, device_.executor());
    });
  }

  Shape taps, on_rows, on_grid;

 private:
  static const Tensor& checked(const Tensor& indices, const Tensor& values, const Tensor& dense,
                               int64_t size) {
    const ScalarType type = indices.scalar_type();
    require_real(values);
    require_together(indices, values);
    STRUCTOPS_REQUIRE(type == ScalarType::Int || type == ScalarType::Long);
    STRUCTOPS_REQUIRE(values.dim() >= 2 && shape_of(indices) == shape_of(values));
    STRUCTOPS_REQUIRE(dense.dim() == values.dim());
    STRUCTOPS_REQUIRE(values.numel() > 0 && dense.numel() > 0 && size > 0);
    return indices;
  }

  template <class Body>
  Tensor run(const Shape& shape, Body body) const {
    const Tensor result = empty(shape, like_.scalar_type(), like_);
    const int64_t last = taps.size() - 1, rows = taps[last - 1];
    const auto with = [&](auto index) {
      with_real(like_, [&](auto zero) {
        using Kernels = Products<decltype(zero), decltype(index)>;
        const typename Kernels::W w{indices_,     values_,    like_.numel() / rows / taps[last],
                                    rows,         taps[last], on_grid[last - 1],
                                    on_grid[last]};
        body(Kernels{}, w, static_cast<decltype(zero)*>(result.mutable_data_ptr()));
      });
    };
    narrow_ ? with(int32_t{}) : with(int64_t{});
    return result;
  }

  Stacked indices_, values_;
  Device device_;
  const Tensor& like_;
  bool narrow_;
};

using Gradients = std::tuple<Gradient, Gradient, Gradient>;

int64_t rows_in(const Tensor& dense) { return dense.dim() < 2 ? 0 : dense.size(dense.dim() - 2); }

#define STRUCTOPS_W "Tensor indices, Tensor values, Tensor rhs"

Tensor matmul(Tensor indices, Tensor values, Tensor rhs) {
  const Matrix w(indices, values, rhs, rows_in(rhs), false);
  w.require(rhs, w.on_grid);
  return w.gather(rhs);
}
STRUCTOPS_BIND(matmul, "interp_matmul", "(" STRUCTOPS_W ") -> Tensor");

Gradients matmul_backward(Tensor grad, Tensor indices, Tensor values, Tensor rhs, int64_t needs,
                          bool deterministic) {
  const Matrix w(indices, values, rhs, rows_in(rhs), deterministic);
  w.require(rhs, w.on_grid);
  w.require(grad, w.on_rows);
  return {
      {}, needs & 2 ? w.sample(grad, rhs) : Gradient{}, needs & 4 ? w.scatter(grad) : Gradient{}};
}
STRUCTOPS_BIND(matmul_backward, "interp_matmul_vjp",
               "(Tensor grad, " STRUCTOPS_W
               ", int needs, bool deterministic) -> (Tensor?, Tensor?, Tensor?)");

Tensor t_matmul(Tensor indices, Tensor values, Tensor rhs, int64_t size, bool deterministic) {
  const Matrix w(indices, values, rhs, size, deterministic);
  w.require(rhs, w.on_rows);
  return w.scatter(rhs);
}
STRUCTOPS_BIND(t_matmul, "interp_t_matmul",
               "(" STRUCTOPS_W ", int size, bool deterministic) -> Tensor");

Gradients t_matmul_backward(Tensor grad, Tensor indices, Tensor values, Tensor rhs, int64_t size,
                            int64_t needs) {
  const Matrix w(indices, values, rhs, size, false);
  w.require(rhs, w.on_rows);
  w.require(grad, w.on_grid);
  return {
      {}, needs & 2 ? w.sample(rhs, grad) : Gradient{}, needs & 4 ? w.gather(grad) : Gradient{}};
}
STRUCTOPS_BIND(t_matmul_backward, "interp_t_matmul_vjp",
               "(Tensor grad, " STRUCTOPS_W
               ", int size, int needs) -> (Tensor?, Tensor?, Tensor?)");

// Points on a grid, checked and contiguous.
struct Placed {
  Placed(const Tensor& at, const Tensor& knots, const Shape& sizes, double eps, size_t most_axes)
      : points(at), nodes(knots), sizes(sizes), eps(eps) {
    require_real(points);
    require_alike(points, nodes);
    const int64_t axes = sizes.size();
    STRUCTOPS_REQUIRE(axes >= 1 && sizes.size() <= most_axes && points.numel() > 0);
    STRUCTOPS_REQUIRE(points.dim() >= 1 && points.size(points.dim() - 1) == axes);
    STRUCTOPS_REQUIRE(eps >= 0 && eps <= 1);
    int64_t total = 0;
    for (const int64_t size : sizes) {
      STRUCTOPS_REQUIRE(size >= 4 && size <= (int64_t{1} << 62) / grid && size <= nodes.numel());
      total += size, grid *= size;
    }
    STRUCTOPS_REQUIRE(nodes.dim() == 1 && nodes.numel() == total);
    taps = ending(shape_of(points), 1, {int64_t{1} << 2 * axes});
  }

  // Calls body(kernels, job, T{}).
  template <class Body>
  void run(Body body) const {
    const Tensor x = dense(points), knots = dense(nodes);
    with_real(x, [&](auto zero) {
      using T = decltype(zero);
      const int axes = sizes.size();
      Points<T> job{read<T>(x), read<T>(knots), x.numel() / axes, axes, {}, eps};
      std::copy(sizes.begin(), sizes.end(), job.sizes);
      body(Cubic<T>{}, job, zero);
    });
  }

  const Tensor &points, &nodes;
  Shape sizes, taps;
  double eps;
  int64_t grid = 1;
};

#define STRUCTOPS_GRID "Tensor nodes, int[] sizes, float eps"

std::tuple<Tensor, Tensor> cubic(Tensor points, Tensor nodes, Shape sizes, double eps) {
  const Placed placed(points, nodes, sizes, eps, kMostAxes);
  const Device device(points);
  const Tensor indices = empty(placed.taps, ScalarType::Long, points);
  const Tensor values = empty(placed.taps, points.scalar_type(), points);
  placed.run([&](auto kernels, auto job, auto zero) {
    kernels.weights(job, written<int64_t>(indices), written<decltype(zero)>(values),
                    device.executor());
  });
  return {values, indices};
}
STRUCTOPS_BIND(cubic, "cubic_interpolation",
               "(Tensor points, " STRUCTOPS_GRID ") -> (Tensor, Tensor)");

std::tuple<Gradient, Gradient> cubic_backward(Gradient grad, Gradient, Tensor points, Tensor nodes,
                                              Shape sizes, double eps, int64_t needs) {
  const Placed placed(points, nodes, sizes, eps, kMostAxes);
  STRUCTOPS_REQUIRE(grad && shape_of(*grad) == placed.taps);
  require_alike(*grad, points);
  if (!(needs & 1)) return {};
  const Device device(points);
  const Tensor d_points = empty(shape_of(points), points.scalar_type(), points);
  placed.run([&](auto kernels, auto job, auto zero) {
    using T = decltype(zero);
    kernels.gradient(job, read<T>(dense(*grad)), written<T>(d_points), device.executor());
  });
  return {d_points, {}};
}
STRUCTOPS_BIND(cubic_backward, "cubic_interpolation_vjp",
               "(Tensor? grad, Tensor? unused, Tensor points, " STRUCTOPS_GRID
               ", int needs) -> (Tensor?, Tensor?)");

Tensor statistics(Tensor points, Tensor targets, Tensor nodes, Shape sizes, double eps,
                  bool deterministic) {
  const Placed placed(points, nodes, sizes, eps, kMostGramAxes);
  require_alike(targets, points);
  STRUCTOPS_REQUIRE(points.dim() == 2 && shape_of(targets) == Shape{points.size(0)});
  const Device device(points, deterministic);
  int64_t band = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) band *= 7;
  const Tensor result = empty({placed.grid, band + 2}, ScalarType::Double, points);
  placed.run([&](auto kernels, auto job, auto zero) {
    kernels.statistics(job, read<decltype(zero)>(dense(targets)), written<double>(result),
                       device.executor());
  });
  return result;
}
STRUCTOPS_BIND(statistics, "cubic_statistics",
               "(Tensor points, Tensor targets, " STRUCTOPS_GRID ", bool deterministic) -> Tensor");

}  // namespace
}  // namespace structops::interpolation
