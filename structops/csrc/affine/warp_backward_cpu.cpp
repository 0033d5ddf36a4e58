// The warp's gradients on a CPU. Threads share out the output's rows. One that starts within
// another's image sums that image's gradient in a copy, and the copies are added in order.
// Derived in nbs/affine/14_warp.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include <vector>

#include "affine/warp_sampler.h"
#include "common/cpu/scratch.h"

namespace structops::affine {
namespace {

template <class T>
struct Share {
  int64_t begin, end;
  const T* grad;
  T *d_input, *d_first_image, *d_displacement;
  double* d_matrices;  // by sample, in pixels
};

template <class T, int D, int K>
STRUCTOPS_INLINE void spread(const Warp& warp, const Taps<T, D, K>& taps, const T* grad, T* d_image,
                             int count) {
  const int64_t strides[] = {1, warp.in[0], warp.in[0] * warp.in[1]};
  Integers<T> offsets[Taps<T, D, K>::kCount];
  taps.locate(strides, offsets);
  for (int i = 0; i < taps.kCount; ++i) {
    const auto tap = taps.corner(i);
    if (!any_lane(tap.inside)) continue;
    const Lanes<BitsOf<T>> at(offsets[i]);
    for (int64_t c = 0; c < warp.channels; ++c) {
      const Lanes<T> terms(tap.inside ? tap.weight * load_first(grad + c * warp.pixels(), count)
                                      : Vec<T>{});
      T* const plane = d_image + c * warp.image();
#pragma GCC unroll 4
      for (int lane = 0; lane < count; ++lane) plane[at.lane[lane]] += terms.lane[lane];
    }
  }
}

template <class T, int D, int K>
__attribute__((flatten)) void differentiate(const Warp warp, const Share<T> share) {
  using V = Vec<T>;
  const int64_t width = warp.out[0], pixels = warp.pixels();
  const int64_t first_sample = share.begin / warp.out[1] / warp.out[2];
  const bool moves = K > 1 && (share.d_matrices || share.d_displacement);
  const Fetch<T> fetch = fetch_for<T>(warp);
  constexpr int kTaps = Taps<T, D, K>::kCount;
  each_row<T, D>(warp, share.begin, share.end, [&](const Line<T, D>& line) {
    const char* const image =
        static_cast<const char*>(warp.input) + line.sample * warp.sample_stride * warp.pixel.bytes;
    V sums[D] = {}, moments[D] = {};
    for (int64_t x = 0; x < width; x += kLanes<T>) {
      const int count = std::min<int64_t>(kLanes<T>, width - x);
      const T* const grad =
          share.grad + line.sample * warp.channels * pixels + line.first_pixel() + x;
      V at[D];
      line.coordinates(x, count, at);
      const Taps<T, D, K> taps(warp, at);
      if (share.d_input) {
        const bool first = warp.shared || line.sample == first_sample;
        spread(warp, taps, grad,
               first ? share.d_first_image
                     : share.d_input + line.sample * warp.channels * warp.image(),
               count);
      }
      if (!moves) continue;
      V pulls[D] = {}, values[kTaps];
      Integers<T> offsets[kTaps];
      taps.locate(warp.strides, offsets);
      for (int64_t c = 0; c < warp.channels; ++c) {
        const char* const channel = image + c * warp.channel_stride * warp.pixel.bytes;
        line.prefetch(channel, offsets);
        fetch(channel, offsets, kTaps, values);
        const auto found = taps.interpolate(values);
        const V g = load_first(grad + c * pixels, count);
        STRUCTOPS_UNROLL
        for (int a = 0; a < D; ++a) pulls[a] += g * found.slopes[a];
      }
      STRUCTOPS_UNROLL
      for (int a = 0; a < D; ++a) {
        const V pull = line.lanes < T(count) ? pulls[a] : V{};
        sums[a] += pull, moments[a] += pull * line.centred_columns(x);
        if (!share.d_displacement) continue;
        T* const to =
            share.d_displacement + (line.sample * pixels + line.first_pixel() + x) * D + a;
        const Lanes<T> scaled(pull * T(warp.unit(a)));
#pragma GCC unroll 4
        for (int lane = 0; lane < count; ++lane) to[lane * D] = scaled.lane[lane];
      }
    }
    for (int a = 0; share.d_matrices && a < D; ++a) {
      double* const entries = share.d_matrices + (line.sample * D + a) * (D + 1);
      const double sum = lane_sum(sums[a]);
      entries[0] += lane_sum(moments[a]), entries[D] += sum;
      for (int b = 1; b < D; ++b) entries[b] += sum * line.centred(b);
    }
  });
}

template <class T, int D>
void differentiate(const Warp& warp, const Share<T>& share) {
  if constexpr (sizeof(T) == 8) {
    if (warp.mode == kNearest) return differentiate<T, D, 1>(warp, share);
  }
  warp.mode == kBicubic ? differentiate<T, D, 4>(warp, share) : differentiate<T, D, 2>(warp, share);
}

}  // namespace

template <class T>
void Warp::backward(const T* grad, T* d_input, T* d_theta, T* d_displacement, Executor on) const {
  const int64_t rows = rows_of(*this), each = out[1] * out[2], size = channels * image();
  const int entries = axes * (axes + 1);
  Threads workers = workers_for(*this, on);
  if (d_input) {  // a copy must not cost more than the work that it takes over, nor all over 1 GB
    const int64_t copies =
        std::min(8 * count * pixels() / image(), (1 << 30) / int64_t(size * sizeof(T)));
    if (shared || count % workers.count)
      workers.count = std::min<int64_t>(workers.count, 1 + copies);
  }
  const auto start = [&](int64_t worker) { return share_start(rows, workers.count, worker); };
  const auto image_at = [&](int64_t row) { return shared ? 0 : row / each; };
  const auto borrows = [&](int64_t worker) {
    return d_input && worker && image_at(start(worker) - 1) == image_at(start(worker));
  };
  std::vector<std::unique_ptr<Scratch>> copies(workers.count);
  // A worker's sums are moved on by its number, so that two in one sample stay apart.
  std::vector<double> sums(d_theta ? (count + workers.count) * entries : 0);

  workers.split(rows, [&](int64_t worker, int64_t begin, int64_t end) {
    Share<T> share{begin,
                   end,
                   grad,
                   d_input,
                   nullptr,
                   d_displacement,
                   d_theta ? &sums[worker * entries] : nullptr};
    if (d_input) {
      const int64_t own = image_at(begin) + borrows(worker);
      std::fill(d_input + own * size, d_input + (image_at(end - 1) + 1) * size, T{});
      share.d_first_image = d_input + own * size;
      if (borrows(worker)) {
        copies[worker] = std::make_unique<Scratch>(size * sizeof(T));
        std::fill_n(share.d_first_image = copies[worker]->template as<T>(), size, T{});
      }
    }
    axes == 2 ? differentiate<T, 2>(*this, share) : differentiate<T, 3>(*this, share);
  });

  if (d_input && workers.count > 1) {
    workers.split(size, [&](int64_t, int64_t begin, int64_t end) {
      for (int worker = 1; worker < workers.count; ++worker) {
        if (!borrows(worker)) continue;
        add_arrays(d_input + image_at(start(worker)) * size + begin,
                   copies[worker]->template as<T>() + begin, end - begin);
      }
    });
  }
  if (!d_theta) return;
  std::fill_n(d_theta, count * entries, T{});
  for (int worker = 0; worker < workers.count; ++worker) {
    for (int64_t n = start(worker) / each; n * each < start(worker + 1); ++n) {
      for (int e = 0; e < entries; ++e) {
        d_theta[n * entries + e] +=
            in_pixels(sums[(n + worker) * entries + e], e / (axes + 1), e % (axes + 1));
      }
    }
  }
}

template void Warp::backward(const float*, float*, float*, float*, Executor) const;
template void Warp::backward(const double*, double*, double*, double*, Executor) const;

}  // namespace structops::affine
