// Cubic weights and their statistics. A thread writes one line of four taps, or adds to one offset
// of the band, so neighbouring threads touch neighbouring memory.
// Derived in nbs/interpolation/11_cubic.ipynb and nbs/interpolation/13_statistics.ipynb, and
// explained in nbs/interpolation/30_kernels.ipynb.
#include "common/cuda/scatter_add.cuh"

#include "interpolation/keys.h"

namespace structops::interpolation {
namespace {

// The threads also share out the nodes between them, to check those.
template <int D, class T>
STRUCTOPS_DEVICE Axes<D> checked_axes(const Points<T>& job, int64_t thread, int64_t threads) {
  const Axes<D> axes(job);
  const bool grids_are_evenly_spaced = axes.are_even(job, thread, threads);
  assert(grids_are_evenly_spaced);
  return axes;
}

template <int D, class T>
STRUCTOPS_DEVICE const T* checked_point(const Points<T>& job, const Axes<D>& axes, int64_t i) {
  const bool points_are_within_the_grid = axes.hold(job.points + i * D);
  assert(points_are_within_the_grid);
  return job.points + i * D;
}

template <class T, int D>
struct Weights {
  int64_t threads;
  Points<T> job;
  int64_t* indices;
  T* values;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    constexpr int kLines = Stencil<T, D>::kLines;
    const Axes<D> axes = checked_axes<D>(job, thread, threads);
    const Stencil<T, D> stencil(axes, checked_point(job, axes, thread / kLines));
    const int64_t first = stencil.first_index(axes, thread % kLines);
    const Four<T> line = stencil.values(thread % kLines);
    STRUCTOPS_UNROLL
    for (int k = 0; k < 4; ++k) indices[4 * thread + k] = first + k;
    STRUCTOPS_UNROLL
    for (int k = 0; k < 4; ++k) values[4 * thread + k] = line[k];
  }
};

template <class T, int D>
struct PointGradient {
  int64_t threads;
  Points<T> job;
  const T* d_values;
  T* d_points;

  STRUCTOPS_DEVICE void operator()(int64_t i) const {
    const Axes<D> axes(job);
    point_gradient(axes, checked_point(job, axes, i), d_values + i * kPower<4, D>,
                   d_points + i * D);
  }
};

template <class T, int D>
struct Statistics {
  static constexpr int kBand = kPower<7, D>, kColumns = kBand + 2;
  int64_t threads;
  Points<T> job;
  const T* targets;
  Scattered<double> sums;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const Axes<D> axes = checked_axes<D>(job, thread, threads);
    const int column = thread % kColumns;
    double* totals = sums.copy_for(thread / kColumns) + column;
    for (int64_t i = thread / kColumns; i < job.count; i += sums.walkers) {
      Stencil<double, D> stencil(axes, checked_point(job, axes, i));
      const double y = targets[i];
      if (column > kBand) {
        sums.add(totals + stencil.first_index(axes, 0) * kColumns, y * y);
        continue;
      }
      if (column < kBand) pair_up(stencil, column);
      for (int line = 0; line < stencil.kLines; ++line) {
        const double outer = stencil.factor(line) * (column < kBand ? 1 : y);
        double* row = totals + stencil.first_index(axes, line) * kColumns;
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const double term = outer * stencil.taps[D - 1].weights[k];
          if (term != 0) sums.add(row + k * kColumns, term);
        }
      }
    }
  }

  // Multiplies each weight by its partner's at this offset, which is zero beyond the stencil.
  STRUCTOPS_DEVICE static void pair_up(Stencil<double, D>& stencil, int column) {
    const Stencil<double, D> plain = stencil;
#pragma unroll
    for (int a = D - 1; a >= 0; --a, column /= 7) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int other = k + column % 7 - 3;
        stencil.taps[a].weights[k] *= other >= 0 && other < 4 ? plain.weight(a, other) : 0;
      }
    }
  }
};

}  // namespace

template <class T>
void Cubic<T>::weights(const Points<T>& job, int64_t* indices, T* values, Gpu gpu) {
  with_axes<kMostAxes>(job.axes, [&](auto d) {
    constexpr int D = decltype(d)::value;
    launch_elementwise(gpu, Weights<T, D>{job.count * kPower<4, D - 1>, job, indices, values});
  });
}

template <class T>
void Cubic<T>::gradient(const Points<T>& job, const T* d_values, T* d_points, Gpu gpu) {
  with_axes<kMostAxes>(job.axes, [&](auto d) {
    launch_elementwise(gpu,
                       PointGradient<T, decltype(d)::value>{job.count, job, d_values, d_points});
  });
}

template <class T>
void Cubic<T>::statistics(const Points<T>& job, const T* targets, double* result, Gpu gpu) {
  with_axes<kMostGramAxes>(job.axes, [&](auto d) {
    using Job = Statistics<T, decltype(d)::value>;
    const int64_t size = grid_size(job), terms = (job.count << 2 * job.axes) / size;
    sum_scattered(gpu, result, size * Job::kColumns, job.count, terms, [&](Scattered<double> sums) {
      launch_elementwise(gpu, Job{sums.walkers * Job::kColumns, job, targets, sums});
    });
  });
}

template struct Cubic<float>;
template struct Cubic<double>;

}  // namespace structops::interpolation
