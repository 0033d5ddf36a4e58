// A chain of factors on a GPU: the data stays in registers, and the twiddles stream past it.
//
// A block holds a tile of up to 4096 slots for 8 rows, so that each twiddle it reads is used 8
// times. Of a slot's bits, the lowest five are its lane, three (the window) are its register, and
// the rest its warp. A step on a lane bit is a shuffle, and one in the window needs no other
// thread. Any other first moves the window, through shared memory. Lanes always hold neighbouring
// slots, so data, twiddles and shared memory are read in order wherever the window is.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/31_cuda_kernel.ipynb.
#include <limits>

#include "butterfly/passes.cuh"

namespace structops::butterfly {
namespace {

constexpr int kWindowBits = 3, kHeld = 1 << kWindowBits;
constexpr int kFewestBits = kLaneBits + kWindowBits, kMostBits = 12;

// Half of a thread's 128 registers hold data. complex128 needs more of them for its twiddles.
template <class T>
constexpr int kLines = sizeof(T) == 16 ? 1 : 32 / sizeof(T);

struct Job {
  StridedView input, output;
  LevelViews levels;
  const void* twiddle;
  Layout layout;
  Tiling tiling;
  Walk start;
  int64_t first_step, steps, nstack, rows, groups;
  bool adjoint;  // steps are then counted downwards
};

// A thread's part of a tile.
template <class T>
class TileFragment {
 public:
  STRUCTOPS_DEVICE TileFragment(const Job& job, int64_t block)
      : job_(job),
        stack_(block % job.nstack),
        group_(block / job.nstack % job.groups),
        origin_(job.tiling.origin(block / job.nstack / job.groups)),
        twiddle_(static_cast<const Matrix<T>*>(job.twiddle) + stack_ * job.layout.stack_stride) {
    set_window(window_from(job.start.bit - job.tiling.gap));
  }

  STRUCTOPS_DEVICE void read(const StridedView& view) {
    for_each_slot(view, 0, [&](auto s, int e, int64_t offset, int64_t stride, int lines) {
      load_as<decltype(s)>(x_[e], view.data, offset, stride, lines);
    });
  }

  STRUCTOPS_DEVICE void write(const StridedView& view, int64_t shift) const {
    for_each_slot(view, shift, [&](auto s, int e, int64_t offset, int64_t stride, int lines) {
      store_as<decltype(s)>(x_[e], view.data, offset, stride, lines);
    });
  }

  STRUCTOPS_DEVICE void step(int64_t number, int bit) {
    const int slot_bit = bit - job_.tiling.gap;
    if (slot_bit >= window_ + kWindowBits) {
      move_window(window_from(slot_bit));
    } else if (slot_bit >= kLaneBits && slot_bit < window_) {
      move_window(window_from(slot_bit - kWindowBits + 1));
    }
    const Layout& layout = job_.layout;
    Matrices matrices{twiddle_ + layout.start(number, bit), layout.pair(index_, bit), {}};
#pragma unroll
    for (int j = 0; j < kWindowBits; ++j) matrices.strides[j] = layout.pair(units_[j], bit);
    if (slot_bit < kLaneBits) return across_lanes(matrices, slot_bit);
    if (slot_bit == window_) return across_registers<1>(matrices);
    if (slot_bit == window_ + 1) return across_registers<2>(matrices);
    across_registers<4>(matrices);
  }

 private:
  // Of three strides, the sum of those that the bits of `e` pick.
  template <class I>
  STRUCTOPS_DEVICE static I picked(const I (&strides)[kWindowBits], int e) {
    return (e & 1 ? strides[0] : 0) + (e & 2 ? strides[1] : 0) + (e & 4 ? strides[2] : 0);
  }

  // The matrices of one step for this thread's slots.
  struct Matrices {
    const Matrix<T>* step;
    uint32_t first, strides[kWindowBits];

    STRUCTOPS_DEVICE const Matrix<T>* operator[](int e) const {
      return step + (first + picked(strides, e));
    }
  };

  struct alignas(sizeof(T) == 4 ? 8 : 16) MatrixRow {
    T left, right;
  };

  STRUCTOPS_DEVICE int window_from(int bit) const {
    const int highest = job_.tiling.bits - kWindowBits;
    return bit < kLaneBits ? kLaneBits : bit > highest ? highest : bit;
  }

  STRUCTOPS_DEVICE static int slot(int e, int window) {
    const int thread = threadIdx.x, below = thread & ((1 << window) - 1);
    return below | e << window | (thread - below) << kWindowBits;
  }

  STRUCTOPS_DEVICE void set_window(int window) {
    window_ = window;
    index_ = origin_ + job_.tiling.spread(slot(0, window));
#pragma unroll
    for (int j = 0; j < kWindowBits; ++j) units_[j] = job_.tiling.spread(1 << (window + j));
  }

  // Calls body(stored type, e, offset of its first line, stride, lines in the view). Bounds would
  // cost more than the accesses, so a full tile has a version without them.
  template <class Body>
  STRUCTOPS_DEVICE void for_each_slot(const StridedView& view, int64_t shift, Body body) const {
    const Tiling& tiling = job_.tiling;
    const auto column = [&](int e) {
      return tiling.column(index_ + picked(units_, e), stack_, group_, kLines<T>, job_.rows);
    };
    const int64_t stride = view.row_stride << tiling.packing();
    const int64_t first = column(0).offset(view) + shift;
    int64_t distances[kWindowBits];
#pragma unroll
    for (int j = 0; j < kWindowBits; ++j) distances[j] = tiling.distance(view, units_[j]);
    with_storage<T>(view.dtype, [&](auto s) {
      if (tiling.fills(view, group_, kLines<T>, job_.rows)) {
#pragma unroll
        for (int e = 0; e < kHeld; ++e) body(s, e, first + picked(distances, e), stride, kLines<T>);
      } else {
#pragma unroll
        for (int e = 0; e < kHeld; ++e) {
          body(s, e, first + picked(distances, e), stride, column(e).lines_in(view));
        }
      }
    });
  }

  // Each lane reads its own row of the matrix: y = same x + cross (the partner's x).
  STRUCTOPS_DEVICE void across_lanes(const Matrices& matrices, int bit) {
    const int side = threadIdx.x >> bit & 1;
    T same[kHeld], cross[kHeld];
#pragma unroll
    for (int e = 0; e < kHeld; ++e) {
      const MatrixRow row = reinterpret_cast<const MatrixRow*>(matrices[e])[side];
      same[e] = side ? row.right : row.left;
      cross[e] = side ? row.left : row.right;
    }
    if (job_.adjoint) {
#pragma unroll
      for (int e = 0; e < kHeld; ++e) {
        same[e] = conjugate(same[e]);
        cross[e] = conjugate(from_lane(cross[e], bit));
      }
    }
#pragma unroll
    for (int e = 0; e < kHeld; ++e) {
#pragma unroll
      for (T& x : x_[e]) x = multiply_add(cross[e], from_lane(x, bit), same[e] * x);
    }
  }

  template <int kDistance>
  STRUCTOPS_DEVICE void across_registers(const Matrices& matrices) {
#pragma unroll
    for (int e = 0; e < kHeld; ++e) {
      if (e & kDistance) continue;
      Matrix<T> m = *matrices[e];
      if (job_.adjoint) m = {conjugate(m.a), conjugate(m.c), conjugate(m.b), conjugate(m.d)};
#pragma unroll
      for (int line = 0; line < kLines<T>; ++line) {
        const T top = x_[e][line], bottom = x_[e | kDistance][line];
        x_[e][line] = multiply_add(m.b, bottom, m.a * top);
        x_[e | kDistance][line] = multiply_add(m.d, bottom, m.c * top);
      }
    }
  }

  // A packet of lines at a time, so that the largest tile needs 64 KB.
  STRUCTOPS_DEVICE void move_window(int window) {
#pragma unroll
    for (int line = 0; line < kLines<T>; line += Packet<T>::kSize) {
      __syncthreads();  // the last packets have been read
#pragma unroll
      for (int e = 0; e < kHeld; ++e) Packet<T>::put(slot(e, window_), x_[e] + line);
      __syncthreads();  // these have been written
#pragma unroll
      for (int e = 0; e < kHeld; ++e) Packet<T>::get(slot(e, window), x_[e] + line);
    }
    set_window(window);
  }

  const Job& job_;
  const int64_t stack_, group_;
  const uint32_t origin_;
  const Matrix<T>* const twiddle_;
  int window_;
  uint32_t index_, units_[kWindowBits];  // of slot 0, and what each bit of the window adds to it
  T x_[kHeld][kLines<T>];
};

// Neighbouring blocks share their input (if stacks do) or their twiddles, and so meet in L2.
template <class T>
__global__ void __launch_bounds__(1 << (kMostBits - kWindowBits))
    chain_forward(Job job, int64_t blocks) {
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    TileFragment<T> held(job, block);
    held.read(job.input);
    Walk walk = job.start;
    const bool keeps_levels = job.levels.first.data;
    for (int64_t k = keeps_levels && job.first_step == 0 ? -1 : 0; k < job.steps; ++k) {
      if (k >= 0) {
        held.step(job.first_step + (job.adjoint ? -k : k), walk.bit);
        walk.advance(job.tiling.log_n);
      }
      if (keeps_levels) held.write(job.levels.first, (job.first_step + k + 1) * job.levels.stride);
    }
    if (job.output.data) held.write(job.output, 0);
  }
}

int most_bits(const Gpu& gpu) {
  const int slots = attribute(gpu, cudaDevAttrMaxSharedMemoryPerBlockOptin) / kPacketBytes;
  return std::min(kMostBits, ceil_log2(slots + 1) - 1);
}

void run_pass(const Chain& chain, const Pass& pass, bool adjoint, int64_t rows,
              const StridedView& input, const StridedView& output, const LevelViews& levels,
              const Gpu& gpu) {
  const Tiling tiling = pass.tiling(chain.log_n, kFewestBits, most_bits(gpu));
  const Walk start = adjoint ? Walk{pass.last.bit, -pass.last.direction} : pass.start;
  const int64_t first_step = adjoint ? pass.first + pass.count - 1 : pass.first;
  const bool moves_window = tiling.bits > kFewestBits;
  const Block block{1 << (tiling.bits - kWindowBits),
                    moves_window ? kPacketBytes << tiling.bits : 0};
  with_number(chain.dtype, [&](auto number) {
    using T = decltype(number);
    const int64_t groups = tiling.groups(rows, kLines<T>);
    const Job job{input,      output,     levels,       chain.twiddle, Layout(chain), tiling, start,
                  first_step, pass.count, chain.nstack, rows,          groups,        adjoint};
    launch(gpu, chain_forward<T>, chain.nstack * groups * tiling.tiles(), block, job);
  });
}

// Writes `output`, or every level.
void run_chain(const Chain& chain, bool adjoint, const Rows& input, const StridedView& output,
               const LevelViews& levels, const Gpu& gpu) {
  auto passes = plan_passes(chain, most_bits(gpu), std::numeric_limits<int64_t>::max());
  if (adjoint) std::reverse(passes.begin(), passes.end());
  const bool in_place =
      output.data && output.length >> chain.log_n == 1 && output.dtype == chain.dtype;
  const Handover handover(chain, input.count, input.dtype, passes.size() > 1 && !in_place, gpu);
  handover.for_each_chunk([&](int64_t row, int64_t rows) {
    StridedView from = StridedView::of(input).from_row(row);
    for (const Pass& pass : passes) {
      const StridedView to =
          in_place || &pass == &passes.back() ? output.from_row(row) : handover[0];
      run_pass(chain, pass, adjoint, rows, from, to, levels.from_row(row), gpu);
      from = to;
    }
  });
}

}  // namespace

void forward_pass(const Chain& chain, const Pass& pass, int64_t rows, const StridedView& input,
                  const StridedView& output, const Gpu& gpu) {
  run_pass(chain, pass, false, rows, input, output, {}, gpu);
}

void multiply(const Chain& chain, const Rows& input, const Rows& output, Gpu gpu) {
  run_chain(chain, false, input, StridedView::of(output), {}, gpu);
}

void multiply_adjoint(const Chain& chain, const Rows& input, const Rows& output, const Gpu& gpu) {
  run_chain(chain, true, input, StridedView::of(output), {}, gpu);
}

void intermediates(const Chain& chain, const Rows& input, const Levels& output, Gpu gpu) {
  run_chain(chain, false, input, {}, LevelViews::of(output), gpu);
}

}  // namespace structops::butterfly
