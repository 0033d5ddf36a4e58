// The piecewise-linear kernels as operators in torch.ops.structops_cpu or structops_cuda.
// Derived in nbs/piecewise/10_nonlin.ipynb.
#include "common/binding/operator.h"

#include "piecewise/kernels.h"

namespace structops::piecewise {
namespace {

// Checked arguments, in the form that the kernels read.
struct Arguments {
  Arguments(const Tensor& input, const Tensor& params, int64_t dim) : values(params) {
    const ScalarType type = compute_type(input);
    const auto sizes = input.sizes();
    const int64_t rank = sizes.size(), dims = std::max<int64_t>(rank, 1);
    STRUCTOPS_REQUIRE(type == ScalarType::Float || type == ScalarType::Double);
    STRUCTOPS_REQUIRE(compute_type(params) == type && -dims <= dim && dim < dims);
    STRUCTOPS_REQUIRE(params.dim() == 2);
    const int64_t channels = params.size(0), pieces = params.size(1) - 1;
    STRUCTOPS_REQUIRE(pieces >= 2 && pieces % 2 == 0 && pieces <= 1 << 24);
    if (dim < 0) dim += dims;
    STRUCTOPS_REQUIRE(channels == 1 || (rank > 0 && channels == sizes[dim]));
    values = contiguous_as(params, type);
    problem = {values.const_data_ptr(),      1, channels, 1, static_cast<int>(pieces),
               dtype_of(input.scalar_type())};
    for (int64_t d = 0; d < rank && input.numel() > 0; ++d) {
      if (channels == 1 || d > dim) {
        problem.inner *= sizes[d];
      } else if (d < dim) {
        problem.outer *= sizes[d];
      }
    }
  }

  Tensor values;
  Problem problem;
};

Tensor nonlin(Tensor input, Tensor params, int64_t dim) {
  require_together(input, params);
  const Device device(input);
  const Arguments arguments(input, params, dim);
  Tensor output = empty(shape_of(input), input.scalar_type(), input);
  if (input.numel() > 0) {
    forward(arguments.problem, dense(input).const_data_ptr(), output.mutable_data_ptr(),
            device.executor());
  }
  return output;
}
STRUCTOPS_BIND(nonlin, "learned_nonlin", "(Tensor input, Tensor params, int dim) -> Tensor");

std::tuple<Gradient, Gradient> nonlin_backward(Tensor grad, Tensor input, Tensor params,
                                               int64_t dim, int64_t needs, bool deterministic) {
  require_together(input, params);
  require_alike(grad, input);
  STRUCTOPS_REQUIRE(shape_of(grad) == shape_of(input));
  const Device device(input, deterministic);
  const Arguments arguments(input, params, dim);
  Gradient d_input, d_params;
  if (needs & 1) d_input = empty(shape_of(input), input.scalar_type(), input);
  if (needs & 2) d_params = empty(shape_of(params), compute_type(params), input);
  if (input.numel() > 0) {
    backward(arguments.problem, dense(input).const_data_ptr(), dense(grad).const_data_ptr(),
             d_input ? d_input->mutable_data_ptr() : nullptr,
             d_params ? d_params->mutable_data_ptr() : nullptr, device.executor());
  } else if (d_params) {
    torch::stable::zero_(*d_params);
  }
  if (d_params) d_params = contiguous_as(*d_params, params.scalar_type());
  return {d_input, d_params};
}
STRUCTOPS_BIND(nonlin_backward, "learned_nonlin_vjp",
               "(Tensor grad, Tensor input, Tensor params, int dim, int needs, bool deterministic) "
               "-> (Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::piecewise
