// Many small products on the CPU, each where it lies in memory.
//
// A row of the result is in the lanes of the narrowest vector that holds it, and it is
// summed from broadcast entries of a: four rows at once, or from a b that stays in registers. A row
// that is shorter than its vector runs on into the next, which is written afterwards; the last
// vector of a longer one is moved back to end with it. So there are no masks. Only a matrix too
// near the end of its memory for that, or with strided rows, goes through a buffer.
//
// Derived in nbs/affine/10_baddbmm.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include "affine/kernels.h"
#include "common/cpu/vec.h"

namespace structops::affine {
namespace {

template <class T>
struct Buffer {
  alignas(kVectorBytes) T numbers[kLargestSide * kLargestSide + kLanes<T>];
};

// The matrices from some index up to `end`.
template <class T>
struct RowsAt {
  const T* data;
  int64_t down, apart, end;
};

template <int Half>
constexpr int zipped(int lane) {
  return lane % 2 * 4 + lane / 2 + 2 * Half;
}

template <class T>
STRUCTOPS_INLINE void transpose_four(const T* from, int64_t from_down, T* to, int64_t to_down) {
  const auto row = [=](int i) { return load<Vec<T, 4>>(from + i * from_down); };
  const auto a = shuffle<zipped<0>>(row(0), row(2)), b = shuffle<zipped<0>>(row(1), row(3));
  const auto c = shuffle<zipped<1>>(row(0), row(2)), d = shuffle<zipped<1>>(row(1), row(3));
  store(to, shuffle<zipped<0>>(a, b)), store(to + to_down, shuffle<zipped<1>>(a, b));
  store(to + 2 * to_down, shuffle<zipped<0>>(c, d)),
      store(to + 3 * to_down, shuffle<zipped<1>>(c, d));
}

// Hands out matrices with contiguous rows, which may be read `excess` numbers past their end.
template <class T>
class Reader {
 public:
  Reader(Matrices<T> from, int64_t count, int rows, int columns, int excess)
      : from_(from), rows_(rows), columns_(columns) {
    const int64_t last = !excess ? 0 : from.apart ? ceil_div(excess, from.apart) : count;
    direct_ = from.across == 1 || columns == 1 ? count - last : 0;
    std::fill_n(buffer_.numbers + rows * columns, excess, 0);
  }

  STRUCTOPS_INLINE RowsAt<T> operator[](int64_t index) {
    const T* const matrix = from_.data + index * from_.apart;
    if (index < direct_) return {matrix, from_.down, from_.apart, direct_};
    if (matrix != held_) fetch(matrix);
    return {buffer_.numbers, columns_, 0, from_.apart ? index + 1 : INT64_MAX};
  }

 private:
  __attribute__((noinline)) void fetch(const T* matrix) {
    const int64_t rows = rows_, columns = columns_, down = from_.down, across = from_.across;
    if (down == 1 && rows >= 4 && columns >= 4) {
      for (int64_t i = 0; i < rows; i += 4) {
        for (int64_t j = 0; j < columns; j += 4) {
          const int64_t top = std::min(i, rows - 4), left = std::min(j, columns - 4);
          transpose_four(matrix + top + left * across, across,
                         buffer_.numbers + top * columns + left, columns);
        }
      }
    } else {
      for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < columns; ++j) {
          buffer_.numbers[i * columns + j] = matrix[i * down + j * across];
        }
      }
    }
    held_ = matrix;
  }

  Matrices<T> from_;
  int rows_, columns_;
  int64_t direct_;  // so many come straight from memory
  const T* held_ = nullptr;
  Buffer<T> buffer_;
};

// Rows [i, i + R) of one result, at `Count` vectors that start in the columns j[...].
template <class V, int R, int Count, class T>
STRUCTOPS_INLINE void block(const Baddbmm<T>& job, const T* a, RowsAt<T> b, RowsAt<T> input, T* to,
                            int64_t i, const int (&j)[2]) {
  V sums[R][Count] = {};
  a += i * job.a.down;
  for (int k = job.depth; k > 0; --k, a += job.a.across, b.data += b.down) {
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) {
#pragma GCC unroll 2
      for (int v = 0; v < Count; ++v) sums[r][v] += a[r * job.a.down] * load<V>(b.data + j[v]);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 2
    for (int v = 0; v < Count; ++v) {
      V value = job.alpha * sums[r][v];
      if (input.data) value += job.beta * load<V>(input.data + (i + r) * input.down + j[v]);
      store(to + (i + r) * job.columns + j[v], value);
    }
  }
}

// `count` whole results with rows of one vector, each from a b that stays in registers.
template <class V, int Depth, bool Adds, class T>
__attribute__((noinline)) void shallow(const Baddbmm<T>& job, int64_t count, const T* a,
                                       RowsAt<T> b, RowsAt<T> input, T* to) {
  const int64_t rows = job.rows, columns = job.columns, down = job.a.down, across = job.a.across;
  const int64_t a_rest = job.a.apart - rows * down, input_rest = input.apart - rows * input.down;
  const T alpha = job.alpha, beta = job.beta;
  for (int64_t at = 0, from = 0; count > 0; --count, at += a_rest, from += input_rest) {
    V held[Depth];
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k) held[k] = load<V>(b.data + k * b.down);
    b.data += b.apart;
    for (const T* const end = to + rows * columns; to < end; to += columns) {
      V sum = a[at] * held[0];
#pragma GCC unroll 8
      for (int k = 1; k < Depth; ++k) sum += (a + k * across)[at] * held[k];
      store(to, Adds ? alpha * sum + beta * load<V>(input.data + from) : alpha * sum);
      at += down, from += input.down;
    }
  }
}

// Depth is 0 unless the product is shallow. The job is a copy, which no store can alias.
template <class T, int Lanes, int Count, int Depth = 0>
void multiply(const Baddbmm<T> job, int64_t begin, int64_t end) {
  using V = Vec<T, Lanes>;
  const int n = job.columns, size = job.rows * n, excess = std::max(Lanes - n, 0);
  Reader<T> inputs(job.input, job.count, job.rows, n, excess);
  Reader<T> factors(job.b, job.count, job.depth, n, excess);
  Buffer<T> spare;
  const int64_t direct = end - ceil_div(excess, size);  // what follows is another thread's
  const RowsAt<T> none{nullptr, 0, 0, end};
  for (int64_t index = begin, count = 1; index < end; index += count) {
    const T* const a = job.a.data + index * job.a.apart;
    const RowsAt<T> b = factors[index], input = job.beta != 0 ? inputs[index] : none;
    T* const result = job.result + index * size;
    T* const to = index < direct ? result : spare.numbers;
    if constexpr (Depth > 0) {
      count = index < direct ? std::min({direct, b.end, input.end}) - index : 1;
      const auto run = input.data ? shallow<V, Depth, true, T> : shallow<V, Depth, false, T>;
      run(job, count, a, b, input, to);
    }
    for (int first = 0; Depth == 0 && first < (Count == 1 ? 1 : n); first += 2 * Lanes) {
      const int j[2] = {Count == 1 ? 0 : std::min(first, n - Lanes),
                        std::min(first + Lanes, n - Lanes)};
      int i = 0;
      for (; i + 4 <= job.rows; i += 4) block<V, 4, Count>(job, a, b, input, to, i, j);
      if (job.rows - i == 3) block<V, 3, Count>(job, a, b, input, to, i, j);
      if (job.rows - i == 2) block<V, 2, Count>(job, a, b, input, to, i, j);
      if (job.rows - i == 1) block<V, 1, Count>(job, a, b, input, to, i, j);
    }
    if (to != result) std::copy_n(to, size, result);
  }
}

template <class T, int Lanes, int Depth = 8>
auto narrow_multiplier(int depth) {
  if constexpr (Depth > 0) {
    if (depth != Depth) return narrow_multiplier<T, Lanes, Depth - 1>(depth);
  }
  return &multiply<T, Lanes, 1, Depth>;
}

template <class T, int Lanes = 16 / sizeof(T)>
auto multiplier(int depth, int columns) {
  if (columns <= Lanes) return narrow_multiplier<T, Lanes>(depth);
  if constexpr (Lanes < kLanes<T>) {
    return multiplier<T, 2 * Lanes>(depth, columns);
  } else {
    return &multiply<T, Lanes, 2>;
  }
}

}  // namespace

template <class T>
void Baddbmm<T>::run(Executor on) const {
  const double each = 20 + rows * (depth + 2.0) * ceil_div(columns, kLanes<T>);
  on.for_work(count * each).split(count, [&](int, int64_t begin, int64_t end) {
    multiplier<T>(depth, columns)(*this, begin, end);
  });
}

template struct Baddbmm<float>;
template struct Baddbmm<double>;

}  // namespace structops::affine
