// One factor of any width m on a GPU: (2, 2, m) times (..., 2, m).
//
// A streaming kernel. A thread keeps one column of the diagonals, and of their gradient, in
// registers, and goes down its block's share of the rows, four at a time. Short rows lie side by
// side in a block.
//
// Derived in nbs/butterfly/10_factor.ipynb, and explained in nbs/butterfly/31_cuda_kernel.ipynb.
#include "butterfly/kernels.h"
#include "butterfly/strided_view.cuh"
#include "common/cuda/reduce.cuh"

namespace structops::butterfly {
namespace {

constexpr int kBlockBits = 8, kThreads = 1 << kBlockBits, kLines = 4;

template <class T>
struct Job {
  // `result` is the factor, or its adjoint, times `operand`. With `sums`, the operand is a gradient
  // and `input` what the factor was applied to.
  StridedView abcd, operand, result, input;
  Sums<T> sums;
  int64_t rows, strips, groups, shares;
  int width_bits;
  bool adjoint;
};

template <class T, bool kSums>
__global__ void __launch_bounds__(kThreads) one_factor(Job<T> job, int64_t blocks) {
  Partners<T, 4> partners;
  const int packing = kBlockBits - job.width_bits, row_in_line = threadIdx.x >> job.width_bits;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const int64_t share = block / job.strips;
    const int64_t j = block % job.strips * kThreads + (threadIdx.x & ((1 << job.width_bits) - 1));
    T m[4], d_m[4] = {};
    Column{0, 0, j, 0, 4}.read(job.abcd, m);
    const T a = job.adjoint ? conjugate(m[0]) : m[0], b = job.adjoint ? conjugate(m[2]) : m[1];
    const T c = job.adjoint ? conjugate(m[1]) : m[2], d = job.adjoint ? conjugate(m[3]) : m[3];
    for (int64_t group = share; group < job.groups; group += job.shares) {
      const int64_t row = (group * kLines << packing) + row_in_line;
      const Column column = Column::before(job.rows, kLines, 0, row, j, packing);
      with_storage<T>(job.operand.dtype, [&](auto stored) {
        using S = decltype(stored);
        T top[kLines], bottom[kLines], y[2][kLines];
        column.read_as<S>(job.operand, top);
        column.read_as<S>(job.operand, bottom, job.operand.plane_stride);
        if constexpr (kSums) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            T x[kLines], upper{}, lower{};
            column.read_as<S>(job.input, x, half * job.input.plane_stride);
#pragma unroll
            for (int i = 0; i < kLines; ++i) {
              upper = multiply_add(top[i], conjugate(x[i]), upper);
              lower = multiply_add(bottom[i], conjugate(x[i]), lower);
            }
            d_m[half] = d_m[half] + upper;
            d_m[2 + half] = d_m[2 + half] + lower;
          }
        }
        if (!job.result.data) return;
#pragma unroll
        for (int i = 0; i < kLines; ++i) {
          y[0][i] = multiply_add(b, bottom[i], a * top[i]);
          y[1][i] = multiply_add(d, bottom[i], c * top[i]);
        }
        column.write_as<S>(job.result, y[0]);
        column.write_as<S>(job.result, y[1], job.result.plane_stride);
      });
    }
    if constexpr (kSums) {
      partners.sum_from(d_m, job.width_bits);
      if (row_in_line > 0 || j >= job.abcd.length) continue;
#pragma unroll
      for (int diagonal = 0; diagonal < 4; ++diagonal) {
        job.sums.add(share, diagonal, j, d_m[diagonal]);
      }
    }
  }
}

template <class T, bool kSums>
void run(const Rows& abcd, bool adjoint, const Rows& operand, const Rows& result, const Rows& input,
         void* d_abcd, const Gpu& gpu) {
  const int64_t m = abcd.length, strips = ceil_div(m, kThreads);
  const int width_bits = std::min(kBlockBits, ceil_log2(m));
  const int64_t groups = ceil_div(operand.count, kLines << (kBlockBits - width_bits));
  const Block block{kThreads, kSums ? Partners<T, 4>::shared_bytes(kThreads) : 0};
  const auto kernel = one_factor<T, kSums>;
  const int64_t shares = shares_for(groups, resident_blocks(gpu, kernel, block) / strips);
  StridedView diagonals = StridedView::of(abcd);
  diagonals.row_stride = diagonals.plane_stride;  // so that the four are one column
  const auto contribute = [&](const Sums<T>& sums) {
    const Job<T> job{diagonals,
                     StridedView::of(operand),
                     StridedView::of(result),
                     StridedView::of(input),
                     sums,
                     operand.count,
                     strips,
                     groups,
                     shares,
                     width_bits,
                     adjoint};
    launch(gpu, kernel, shares * strips, block, job);
  };
  if (!kSums) return contribute({});
  fill_with_zeros(gpu, d_abcd, 4 * m * sizeof(T));
  accumulate(gpu, static_cast<T*>(d_abcd), 4, m, m, shares, contribute);
}

}  // namespace

void factor_mult(const Rows& abcd, const Rows& input, const Rows& output, Gpu gpu) {
  with_number(input.dtype, [&](auto number) {
    run<decltype(number), false>(abcd, false, input, output, {}, nullptr, gpu);
  });
}

void factor_mult_backward(const Rows& abcd, const Rows& input, const Rows& grad, const Rows& d_abcd,
                          const Rows& d_input, Gpu gpu) {
  with_number(input.dtype, [&](auto number) {
    if (d_abcd.data) {
      run<decltype(number), true>(abcd, true, grad, d_input, input, d_abcd.data, gpu);
    } else if (d_input.data) {
      run<decltype(number), false>(abcd, true, grad, d_input, {}, nullptr, gpu);
    }
  });
}

}  // namespace structops::butterfly
