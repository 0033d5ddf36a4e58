// The indexed linear layer on a GPU. Neighbouring threads always have neighbouring columns, so a
// row of the table is read, or added to, in whole cache lines.
// Derived in nbs/affine/12_indexed.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include "affine/kernels.h"
#include "common/cuda/half_precision.cuh"
#include "common/cuda/scatter_add.cuh"

namespace structops::affine {
namespace {

template <class T>
STRUCTOPS_DEVICE int64_t word_of(const Indexed<T>& job, int64_t pick) {
  const int64_t word = job.indices[pick];
  const bool inside = word >= 0 && word < job.words;
  assert(inside && "indices must be at least 0 and below the number of rows of weight");
  return inside ? word : 0;
}

// A warp has one pick.
template <class T>
struct Score {
  int64_t threads;
  Indexed<T> job;
  T* scores;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const int64_t pick = thread / kWarp, lane = thread % kWarp, word = word_of(job, pick);
    const T* const x = job.input + DivMod(pick, job.picks).quotient * job.width;
    T sum = 0;
    with_storage<T>(job.stored, [&](auto stored) {
      using S = decltype(stored);
      const S* const row = static_cast<const S*>(job.weight) + word * job.stride;
      if (job.bias && lane == 0) sum = T(static_cast<const S*>(job.bias)[word]);
#pragma unroll 4
      for (int64_t e = lane; e < job.width; e += kWarp) sum += x[e] * T(row[e]);
    });
    sum = warp_sum(sum);
    if (lane == 0) scores[pick] = sum;
  }
};

// A thread has one entry of the input, and walks along its row's picks.
template <class T>
struct InputGradient {
  int64_t threads;
  Indexed<T> job;
  const T* d_scores;
  T* d_input;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod at(thread, job.width);
    const int64_t end = (at.quotient + 1) * job.picks;
    T total = 0;
    with_storage<T>(job.stored, [&](auto stored) {
      const auto* const column = static_cast<const decltype(stored)*>(job.weight) + at.remainder;
      for (int64_t pick = end - job.picks; pick < end;) {
        T sum = 0;  // of a stretch, to keep rounding down
#pragma unroll 4
        for (const int64_t stop = pick + 64 < end ? pick + 64 : end; pick < stop; ++pick) {
          sum += d_scores[pick] * T(column[word_of(job, pick) * job.stride]);
        }
        total += sum;
      }
    });
    d_input[thread] = total;
  }
};

// The gradient of the weight; or of the bias, whose input is one column of ones.
template <class T>
struct TableGradient {
  int64_t threads;
  Indexed<T> job;
  const T *d_scores, *input;
  int64_t width;
  Scattered<T> sums;

  STRUCTOPS_DEVICE void operator()(int64_t thread) const {
    const DivMod at(thread, width);
    T* const column = sums.copy_for(at.quotient) + at.remainder;
    for (int64_t pick = at.quotient; pick < job.rows * job.picks; pick += sums.walkers) {
      const T x = input ? input[DivMod(pick, job.picks).quotient * width + at.remainder] : T(1);
      sums.add(column + word_of(job, pick) * width, d_scores[pick] * x);
    }
  }
};

}  // namespace

template <class T>
void Indexed<T>::forward(T* scores, Executor on) const {
  launch_elementwise(on, Score<T>{rows * picks * kWarp, *this, scores});
}

template <class T>
void Indexed<T>::backward(const T* d_scores, T* d_input, T* d_weight, T* d_bias,
                          Executor on) const {
  if (d_input) launch_elementwise(on, InputGradient<T>{rows * width, *this, d_scores, d_input});
  const auto scatter = [&](T* result, const T* x, int64_t columns) {
    const int64_t items = rows * picks;
    sum_scattered(
        on, result, words * columns, items, ceil_div(items, words), [&](Scattered<T> sums) {
          launch_elementwise(
              on, TableGradient<T>{sums.walkers * columns, *this, d_scores, x, columns, sums});
        });
  };
  if (d_weight) scatter(d_weight, input, width);
  if (d_bias) scatter(d_bias, nullptr, 1);
}

template struct Indexed<float>;
template struct Indexed<double>;

}  // namespace structops::affine
