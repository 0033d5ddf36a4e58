// The affine grid's operator. For binding.cpp alone.
// Derived in nbs/affine/11_grid.ipynb.
#pragma once

#include "affine/kernels.h"
#include "common/binding/operator.h"

namespace structops::affine {
namespace {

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
    int64_t room = int64_t{1} << 34;  // for the points of one grid
    for (int a = 0; a < axes; ++a) {
      const int64_t n = sizes[a];
      STRUCTOPS_REQUIRE(n >= 1 && n <= room);
      room /= n;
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

#define STRUCTOPS_GRID "Tensor theta, int[] sizes, int convention, float grad_scale"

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
STRUCTOPS_BIND(grid, "affine_grid", "(" STRUCTOPS_GRID ") -> Tensor");

Gradient grid_backward(Tensor grad, Tensor theta, Shape sizes, int64_t convention, double scale,
                       int64_t needs, bool deterministic) {
  const Lattice lattice(theta, sizes, convention);
  require_alike(grad, theta, lattice.result);
  if (!(needs & 1)) return std::nullopt;
  const Device device(theta, deterministic);
  const Tensor result = empty(shape_of(theta), theta.scalar_type(), theta), d_grid = dense(grad);
  with_real(theta, [&](auto zero) {
    using T = decltype(zero);
    lattice.grids<T>().backward(read<T>(d_grid), scale, written<T>(result), device.executor());
  });
  return result;
}
STRUCTOPS_BIND(grid_backward, "affine_grid_vjp",
               "(Tensor grad, " STRUCTOPS_GRID ", int needs, bool deterministic) -> Tensor?");

}  // namespace
}  // namespace structops::affine
