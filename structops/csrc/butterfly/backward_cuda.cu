// A chain's gradients on a GPU: the twiddles stay in registers, and the batch streams past them.
//
// A thread owns one slot of a tile. For each step it holds that slot's column of the 2x2 matrix,
// and the column's gradient, which it sums over the block's whole share of the batch. With columns,
// a step needs one swap with the partner in either direction:
//
//   y = same x + swap(cross x)        d_same += g x*,  d_cross += swap(g) x*
//                                     d_x = same* g + cross* swap(g)
//
// Rows come a few at a time. Their levels are recomputed into registers, and used on the way back.
//
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/31_cuda_kernel.ipynb.
#include "butterfly/passes.cuh"
#include "common/cuda/reduce.cuh"

namespace structops::butterfly {
namespace {

// Registers set these sizes: each step takes four numbers, and one more for each line.
template <class T>
constexpr int kMostSteps = sizeof(T) == 4 ? 9 : 8;
template <class T>
constexpr int kLines = sizeof(T) == 16 ? 1 : 4;
constexpr int kFewestBits = 7;

struct Data {
  StridedView input, grad, d_input;
  // If the levels were saved: those, in place of `input`, and any gradients that they have.
  LevelViews saved, level_grads;
  int64_t rows;
};

template <class T>
struct Job {
  Data data;
  const Matrix<T>* twiddle;
  Layout layout;
  Tiling tiling;
  Sums<T> sums;  // of this pass's matrices, which start at `first_matrix`
  int64_t first_matrix, first_step, nstack, groups, shares;
  int steps, bits[kMostSteps<T>];
};

template <class T, bool kSaved>
class Slot {
  static constexpr int kSteps = kMostSteps<T>, kN = kLines<T>;

 public:
  STRUCTOPS_DEVICE Slot(const Job<T>& job, int64_t tile, int64_t stack)
      : job_(job), stack_(stack), index_(job.tiling.origin(tile) + job.tiling.spread(threadIdx.x)) {
    const T* const twiddle =
        reinterpret_cast<const T*>(job.twiddle + stack * job.layout.stack_stride);
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      same_[k] = cross_[k] = d_same_[k] = d_cross_[k] = T{};
      if (k >= job.steps) continue;
      same_[k] = twiddle[4 * matrix(k) + 3 * side(k)];
      cross_[k] = twiddle[4 * matrix(k) + 2 - side(k)];
    }
  }

  STRUCTOPS_DEVICE void take_group(int64_t group, Partners<T, kN>& partners) {
    const Data& data = job_.data;
    const Column column = job_.tiling.column(index_, stack_, group, kN, data.rows);
    T x[kSteps][kN], g[kN];
    if constexpr (!kSaved) column.read(data.input, x[0]);
    column.read(data.grad, g);
    if constexpr (kSaved) {
      read_levels(column, x);
    } else {
      recompute_levels(x, partners);
    }
#pragma unroll
    for (int k = kSteps - 1; k >= 0; --k) {
      if (k >= job_.steps) continue;
      const bool has_own = kSaved && data.level_grads.first.data;
      T own[kN] = {};
      if (has_own) column.read(data.level_grads.first, own, level(k) * data.level_grads.stride);
      step_back(k, x[k], g, column.count, partners);
#pragma unroll
      for (int i = 0; i < kN; ++i) g[i] = has_own ? g[i] + own[i] : g[i];
    }
    if (data.d_input.data) column.write(data.d_input, g);
  }

  // Slots share a matrix if they are in rows side by side or, with tied twiddles, agree up to the
  // step's bit. These are added within the block first.
  STRUCTOPS_DEVICE void send_gradients(int64_t copy, Partners<T, kN>& partners) const {
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      if (k >= job_.steps) continue;
      const int distinct =
          job_.layout.step_stride ? job_.tiling.bits - job_.tiling.packing() : slot_bit(k) + 1;
      const int64_t first = 4 * (matrix(k) - job_.first_matrix);
      const T totals[] = {d_same_[k], d_cross_[k]};
      const int64_t entries[] = {first + 3 * side(k), first + 2 - side(k)};
#pragma unroll
      for (int j = 0; j < 2; j += kN) {
        T values[kN] = {};
#pragma unroll
        for (int i = 0; i < kN && i < 2; ++i) values[i] = totals[j + i];
        partners.sum_from(values, distinct);
        if (threadIdx.x >> distinct) continue;
#pragma unroll
        for (int i = 0; i < kN && i < 2; ++i)
          job_.sums.add(copy, stack_, entries[j + i], values[i]);
      }
    }
  }

 private:
  STRUCTOPS_DEVICE int64_t level(int k) const { return job_.first_step + k; }

  STRUCTOPS_DEVICE int slot_bit(int k) const { return job_.bits[k] - job_.tiling.gap; }

  STRUCTOPS_DEVICE int side(int k) const { return threadIdx.x >> slot_bit(k) & 1; }

  STRUCTOPS_DEVICE int64_t matrix(int k) const {
    return job_.layout.start(level(k), job_.bits[k]) + job_.layout.pair(index_, job_.bits[k]);
  }

  STRUCTOPS_DEVICE void read_levels(Column column, T (&x)[kSteps][kN]) const {
    const LevelViews& saved = job_.data.saved;
    with_storage<T>(saved.first.dtype, [&](auto s) {
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        if (k >= job_.steps || !job_.sums.data) column.count = 0;
        column.read_as<decltype(s)>(saved.first, x[k], level(k) * saved.stride);
      }
    });
  }

  STRUCTOPS_DEVICE void recompute_levels(T (&x)[kSteps][kN], Partners<T, kN>& partners) const {
#pragma unroll
    for (int k = 0; k + 1 < kSteps; ++k) {
      if (k + 1 == job_.steps) break;
      T sent[kN], other[kN];
#pragma unroll
      for (int i = 0; i < kN; ++i) sent[i] = cross_[k] * x[k][i];
      partners.swap(sent, other, slot_bit(k));
#pragma unroll
      for (int i = 0; i < kN; ++i) x[k + 1][i] = multiply_add(same_[k], x[k][i], other[i]);
    }
  }

  // Lines past the end of the batch hold zeros, but an infinite twiddle would make those NaN.
  STRUCTOPS_DEVICE void step_back(int k, const T (&x)[kN], T (&g)[kN], int lines,
                                  Partners<T, kN>& partners) {
    T other[kN], d_same{}, d_cross{};
    partners.swap(g, other, slot_bit(k));
#pragma unroll
    for (int i = 0; i < kN; ++i) {
      if (i < lines) {
        d_same = multiply_add(g[i], conjugate(x[i]), d_same);
        d_cross = multiply_add(other[i], conjugate(x[i]), d_cross);
      }
      g[i] = multiply_add(conjugate(cross_[k]), other[i], conjugate(same_[k]) * g[i]);
    }
    d_same_[k] = d_same_[k] + d_same;
    d_cross_[k] = d_cross_[k] + d_cross;
  }

  const Job<T>& job_;
  const int64_t stack_, index_;
  T same_[kSteps], cross_[kSteps], d_same_[kSteps], d_cross_[kSteps];
};

// Tied twiddles repeat from tile to tile above a pass's bits, and each repeat sends its own copy.
STRUCTOPS_HOST_DEVICE int64_t repeats(const Layout& layout, const Tiling& tiling) {
  return layout.step_stride ? 1 : tiling.tiles() >> tiling.gap;
}

template <class T, bool kSaved>
__global__ void __launch_bounds__(1 << kMostSteps<T>) chain_backward(Job<T> job, int64_t blocks) {
  Partners<T, kLines<T>> partners;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t tiles = job.tiling.tiles(), tile = block & (tiles - 1);
    const int64_t share = block / tiles / job.nstack;
    Slot<T, kSaved> slot(job, tile, block / tiles % job.nstack);
    for (int64_t group = share; group < job.groups; group += job.shares) {
      slot.take_group(group, partners);
    }
    const int64_t count = repeats(job.layout, job.tiling);
    const int64_t copy = share * count + (tile >> job.tiling.gap & (count - 1));
    if (job.sums.data) slot.send_gradients(copy, partners);
  }
}

template <class T, bool kSaved>
void run_pass(const Chain& chain, const Pass& pass, const Data& data, void* d_twiddle,
              const Gpu& gpu) {
  const Layout layout(chain);
  const Tiling tiling = pass.tiling(chain.log_n, kFewestBits, kMostSteps<T>);
  const Block block{1 << tiling.bits, Partners<T, kLines<T>>::shared_bytes(1 << tiling.bits)};
  const auto kernel = chain_backward<T, kSaved>;
  const int64_t tiles = tiling.tiles() * chain.nstack;
  const int64_t groups = tiling.groups(data.rows, kLines<T>);
  const int64_t shares = shares_for(groups, resident_blocks(gpu, kernel, block) / tiles);
  const int64_t first = layout.start(pass.first, pass.low);
  const int64_t matrices = layout.start(pass.first + pass.count, pass.high) - first;
  Job<T> job{data,
             static_cast<const Matrix<T>*>(chain.twiddle),
             layout,
             tiling,
             {},
             first,
             pass.first,
             chain.nstack,
             groups,
             shares,
             static_cast<int>(pass.count),
             {}};
  Walk walk = pass.start;
  for (int k = 0; k < job.steps; ++k, walk.advance(chain.log_n)) job.bits[k] = walk.bit;
  const auto contribute = [&](const Sums<T>& sums) {
    job.sums = sums;
    launch(gpu, kernel, shares * tiles, block, job);
  };
  if (!d_twiddle) return contribute({});
  accumulate(gpu, static_cast<T*>(d_twiddle) + 4 * first, chain.nstack, 4 * matrices,
             4 * layout.stack_stride, shares * repeats(layout, tiling), contribute);
}

// Goes back through the passes. Unless the levels were saved, forward passes first leave the input
// of pass p + 1 in buffer p. The gradient travels in the last buffer, in place of what was there.
template <class T, bool kSaved>
void run_chain(const Chain& chain, const Data& all, void* d_twiddle, const Gpu& gpu) {
  if (d_twiddle) {
    fill_with_zeros(gpu, d_twiddle, chain.nstack * Layout(chain).stack_stride * sizeof(Matrix<T>));
  }
  const auto passes = plan_passes(chain, kMostSteps<T>, kMostSteps<T>);
  const int64_t last = passes.size() - 1, buffers = kSaved ? last > 0 : last;
  const Handover handover(chain, all.rows, all.grad.dtype, buffers, gpu);
  handover.for_each_chunk([&](int64_t row, int64_t rows) {
    const auto input = [&](int64_t p) {
      return p == 0 || kSaved ? all.input.from_row(row) : handover[p - 1];
    };
    for (int64_t p = 0; !kSaved && p < last; ++p) {
      forward_pass(chain, passes[p], rows, input(p), handover[p], gpu);
    }
    StridedView grad = all.grad.from_row(row);
    for (int64_t p = last; p >= 0; --p) {
      const StridedView d_input = p == 0 ? all.d_input.from_row(row) : handover[buffers - 1];
      const Data data{
          input(p), grad, d_input, all.saved.from_row(row), all.level_grads.from_row(row), rows};
      run_pass<T, kSaved>(chain, passes[p], data, d_twiddle, gpu);
      grad = d_input;
    }
  });
}

}  // namespace

void multiply_backward(const Chain& chain, const Rows& input, const Rows& grad, void* d_twiddle,
                       const Rows& d_input, Gpu gpu) {
  if (!d_twiddle) {
    if (d_input.data) multiply_adjoint(chain, grad, d_input, gpu);
    return;
  }
  const Data data{
      StridedView::of(input), StridedView::of(grad), StridedView::of(d_input), {}, {}, grad.count};
  with_number(chain.dtype, [&](auto number) {
    run_chain<decltype(number), false>(chain, data, d_twiddle, gpu);
  });
}

void intermediates_backward(const Chain& chain, const Levels& saved, const Levels& grad,
                            bool every_level, void* d_twiddle, const Rows& d_input, Gpu gpu) {
  const Data data{{},
                  StridedView::of(grad[every_level ? chain.log_n : 0]),
                  StridedView::of(d_input),
                  LevelViews::of(saved),
                  every_level ? LevelViews::of(grad) : LevelViews{},
                  saved.first.count};
  with_number(chain.dtype,
              [&](auto number) { run_chain<decltype(number), true>(chain, data, d_twiddle, gpu); });
}

}  // namespace structops::butterfly
