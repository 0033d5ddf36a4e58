// ks_multiply on a GPU, as products of interleaved matrices, with no transposition of the data.
//
// A thread keeps a tile of one matrix's result in registers. Neighbouring threads take neighbouring
// matrices and then neighbouring columns, so a warp's accesses are together in all three tensors,
// and what its threads share comes from L1.
//
// Derived in nbs/butterfly/15_kronecker_sparse.ipynb.
#include "butterfly/kernels.h"
#include "common/cuda/elementwise.cuh"
#include "common/cuda/half_precision.cuh"
#include "common/cuda/reduce.cuh"

namespace structops::butterfly {
namespace {

constexpr int kColumns = 4;

STRUCTOPS_DEVICE int64_t at(const Interleaved& m, int64_t block, int64_t row, int64_t column) {
  return block * m.block + row * m.down + column * m.across;
}

// A thread's columns are `spacing` apart. Numbers are stored as S.
template <class S, class T, int Rows>
struct Tile {
  int64_t block, row, column, l, share;
  T sums[Rows][kColumns] = {};

  static int64_t count(const Products& p) {
    return p.width * spacing(p) * p.blocks * ceil_div(p.rows, Rows);
  }

  STRUCTOPS_HOST_DEVICE static int64_t spacing(const Products& p) {
    return (p.columns - 1) / kColumns + 1;
  }

  STRUCTOPS_DEVICE Tile(const Products& p, int64_t thread) {
    const DivMod a(thread, p.width), b(a.quotient, spacing(p)), c(b.quotient, p.blocks);
    const DivMod d(c.quotient, (p.rows - 1) / Rows + 1);
    l = a.remainder, column = b.remainder, block = c.remainder;
    row = d.remainder * Rows, share = d.quotient;
  }

  // Sums over [begin, end) of the depth. Rows and columns past the end repeat the first.
  STRUCTOPS_DEVICE void sum(const Products& p, int64_t begin, int64_t end) {
    const S *left[Rows], *right[kColumns];
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const int64_t own = row + r < p.rows ? row + r : row;
      left[r] = static_cast<const S*>(p.left.data) + at(p.left, block, own, begin) + l;
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const int64_t own = column + j * spacing(p) < p.columns ? column + j * spacing(p) : column;
      right[j] = static_cast<const S*>(p.right.data) + at(p.right, block, begin, own) + l;
    }
#pragma unroll 2
    for (int64_t k = begin; k < end; ++k) {
      S a[Rows], b[kColumns];
#pragma unroll
      for (int r = 0; r < Rows; ++r) a[r] = *left[r], left[r] += p.left.across;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) b[j] = *right[j], right[j] += p.right.down;
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sums[r][j] += T(a[r]) * T(b[j]);
      }
    }
  }

  // Calls body(index in the result, sum).
  template <class Body>
  STRUCTOPS_DEVICE void for_each(const Products& p, Body body) const {
    const int64_t first = at(p.result, block, row, column) + l, step = spacing(p) * p.result.across;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        if (row + r < p.rows && column + j * spacing(p) < p.columns) {
          body(first + r * p.result.down + j * step, sums[r][j]);
        }
      }
    }
  }
};

template <class S, class T>
struct Tall {
  using Own = Tile<S, T, 32 / sizeof(T)>;
  int64_t threads;
  Products p;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    Own tile(p, thread);
    tile.sum(p, 0, p.depth);
    tile.for_each(p, [&](int64_t i, T sum) { static_cast<S*>(p.result.data)[i] = S(sum); });
  }
};

template <class S, class T>
struct Deep {
  using Own = Tile<S, T, 4>;
  int64_t threads, slice;
  Products p;
  Sums<T> sums;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    Own tile(p, thread);
    const int64_t begin = tile.share * slice;
    tile.sum(p, begin, begin + slice < p.depth ? begin + slice : p.depth);
    tile.for_each(p, [&](int64_t i, T sum) { sums.add(tile.share, 0, i, sum); });
  }
};

// Copies the right factor so that its columns are neighbours.
template <class S>
struct Pack {
  int64_t threads;
  Products p;
  S* packed;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod a(thread, p.width), b(a.quotient, p.columns), c(b.quotient, p.depth);
    const int64_t from = at(p.right, c.quotient, c.remainder, b.remainder) + a.remainder;
    packed[thread] = static_cast<const S*>(p.right.data)[from];
  }
};

}  // namespace

void tall_products(const Products& job, Gpu gpu) {
  with_real_storage(job.dtype, [&](auto s, auto t) {
    using S = decltype(s);
    using Job = Tall<S, decltype(t)>;
    Products p = job;
    std::unique_ptr<Gpu::Memory> memory;
    const int64_t row = p.columns * p.width, count = p.blocks * p.depth * row;
    // A warp that spans many columns would read a line of memory for each.
    if (p.right.across != p.width && p.width < 8 && p.columns >= 16 && p.rows >= 256) {
      memory = gpu.allocate(gpu.device, count * sizeof(S));
      launch_elementwise(gpu, Pack<S>{count, p, reinterpret_cast<S*>(memory->data)});
      p.right = {memory->data, p.depth * row, row, p.width};
    }
    launch_elementwise(gpu, Job{Job::Own::count(p), p});
  });
}

void deep_products(const Products& p, Gpu gpu) {
  with_real_storage(p.dtype, [&](auto s, auto t) {
    using T = decltype(t);
    using Job = Deep<decltype(s), T>;
    constexpr int kShortest = 16, kResident = 1024;
    const int64_t tiles = Job::Own::count(p), count = p.blocks * p.result.block;
    const int64_t room = kResident * attribute(gpu, cudaDevAttrMultiProcessorCount) / tiles;
    const int64_t wanted = shares_for(p.depth, std::min(room, p.depth / kShortest));
    const int64_t slice = ceil_div(p.depth, wanted), shares = ceil_div(p.depth, slice);
    T* const result = static_cast<T*>(p.result.data);
    fill_with_zeros(gpu, result, count * sizeof(T));
    accumulate(gpu, result, 1, count, 0, shares,
               [&](Sums<T> sums) { launch_elementwise(gpu, Job{tiles * shares, slice, p, sums}); });
  });
}

}  // namespace structops::butterfly
