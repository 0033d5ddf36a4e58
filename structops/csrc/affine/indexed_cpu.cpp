// The indexed linear layer on the CPU. Its time is that of fetching rows of the table, so rows are
// read four at a time, from end to end, while the next four are prefetched.
//
// For the table's gradient, the picks are sorted by word. Each row of it is then written once, by
// one thread, and its terms come from the input, which is small enough to stay in the cache.
//
// Derived in nbs/affine/12_indexed.ipynb, and explained in nbs/affine/30_kernels.ipynb.
#include <vector>

#include "affine/kernels.h"
#include "common/cpu/load_store.h"

namespace structops::affine {
namespace {

// Calls f(e, count, vectors) along N rows from place `at` of a list that has `end`. row_at(place)
// is a row's address, and count is kLanes but for the last vectors.
template <class Read, int N, class RowAt, class F>
STRUCTOPS_INLINE void along_rows(int64_t width, int64_t at, int64_t end, RowAt row_at, F f) {
  using V = decltype(Read::whole(nullptr));
  constexpr int kCount = kLanes<ScalarOf<V>>;
  const typename Read::Stored *rows[N], *later[N];
#pragma GCC unroll 4
  for (int r = 0; r < N; ++r)
    rows[r] = row_at(at + r), later[r] = row_at(std::min(at + r + 4, end - 1));
  V values[N];
  int64_t e = 0;
  for (; e + kCount <= width; e += kCount) {
#pragma GCC unroll 4
    for (int r = 0; r < N; ++r)
      __builtin_prefetch(later[r] + e), values[r] = Read::whole(rows[r] + e);
    f(e, +kCount, values);
  }
  if (e == width) return;
#pragma GCC unroll 4
  for (int r = 0; r < N; ++r) {
    __builtin_prefetch(later[r] + e), values[r] = Read::first(rows[r] + e, width - e);
  }
  f(e, static_cast<int>(width - e), values);
}

// Calls f(place, N) for groups of places that cover [begin, end), with N a constant.
template <class F>
STRUCTOPS_INLINE void in_groups(int64_t begin, int64_t end, F f) {
  for (; begin + 4 <= end; begin += 4) f(begin, std::integral_constant<int, 4>{});
  if (begin + 2 <= end) f(begin, std::integral_constant<int, 2>{}), begin += 2;
  if (begin < end) f(begin, std::integral_constant<int, 1>{});
}

template <class T>
STRUCTOPS_INLINE Vec<T> load_some(const T* from, int count) {
  return count == kLanes<T> ? load<Vec<T>>(from) : load_first(from, count);
}

// Sums rows times coefficients. A long sum moves on to float64, a stretch at a time.
template <class T>
class Combiner {
 public:
  explicit Combiner(int64_t width) : width_(width), sums_(ceil_div(width, kLanes<T>) * kLanes<T>) {}

  // to = the sum over places [begin, end), of a list that has `last`.
  template <class Read, class RowAt, class Coefficient>
  __attribute__((flatten)) void sum(int64_t begin, int64_t end, int64_t last, RowAt row_at,
                                    Coefficient coefficient, T* to) {
    constexpr int64_t kStretch = 256;
    const bool is_long = end - begin > kStretch;
    if (is_long) totals_.assign(width_, 0);
    T* const sums = sums_.data();
    do {
      std::fill(sums_.begin(), sums_.end(), 0);
      in_groups(begin, std::min(end, begin + kStretch), [&](int64_t at, auto n) {
        constexpr int N = decltype(n)::value;
        T c[N];
        for (int r = 0; r < N; ++r) c[r] = coefficient(at + r);
        along_rows<Read, N>(width_, at, last, row_at, [&](int64_t e, int, const Vec<T>* values) {
          Vec<T> term = c[0] * values[0];
#pragma GCC unroll 4
          for (int r = 1; r < N; ++r) term += c[r] * values[r];
          store(sums + e, load<Vec<T>>(sums + e) + term);
        });
      });
      for (int64_t e = 0; is_long && e < width_; ++e) totals_[e] += sums[e];
    } while ((begin += kStretch) < end);
    is_long ? std::copy_n(totals_.data(), width_, to) : std::copy_n(sums, width_, to);
  }

 private:
  int64_t width_;
  std::vector<T> sums_;
  std::vector<double> totals_;
};

template <class T>
Threads threads_for(const Indexed<T>& job, Threads all, double more_rows = 0) {
  return all.for_work((1.0 * job.rows * job.picks + more_rows) * (8 + 2 * job.width / kLanes<T>));
}

// The table's row for each pick.
template <class Read, class T>
auto picked_rows(const Indexed<T>& job) {
  return [table = static_cast<const typename Read::Stored*>(job.weight), indices = job.indices,
          stride = job.stride](int64_t pick) { return table + indices[pick] * stride; };
}

template <class Read, class T>
__attribute__((flatten)) void score(const Indexed<T>& job, int64_t begin, int64_t end, T* scores) {
  const auto* const bias = static_cast<const typename Read::Stored*>(job.bias);
  for (int64_t row = begin / job.picks; row * job.picks < end; ++row) {
    const T* const x = job.input + row * job.width;
    const int64_t first = std::max(begin, row * job.picks);
    in_groups(first, std::min(end, (row + 1) * job.picks), [&](int64_t at, auto n) {
      constexpr int N = decltype(n)::value;
      Vec<T> sums[N] = {};
      T starts[N];
      for (int r = 0; r < N; ++r) starts[r] = bias ? Read::one(bias + job.indices[at + r]) : 0;
      along_rows<Read, N>(job.width, at, end, picked_rows<Read>(job),
                          [&](int64_t e, int count, const Vec<T>* values) {
                            const Vec<T> own = load_some(x + e, count);
#pragma GCC unroll 4
                            for (int r = 0; r < N; ++r) sums[r] += own * values[r];
                          });
#pragma GCC unroll 4
      for (int r = 0; r < N; ++r) scores[at + r] = lane_sum(sums[r]) + starts[r];
    });
  }
}

// The picks in the order of their words, by a counting sort. Word w has [starts[w], starts[w + 1]).
template <class T>
struct ByWord {
  struct Pick {
    const T* input;
    T d_score;
  };

  std::vector<int64_t> starts;
  std::vector<Pick> picks;

  ByWord(const Indexed<T>& job, const T* d_scores)
      : starts(job.words + 2), picks(job.rows * job.picks) {
    for (size_t at = 0; at < picks.size(); ++at) ++starts[job.indices[at] + 2];
    for (size_t w = 1; w < starts.size(); ++w) starts[w] += starts[w - 1];
    for (int64_t row = 0, at = 0; row < job.rows; ++row) {
      for (int64_t k = 0; k < job.picks; ++k, ++at) {
        picks[starts[job.indices[at] + 1]++] = {job.input + row * job.width, d_scores[at]};
      }
    }
    starts.pop_back();
  }

  // Writing a word's row costs about as much as adding this many terms to it.
  static constexpr int64_t kRowCost = 4;
  int64_t cost(int64_t words) const { return starts[words] + kRowCost * words; }

  // How many words it takes to reach this cost.
  int64_t words_for(int64_t goal) const {
    const auto short_of = [&](const int64_t& start) { return cost(&start - starts.data()) < goal; };
    return std::partition_point(starts.begin(), starts.end(), short_of) - starts.begin();
  }
};

}  // namespace

template <class T>
void Indexed<T>::forward(T* scores, Executor on) const {
  with_storage<T>(stored, [&](auto read) {
    threads_for(*this, on).split(rows * picks, [&](int, int64_t begin, int64_t end) {
      score<decltype(read)>(*this, begin, end, scores);
    });
  });
}

template <class T>
void Indexed<T>::backward(const T* d_scores, T* d_input, T* d_weight, T* d_bias,
                          Executor on) const {
  if (d_input) {
    with_storage<T>(stored, [&](auto read) {
      using Read = decltype(read);
      threads_for(*this, on).split(rows, [&](int, int64_t begin, int64_t end) {
        Combiner<T> combiner(width);
        for (int64_t row = begin; row < end; ++row) {
          combiner.template sum<Read>(
              row * picks, (row + 1) * picks, end * picks, picked_rows<Read>(*this),
              [=](int64_t at) { return d_scores[at]; }, d_input + row * width);
        }
      });
    });
  }
  if (!d_weight && !d_bias) return;
  const ByWord<T> sorted(*this, d_scores);
  const auto* const list = sorted.picks.data();
  threads_for(*this, on, words).split(sorted.cost(words), [&](int, int64_t begin, int64_t end) {
    Combiner<T> combiner(width);
    for (int64_t w = sorted.words_for(begin), stop = sorted.words_for(end); w < stop; ++w) {
      const int64_t first = sorted.starts[w], last = sorted.starts[w + 1];
      if (d_weight) {
        combiner.template sum<FullPrecision<T>>(
            first, last, rows * picks, [=](int64_t at) { return list[at].input; },
            [=](int64_t at) { return list[at].d_score; }, d_weight + w * width);
      }
      if (!d_bias) continue;
      double total = 0;
      for (int64_t at = first; at < last; ++at) total += list[at].d_score;
      d_bias[w] = total;
    }
  });
}

template struct Indexed<float>;
template struct Indexed<double>;

}  // namespace structops::affine
