// Cubic weights and their statistics. A point's four taps along the last axis are neighbours in
// every array, so they are the lanes.
// Derived in nbs/interpolation/11_cubic.ipynb and nbs/interpolation/13_statistics.ipynb, and
// explained in nbs/interpolation/30_kernels.ipynb.
#include <stdexcept>

#include "common/cpu/scratch.h"
#include "common/cpu/vec.h"
#include "interpolation/keys.h"

namespace structops::interpolation {
namespace {

// Calls body(axes, worker, i) for each point, after checking it.
template <int D, class T, class Body>
void each_point(const Points<T>& job, Threads threads, const Body& body) {
  const Axes<D> shared(job);
  if (!shared.are_even(job, 0, 1)) throw std::runtime_error("structops kernel needs even grids");
  threads.split(job.count, [&](int worker, int64_t begin, int64_t end) __attribute__((flatten)) {
    const Axes<D> axes = shared;
    for (int64_t i = begin; i < end; ++i) {
      if (!axes.hold(job.points + i * D))
        throw std::runtime_error("structops kernel needs points within the grid");
      body(axes, worker, i);
    }
  });
}

template <class T, int D>
STRUCTOPS_INLINE void write_point(const Axes<D>& axes, const T* point, int64_t* indices,
                                  T* values) {
  const Stencil<T, D> stencil(axes, point);
#pragma GCC unroll 4
  for (int line = 0; line < stencil.kLines; ++line) {
    store(indices + 4 * line, stencil.first_index(axes, line) + Four<int64_t>{0, 1, 2, 3});
    store(values + 4 * line, stencil.values(line));
  }
}

// A line of taps adds its products with another line to four rows of the band, each time to four
// neighbouring offsets.
template <int D>
STRUCTOPS_INLINE void add_point(const Axes<D>& axes, const Stencil<double, D>& stencil, double y,
                                double* sums) {
  constexpr int kBand = kPower<7, D>, kLines = Stencil<double, D>::kLines;
  Four<double> lines[kLines];
  int places[kLines];  // within a row of the band, up to a shift
  for (int line = 0; line < kLines; ++line) {
    lines[line] = stencil.values(line);
    places[line] = 0;
    for (int a = 0; a + 1 < D; ++a) places[line] = (places[line] + stencil.digit(line, a)) * 7;
  }
  for (int line = 0; line < kLines; ++line) {
    double* row = sums + stencil.first_index(axes, line) * (kBand + 2);
    if (line == 0) row[kBand + 1] += y * y;
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k, row += kBand + 2) {
      const double weight = lines[line][k];
      row[kBand] += weight * y;
#pragma GCC unroll 4
      for (int other = 0; other < kLines; ++other) {
        double* entries = row + kBand / 2 + places[other] - places[line] - k;
        store(entries, load<Four<double>>(entries) + weight * lines[other]);
      }
    }
  }
}

}  // namespace

template <class T>
void Cubic<T>::weights(const Points<T>& job, int64_t* indices, T* values, Threads threads) {
  with_axes<kMostAxes>(job.axes, [&](auto d) {
    constexpr int D = d, kTaps = kPower<4, D>;
    const auto write = [=, points = job.points](auto& axes, int, int64_t i) {
      write_point(axes, points + i * D, indices + i * kTaps, values + i * kTaps);
    };
    each_point<D>(job, threads.for_work(job.count * (10.0 + kTaps)), write);
  });
}

template <class T>
void Cubic<T>::gradient(const Points<T>& job, const T* d_values, T* d_points, Threads threads) {
  with_axes<kMostAxes>(job.axes, [&](auto d) {
    constexpr int D = d, kTaps = kPower<4, D>;
    each_point<D>(
        job, threads.for_work(job.count * (20.0 + kTaps)), [=](auto& axes, int, int64_t i) {
          point_gradient(axes, job.points + i * D, d_values + i * kTaps, d_points + i * D);
        });
  });
}

// Threads other than the first have sums of their own, as far as the points repay them.
template <class T>
void Cubic<T>::statistics(const Points<T>& job, const T* targets, double* result, Threads threads) {
  with_axes<kMostGramAxes>(job.axes, [&](auto d) {
    constexpr int D = d;
    constexpr int64_t kMostCopied = 32 << 20;
    const int64_t length = grid_size(job) * (kPower<7, D> + 2);
    const double work = job.count * (10.0 + kPower<16, D> / 4);
    threads = threads.for_work(work);
    threads.count =
        std::clamp<double>(std::min<double>(work, kMostCopied) / length, 1, threads.count);
    const Scratch memory((threads.count - 1) * length * sizeof(double));
    const auto sums_of = [&](int i) { return i ? memory.as<double>() + (i - 1) * length : result; };
    threads.run(threads.count, [&](int worker) { std::fill_n(sums_of(worker), length, 0.0); });
    each_point<D>(job, threads, [&](auto& axes, int worker, int64_t i) {
      add_point<D>(axes, {axes, job.points + i * D}, targets[i], sums_of(worker));
    });
    for (int worker = 1; worker < threads.count; ++worker) {
      add_arrays(result, sums_of(worker), length);
    }
  });
}

template struct Cubic<float>;
template struct Cubic<double>;

}  // namespace structops::interpolation
