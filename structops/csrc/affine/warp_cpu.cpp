// Warping on a CPU. Threads share out the output's rows, whatever sample they are in.
// Derived in nbs/affine/14_warp.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include "affine/warp_interior.h"

namespace structops::affine {
namespace {

// Calls write(taps, their pixels as numbers N, the place in the output, count) for each vector and
// channel of the rows.
template <class T, class N, int D, int K, class Write>
STRUCTOPS_INLINE void each_vector(const Warp& warp, char* output, int64_t begin, int64_t end,
                                  Write write) {
  constexpr int kTaps = Taps<T, D, K>::kCount;
  const int64_t bytes = warp.pixel.bytes, plane = warp.pixels() * bytes;
  const Fetch<N> fetch = fetch_for<N>(warp);
  Interior<D> interior(warp);
  each_row<T, D>(warp, begin, end, [&](const Line<T, D>& line) {
    const char* const image =
        static_cast<const char*>(warp.input) + line.sample * warp.sample_stride * bytes;
    char* const row = output + line.sample * warp.channels * plane + line.first_pixel() * bytes;
    const auto finish = [&] {
      if constexpr (std::is_same_v<N, float> && K == 2) {
        interior.interpolate(reinterpret_cast<const float*>(image), reinterpret_cast<float*>(row),
                             line.ahead());
      }
    };
    for (int64_t x = 0; x < line.pixels; x += kLanes<T>) {
      const int count = std::min<int64_t>(kLanes<T>, line.pixels - x);
      const auto visit = [&](const Taps<T, D, K>& taps) {
        Integers<T> offsets[kTaps];
        taps.locate(warp.strides, offsets);
        for (int64_t c = 0; c < warp.channels; ++c) {
          Vec<N> found[kTaps];
          const char* const channel = image + c * warp.channel_stride * bytes;
          line.prefetch(channel, offsets);
          fetch(channel, offsets, kTaps, found);
          write(taps, found, row + c * plane + x * bytes, count);
        }
      };
      Vec<T> at[D];
      line.coordinates(x, count, at);
      if constexpr (std::is_same_v<N, float> && K == 2) {
        if (line.all_within(at)) {
          if (fetch != fetch_pairs) {
            visit(Taps<T, D, K>(at));
          } else if (interior.place(x, count, at)) {
            finish();
          }
          continue;
        }
        if (line.all_in_zeros(at)) {
          for (int64_t c = 0; c < warp.channels; ++c)
            store_values<T>(row + c * plane + x * bytes, warp.pixel, Vec<T>{}, count);
          continue;
        }
      }
      visit(Taps<T, D, K>(warp, at));
    }
    if (!interior.empty()) finish();
  });
}

template <class T, int D, int K>
__attribute__((flatten)) void interpolate(const Warp warp, char* output, int64_t begin,
                                          int64_t end) {
  each_vector<T, T, D, K>(warp, output, begin, end,
                          [&](auto& taps, auto& values, char* to, int count) {
                            store_values<T>(to, warp.pixel, taps.interpolate(values).value, count);
                          });
}

template <int D>
__attribute__((flatten)) void nearest(const Warp warp, char* output, int64_t begin, int64_t end) {
  each_vector<double, int64_t, D, 1>(
      warp, output, begin, end, [&](auto& taps, auto& bits, char* to, int count) {
        const auto tap = taps.corner(0);
        const auto missing = Integers<double>{} + warp.pixel.missing();
        store_integers(to, warp.pixel.bytes, tap.weight == 1 ? bits[0] & tap.inside : missing,
                       count);
      });
}

template <int D>
__attribute__((flatten)) void label(const Warp warp, char* output, int64_t begin, int64_t end) {
  each_vector<double, int64_t, D, 2>(
      warp, output, begin, end, [&](auto& taps, auto& labels, char* to, int count) {
        Integers<double> differences = {};
        Vec<double> weights[1 << D];
#pragma GCC unroll 8
        for (int i = 0; i < 1 << D; ++i) {
          const auto tap = taps.corner(i);
          labels[i] &= tap.inside, weights[i] = tap.weight;
          differences |= labels[i] ^ labels[0];
        }
        // Most vectors lie within one region.
        store_integers(to, warp.pixel.bytes,
                       any_lane(differences) ? heaviest(labels, weights) : labels[0], count);
      });
}

using Rows = void (*)(Warp, char*, int64_t, int64_t);

template <int D>
Rows kernel_for(const Warp& warp) {
  if (warp.mode == kNearest) return nearest<D>;
  if (warp.mode == kLabel) return label<D>;
  if (warp.mode == kBicubic)
    return warp.in_double ? interpolate<double, D, 4> : interpolate<float, D, 4>;
  return warp.in_double ? interpolate<double, D, 2> : interpolate<float, D, 2>;
}

}  // namespace

void Warp::forward(void* output, Executor on) const {
  const Rows rows = axes == 2 ? kernel_for<2>(*this) : kernel_for<3>(*this);
  workers_for(*this, on).split(rows_of(*this), [&](int64_t, int64_t begin, int64_t end) {
    rows(*this, static_cast<char*>(output), begin, end);
  });
}

}  // namespace structops::affine
