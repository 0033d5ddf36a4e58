// How a chain is cut into CUDA launches.
//
// The step of stride 2^b mixes positions that differ in bit b. A pass is a run of steps, and so a
// range of bits. A block works on a tile: positions that agree in all but some bits, among them the
// pass's own and the lowest ones, which keep a warp's accesses together. A slot is a position's
// number within its tile.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/31_cuda_kernel.ipynb.
#pragma once

#include <vector>

#include "butterfly/kernels.h"
#include "butterfly/strided_view.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/thread_exchange.cuh"

namespace structops::butterfly {

template <class T>
struct alignas(16) Matrix {
  T a, b, c, d;
};

// The bits of consecutive steps: up or down through a block of factors, and back through the next.
struct Walk {
  int bit, direction;

  STRUCTOPS_HOST_DEVICE void advance(int log_n) {
    const int next = bit + direction;
    if (next < 0 || next == log_n) {
      direction = -direction;
    } else {
      bit = next;
    }
  }
};

// Slots count through the positions' lowest `columns` bits, skip `gap` bits, and go on. Bits from
// log_n up count rows: short rows lie side by side in one line of a tile.
struct Tiling {
  int log_n, bits, columns, gap;

  STRUCTOPS_HOST_DEVICE int64_t spread(int slot) const {
    return (slot & ((1 << columns) - 1)) | int64_t{slot >> columns} << (columns + gap);
  }

  STRUCTOPS_HOST_DEVICE int64_t origin(int64_t tile) const {
    return (tile & ((int64_t{1} << gap) - 1)) << columns | tile >> gap << (gap + bits);
  }

  STRUCTOPS_HOST_DEVICE int64_t tiles() const {
    return int64_t{1} << (log_n > bits ? log_n - bits : 0);
  }

  STRUCTOPS_HOST_DEVICE int packing() const { return bits > log_n ? bits - log_n : 0; }

  // What `index`, an origin plus a spread slot, stands for in a group of `lines` lines.
  STRUCTOPS_DEVICE Column column(int64_t index, int64_t stack, int64_t group, int lines,
                                 int64_t rows) const {
    const int64_t row = (group * lines << packing()) + (index >> log_n);
    return Column::before(rows, lines, stack, row, index & ((int64_t{1} << log_n) - 1), packing());
  }

  // The bytes between two slots whose indices differ by `index`.
  STRUCTOPS_DEVICE int64_t distance(const StridedView& view, int64_t index) const {
    return view.offset(0, index >> log_n, index & ((int64_t{1} << log_n) - 1));
  }

  // Whether every slot of every line of a group is in `view`.
  STRUCTOPS_DEVICE bool fills(const StridedView& view, int64_t group, int lines,
                              int64_t rows) const {
    return view.length >> log_n && ((group + 1) * lines << packing()) <= rows;
  }

  int64_t groups(int64_t rows, int lines) const { return ceil_div(rows, lines << packing()); }
};

// Where the twiddles are, counted in matrices. Offsets within one step are below n, and are worked
// out for every step, so they alone are kept to 32 bits.
struct Layout {
  int64_t stack_stride, step_stride;
  uint32_t pair_mask;

  explicit Layout(const Chain& chain) {
    if (chain.log_n > 32) throw std::length_error("CUDA butterfly kernels need n <= 2^32");
    const int64_t pairs = int64_t{1} << (chain.log_n - 1);
    step_stride = chain.tied ? 0 : pairs;
    stack_stride = chain.tied ? 2 * pairs - 1 : chain.nblocks * chain.log_n * pairs;
    pair_mask = chain.tied ? 0 : pairs - 1;
  }

  // The first matrix of a stack's step.
  STRUCTOPS_HOST_DEVICE int64_t start(int64_t step, int bit) const {
    return step_stride ? step * step_stride : (int64_t{1} << bit) - 1;
  }

  // The matrix, among its step's, that serves `index`. Each bit of `index` gives at most one of it.
  STRUCTOPS_HOST_DEVICE uint32_t pair(uint32_t index, int bit) const {
    const uint32_t below = (1u << bit) - 1;
    return (index >> 1 & pair_mask & ~below) | (index & below);
  }
};

// Steps [first, first + count), which use bits [low, high).
struct Pass {
  int64_t first, count;
  Walk start, last;
  int low, high;

  // The bits of a tile that has up to `columns` low bits besides those of the steps.
  int bits_with(int columns) const { return std::min(high, high - low + columns); }

  // A tile of `least` to `most` bits, whose warps read 32 neighbours if there is room.
  Tiling tiling(int log_n, int least, int most) const {
    const int bits = std::clamp(bits_with(kLaneBits), least, most);
    return bits >= high ? Tiling{log_n, bits, 0, 0}
                        : Tiling{log_n, bits, bits - (high - low), high - bits};
  }
};

// The fewest passes of at most `most_steps` steps, on tiles of at most `most_bits` bits.
inline std::vector<Pass> plan_passes(const Chain& chain, int most_bits, int64_t most_steps) {
  constexpr int kFewestColumns = 3;  // eight floats are a sector, the least that memory delivers
  std::vector<Pass> passes;
  Walk walk = chain.increasing_stride ? Walk{0, 1} : Walk{chain.log_n - 1, -1};
  for (int64_t step = 0; step < chain.nblocks * chain.log_n; ++step, walk.advance(chain.log_n)) {
    if (step > 0) {
      Pass longer = passes.back();
      longer.last = walk;
      longer.low = std::min(longer.low, walk.bit);
      longer.high = std::max(longer.high, walk.bit + 1);
      if (++longer.count <= most_steps && longer.bits_with(kFewestColumns) <= most_bits) {
        passes.back() = longer;
        continue;
      }
    }
    passes.push_back({step, 1, walk, walk, walk.bit, walk.bit + 1});
  }
  return passes;
}

// Buffers that carry full-precision rows from pass to pass. Together they take no more than the
// rows themselves do as `dtype`, or than the L2 cache, so the batch may have to go in chunks.
class Handover {
 public:
  Handover(const Chain& chain, int64_t rows, Dtype dtype, int64_t buffers, const Gpu& gpu)
      : rows_(rows), chunk_(rows) {
    if (buffers == 0) return;
    const int64_t n = int64_t{1} << chain.log_n, step = bytes_of(chain.dtype);
    const int64_t row_bytes = chain.nstack * n * step;
    const int64_t budget = std::max<int64_t>(rows * chain.nstack * n * bytes_of(dtype),
                                             attribute(gpu, cudaDevAttrL2CacheSize));
    chunk_ = std::clamp<int64_t>(budget / (buffers * row_bytes), 1, rows);
    chunk_ = ceil_div(rows, ceil_div(rows, chunk_));
    memory_ = gpu.allocate(gpu.device, buffers * chunk_ * row_bytes);
    first_ = {memory_->data, chain.dtype, n, step, row_bytes, n * step};
  }

  StridedView operator[](int64_t buffer) const { return first_.from_row(buffer * chunk_); }

  // Calls body(first row, rows).
  template <class Body>
  void for_each_chunk(Body body) const {
    for (int64_t row = 0; row < rows_; row += chunk_) body(row, std::min(chunk_, rows_ - row));
  }

 private:
  int64_t rows_, chunk_;
  std::unique_ptr<Gpu::Memory> memory_;
  StridedView first_{};
};

// The levels of a chain, or none if `first.data` is null.
struct LevelViews {
  StridedView first;
  int64_t stride;

  static LevelViews of(const Levels& levels) {
    return {StridedView::of(levels.first), levels.stride};
  }

  LevelViews from_row(int64_t row) const { return {first.from_row(row), stride}; }
};

// Takes `rows` rows through a pass of at most nine bits, as the backward's are.
void forward_pass(const Chain& chain, const Pass& pass, int64_t rows, const StridedView& input,
                  const StridedView& output, const Gpu& gpu);

// Multiplies by the conjugate transpose of the whole chain.
void multiply_adjoint(const Chain& chain, const Rows& input, const Rows& output, const Gpu& gpu);

}  // namespace structops::butterfly
