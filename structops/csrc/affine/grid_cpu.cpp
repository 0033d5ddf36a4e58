// Affine grids on the CPU, a line at a time, in the interleaved order that they are stored in.
//
// D vectors hold kLanes points of D coordinates, so each lane keeps its row of theta for a whole
// matrix. Along a line only x changes: a vector of the grid is one multiply-add, from a table of x
// that is one line long.
//
// Derived in nbs/affine/11_grid.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include <vector>

#include "affine/kernels.h"
#include "common/cpu/scratch.h"
#include "common/cpu/vec_ops.h"

namespace structops::affine {
namespace {

template <class T>
T position(Axis axis, int64_t j) {
  return static_cast<T>(static_cast<double>(2 * j + axis.offset) / axis.divisor);
}

template <class T, int D>
class Lines {
  using V = Vec<T>;
  static constexpr int kLane = kLanes<T>, kGroup = D * kLane;

 public:
  explicit Lines(const Grids<T>& grids)
      : length(D * grids.x.size),
        count(grids.y.size * grids.z.size),
        grids_(grids),
        memory_((length + kGroup + grids.y.size) * sizeof(T)),
        x_(memory_.as<T>()),
        y_(x_ + length + kGroup) {
    for (int64_t j = 0; j < grids.x.size; ++j) std::fill_n(x_ + D * j, D, position<T>(grids.x, j));
    std::fill_n(x_ + length, +kGroup, 0);
    for (int64_t i = 0; i < grids.y.size; ++i) y_[i] = position<T>(grids.y, i);
  }

  // Writes lines [begin, end) of one grid. A short vector runs on, but not past the last of them.
  void write(const T* theta, T* grid, int64_t begin, int64_t end) const {
    V entry[D + 1][D];
    for (int k = 0; k <= D; ++k) {
      T lanes[kGroup];
      for (int p = 0; p < kGroup; ++p) lanes[p] = theta[p % D * (D + 1) + k];
      std::memcpy(entry[k], lanes, sizeof(lanes));
    }
    const T* const x = x_;
    const int64_t n = length;
    each_line(begin, end, [&](int64_t line, T y, T z) {
      T* const to = grid + line * n;
      V start[D];
#pragma GCC unroll 3
      for (int v = 0; v < D; ++v) {
        start[v] = entry[1][v] * y + (D == 2 ? entry[D][v] : entry[2][v] * z + entry[D][v]);
      }
      const int64_t room = (end - line) * n;
      int64_t p = 0;
      for (const int64_t stop = std::min(n, room - kGroup + 1); p < stop; p += kGroup) {
#pragma GCC unroll 3
        for (int v = 0; v < D; ++v) {
          store(to + p + v * kLane, entry[0][v] * load<V>(x + p + v * kLane) + start[v]);
        }
      }
      if (p >= n) return;
      V last[D];
      for (int v = 0; v < D; ++v) last[v] = entry[0][v] * load<V>(x + p + v * kLane) + start[v];
      std::memcpy(to + p, last, (n - p) * sizeof(T));
    });
  }

  // Adds those lines' part of theta's gradient to `totals`. Sums stay in T only while they are
  // short.
  void add(const T* d_grid, double* totals, int64_t begin, int64_t end) const {
    constexpr int kShort = 64;
    V sums[D + 1][D] = {};
    const auto flush = [&] {
      for (int k = 0; k <= D; ++k) {
        T lanes[kGroup];
        std::memcpy(lanes, sums[k], sizeof(lanes));
        for (int c = 0; c < D; ++c) {
          double total = 0;
          for (int p = c; p < kGroup; p += D) total += lanes[p];
          totals[c * (D + 1) + k] += total;
        }
      }
      std::memset(sums, 0, sizeof(sums));
    };
    const T* const x = x_;
    const int64_t n = length;
    int terms = 0;
    each_line(begin, end, [&](int64_t line, T y, T z) {
      const T* const from = d_grid + line * n;
      for (int64_t p = 0; p < n;) {
        V plain[D] = {}, by_x[D] = {};
        const auto take = [&](auto read) {
#pragma GCC unroll 3
          for (int v = 0; v < D; ++v) {
            const V g = read(p + v * kLane);
            plain[v] += g, by_x[v] += g * load<V>(x + p + v * kLane);
          }
        };
        const int64_t stop = std::min(n, p + kShort * kGroup);
        for (; p + kGroup <= stop; p += kGroup) take([=](int64_t q) { return load<V>(from + q); });
        if (p < stop) {
          take([=](int64_t q) {
            return q < n ? load_first(from + q, std::min<int64_t>(n - q, +kLane)) : V{};
          });
          p = n;
        }
#pragma GCC unroll 3
        for (int v = 0; v < D; ++v) {
          sums[0][v] += by_x[v], sums[1][v] += plain[v] * y, sums[D][v] += plain[v];
          if (D == 3) sums[2][v] += plain[v] * z;
        }
        if (++terms % (kShort / 4) == 0) flush();
      }
    });
    flush();
  }

  const int64_t length, count;

 private:
  template <class F>
  STRUCTOPS_INLINE void each_line(int64_t begin, int64_t end, F f) const {
    const int64_t height = grids_.y.size;
    for (int64_t line = begin, plane = begin / height; line < end; ++plane) {
      const T z = position<T>(grids_.z, plane);
      const int64_t top = plane * height, stop = std::min(end, top + height);
      for (; line < stop; ++line) f(line, y_[line - top], z);
    }
  }

  const Grids<T>& grids_;
  Scratch memory_;
  T *x_, *y_;
};

// Calls body(lines, matrix, part, begin, end) for each of `parts` parts of every grid's lines.
template <class T, class Body>
void each_part(const Grids<T>& grids, Threads threads, int64_t parts, Body body) {
  const auto run = [&](const auto& lines) {
    threads.split(grids.count * parts, [&](int, int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        body(lines, part / parts, part, share_start(lines.count, parts, part % parts),
             share_start(lines.count, parts, part % parts + 1));
      }
    });
  };
  grids.axes == 2 ? run(Lines<T, 2>(grids)) : run(Lines<T, 3>(grids));
}

// The threads that the grids are worth, and into how many parts each is cut to share it out.
template <class T>
std::pair<Threads, int64_t> plan(const Grids<T>& grids, Threads all) {
  const double lines = 1.0 * grids.y.size * grids.z.size;
  const double each = 50 + 2 * lines * (2 + ceil_div(grids.axes * grids.x.size, kLanes<T>));
  const Threads threads = all.for_work(grids.count * each);
  return {threads, grids.count < 8 * threads.count ? threads.count : 1};
}

}  // namespace

template <class T>
void Grids<T>::forward(const T* theta, T* grid, Executor on) const {
  const auto [threads, parts] = plan(*this, on);
  each_part(*this, threads, parts,
            [&](const auto& lines, int64_t matrix, int64_t, int64_t begin, int64_t end) {
              lines.write(theta + matrix * axes * (axes + 1),
                          grid + matrix * lines.count * lines.length, begin, end);
            });
}

template <class T>
void Grids<T>::backward(const T* d_grid, double scale, T* d_theta, Executor on) const {
  const auto [threads, parts] = plan(*this, on);
  const int entries = axes * (axes + 1);
  std::vector<double> totals(count * parts * entries);
  each_part(*this, threads, parts,
            [&](const auto& lines, int64_t matrix, int64_t part, int64_t begin, int64_t end) {
              lines.add(d_grid + matrix * lines.count * lines.length, &totals[part * entries],
                        begin, end);
            });
  for (int64_t matrix = 0; matrix < count; ++matrix) {
    for (int entry = 0; entry < entries; ++entry) {
      double total = 0;
      for (int64_t p = 0; p < parts; ++p) total += totals[(matrix * parts + p) * entries + entry];
      d_theta[matrix * entries + entry] = scale * total;
    }
  }
}

template struct Grids<float>;
template struct Grids<double>;

}  // namespace structops::affine
