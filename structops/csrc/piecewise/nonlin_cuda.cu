// The learned activation on a GPU. A thread keeps to one channel, whose table is in shared memory.
//
// If channels are long, a block takes one, and its threads neighbouring elements. If they are
// short, as with channels last, a block takes 32 columns: its lanes are neighbours in a row, and
// its warps take different rows. Either way a warp's accesses are contiguous.
//
// Each thread has a histogram of its own in shared memory, (piece, thread), so adding to it needs
// no atomics and meets no bank conflict. If a block cannot hold all the pieces, several go through
// the same data, each for a window of them.
//
// Derived in nbs/piecewise/10_nonlin.ipynb, and explained in nbs/piecewise/30_kernel.ipynb.
#include <numeric>

#include "common/cuda/half_precision.cuh"
#include "common/cuda/reduce.cuh"
#include "piecewise/kernels.h"
#include "piecewise/pieces.h"

namespace structops::piecewise {
namespace {

constexpr int kMostThreads = 256, kAtOnce = 8;

// What each channel's thread prepares before the data is read, and finishes after.
template <class T>
struct Channels {
  const T* params;
  Line<T>* lines;
  T* spacings;
  Bin<double>* bins;  // null if the parameters' gradient is not wanted
  T* d_params;
  int64_t count;
  int pieces;
};

template <class T, bool kFinish>
__global__ void each_channel(Channels<T> all, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t c = block * blockDim.x + threadIdx.x;
    if (c >= all.count) continue;
    const Channel<T> channel(all.params + c * (all.pieces + 1), all.pieces);
    if constexpr (kFinish) {
      channel.write_gradient(all.bins + c * all.pieces, all.d_params + c * (all.pieces + 1));
    } else {
      channel.write_lines(all.lines + c * all.pieces);
      all.spacings[c] = channel.spacing();
    }
  }
}

template <class T>
struct Job {
  Channels<T> channels;
  const void *input, *grad;  // no `grad` in a forward
  void* result;              // the output, or the input's gradient, if that is wanted
  Sums<double> sums;
  Dtype dtype;
  bool by_columns;
  int window;  // the pieces that a block holds
  int64_t elements, inner, columns, strips, windows, shares;
};

// A thread's elements. Each is `step` on from the last, and `jump` more when it leaves a channel's
// stretch of a row.
struct Walk {
  int64_t offset, step, jump, within, advance, inner;

  STRUCTOPS_DEVICE int64_t next() {
    const int64_t current = offset;
    offset += step;
    within += advance;
    if (within >= inner) within -= inner, offset += jump;
    return current;
  }
};

template <class T, bool kBackward>
class Worker {
 public:
  STRUCTOPS_DEVICE Worker(const Job<T>& job, int64_t block)
      : job_(job),
        lane_(threadIdx.x % kWarp),
        warp_(threadIdx.x / kWarp),
        warps_(blockDim.x / kWarp),
        tables_(job.by_columns ? kWarp : 1),
        first_(block % job.windows * job.window),
        held_(job.channels.pieces - first_ < job.window ? job.channels.pieces - first_
                                                        : job.window),
        share_(block / job.windows / job.strips),
        column_(block / job.windows % job.strips * (job.by_columns ? kWarp : job.inner) +
                (job.by_columns ? lane_ : 0)),
        channel_(column_ / job.inner % job.channels.count),
        lines_(reinterpret_cast<Line<T>*>(shared_memory) + (job.by_columns ? lane_ : 0)),
        bins_(reinterpret_cast<Bin<T>*>(shared_memory) + job.window * tables_) {}

  STRUCTOPS_DEVICE void fill_shared_memory() const {
    const Line<T>* const lines = job_.channels.lines + channel_ * job_.channels.pieces + first_;
    for (int k = threadIdx.x / tables_; k < held_; k += blockDim.x / tables_) {
      lines_[k * tables_] = lines[k];
    }
    for (int k = 0; counts() && k < held_; ++k) bins_[k * blockDim.x + threadIdx.x] = {0, 0};
  }

  template <class S>
  STRUCTOPS_DEVICE void take_elements() const {
    const T spacing = job_.channels.spacings[channel_];
    for (Walk walk = start(); walk.offset < job_.elements;) {
      int64_t offsets[kAtOnce];
      S x[kAtOnce] = {}, g[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        offsets[i] = walk.next();
        if (offsets[i] >= job_.elements) continue;
        x[i] = static_cast<const S*>(job_.input)[offsets[i]];
        if (kBackward) g[i] = static_cast<const S*>(job_.grad)[offsets[i]];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (offsets[i] < job_.elements) take<S>(offsets[i], T(x[i]), T(g[i]), spacing);
      }
    }
  }

  // A warp adds up a piece's bins: over the warps, and over the lanes too if they share a channel.
  STRUCTOPS_DEVICE void send_histograms() const {
    const int64_t row = job_.channels.count * job_.inner;
    const int64_t repeats = job_.by_columns ? job_.columns / job_.channels.count : 1;
    const int64_t copy = share_ * repeats + column_ / row * job_.inner + column_ % job_.inner;
    for (int k = warp_; k < held_; k += warps_) {
      double mass = 0, moment = 0;
      for (int warp = 0; warp < warps_; ++warp) {
        const Bin<T> bin = bins_[k * blockDim.x + warp * kWarp + lane_];
        mass += bin.mass, moment += bin.moment;
      }
      for (int bit = 0; !job_.by_columns && bit < kLaneBits; ++bit) {
        mass += from_lane(mass, bit), moment += from_lane(moment, bit);
      }
      if (job_.by_columns ? column_ < job_.columns : lane_ == 0) {
        job_.sums.add(copy, channel_, 2 * (first_ + k), mass);
        job_.sums.add(copy, channel_, 2 * (first_ + k) + 1, moment);
      }
    }
  }

  STRUCTOPS_DEVICE bool counts() const { return kBackward && job_.sums.data; }

 private:
  STRUCTOPS_DEVICE Walk start() const {
    const int64_t columns = job_.columns, inner = job_.inner;
    if (job_.by_columns) {
      const int64_t first = (share_ * warps_ + warp_) * columns + column_;
      return {
          column_ < columns ? first : job_.elements, job_.shares * warps_ * columns, 0, 0, 0, 1};
    }
    const int64_t first = share_ * blockDim.x + threadIdx.x, step = job_.shares * blockDim.x;
    return {first / inner * columns + column_ + first % inner,
            step / inner * columns + step % inner,
            columns - inner,
            first % inner,
            step % inner,
            inner};
  }

  // The quotient is clamped before it becomes an integer. NaN fails the first test, and so takes
  // the last piece.
  template <class S>
  STRUCTOPS_DEVICE void take(int64_t offset, T x, T g, T spacing) const {
    const int half = job_.channels.pieces / 2;
    T t = x / spacing;
    t = t < T(half - 1) ? t : T(half - 1);
    const T piece = std::floor(t > T(-half) ? t : T(-half));
    const int k = static_cast<int>(piece) + half - first_;
    if (k < 0 || k >= held_) return;
    const Line<T> line = lines_[k * tables_];
    // A flat outer piece stays flat at infinity.
    const T y = line.slope == 0 && std::isinf(x) ? line.intercept : line.slope * x + line.intercept;
    if (job_.result) static_cast<S*>(job_.result)[offset] = S(kBackward ? line.slope * g : y);
    if (!counts()) return;
    Bin<T>& bin = bins_[k * blockDim.x + threadIdx.x];
    const Bin<T> old = bin;
    bin = {old.mass + g, old.moment + g * (x - spacing * (piece < 0 ? piece + 1 : piece))};
  }

  const Job<T>& job_;
  const int lane_, warp_, warps_, tables_, first_, held_;
  const int64_t share_, column_, channel_;
  Line<T>* const lines_;
  Bin<T>* const bins_;
};

template <class T, bool kBackward>
__global__ void __launch_bounds__(kMostThreads) each_element(Job<T> job, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const Worker<T, kBackward> worker(job, block);
    if (block != blockIdx.x) __syncthreads();  // the last block's memory has been read
    worker.fill_shared_memory();
    __syncthreads();
    with_storage<T>(job.dtype, [&](auto s) { worker.template take_elements<decltype(s)>(); });
    if (!worker.counts()) continue;
    __syncthreads();
    worker.send_histograms();
  }
}

// Sizes the blocks, and runs them.
template <class T, bool kBackward>
void run_elements(const Problem& p, Job<T> job, const Gpu& gpu) {
  const bool counts = job.channels.bins;
  const int64_t row = p.channels * p.inner;
  job.by_columns = p.inner < kWarp && p.channels > 1;
  // Short rows are joined until they fill whole warps.
  job.columns = job.by_columns && row < 4 * kWarp ? std::lcm<int64_t>(row, kWarp) : row;
  job.strips = job.by_columns ? ceil_div(job.columns, kWarp) : p.channels;
  const int64_t per_strip =
      job.by_columns ? ceil_div(job.elements, job.columns) * kWarp : p.outer * p.inner;

  // Setting up shared memory costs as much as one element for each piece that a thread has to fill.
  const auto piece_bytes = [&](int threads) -> int64_t {
    return ((job.by_columns ? kWarp : 1) + counts * threads) * sizeof(Line<T>);
  };
  const int64_t least_each = std::max<int64_t>(kAtOnce, counts ? 2 * p.pieces : 0);
  int threads = kMostThreads;
  while (threads > kWarp && (threads * least_each > per_strip ||
                             (counts && p.pieces * piece_bytes(threads) > 48 << 10))) {
    threads /= 2;
  }
  const int most_bytes = attribute(gpu, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  job.windows = ceil_div(p.pieces, most_bytes / piece_bytes(threads));
  job.window = ceil_div(p.pieces, job.windows);
  const Block block{threads, static_cast<int>(job.window * piece_bytes(threads))};

  const auto kernel = each_element<T, kBackward>;
  const int64_t trips = ceil_div(per_strip, threads), groups = job.strips * job.windows;
  const int64_t room = ceil_div(2 * resident_blocks(gpu, kernel, block), groups);
  job.shares = shares_for(trips, std::min(room, trips / least_each));
  const auto contribute = [&](const Sums<double>& sums) {
    job.sums = sums;
    launch(gpu, kernel, job.shares * groups, block, job);
  };
  if (!counts) return contribute({});
  const int64_t repeats = job.by_columns ? job.columns / p.channels : 1;
  fill_with_zeros(gpu, job.channels.bins, p.channels * p.pieces * sizeof(Bin<double>));
  accumulate(gpu, &job.channels.bins->mass, p.channels, 2 * p.pieces, 2 * p.pieces,
             job.shares * repeats, contribute);
}

template <class T, bool kBackward>
void run(const Problem& p, const void* input, const void* grad, void* result, void* d_params,
         const Gpu& gpu) {
  const int64_t entries = p.channels * p.pieces, bins = d_params ? entries : 0;
  const auto memory = gpu.allocate(
      gpu.device, bins * sizeof(Bin<double>) + entries * sizeof(Line<T>) + p.channels * sizeof(T));
  Bin<double>* const histograms = reinterpret_cast<Bin<double>*>(memory->data);
  Line<T>* const lines = reinterpret_cast<Line<T>*>(histograms + bins);
  Job<T> job{};
  job.channels = {static_cast<const T*>(p.params),
                  lines,
                  reinterpret_cast<T*>(lines + entries),
                  d_params ? histograms : nullptr,
                  static_cast<T*>(d_params),
                  p.channels,
                  p.pieces};
  job.input = input, job.grad = grad, job.result = result;
  job.dtype = p.dtype, job.elements = p.elements(), job.inner = p.inner;
  const int64_t blocks = ceil_div(p.channels, kWarp);
  launch(gpu, each_channel<T, false>, blocks, {kWarp, 0}, job.channels);
  run_elements<T, kBackward>(p, job, gpu);
  if (d_params) launch(gpu, each_channel<T, true>, blocks, {kWarp, 0}, job.channels);
}

}  // namespace

void forward(const Problem& problem, const void* input, void* output, Gpu gpu) {
  const auto typed = problem.dtype == Dtype::kFloat64 ? run<double, false> : run<float, false>;
  typed(problem, input, nullptr, output, nullptr, gpu);
}

void backward(const Problem& problem, const void* input, const void* grad, void* d_input,
              void* d_params, Gpu gpu) {
  const auto typed = problem.dtype == Dtype::kFloat64 ? run<double, true> : run<float, true>;
  typed(problem, input, grad, d_input, d_params, gpu);
}

}  // namespace structops::piecewise
