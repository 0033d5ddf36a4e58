// What the warping kernels of either device offer to the binding.
// Derived in nbs/affine/14_warp.ipynb.
#pragma once

#include <cstdint>

#include "common/executor.h"
#include "common/host_device.h"

namespace structops::affine {

enum Mode { kNearest, kBilinear, kBicubic, kLabel };
enum Padding { kZeros, kBorder, kReflection };

// How a pixel is stored.
struct Pixel {
  enum Kind { kUnsigned, kSigned, kFloat, kBFloat } kind;
  int bytes;

  STRUCTOPS_HOST_DEVICE bool is_integer() const { return kind == kUnsigned || kind == kSigned; }

  // An integer's range. The top of int64's is the last that a double holds.
  STRUCTOPS_HOST_DEVICE double least() const {
    return kind == kUnsigned ? 0 : -double(uint64_t{1} << (8 * bytes - 1));
  }
  STRUCTOPS_HOST_DEVICE double most() const {
    return bytes == 8 ? 0x1p63 - 1024 : least() + (int64_t{1} << 8 * bytes) - 1;
  }

  // The bits of a pixel that has no coordinates: NaN, or an integer's zero.
  STRUCTOPS_HOST_DEVICE int64_t missing() const {
    return is_integer() ? 0 : int64_t(~uint64_t{0} >> (65 - 8 * bytes));
  }
};

// Axes are in the order x, y, z. A 2-D warp has a z of size 1. No size is zero.
struct Warp {
  int axes;
  Mode mode;
  Padding padding;
  bool align_corners;
  bool in_double;  // T, the type of coordinates and sums, is double and not float
  int64_t count, channels, in[3], out[3];

  const void* input;
  Pixel pixel;
  bool shared;  // one image serves all `count` samples
  int64_t sample_stride, channel_stride, strides[3];

  const double* theta;       // (count, axes, axes + 1)
  const void* displacement;  // or null
  bool displacement_in_double;
  int64_t displacement_sample_stride, displacement_component_stride, displacement_strides[3];

  // The output is contiguous, and stored as the input is.
  void forward(void* output, Executor on) const;

  // All are contiguous, and of type T, as the input now is too. Any result may be null. In the
  // nearest mode the last two are, and the input is not read.
  template <class T>
  void backward(const T* grad, T* d_input, T* d_theta, T* d_displacement, Executor on) const;

  STRUCTOPS_HOST_DEVICE bool chooses() const { return mode == kNearest || mode == kLabel; }
  STRUCTOPS_HOST_DEVICE int64_t image() const { return in[0] * in[1] * in[2]; }
  STRUCTOPS_HOST_DEVICE int64_t pixels() const { return out[0] * out[1] * out[2]; }

  // Pixels of the input's axis a for each unit of the grid.
  STRUCTOPS_HOST_DEVICE double unit(int a) const { return 0.5 * (in[a] - align_corners); }

  // What an entry (a, b) of theta becomes in pixels. The order of these steps keeps the identity
  // exact.
  STRUCTOPS_HOST_DEVICE double in_pixels(double entry, int a, int b) const {
    if (b == axes) return entry * unit(a);
    return entry * (in[a] - align_corners) / (out[b] - (align_corners && out[b] > 1));
  }
};

}  // namespace structops::affine
