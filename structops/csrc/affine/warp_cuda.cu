// Warping on a GPU, with a thread for each pixel of the output. Its taps along x stay in registers,
// and those along y and z are made as it reaches them.
// Derived in nbs/affine/14_warp.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include "affine/warp_taps.h"
#include "common/cuda/half_precision.cuh"
#include "common/cuda/scatter_add.cuh"

namespace structops::affine {
namespace {

STRUCTOPS_DEVICE int64_t read_integer(const Warp& warp, int64_t at) {
  const int bytes = warp.pixel.bytes, spare = 64 - 8 * bytes;
  const uint64_t bits = bytes == 1   ? static_cast<const uint8_t*>(warp.input)[at]
                        : bytes == 2 ? static_cast<const uint16_t*>(warp.input)[at]
                        : bytes == 4 ? static_cast<const uint32_t*>(warp.input)[at]
                                     : static_cast<const uint64_t*>(warp.input)[at];
  return warp.pixel.kind == Pixel::kSigned ? int64_t(bits << spare) >> spare : bits;
}

STRUCTOPS_DEVICE void write_integer(void* output, int bytes, int64_t at, int64_t value) {
  if (bytes == 1) static_cast<uint8_t*>(output)[at] = value;
  if (bytes == 2) static_cast<uint16_t*>(output)[at] = value;
  if (bytes == 4) static_cast<uint32_t*>(output)[at] = value;
  if (bytes == 8) static_cast<int64_t*>(output)[at] = value;
}

// Calls body(S{}) with the type of a floating-point pixel.
template <class T, class Body>
STRUCTOPS_DEVICE void with_pixel(Pixel pixel, Body body) {
  if (pixel.bytes == 4) return body(float{});
  with_storage<T>(pixel.kind == Pixel::kBFloat ? Dtype::kBFloat16 : Dtype::kFloat16, body);
}

// One pixel of the output.
template <class T, int K>
struct Reader {
  using Axis = Stencil<T, K, T>;

  const Warp& warp;
  const int64_t sample, pixel;
  const DivMod row{pixel, warp.out[0]}, slice{row.quotient, warp.out[1]};
  const Axis x = axis(0), y = axis(1), z = axis(2);

  STRUCTOPS_DEVICE int64_t index(int b) const {
    return b == 0 ? row.remainder : b == 1 ? slice.remainder : slice.quotient;
  }
  STRUCTOPS_DEVICE T centred(int b) const { return index(b) - T(0.5) * (warp.out[b] - 1); }

  STRUCTOPS_DEVICE Axis axis(int a) const {
    T at = 0;
    if (a < warp.axes) {
      const double* const theta = warp.theta + (sample * warp.axes + a) * (warp.axes + 1);
      const T reach = warp.in[a] - warp.align_corners;
      int64_t moved =
          sample * warp.displacement_sample_stride + a * warp.displacement_component_stride;
      at = T(theta[warp.axes]) * reach / 2 + T(0.5) * (warp.in[a] - 1);
#pragma unroll
      for (int b = 2; b >= 0; --b) {
        const T divisor = warp.out[b] - (warp.align_corners && warp.out[b] > 1);
        if (b < warp.axes) at += T(theta[b]) * reach / divisor * centred(b);
        moved += index(b) * warp.displacement_strides[b];
      }
      if (warp.displacement) {
        at +=
            reach / 2 *
            (warp.displacement_in_double ? T(static_cast<const double*>(warp.displacement)[moved])
                                         : T(static_cast<const float*>(warp.displacement)[moved]));
      }
    }
    if constexpr (sizeof(T) == 8 && K < 4) at = warp.chooses() ? snapped(at) : at;
    return {at, warp.in[a], warp.padding, warp.align_corners};
  }

  // Calls visit(x's tap, y's, z's) for all of them.
  template <class Visit>
  STRUCTOPS_DEVICE void each_tap(Visit visit) const {
#pragma unroll 1
    for (int k = 0; k < (warp.axes == 3 ? K : 1); ++k) {
      const Tap<T> deep = warp.axes == 3 ? z[k] : Tap<T>{0, 1, 0, true};
#pragma unroll 1
      for (int j = 0; j < K; ++j) {
        const Tap<T> down = y[j];
#pragma unroll
        for (int i = 0; i < K; ++i) visit(x[i], down, deep);
      }
    }
  }

  STRUCTOPS_DEVICE int64_t offset(int64_t c, Tap<T> i, Tap<T> j, Tap<T> k) const {
    if (!(i.inside && j.inside && k.inside)) return -1;
    return sample * warp.sample_stride + c * warp.channel_stride +
           int64_t(i.index) * warp.strides[0] + int64_t(j.index) * warp.strides[1] +
           int64_t(k.index) * warp.strides[2];
  }

  STRUCTOPS_DEVICE int64_t place(int64_t c) const {
    return (sample * warp.channels + c) * warp.pixels() + pixel;
  }
};

template <class T, int K>
struct Interpolate {
  int64_t threads;
  Warp warp;
  void* output;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod at(thread, warp.pixels());
    const Reader<T, K> own{warp, at.quotient, at.remainder};
    for (int64_t c = 0; c < warp.channels; ++c) {
      T sum = 0;
      own.each_tap([&](Tap<T> i, Tap<T> j, Tap<T> k) {
        T value = 0;
        if (const int64_t from = own.offset(c, i, j, k); from >= 0 && warp.pixel.is_integer()) {
          value = read_integer(warp, from);
        } else if (from >= 0) {
          with_pixel<T>(warp.pixel, [&](auto s) {
            value = T(static_cast<const decltype(s)*>(warp.input)[from]);
          });
        }
        sum += i.weight * (j.weight * k.weight) * value;
      });
      if (warp.pixel.is_integer()) {
        write_integer(output, warp.pixel.bytes, own.place(c), saturated<T>(sum, warp.pixel));
      } else {
        with_pixel<T>(warp.pixel, [&](auto s) {
          static_cast<decltype(s)*>(output)[own.place(c)] = decltype(s)(sum);
        });
      }
    }
  }
};

// The nearest pixel if K is 1, and the heaviest label if it is 2.
template <int K>
struct Pick {
  int64_t threads;
  Warp warp;
  void* output;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod at(thread, warp.pixels());
    const Reader<double, K> own{warp, at.quotient, at.remainder};
    for (int64_t c = 0; c < warp.channels; ++c) {
      int64_t labels[K * K * K];
      double weights[K * K * K];
#pragma unroll
      for (int n = 0; n < K * K * K; ++n) {
        const Tap<double> i = own.x[n % K], j = own.y[n / K % K], k = own.z[n / K / K];
        const int64_t from = own.offset(c, i, j, k);
        labels[n] = from < 0 ? 0 : read_integer(warp, from),
        weights[n] = i.weight * j.weight * k.weight;
      }
      const int64_t found = K == 2            ? heaviest(labels, weights)
                            : weights[0] == 1 ? labels[0]
                                              : warp.pixel.missing();
      write_integer(output, warp.pixel.bytes, own.place(c), found);
    }
  }
};

// The gradients of theta and the displacement. A warp of threads takes many pixels of one sample.
template <class T, int K>
struct Move {
  int64_t threads;
  Warp warp;
  int64_t shares;
  const T* grad;
  T* d_displacement;
  Sums<T> totals;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod share(thread / kWarp, shares);
    T sums[3][4] = {};
    for (int64_t p = share.remainder * kWarp + thread % kWarp; p < warp.pixels();
         p += shares * kWarp) {
      const Reader<T, K> own{warp, share.quotient, p};
      T pulls[3] = {};
      for (int64_t c = 0; c < warp.channels; ++c) {
        const T g = grad[own.place(c)];
        own.each_tap([&](Tap<T> i, Tap<T> j, Tap<T> k) {
          const int64_t from = own.offset(c, i, j, k);
          const T term = g * (from < 0 ? 0 : static_cast<const T*>(warp.input)[from]);
          pulls[0] += i.slope * (j.weight * k.weight) * term;
          pulls[1] += i.weight * (j.slope * k.weight) * term;
          pulls[2] += i.weight * (j.weight * k.slope) * term;
        });
      }
#pragma unroll
      for (int a = 0; a < 3; ++a) {
#pragma unroll
        for (int b = 0; b < 4; ++b) sums[a][b] += b < 3 ? pulls[a] * own.centred(b % 3) : pulls[a];
        if (d_displacement && a < warp.axes) {
          d_displacement[(share.quotient * warp.pixels() + p) * warp.axes + a] =
              pulls[a] * T(warp.unit(a));
        }
      }
    }
    if (!totals.data) return;
#pragma unroll
    for (int e = 0; e < 12; ++e) {
      const int a = e / 4, b = e % 4;
      T sum = sums[a][b];
      sum = warp_sum(sum);
      if (thread % kWarp || a >= warp.axes || (b == 2 && warp.axes == 2)) continue;
      const T entry = b < 3 ? warp.in_pixels(sum, a, b % 3) : sum * warp.unit(a);
      totals.add(share.remainder, share.quotient, a * (warp.axes + 1) + (b < 3 ? b : warp.axes),
                 entry);
    }
  }
};

// The gradient of the input.
template <class T, int K>
struct Spread {
  int64_t threads;
  Warp warp;  // with the strides of the result
  const T* grad;
  Scattered<T> sums;

  STRUCTOPS_DEVICE void operator()(int64_t walker) const {
    T* const copy = sums.copy_for(walker);
    for (int64_t item = walker; item < warp.count * warp.pixels(); item += threads) {
      const DivMod at(item, warp.pixels());
      const Reader<T, K> own{warp, at.quotient, at.remainder};
      for (int64_t c = 0; c < warp.channels; ++c) {
        const T g = grad[own.place(c)];
        own.each_tap([&](Tap<T> i, Tap<T> j, Tap<T> k) {
          const int64_t to = own.offset(c, i, j, k);
          if (to >= 0) sums.add(copy + to, i.weight * (j.weight * k.weight) * g);
        });
      }
    }
  }
};

template <class T, int K>
void differentiate(Warp warp, const T* grad, T* d_input, T* d_theta, T* d_displacement,
                   Executor on) {
  if constexpr (K > 1) {
    const int64_t shares = ceil_div(warp.pixels(), 16 * kWarp),
                  entries = warp.axes * (warp.axes + 1);
    const auto move = [&](Sums<T> totals) {
      launch_elementwise<1>(
          on, Move<T, K>{warp.count * shares * kWarp, warp, shares, grad, d_displacement, totals});
    };
    if (d_theta) {
      fill_with_zeros(on, d_theta, warp.count * entries * sizeof(T));
      accumulate(on, d_theta, warp.count, entries, entries, shares, move);
    } else if (d_displacement) {
      move(Sums<T>{});
    }
  }
  if (!d_input) return;
  const int64_t size = warp.channels * warp.image(), images = warp.shared ? 1 : warp.count;
  const int64_t items = warp.count * warp.pixels(),
                terms = ceil_div(K * K * K * items, images * warp.image());
  warp.strides[0] = 1, warp.strides[1] = warp.in[0], warp.strides[2] = warp.in[0] * warp.in[1];
  warp.channel_stride = warp.image(), warp.sample_stride = warp.shared ? 0 : size;
  sum_scattered(on, d_input, images * size, items, terms, [&](Scattered<T> sums) {
    launch_elementwise<1>(on, Spread<T, K>{sums.walkers, warp, grad, sums});
  });
}

template <int K>
void interpolate(const Warp& warp, int64_t threads, void* output, Executor on) {
  if (warp.in_double) return launch_elementwise(on, Interpolate<double, K>{threads, warp, output});
  launch_elementwise(on, Interpolate<float, K>{threads, warp, output});
}

}  // namespace

void Warp::forward(void* output, Executor on) const {
  const int64_t threads = count * pixels();
  if (mode == kNearest) return launch_elementwise(on, Pick<1>{threads, *this, output});
  if (mode == kLabel) return launch_elementwise(on, Pick<2>{threads, *this, output});
  (mode == kBicubic ? interpolate<4> : interpolate<2>)(*this, threads, output, on);
}

template <class T>
void Warp::backward(const T* grad, T* d_input, T* d_theta, T* d_displacement, Executor on) const {
  auto* kernel = mode == kBicubic ? differentiate<T, 4> : differentiate<T, 2>;
  if constexpr (sizeof(T) == 8) kernel = mode == kNearest ? differentiate<T, 1> : kernel;
  kernel(*this, grad, d_input, d_theta, d_displacement, on);
}

template void Warp::backward(const float*, float*, float*, float*, Executor) const;
template void Warp::backward(const double*, double*, double*, double*, Executor) const;

}  // namespace structops::affine
