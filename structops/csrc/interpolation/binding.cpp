// The interpolation kernels as operators in torch.ops.structops_cpu or structops_cuda.
// Derived in nbs/interpolation/10_products.ipynb, nbs/interpolation/11_cubic.ipynb and
// nbs/interpolation/13_statistics.ipynb.
#include "common/binding/operator.h"

#include "interpolation/batch_binding.h"
#include "interpolation/kernels.h"

namespace structops::interpolation {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 32;

int64_t rows_in(const Tensor& dense) { return dense.dim() < 2 ? 0 : dense.size(dense.dim() - 2); }

// One W, for operands with the columns of `dense`. Empty work is left to torch.
//
// A product is summed over the batch dimensions that the `shape` of its result lacks.
class Matrix {
 public:
  Matrix(const Tensor& indices, const Tensor& values, const Tensor& dense, int64_t size,
         bool deterministic)
      : indices_(indices),
        values_(checked(indices, values, dense, size)),
        device_(values, deterministic) {
    const int64_t columns = dense.size(dense.dim() - 1);
    const Shape whole = broadcast(broadcast(shape_of(values), shape_of(indices)), shape_of(dense));
    on_rows = ending(whole, 1, {columns});
    on_grid = ending(whole, 2, {size, columns});
  }

  Tensor gather(const Tensor& dense, const Shape& shape) const {
    return run(shape, [&](auto kernels, auto& w, const Walk& walk, auto* result) {
      kernels.gather(w, Stacked(dense, walk), result, device_.executor());
    });
  }

  Tensor scatter(const Tensor& dense, const Shape& shape) const {
    return run(shape, [&](auto kernels, auto& w, const Walk& walk, auto* result) {
      kernels.scatter(w, Stacked(dense, walk), result, device_.executor());
    });
  }

  Tensor sample(const Tensor& by_row, const Tensor& by_node) const {
    return run(shape_of(values_), [&](auto kernels, auto& w, const Walk& walk, auto* result) {
      kernels.sample(w, Stacked(by_row, walk), Stacked(by_node, walk), result, device_.executor());
    });
  }

  Shape on_rows, on_grid;

 private:
  static const Tensor& checked(const Tensor& indices, const Tensor& values, const Tensor& dense,
                               int64_t size) {
    const ScalarType type = indices.scalar_type();
    require_real(values);
    require_together(indices, values);
    require_alike(dense, values);
    STRUCTOPS_REQUIRE(type == ScalarType::Int || type == ScalarType::Long);
    for (const Tensor* tensor : {&indices, &values, &dense}) {
      STRUCTOPS_REQUIRE(tensor->dim() >= 2 && tensor->dim() <= kMostBatchDims + 2);
      STRUCTOPS_REQUIRE(tensor->numel() > 0);
    }
    STRUCTOPS_REQUIRE(rows_in(indices) == rows_in(values) && size > 0);
    STRUCTOPS_REQUIRE(indices.size(indices.dim() - 1) == values.size(values.dim() - 1));
    return values;
  }

  template <class Body>
  Tensor run(const Shape& shape, Body body) const {
    const Tensor result = empty(shape, values_.scalar_type(), values_);
    const Walk walk(on_rows, shape);
    const Stacked indices(indices_, walk), values(values_, walk);
    const int64_t last = on_grid.size() - 1, taps = values_.size(values_.dim() - 1);
    const auto with = [&](auto index) {
      with_real(values_, [&](auto zero) {
        using Kernels = Products<decltype(zero), decltype(index)>;
        const typename Kernels::W w{indices,           values, walk.results,      walk.summed,
                                    on_rows[last - 1], taps,   on_grid[last - 1], on_grid[last]};
        body(Kernels{}, w, walk, written<decltype(zero)>(result));
      });
    };
    indices_.scalar_type() == ScalarType::Int ? with(int32_t{}) : with(int64_t{});
    return result;
  }

  const Tensor &indices_, &values_;
  Device device_;
};

using Gradients = std::tuple<Gradient, Gradient, Gradient>;

#define STRUCTOPS_W "Tensor indices, Tensor values, Tensor rhs"

Tensor matmul(Tensor indices, Tensor values, Tensor rhs) {
  const Matrix w(indices, values, rhs, rows_in(rhs), false);
  return w.gather(rhs, w.on_rows);
}
STRUCTOPS_BIND(matmul, "interp_matmul", "(" STRUCTOPS_W ") -> Tensor");

Gradients matmul_backward(Tensor grad, Tensor indices, Tensor values, Tensor rhs, int64_t needs,
                          bool deterministic) {
  const Matrix w(indices, values, rhs, rows_in(rhs), deterministic);
  require_alike(grad, values, w.on_rows);
  return {{},
          needs & 2 ? w.sample(grad, rhs) : Gradient{},
          needs & 4 ? w.scatter(grad, shape_of(rhs)) : Gradient{}};
}
STRUCTOPS_BIND(matmul_backward, "interp_matmul_vjp",
               "(Tensor grad, " STRUCTOPS_W
               ", int needs, bool deterministic) -> (Tensor?, Tensor?, Tensor?)");

Tensor t_matmul(Tensor indices, Tensor values, Tensor rhs, int64_t size, bool deterministic) {
  const Matrix w(indices, values, rhs, size, deterministic);
  STRUCTOPS_REQUIRE(rows_in(rhs) == rows_in(values) && size <= kLargestSize);
  return w.scatter(rhs, w.on_grid);
}
STRUCTOPS_BIND(t_matmul, "interp_t_matmul",
               "(" STRUCTOPS_W ", int size, bool deterministic) -> Tensor");

Gradients t_matmul_backward(Tensor grad, Tensor indices, Tensor values, Tensor rhs, int64_t size,
                            int64_t needs) {
  const Matrix w(indices, values, rhs, size, false);
  STRUCTOPS_REQUIRE(rows_in(rhs) == rows_in(values));
  require_alike(grad, values, w.on_grid);
  return {{},
          needs & 2 ? w.sample(rhs, grad) : Gradient{},
          needs & 4 ? w.gather(grad, shape_of(rhs)) : Gradient{}};
}
STRUCTOPS_BIND(t_matmul_backward, "interp_t_matmul_vjp",
               "(Tensor grad, " STRUCTOPS_W
               ", int size, int needs) -> (Tensor?, Tensor?, Tensor?)");

// Points on a grid, checked and contiguous.
struct GridPoints {
  GridPoints(const Tensor& at, const Tensor& knots, const Shape& sizes, double eps,
             size_t most_axes)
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
  const GridPoints on_grid(points, nodes, sizes, eps, kMostAxes);
  const Device device(points);
  const Tensor indices = empty(on_grid.taps, ScalarType::Long, points);
  const Tensor values = empty(on_grid.taps, points.scalar_type(), points);
  on_grid.run([&](auto kernels, auto job, auto zero) {
    kernels.weights(job, written<int64_t>(indices), written<decltype(zero)>(values),
                    device.executor());
  });
  return {values, indices};
}
STRUCTOPS_BIND(cubic, "cubic_interpolation",
               "(Tensor points, " STRUCTOPS_GRID ") -> (Tensor, Tensor)");

std::tuple<Gradient, Gradient> cubic_backward(Gradient grad, Gradient, Tensor points, Tensor nodes,
                                              Shape sizes, double eps, int64_t needs) {
  const GridPoints on_grid(points, nodes, sizes, eps, kMostAxes);
  STRUCTOPS_REQUIRE(grad && shape_of(*grad) == on_grid.taps);
  require_alike(*grad, points);
  if (!(needs & 1)) return {};
  const Device device(points);
  const Tensor d_points = empty(shape_of(points), points.scalar_type(), points);
  on_grid.run([&](auto kernels, auto job, auto zero) {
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
  const GridPoints on_grid(points, nodes, sizes, eps, kMostGramAxes);
  require_alike(targets, points);
  STRUCTOPS_REQUIRE(points.dim() == 2 && shape_of(targets) == Shape{points.size(0)});
  const Device device(points, deterministic);
  int64_t band = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) band *= 7;
  const Tensor result = empty({on_grid.grid, band + 2}, ScalarType::Double, points);
  on_grid.run([&](auto kernels, auto job, auto zero) {
    kernels.statistics(job, read<decltype(zero)>(dense(targets)), written<double>(result),
                       device.executor());
  });
  return result;
}
STRUCTOPS_BIND(statistics, "cubic_statistics",
               "(Tensor points, Tensor targets, " STRUCTOPS_GRID ", bool deterministic) -> Tensor");

}  // namespace
}  // namespace structops::interpolation
