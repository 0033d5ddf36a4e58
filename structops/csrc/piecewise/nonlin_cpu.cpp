// The learned activation on the CPU: cutting the data into runs, and sharing them among threads.
//
// The data is a matrix of `outer` rows. A strip is a range of channels, and so of columns, whose
// tables stay in cache. A job takes a share of one strip, with histograms of its own in float64.
// Those of a channel are added in a fixed order, so a thread count always gives the same bits.
//
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#include <vector>

#include "common/cpu/scratch.h"
#include "piecewise/kernels.h"
#include "piecewise/staging.h"
#include "piecewise/tiles.h"

namespace structops::piecewise {
namespace {

template <class T>
class Strips {
  static constexpr int64_t kShortestPlain = 32, kFewestChannels = 64, kTableBytes = 384 << 10;
  // With fewer lanes, or more pieces, choosing among vectors costs more than lookups in memory.
  static constexpr bool kTiles = kLanes<T> == 16 && kPermutes;

 public:
  Strips(const Problem& problem, bool with_bins, Threads available)
      : p_(problem),
        tiled_(kTiles && p_.inner == 1 && p_.channels >= kLanes<T> &&
               p_.outer >= 2 * kShortestPlain && p_.pieces <= Lanes::kMost),
        mixed_(!tiled_ && p_.inner < kShortestPlain && p_.channels > 1),
        copies_(sums_collide() ? Histograms::kCopies : 1),
        threads_(available.for_work(p_.elements() * (with_bins ? 2.0 : 0.5))) {
    const int64_t bytes =
        p_.pieces * (sizeof(Line<T>) + (with_bins || tiled_) * copies_ * sizeof(Bin<double>));
    // Tables need only stay in L2. Strips narrow enough for L1 lose more, by jumping through
    // memory.
    const int64_t most = std::max(mixed_ || tiled_ ? kFewestChannels : 1, kTableBytes / bytes);
    strips_ = ceil_div(p_.channels, most);
    width_ = ceil_div(p_.channels, strips_);
    // Whole cache lines, or whole shares of what tiles prefetch.
    const int64_t unit = tiled_ ? Tile::kRows * Tile::kW : mixed_ ? 16 : 1;
    width_ = std::min(p_.channels, ceil_div(width_, unit) * unit);
    strips_ = ceil_div(p_.channels, width_);
    shares_ = strips_ >= 8 * threads_.count ? 1 : threads_.count;
  }

  void forward(const void* input, void* output) const {
    threads_.run(shares_ * strips_, [&](int64_t job) {
      if (kTiles && tiled_) {
        return for_each_tile(job, nullptr, [&](const Tile& tile, const Lanes& lanes, int64_t) {
          lanes.forward(tile, input, output);
        });
      }
      for_each_run(job, [&](const Stretch<T>& part, const Run<T>& run) {
        typename Stretch<T>::Buffer buffer;
        const T* const x = part.read(input, buffer);
        part.write(output, [&](T* y) { run.forward(x, y); });
      });
    });
  }

  void backward(const void* input, const void* grad, void* d_input, void* d_params) const {
    const int64_t all_bins = p_.channels * p_.pieces;
    std::vector<Bin<double>> totals(d_params ? shares_ * all_bins : 0);
    std::vector<Ramps> ramps(d_params && takes_ramps() ? shares_ * p_.channels : 0);
    threads_.run(shares_ * strips_, [&](int64_t job) {
      const int64_t bins = channels_of(job) * p_.pieces, stride = bins + Histograms::kMargin;
      std::vector<Bin<double>> copies(d_params ? copies_ * stride : 0);
      Ramps* const own =
          ramps.empty() ? nullptr : &ramps[job / strips_ * p_.channels + first_channel(job)];
      const Histograms histograms{d_params ? copies.data() : nullptr, copies_ > 1 ? stride : 0,
                                  own};
      if (kTiles && tiled_) {
        for_each_tile(job, own, [&](const Tile& tile, Lanes& lanes, int64_t left) {
          lanes.backward(tile, input, grad, d_input, own ? &copies[left * p_.pieces] : nullptr);
        });
      } else {
        for_each_run(job, [&](const Stretch<T>& part, const Run<T>& run) {
          typename Stretch<T>::Buffer buffers[2];
          const T *const x = part.read(input, buffers[0]), *const g = part.read(grad, buffers[1]);
          part.write(d_input, [&](T* d_x) { run.backward(x, g, d_x, histograms); });
        });
      }
      for (int64_t copy = 0; d_params && copy < copies_; ++copy) {
        add(&totals[job / strips_ * all_bins + first_channel(job) * p_.pieces],
            &copies[copy * stride], bins);
      }
    });
    if (!d_params) return;
    threads_.for_work(4.0 * totals.size()).split(p_.channels, [&](int64_t, int64_t c, int64_t end) {
      for (; c < end; ++c) {
        Bin<double>* const bins = &totals[c * p_.pieces];
        for (int64_t share = 1; share < shares_; ++share)
          add(bins, bins + share * all_bins, p_.pieces);
        double d_log_spacing = 0;
        for (size_t i = c; i < ramps.size(); i += p_.channels) {
          ramps[i].move_to(bins, p_.pieces / 2), d_log_spacing += ramps[i].d_log_spacing;
        }
        channel(c).write_gradient(bins, static_cast<T*>(d_params) + c * (p_.pieces + 1),
                                  d_log_spacing);
      }
    });
  }

 private:
  // Whether neighbours in a run may add to one bin in memory.
  bool sums_collide() const {
    if (mixed_) return p_.inner > 1 || p_.channels < Histograms::kCopies;
    return !takes_ramps();
  }

  bool takes_ramps() const { return !mixed_ && Run<T>::takes_ramps(p_.pieces); }

  static void add(Bin<double>* sums, const Bin<double>* terms, int64_t count) {
    using Pair = Vec<double, 2>;
    for (int64_t i = 0; i < count; ++i)
      store(sums + i, load<Pair>(sums + i) + load<Pair>(terms + i));
  }

  Channel<T> channel(int64_t c) const {
    return {static_cast<const T*>(p_.params) + c * (p_.pieces + 1), p_.pieces};
  }

  int64_t first_channel(int64_t job) const { return job % strips_ * width_; }

  int64_t channels_of(int64_t job) const {
    return std::min(width_, p_.channels - first_channel(job));
  }

  // Calls body(stretch, run) along a job's share of its strip.
  template <class Body>
  void for_each_run(int64_t job, Body body) const {
    const int64_t channels = channels_of(job);
    // Short rows of a single strip are joined, as if they had that many times the channels.
    const int64_t joined = mixed_ && strips_ == 1 ? kLongestRun / (channels * p_.inner) : 1;
    const int64_t columns = channels * p_.inner * std::max<int64_t>(joined, 1);
    const int64_t described = mixed_ ? columns + kLanes<T> : channels;
    const int64_t table = channels * p_.pieces + 2 * kTableMargin;

    const Scratch scratch(table * sizeof(Line<T>) + described * (sizeof(T) + sizeof(int32_t)));
    Line<T>* const lines = scratch.as<Line<T>>() + kTableMargin;
    T* const spacings = reinterpret_cast<T*>(scratch.as<Line<T>>() + table);
    int32_t* const offsets = reinterpret_cast<int32_t*>(spacings + described);
    const int64_t each = mixed_ ? p_.inner : 1;
    for (int64_t c = 0; c < channels; ++c) {
      const Channel<T> function = channel(first_channel(job) + c);
      function.write_lines(lines + c * p_.pieces);
      std::fill_n(spacings + c * each, each, function.spacing());
      std::fill_n(offsets + c * each, each, c * p_.pieces + p_.pieces / 2);
    }
    for (int64_t i = channels * each; i < described; ++i) {
      spacings[i] = spacings[i - channels * each];
      offsets[i] = offsets[i - channels * each];
    }
    const auto run_at = [&](int64_t at, int count) {
      return Run<T>({lines, spacings + at, offsets + at, p_.pieces, mixed_}, count);
    };
    for_each_stretch(job, columns, run_at, body);
  }

  // Calls body(tile, lanes, first channel in the strip), and leaves the lanes' sums in any `ramps`.
  // A tile is so little work that a call for each would add a quarter to the forward.
  template <class Body>
  __attribute__((flatten)) void for_each_tile(int64_t job, Ramps* ramps, Body body) const {
    const int64_t channels = channels_of(job), first = first_channel(job);
    const auto columns = [&](int64_t left) {
      return int(std::min<int64_t>(Tile::kW, channels - left));
    };
    std::vector<Lanes> lanes;
    lanes.reserve(ceil_div(channels, Tile::kW));
    for (int64_t left = 0; left < channels; left += Tile::kW) {
      const float* const params = static_cast<const float*>(p_.params);
      lanes.emplace_back(params + (first + left) * (p_.pieces + 1), columns(left), p_.pieces);
    }
    const int64_t end = share_start(p_.outer, shares_, job / strips_ + 1);
    for (int64_t top = share_start(p_.outer, shares_, job / strips_); top < end;
         top += Tile::kRows) {
      const int rows = std::min<int64_t>(Tile::kRows, end - top);
      for (int64_t left = 0; left < channels; left += Tile::kW) {
        const auto offset = [&](int64_t row, int64_t column) {
          return (top + row) * p_.channels + first + column;
        };
        const int64_t done = left * Tile::kRows,
                      ahead = offset(Tile::kRows + done / channels, done % channels);
        const Tile tile{p_.dtype, offset(0, left), p_.channels, ahead, rows, columns(left)};
        body(tile, lanes[left / Tile::kW], left);
      }
    }
    for (size_t i = 0; ramps && i < lanes.size(); ++i) lanes[i].move_to(ramps + i * Tile::kW);
  }

  template <class RunAt, class Body>
  void for_each_stretch(int64_t job, int64_t columns, RunAt run_at, Body body) const {
    const int64_t size = p_.outer * channels_of(job) * p_.inner;
    const int64_t row_stride = strips_ == 1 ? columns : p_.channels * p_.inner;
    const int64_t begin = share_start(size, shares_, job / strips_);
    int64_t left = share_start(size, shares_, job / strips_ + 1) - begin;
    int64_t row = first_channel(job) * p_.inner + begin / columns * row_stride;
    // Within a row, a run ends with its segment: a channel if it is plain, else the whole row.
    const int64_t length = mixed_ ? columns : p_.inner, segments = columns / length;
    int64_t segment = begin % columns / length, within = begin % length;
    while (left > 0) {
      const int count = std::min<int64_t>({kLongestRun, length - within, left});
      const int64_t at = mixed_ ? within : segment, offset = row + segment * length + within;
      body(Stretch<T>(p_.dtype, offset, count), run_at(at, count));
      left -= count;
      if ((within += count) < length) continue;
      within = 0;
      if (++segment == segments) segment = 0, row += row_stride;
    }
  }

  const Problem& p_;
  bool tiled_, mixed_;
  int64_t copies_, strips_, width_, shares_;
  Threads threads_;
};

}  // namespace

void forward(const Problem& problem, const void* input, void* output, Threads threads) {
  if (problem.dtype == Dtype::kFloat64) {
    Strips<double>(problem, false, threads).forward(input, output);
  } else {
    Strips<float>(problem, false, threads).forward(input, output);
  }
}

void backward(const Problem& problem, const void* input, const void* grad, void* d_input,
              void* d_params, Threads threads) {
  if (problem.dtype == Dtype::kFloat64) {
    Strips<double>(problem, d_params, threads).backward(input, grad, d_input, d_params);
  } else {
    Strips<float>(problem, d_params, threads).backward(input, grad, d_input, d_params);
  }
}

}  // namespace structops::piecewise
