// The warp's gradients on a CPU. Threads share out the output's rows. One that starts within
// another's image sums that image's gradient in a copy, and the copies are added in order.
// Derived in nbs/affine/14_warp.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include <vector>

#include "affine/warp_interior.h"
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

// The same for taps that are `all_within`: one add serves two. A load must wait for a store that
// it partly overlaps, or seems to from a whole number of pages away. So neighbouring lanes are
// taken far apart in time, and a lane's loads all come before its stores.
template <int D>
STRUCTOPS_INLINE void spread_pairs(const Warp& warp, const Taps<float, D, 2>& taps,
                                   const float* grad, float* d_image, int count, uintptr_t ahead) {
  using Pair = Vec<float, 2>;
  constexpr int kW = kLanes<float>, kPairs = 1 << (D - 1);
  const int64_t strides[] = {1, warp.in[0], warp.in[0] * warp.in[1]};
  Integers<float> offsets[2 * kPairs];
  taps.locate(strides, offsets);
  const Lanes<int32_t> first(*offsets);
  for (int64_t c = 0; c < warp.channels; ++c) {
    const Vec<float> g = load_first(grad + c * warp.pixels(), count);
    float terms[kPairs][2 * kW];
    STRUCTOPS_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Vec<float> left = g * taps.corner(2 * i).weight,
                       right = g * taps.corner(2 * i + 1).weight;
      store(terms[i], shuffle<in_turn<float, 0>>(left, right));
      store(terms[i] + kW, shuffle<in_turn<float, 1>>(left, right));
    }
    asm("" : "+m"(terms));
    float* const plane = d_image + c * warp.image();
    for (int start = 0; start < 4; ++start) {
#pragma GCC unroll 4
      for (int step = 0; step < kW; step += 4) {
        const int lane = start + step;
        float* const corner = plane + first.lane[lane];
        const auto to = [&](int i) { return corner + i % 2 * strides[1] + i / 2 * strides[2]; };
        Pair sums[kPairs];
        STRUCTOPS_UNROLL
        for (int i = 0; i < kPairs; ++i)
          sums[i] = load<Pair>(to(i)) + load<Pair>(terms[i] + 2 * lane);
        STRUCTOPS_UNROLL
        for (int i = 0; i < kPairs; ++i) store(to(i), sums[i]);
        if (start % 2 == 0) prefetch_beyond(to(kPairs - 1), ahead);
      }
    }
  }
}

// Whether the padding plays no part, not even by stopping the slope on the first pixel.
template <class T, int D>
STRUCTOPS_INLINE bool clear_of_padding(const Warp& warp, const Line<T, D>& line,
                                       const Vec<T> (&at)[D]) {
  return line.all_within(at) &&
         (warp.padding == kZeros || !any_lane(at[0] * at[1] * at[D - 1] == 0));
}

template <class T, int D, int K>
__attribute__((flatten)) void differentiate(const Warp warp, const Share<T> share) {
  using V = Vec<T>;
  const int64_t pixels = warp.pixels();
  const int64_t first_sample = share.begin / warp.out[1] / warp.out[2];
  const bool moves = K > 1 && (share.d_matrices || share.d_displacement);
  const Fetch<T> fetch = fetch_for<T>(warp);
  constexpr int kTaps = Taps<T, D, K>::kCount;
  constexpr bool kUsual = std::is_same_v<T, float> && K == 2;
  Interior<D> interior(warp);
  each_row<T, D>(warp, share.begin, share.end, [&](const Line<T, D>& line) {
    const char* const image =
        static_cast<const char*>(warp.input) + line.sample * warp.sample_stride * warp.pixel.bytes;
    T* const d_image = !share.d_input || warp.shared || line.sample == first_sample
                           ? share.d_first_image
                           : share.d_input + line.sample * warp.channels * warp.image();
    const T* const grad = share.grad + line.sample * warp.channels * pixels + line.first_pixel();
    V sums[D] = {}, moments[D] = {};
    const auto take = [&](int64_t x, const V* pulls) {
      const int count = std::min<int64_t>(kLanes<T>, line.pixels - x);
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
    };
    const auto finish = [&] {
      if constexpr (kUsual)
        interior.pull(reinterpret_cast<const float*>(image), grad, line.ahead(), take);
    };
    for (int64_t x = 0; x < line.pixels; x += kLanes<T>) {
      const int count = std::min<int64_t>(kLanes<T>, line.pixels - x);
      V at[D], pulls[D] = {};
      line.coordinates(x, count, at);
      bool is_spread = !d_image;
      if constexpr (kUsual) {
        if (clear_of_padding(warp, line, at)) {
          if (d_image)
            spread_pairs(warp, Taps<T, D, K>(at), grad + x, d_image, count, line.ahead());
          is_spread = true;
          if (!moves) continue;
          if (fetch == fetch_pairs) {
            if (interior.place(x, count, at)) finish();
            continue;
          }
        } else if (line.all_in_zeros(at)) {
          for (int64_t c = 0; c < warp.channels; ++c) {
            for (V& pull : pulls) pull += 0 * load_first(grad + c * pixels + x, count);  // or NaN
          }
          take(x, pulls);
          continue;
        }
      }
      const Taps<T, D, K> taps(warp, at);
      if (!is_spread) spread(warp, taps, grad + x, d_image, count);
      if (!moves) continue;
      V values[kTaps];
      Integers<T> offsets[kTaps];
      taps.locate(warp.strides, offsets);
      for (int64_t c = 0; c < warp.channels; ++c) {
        const char* const channel = image + c * warp.channel_stride * warp.pixel.bytes;
        line.prefetch(channel, offsets);
        fetch(channel, offsets, kTaps, values);
        const auto found = taps.interpolate(values);
        const V g = load_first(grad + c * pixels + x, count);
        STRUCTOPS_UNROLL
        for (int a = 0; a < D; ++a) pulls[a] += g * found.slopes[a];
      }
      take(x, pulls);
    }
    finish();
    for (int a = 0; share.d_matrices && a < D; ++a) {
      double* const entries = share.d_matrices + (line.sample * D + a) * (D + 1);
      const double sum = lane_sum(sums[a]);
      entries[0] += lane_sum(moments[a]), entries[D] += sum;
      entries[1] += line.rows > 1 ? lane_sum(sums[a] * (T(line.centred(1)) + line.folded_rows))
                                  : sum * line.centred(1);
      if (D == 3) entries[2] += sum * line.centred(2);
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
