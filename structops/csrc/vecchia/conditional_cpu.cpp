// Conditionals on a CPU, with one in each lane of a vector. A thread builds a few covariances in
// its own cache, factors them there, and keeps only what they give.
// Derived in nbs/vecchia/10_conditional.ipynb, and explained in nbs/vecchia/30_kernels.ipynb.
#include <algorithm>

#include "common/cpu/scratch.h"
#include "vecchia/correlation.h"

namespace structops::vecchia {
namespace {

using V = Number;
constexpr int kWidth = kLanes<double>;

// The neighbours of kWidth points, and their factor. Row n is the point's own. Columns are taken
// in pairs, so an odd number of neighbours gets one more, which is absent.
class Group {
 public:
  Group(const Conditionals& job, bool keeps_slopes)
      : job_(job),
        n_(job.size + job.size % 2),
        entries_(row_start(n_ + 1)),
        memory_(sizeof(V) * ((1 + keeps_slopes) * entries_ + (job.dims + 6) * (n_ + 1))),
        shares_(memory_.as<V>()),
        inverse_(shares_ + n_ + 1),
        weights_(inverse_ + n_ + 1),
        adjoint_(weights_ + n_ + 1),
        column_(adjoint_ + n_ + 1),
        present_(column_ + n_ + 1),
        places_(present_ + n_ + 1),
        factor_(places_ + job.dims * (n_ + 1)),
        slopes_(keeps_slopes ? factor_ + entries_ : nullptr) {}

  void forward(int64_t first, double* mean, double* variance) {
    condition(first);
    std::copy_n(row(n_), n_, weights_);
    solve_transposed<false>();
    put(variance, 1, *job_.outputscale * unexplained());
    for (int64_t c = 0; c < job_.columns; ++c) {
      gather(column_, job_.values + c, job_.columns);
      put(mean + c, job_.columns, dot(weights_, column_, n_));
    }
  }

  void backward(int64_t first, const double* d_mean, const double* d_variance, double* d_x,
                double* sums, const SummedGradients& at) {
    condition(first);
    const double scale = *job_.outputscale;
    const V h = d_variance ? get(d_variance, 1) : V{};
    std::fill_n(adjoint_, n_, V{});
    for (int64_t c = 0; d_mean && c < job_.columns; ++c) {
      const V g = get(d_mean + c, job_.columns);
      gather(column_, job_.values + c, job_.columns);
      for (int i = 0; i < n_; ++i) adjoint_[i] += g * column_[i];
    }
    for (int i = 0; i < n_; ++i) {
      adjoint_[i] = (adjoint_[i] - dot(row(i), adjoint_, i)) * inverse_[i];
    }
    for (int i = 0; i < n_; ++i) weights_[i] = row(n_)[i], adjoint_[i] -= scale * h * weights_[i];
    solve_transposed<true>();
    weights_[n_] = V{} - 1, adjoint_[n_] = scale * h;  // they are now -u and v

    for (int64_t c = 0; at.values >= 0 && d_mean && c < job_.columns; ++c) {
      const V g = get(d_mean + c, job_.columns);
      for (int i = 0; i < n_; ++i) column_[i] = g * weights_[i];
      scatter(sums + at.values + c, job_.columns);
    }
    V d_scale = h * unexplained();
    for (int i = 0; i < n_; ++i) {
      column_[i] = shares_[i] < kLeastNoise ? V{} : weights_[i] * adjoint_[i] * (-1 / scale);
      d_scale -= column_[i] * shares_[i];
    }
    if (at.noise >= 0) scatter(sums + at.noise, job_.noise_stride);
    if (at.outputscale >= 0) sums[at.outputscale] += total(d_scale);
    if (slopes_) move_points(d_x, sums, at);
  }

 private:
  V* row(int i) const { return factor_ + row_start(i); }
  V* axis(int64_t a) const { return places_ + a * (n_ + 1); }
  V unexplained() const { return 1 - dot(row(n_), row(n_), n_); }

  static V dot(const V* a, const V* b, int count) {
    V even = {}, odd = {};
    for (int k = 1; k < count; k += 2) even += a[k - 1] * b[k - 1], odd += a[k] * b[k];
    return count % 2 ? even + odd + a[count - 1] * b[count - 1] : even + odd;
  }

  // One number for each of the points. Lanes past the end hold zeros, and have no neighbours.
  V get(const double* from, int64_t stride) const {
    V result = {};
    for (int lane = 0; lane < lanes_; ++lane) result[lane] = from[(first_ + lane) * stride];
    return result;
  }

  void put(double* to, int64_t stride, V value) const {
    for (int lane = 0; lane < lanes_; ++lane) to[(first_ + lane) * stride] = value[lane];
  }

  double total(V value) const {
    for (int lane = lanes_; lane < kWidth; ++lane) value[lane] = 0;
    return lane_sum(value);
  }

  // Calls body(i, lane, its row of the table) for each neighbour that is present.
  template <class Body>
  STRUCTOPS_INLINE void each_neighbor(Body body) const {
    const int size = job_.size;
    for (int lane = 0; lane < lanes_; ++lane) {
      const int64_t* const own = job_.neighbors + (first_ + lane) * size;
      for (int i = 0; i < size; ++i) {
        if (own[i] >= 0) body(i, lane, own[i]);
      }
    }
  }

  void gather(V* to, const double* table, int64_t stride) const {
    if (!complete_) std::fill_n(to, n_, V{});
    each_neighbor([=](int i, int lane, int64_t site) { to[i][lane] = table[site * stride]; });
  }

  // Adds column_ to the neighbours' entries, or all to one.
  void scatter(double* table, int64_t stride) const {
    if (stride) {
      each_neighbor([=](int i, int lane, int64_t j) { table[j * stride] += column_[i][lane]; });
    } else {
      *table += total(column_sum());
    }
  }

  V column_sum() const {
    V sum = {};
    for (int i = 0; i < n_; ++i) sum += present_[i] == 0 ? V{} : column_[i];
    return sum;
  }

  void condition(int64_t first) {
    first_ = first, lanes_ = std::min<int64_t>(kWidth, job_.count - first);
    const int64_t* const rows = job_.neighbors + first * job_.size;
    complete_ = lanes_ == kWidth && n_ == job_.size &&
                std::all_of(rows, rows + lanes_ * job_.size, [](int64_t j) { return j >= 0; });
    std::fill_n(present_, n_, V{} + double(complete_));
    present_[n_] = V{} + 1;
    if (!complete_) each_neighbor([this](int i, int lane, int64_t) { present_[i][lane] = 1; });
    for (int64_t a = 0; a < job_.dims; ++a) {
      V* const t = axis(a);
      const V origin = get(job_.x + a, job_.dims);
      const double reciprocal = 1 / job_.lengthscale[a];
      gather(t, job_.points + a, job_.dims);
      for (int i = 0; i < n_; ++i) t[i] = present_[i] == 0 ? V{} : (t[i] - origin) * reciprocal;
      t[n_] = V{};
    }
    if (job_.noise_stride) gather(shares_, job_.noise, 1);
    const double reciprocal = 1 / *job_.outputscale;
    for (int i = 0; i < n_; ++i) {
      const V noise = job_.noise_stride ? shares_[i] : V{} + *job_.noise;
      shares_[i] = present_[i] == 0 ? V{} : noise * reciprocal;
    }
    build();
    factorise();
  }

  template <int Kernel>
  void correlate() {
    V *const entry = factor_, *const slope = slopes_;
    const int end = entries_;
    if (slope) {
      for (int e = 0; e < end; ++e) {
        const Correlation found = correlation(Kernel, entry[e]);
        entry[e] = found.value, slope[e] = found.slope;
      }
    } else {
#pragma GCC unroll 2
      for (int e = 0; e < end; ++e) entry[e] = correlation(Kernel, entry[e]).value;
    }
  }

  void build() {
    for (int64_t a = 0; a < job_.dims; ++a) {
      const V* const t = axis(a);
      for (int i = 0; i <= n_; ++i) {
        V *const squares = row(i), own = t[i];
        for (int j = 0; j <= i; ++j) {
          squares[j] = (own - t[j]) * (own - t[j]) + (a ? squares[j] : V{});
        }
      }
    }
    switch (job_.kernel) {
      case kMatern12:
        correlate<kMatern12>();
        break;
      case kMatern32:
        correlate<kMatern32>();
        break;
      case kMatern52:
        correlate<kMatern52>();
        break;
      default:
        correlate<kRbf>();
    }
    for (int i = 1; !complete_ && i <= n_; ++i) {
      for (int j = 0; j < i; ++j) row(i)[j] *= present_[i] * present_[j];
    }
    for (int i = 0; i < n_; ++i) row(i)[i] += nugget(shares_[i]);
  }

  // Takes the earlier columns out of columns j and j + 1 of `Rows` rows, and finishes those.
  template <int Rows>
  STRUCTOPS_INLINE void eliminate(int top, int j) {
    const V *const first = row(j), *const second = row(j + 1);
    V *rows[Rows], left[Rows], right[Rows];
    STRUCTOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rows[r] = row(top + r), left[r] = rows[r][j], right[r] = rows[r][j + 1];
    }
    for (int k = 0; k < j; ++k) {
      const V a = first[k], b = second[k];
      STRUCTOPS_UNROLL
      for (int r = 0; r < Rows; ++r) left[r] -= rows[r][k] * a, right[r] -= rows[r][k] * b;
    }
    STRUCTOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rows[r][j] = left[r] *= inverse_[j];
      rows[r][j + 1] = (right[r] - left[r] * second[j]) * inverse_[j + 1];
    }
  }

  // Cholesky, in place. The diagonal's reciprocals go to inverse_.
  void factorise() {
    for (int j = 0; j < n_; j += 2) {
      V *const first = row(j), *const second = row(j + 1);
      V a = first[j], b = second[j], c = second[j + 1];
      for (int k = 0; k < j; ++k) {
        a -= first[k] * first[k], b -= first[k] * second[k], c -= second[k] * second[k];
      }
      inverse_[j] = 1 / root(a);
      second[j] = b *= inverse_[j];
      inverse_[j + 1] = 1 / root(c - b * b);
      int top = j + 2;
      for (; top + 4 <= n_; top += 4) eliminate<4>(top, j);
      top < n_ ? eliminate<3>(top, j) : eliminate<1>(top, j);
    }
  }

  // Solves with the factor's transpose for weights_, and if `Both` for adjoint_ too.
  template <bool Both>
  void solve_transposed() {
    V *const b = weights_, *const v = adjoint_;
    for (int i = n_ - 1; i >= 0; --i) {
      const V* const entries = row(i);
      const V own_b = b[i] *= inverse_[i], own_v = Both ? v[i] *= inverse_[i] : V{};
      for (int k = 0; k < i; ++k) {
        const V entry = entries[k];
        b[k] -= entry * own_b;
        if (Both) v[k] -= entry * own_v;
      }
    }
  }

  // Each pair pulls its two points along the line between them.
  void move_points(double* d_x, double* sums, const SummedGradients& at) {
    for (int i = 1; i <= n_; ++i) {
      V *const pulls = slopes_ + row_start(i), b = weights_[i], v = adjoint_[i];
      for (int j = 0; j < i; ++j) pulls[j] *= b * adjoint_[j] + v * weights_[j];
    }
    for (int64_t a = 0; a < job_.dims; ++a) {
      const V* const t = axis(a);
      V* const forces = column_;
      for (int i = 0; i <= n_; ++i) {
        const V *const pulls = slopes_ + row_start(i), own = t[i];
        V sum = {};
        for (int j = 0; j < i; ++j) {
          const V force = pulls[j] * (own - t[j]);
          sum += force, forces[j] -= force;
        }
        forces[i] = sum;
      }
      const double reciprocal = 1 / job_.lengthscale[a];
      for (int i = 0; i < n_; ++i) forces[i] *= reciprocal;
      if (d_x) put(d_x + a, job_.dims, -column_sum());
      if (at.points >= 0) scatter(sums + at.points + a, job_.dims);
      if (at.lengthscale >= 0) sums[at.lengthscale + a] -= total(dot(forces, t, n_));
    }
  }

  const Conditionals job_;
  const int n_, entries_;
  const Scratch memory_;
  V *const shares_, *const inverse_, *const weights_, *const adjoint_, *const column_;
  V *const present_, *const places_, *const factor_, *const slopes_;
  int64_t first_ = 0;
  int lanes_ = 0;
  bool complete_ = false;
};

int64_t groups_of(const Conditionals& job) { return (job.count + kWidth - 1) / kWidth; }

Threads workers_for(const Conditionals& job, Threads on) {
  return on.for_work(double(groups_of(job)) * job.size * job.size * (15 + job.size / 6));
}

}  // namespace

void Conditionals::forward(double* mean, double* variance, Executor on) const {
  workers_for(*this, on).split(groups_of(*this), [&](int64_t, int64_t begin, int64_t end) {
    Group group(*this, false);
    for (int64_t g = begin; g < end; ++g) group.forward(g * kWidth, mean, variance);
  });
}

// Each thread sums into a copy of its own. There are no more copies than their zeroing is worth.
void Conditionals::backward(const double* d_mean, const double* d_variance, double* d_x,
                            double* sums, const SummedGradients& at, Executor on) const {
  Threads workers = workers_for(*this, on);
  workers.count = std::min<int64_t>(workers.count, 2 + 4 * count * size / (at.length + 1));
  const int64_t stride = at.length + 16;  // so that no two share a cache line
  const Scratch memory(sizeof(double) * stride * workers.count);
  double* const copies = memory.as<double>();
  workers.split(groups_of(*this), [&](int64_t worker, int64_t begin, int64_t end) {
    double* const own = copies + worker * stride;
    std::fill_n(own, at.length, 0.0);
    Group group(*this, d_x || at.points >= 0 || at.lengthscale >= 0);
    for (int64_t g = begin; g < end; ++g) {
      group.backward(g * kWidth, d_mean, d_variance, d_x, own, at);
    }
  });
  std::copy_n(copies, at.length, sums);
  for (int w = 1; w < workers.count; ++w) add_arrays(sums, copies + w * stride, at.length);
}

}  // namespace structops::vecchia
