// Conditionals on a GPU. A block is one warp, which builds one point's covariance in shared memory
// and factors it there, with a lane for each row.
// Derived in nbs/vecchia/10_conditional.ipynb, and explained in nbs/vecchia/30_kernels.ipynb.
#include "common/cuda/scatter_add.cuh"
#include "vecchia/correlation.h"

namespace structops::vecchia {
namespace {

// One point with its m neighbours. Row m of the factor is the point's own.
struct Neighborhood {
  const Conditionals& job;
  const int64_t point;
  const int m = job.size, lane = threadIdx.x;
  double* const inverse = reinterpret_cast<double*>(shared_memory);
  double *const weights = inverse + m + 1, *const adjoint = weights + m + 1;
  double* const factor = adjoint + m + 1;

  static Block block(int m) {
    return {kWarp, int(sizeof(double)) * (3 * m + 3 + row_start(m + 1))};
  }

  STRUCTOPS_DEVICE double* row(int i) const { return factor + row_start(i); }

  // A neighbour's row of the tables, or -1.
  STRUCTOPS_DEVICE int64_t site(int i) const {
    const int64_t j = i < m ? job.neighbors[point * m + i] : -1;
    return j < job.sites ? j : -1;
  }

  // A coordinate of a site. One that is absent stands at the point itself.
  STRUCTOPS_DEVICE double place(int64_t j, int64_t a) const {
    return j < 0 ? job.x[point * job.dims + a] : job.points[j * job.dims + a];
  }

  STRUCTOPS_DEVICE double share(int i) const {
    return site(i) < 0 ? 0 : job.noise[site(i) * job.noise_stride] / *job.outputscale;
  }

  STRUCTOPS_DEVICE double value(int i, int64_t c) const {
    return site(i) < 0 ? 0 : job.values[site(i) * job.columns + c];
  }

  // Sets each entry (i, j) of the triangle to entry(i, j, their correlation).
  template <class Entry>
  STRUCTOPS_DEVICE void fill(Entry entry) const {
    for (int i = 0, j = lane;; j += kWarp) {
      while (j > i) j -= ++i;
      if (i > m) break;
      const int64_t first = site(i), second = site(j);
      double squared = 0;
      for (int64_t a = 0; a < job.dims; ++a) {
        const double lag = (place(first, a) - place(second, a)) / job.lengthscale[a];
        squared += lag * lag;
      }
      row(i)[j] = entry(i, j, correlation(job.kernel, squared));
    }
    __syncthreads();
  }

  // Builds and factors the covariance, and returns the share of the variance that is left.
  STRUCTOPS_DEVICE double condition() const {
    for (int i = lane; i < m; i += kWarp) {
      [[maybe_unused]] const int64_t j = job.neighbors[point * m + i];
      assert(j >= -1 && j < job.sites && "neighbors must be -1, or a row of points");
    }
    fill([&](int i, int j, Correlation found) {
      if (i == j) return found.value + nugget(share(i));
      return found.value * (site(j) >= 0 && (i == m || site(i) >= 0));
    });
    for (int j = 0; j < m; ++j) {
      for (int i = j + lane; i <= m; i += kWarp) {
        double sum = row(i)[j];
        for (int k = 0; k < j; ++k) sum -= row(i)[k] * row(j)[k];
        row(i)[j] = sum;
      }
      __syncthreads();
      const double reciprocal = 1 / root(row(j)[j]);
      if (lane == 0) inverse[j] = reciprocal;
      for (int i = j + 1 + lane; i <= m; i += kWarp) row(i)[j] *= reciprocal;
      __syncthreads();
    }
    double explained = 0;
    for (int i = lane; i < m; i += kWarp) {
      weights[i] = row(m)[i];
      explained += weights[i] * weights[i];
    }
    __syncthreads();
    return 1 - warp_sum(explained);
  }

  // Solves with the factor, or its transpose, in place.
  STRUCTOPS_DEVICE void solve(double* b, bool transposed) const {
    for (int step = 0; step < m; ++step) {
      const int i = transposed ? m - 1 - step : step;
      const double own = b[i] * inverse[i];
      for (int k = (transposed ? 0 : i + 1) + lane; k < (transposed ? i : m); k += kWarp) {
        b[k] -= (transposed ? row(i)[k] : row(k)[i]) * own;
      }
      __syncthreads();
    }
    for (int i = lane; i < m; i += kWarp) b[i] *= inverse[i];
    __syncthreads();
  }

  // The sum of term(i) over the neighbours that are present.
  template <class Term>
  STRUCTOPS_DEVICE double sum(Term term) const {
    double total = 0;
    for (int i = lane; i < m; i += kWarp) total += site(i) < 0 ? 0 : term(i);
    return warp_sum(total);
  }
};

struct Forward {
  Conditionals job;
  double *mean, *variance;
};

__global__ void __launch_bounds__(kWarp) forward_kernel(Forward f, int64_t blocks) {
  for (int64_t point = blockIdx.x; point < blocks; point += gridDim.x) {
    const Neighborhood own{f.job, point};
    const double left = own.condition();
    own.solve(own.weights, true);
    if (own.lane == 0) f.variance[point] = *f.job.outputscale * left;
    for (int64_t c = 0; c < f.job.columns; ++c) {
      const double mean = own.sum([&](int i) { return own.weights[i] * own.value(i, c); });
      if (own.lane == 0) f.mean[point * f.job.columns + c] = mean + 0 * left;
    }
  }
}

struct Backward {
  Conditionals job;
  const double *d_mean, *d_variance;
  double* d_x;
  SummedGradients at;
  Scattered<double> sums;

  // Adds each lane's `term` to the entry of neighbour first + lane. Without atomics one lane does
  // all, as the terms pass by it in the order of a Gray code.
  STRUCTOPS_DEVICE void scatter(const Neighborhood& own, int first, double term, double* table,
                                int64_t stride) const {
    for (int k = 0; k < (sums.atomic ? 1 : kWarp); ++k) {
      if (k) term = from_lane(term, k & 1 ? 0 : k & 2 ? 1 : k & 4 ? 2 : k & 8 ? 3 : 4);
      const int64_t site = own.site(first + (own.lane ^ k ^ k >> 1));
      if (site >= 0 && (sums.atomic || own.lane == 0)) sums.add(table + site * stride, term);
    }
  }

  template <class Term>
  STRUCTOPS_DEVICE void scatter(const Neighborhood& own, double* table, int64_t stride,
                                Term term) const {
    for (int first = 0; first < own.m; first += kWarp) {
      scatter(own, first, first + own.lane < own.m ? term(first + own.lane) : 0, table, stride);
    }
  }

  STRUCTOPS_DEVICE void add(const Neighborhood& own, double* total, double term) const {
    if (own.lane == 0) sums.add(total, term);
  }

  STRUCTOPS_DEVICE void operator()(const Neighborhood& own, double* copy) const {
    const double left = own.condition(), scale = *job.outputscale;
    const double h = d_variance ? d_variance[own.point] : 0;
    const double* const g = d_mean ? d_mean + own.point * job.columns : nullptr;
    double *const b = own.weights, *const v = own.adjoint;
    for (int i = own.lane; i < own.m; i += kWarp) {
      v[i] = 0;
      for (int64_t c = 0; g && c < job.columns; ++c) v[i] += g[c] * own.value(i, c);
    }
    if (own.lane == 0) b[own.m] = -1, v[own.m] = scale * h;
    __syncthreads();
    own.solve(v, false);
    for (int i = own.lane; i < own.m; i += kWarp) v[i] -= scale * h * b[i];
    own.solve(b, true);
    own.solve(v, true);  // they are now -u and v

    for (int64_t c = 0; at.values >= 0 && g && c < job.columns; ++c) {
      scatter(own, copy + at.values + c, job.columns, [&](int i) { return g[c] * b[i]; });
    }
    const auto d_noise = [&](int i) {
      return own.share(i) < kLeastNoise ? 0 : -b[i] * v[i] / scale;
    };
    if (at.noise >= 0 && job.noise_stride) scatter(own, copy + at.noise, 1, d_noise);
    if (at.noise >= 0 && !job.noise_stride) add(own, copy + at.noise, own.sum(d_noise));
    if (at.outputscale >= 0) {
      const double by_noise = own.sum([&](int i) { return d_noise(i) * own.share(i); });
      add(own, copy + at.outputscale, h * left - by_noise);
    }
    if (d_x || at.points >= 0 || at.lengthscale >= 0) move_points(own, copy);
    __syncthreads();
  }

  // Each pair pulls its two points along the line between them. The factor is no longer needed.
  STRUCTOPS_DEVICE void move_points(const Neighborhood& own, double* copy) const {
    const double *const b = own.weights, *const v = own.adjoint;
    own.fill([&](int i, int j, Correlation c) { return c.slope * (b[i] * v[j] + v[i] * b[j]); });
    for (int64_t a = 0; a < job.dims; ++a) {
      const double reciprocal = 1 / job.lengthscale[a];
      const auto t = [&](int i) {
        return (own.place(own.site(i), a) - own.place(-1, a)) * reciprocal;
      };
      double total = 0, moment = 0;
      for (int first = 0; first < own.m; first += kWarp) {
        const int i = first + own.lane;
        double force = 0;
        if (own.site(i) >= 0) {
          const double here = t(i);
          for (int j = 0; j <= own.m; ++j) {
            if (j != i) force += (j < i ? own.row(i)[j] : own.row(j)[i]) * (here - t(j));
          }
          force *= reciprocal, total += force, moment += force * here;
        }
        if (at.points >= 0) scatter(own, first, force, copy + at.points + a, job.dims);
      }
      total = warp_sum(total), moment = warp_sum(moment);
      if (d_x && own.lane == 0) d_x[own.point * job.dims + a] = -total;
      if (at.lengthscale >= 0) add(own, copy + at.lengthscale + a, -moment);
    }
  }
};

__global__ void __launch_bounds__(kWarp, 16) backward_kernel(Backward backward, int64_t blocks) {
  for (int64_t walker = blockIdx.x; walker < blocks; walker += gridDim.x) {
    for (int64_t point = walker; point < backward.job.count; point += blocks) {
      backward(Neighborhood{backward.job, point}, backward.sums.copy_for(walker));
    }
  }
}

}  // namespace

void Conditionals::forward(double* mean, double* variance, Executor on) const {
  launch(on, forward_kernel, count, Neighborhood::block(size), Forward{*this, mean, variance});
}

void Conditionals::backward(const double* d_mean, const double* d_variance, double* d_x,
                            double* sums, const SummedGradients& at, Executor on) const {
  sum_scattered(on, sums, at.length, count, count, [&](Scattered<double> copies) {
    launch(on, backward_kernel, copies.walkers, Neighborhood::block(size),
           Backward{*this, d_mean, d_variance, d_x, at, copies});
  });
}

}  // namespace structops::vecchia
