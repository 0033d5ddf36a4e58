// The warp's operator. For binding.cpp alone.
// Derived in nbs/affine/14_warp.ipynb.
#pragma once

#include "affine/warp.h"
#include "common/binding/operator.h"

namespace structops::affine {
namespace {

Pixel pixel_of(const Tensor& image) {
  const int bytes = image.element_size();
  switch (image.scalar_type()) {
    case ScalarType::Bool:
    case ScalarType::Byte:
    case ScalarType::UInt16:
      return {Pixel::kUnsigned, bytes};
    case ScalarType::Char:
    case ScalarType::Short:
    case ScalarType::Int:
    case ScalarType::Long:
      return {Pixel::kSigned, bytes};
    case ScalarType::BFloat16:
      return {Pixel::kBFloat, bytes};
    default:
      STRUCTOPS_REQUIRE(compute_type(image) == ScalarType::Float ||
                        compute_type(image) == ScalarType::Double);
      return {Pixel::kFloat, bytes};
  }
}

// The arguments, checked, and then as the kernels read them. Only a theta, a displacement in half
// precision, and in the backward an image of another type than T, are copied.
class WarpCall {
 public:
  WarpCall(const Tensor& input, const Tensor& theta, const Optional& displacement,
           const Shape& size, int64_t mode, int64_t padding, bool align_corners)
      : input_(input), theta_(theta), displacement_(displacement) {
    const int64_t axes = size.size();
    STRUCTOPS_REQUIRE((axes == 2 || axes == 3) && input.dim() == axes + 2 && input.numel() > 0);
    STRUCTOPS_REQUIRE(mode >= kNearest && mode <= kLabel && padding >= kZeros &&
                      padding <= kReflection);
    STRUCTOPS_REQUIRE(theta.dim() == 3 && theta.numel() > 0 && !pixel_of(theta).is_integer());
    const int64_t count = theta.size(0);
    STRUCTOPS_REQUIRE(shape_of(theta) == (Shape{count, axes, axes + 1}));
    STRUCTOPS_REQUIRE(input.size(0) == count || input.size(0) == 1);
    STRUCTOPS_REQUIRE(mode != kLabel || pixel_of(input).is_integer());
    STRUCTOPS_REQUIRE(mode == kLabel || mode == kNearest ||
                      input.scalar_type() != ScalarType::Bool);
    require_together(input, theta);
    result = {count, input.size(1)};
    Shape grid = {count};
    int64_t room = int64_t{1} << 34;
    for (const int64_t n : size) {
      STRUCTOPS_REQUIRE(n >= 1 && n <= room);
      room /= n, result.push_back(n), grid.push_back(n);
    }
    if (displacement) {
      require_together(input, *displacement);
      STRUCTOPS_REQUIRE(!pixel_of(*displacement).is_integer() &&
                        shape_of(*displacement) == ending(grid, 0, {axes}));
    }
    job.axes = axes, job.mode = Mode(mode), job.padding = Padding(padding),
    job.align_corners = align_corners;
    job.count = count, job.channels = input.size(1), job.shared = input.size(0) < count;

    // float32 numbers the pixels of an axis up to 2^22, and int32 those of a channel.
    double span = 8, longest = 0;
    for (int a = 0; a < 3; ++a) {
      job.in[a] = a < axes ? input.size(axes + 1 - a) : 1,
      job.out[a] = a < axes ? size[axes - 1 - a] : 1;
      if (a < axes) span += double(job.in[a] - 1) * input.strides()[axes + 1 - a];
      longest = std::max<double>({longest, double(job.in[a]), double(job.out[a])});
    }
    const Pixel pixel = pixel_of(input);
    job.in_double = job.chooses() || pixel.bytes >= (pixel.is_integer() ? 4 : 8) ||
                    longest > 1 << 22 || std::max<double>(span, job.image()) >= 0x1p31;
  }

  Shape result;
  Warp job = {};

  ScalarType computed() const { return job.in_double ? ScalarType::Double : ScalarType::Float; }

  // Points the job at the tensors, with the image in this dtype.
  void read_as(ScalarType type) {
    if (input_.scalar_type() != type) input_ = copy_as(input_, type);
    theta_ = contiguous_as(theta_, ScalarType::Double);
    const auto strides = input_.strides();
    job.input = input_.const_data_ptr(), job.pixel = pixel_of(input_),
    job.theta = read<double>(theta_);
    job.sample_stride = job.shared ? 0 : strides[0], job.channel_stride = strides[1];
    for (int a = 0; a < job.axes; ++a)
      job.strides[a] = job.in[a] > 1 ? strides[job.axes + 1 - a] : 0;
    if (!displacement_) return;
    if (displacement_->element_size() == 2)
      displacement_ = copy_as(*displacement_, ScalarType::Float);
    const auto steps = displacement_->strides();
    job.displacement = displacement_->const_data_ptr();
    job.displacement_in_double = displacement_->element_size() == 8;
    job.displacement_sample_stride = steps[0],
    job.displacement_component_stride = steps[job.axes + 1];
    for (int a = 0; a < job.axes; ++a) job.displacement_strides[a] = steps[job.axes - a];
  }

 private:
  Tensor input_, theta_;
  Optional displacement_;
};

#define STRUCTOPS_WARP                                                                         \
  "Tensor input, Tensor theta, Tensor? displacement, int[] size, int mode, int padding, bool " \
  "align_corners"

Tensor warp(Tensor input, Tensor theta, Optional displacement, Shape size, int64_t mode,
            int64_t padding, bool align_corners) {
  WarpCall call(input, theta, displacement, size, mode, padding, align_corners);
  const Device device(input);
  const bool sums_in_double = call.job.in_double && (mode == kBilinear || mode == kBicubic);
  const ScalarType stored = sums_in_double ? compute_type(input) : input.scalar_type();
  const Tensor output = empty(call.result, stored, input);
  call.read_as(stored);
  call.job.forward(output.mutable_data_ptr(), device.executor());
  return contiguous_as(output, input.scalar_type());
}
STRUCTOPS_BIND(warp, "warp", "(" STRUCTOPS_WARP ") -> Tensor");

std::tuple<Gradient, Gradient, Gradient> warp_backward(Tensor grad, Tensor input, Tensor theta,
                                                       Optional displacement, Shape size,
                                                       int64_t mode, int64_t padding,
                                                       bool align_corners, int64_t needs,
                                                       bool deterministic) {
  WarpCall call(input, theta, displacement, size, mode, padding, align_corners);
  STRUCTOPS_REQUIRE(!pixel_of(input).is_integer());
  require_alike(grad, input, call.result);
  const Device device(input, deterministic);
  const Tensor wide = contiguous_as(grad, call.computed());
  const Optional arguments[] = {input, theta, displacement};
  Gradient d[3];
  for (int i = 0; i < 3; ++i) {
    if (arguments[i] && needs >> i & 1)
      d[i] = empty(shape_of(*arguments[i]), call.computed(), input);
    if (d[i] && i && mode == kNearest) torch::stable::zero_(*d[i]);
  }
  const bool moves = mode != kNearest && (d[1] || d[2]);
  call.read_as(moves ? call.computed() : input.scalar_type());
  with_real(wide, [&](auto zero) {
    using T = decltype(zero);
    call.job.backward(read<T>(wide), written<T>(d[0]), moves ? written<T>(d[1]) : nullptr,
                      moves ? written<T>(d[2]) : nullptr, device.executor());
  });
  for (int i = 0; i < 3; ++i) {
    if (d[i]) d[i] = contiguous_as(*d[i], arguments[i]->scalar_type());
  }
  return {d[0], d[1], d[2]};
}
STRUCTOPS_BIND(warp_backward, "warp_vjp",
               "(Tensor grad, " STRUCTOPS_WARP
               ", int needs, bool deterministic) -> (Tensor?, Tensor?, Tensor?)");

}  // namespace
}  // namespace structops::affine
