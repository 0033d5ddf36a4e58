// A recurrent layer on the CPU. Columns lie in the lanes, and a row's last vector is masked.
//
// Samples never meet, so each thread takes some through all the steps of a chunk, with w_hh packed
// once, and waits for no other. A large step of few samples goes to torch's product instead.
//
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#include "common/cpu/scratch.h"
#include "recurrent/packed_gemm.h"
#include "recurrent/passes.h"

namespace structops::recurrent {
namespace {

template <class T>
struct Columns {
  int64_t first;

  STRUCTOPS_INLINE static Vec<T> zero() { return Vec<T>{}; }
  STRUCTOPS_INLINE Vec<T> load(const T* row) const { return structops::load<Vec<T>>(row + first); }
  STRUCTOPS_INLINE void store(T* row, Vec<T> value) const { structops::store(row + first, value); }
};

template <class T>
struct LastColumns : Columns<T> {
  int count;

  STRUCTOPS_INLINE Vec<T> load(const T* row) const { return load_first(row + this->first, count); }
  STRUCTOPS_INLINE void store(T* row, Vec<T> value) const {
    store_first(row + this->first, value, count);
  }
};

template <class T, class Job>
__attribute__((flatten, noinline)) void run_rows(const Job& job, int64_t begin, int64_t end) {
  const int64_t width = job.width, whole = width - width % kLanes<T>;
  for (int64_t row = begin; row < end; ++row) {
    job(row, [=](auto work) {
      for (int64_t first = 0; first < whole; first += kLanes<T>) work(Columns<T>{first});
      if (whole < width) work(LastColumns<T>{{whole}, static_cast<int>(width - whole)});
    });
  }
}

template <class T>
class Machine {
 public:
  static constexpr int64_t kChunkBytes = 1 << 20;

  Machine(Host<T>& host, Threads threads) : host_(host), threads_(threads) {}

  template <class Job>
  void run(const Job& job) const {
    threads_.for_work(4.0 * job.rows * ceil_div(job.width, kLanes<T>))
        .split(job.rows, [&](int, int64_t begin, int64_t end) { run_rows<T>(job, begin, end); });
  }

  // Its rows lie end to end, so each thread's share is one long row.
  void run(const Assign<T>& job) const {
    const int64_t total = job.rows * job.width;
    threads_.for_work(4.0 * total / kLanes<T>).split(total, [&](int, int64_t begin, int64_t end) {
      run_rows<T>(Assign<T>{1, end - begin, within(job.from, begin), job.to + begin, job.adds}, 0,
                  1);
    });
  }

  void multiply(const Product<T>& p) const {
    // A deep sum is more accurate in torch's blocks. Its products are slow for a tiny right factor.
    const bool tiny = p.depth * p.columns <= 64;
    if ((work(p) > 20000 && !tiny) || p.depth > 1024) return host_.multiply(p);
    const Scratch memory(Panels<T>::numbers(p.depth, p.columns) * sizeof(T));
    for (int64_t g = 0; g < p.count; ++g) {
      const Panels<T> panels(memory.as<T>(), p.depth, p.columns);
      panels.pack(p.b.data + g * p.b.apart, p.b.down, p.b.across);
      threads_.for_work(work(p) / p.count).split(p.rows, [&](int, int64_t begin, int64_t end) {
        multiply_rows(p, g, panels, begin, end);
      });
    }
  }

  void prepare(const Product<T>& p, int64_t steps) {
    // Each thread would read all of w_hh, so with few samples for each, torch shares it out better.
    if (steps < 2 || p.rows < 4 * (threads_.for_work(work(p)).count - 1)) return;
    packed_ = host_.allocate(p.count * Panels<T>::numbers(p.depth, p.columns));
    threads_.for_work(work(p) / p.rows * 4).run(p.count, [&](int64_t g) {
      panels(p, g).pack(p.b.data + g * p.b.apart, p.b.down, p.b.across);
    });
    each_step_ = p;
  }

  template <class StepAt>
  void loop(int64_t count, StepAt step_at) const {
    if (!packed_) return step_by_step(*this, count, step_at);
    const double gates = 100.0 * each_step_.rows * ceil_div(each_step_.depth, kLanes<T>);
    Threads threads = threads_.for_work(count * (work(each_step_) + gates));
    threads.count = std::min<int64_t>(threads.count, each_step_.rows);
    threads.split(each_step_.rows, [&](int, int64_t begin, int64_t end) {
      for (int64_t i = 0; i < count; ++i) {
        const auto [job, product] = step_at(i);
        run_rows<T>(job, begin, end);
        for (int64_t g = 0; g < product.count; ++g) {
          multiply_rows(product, g, panels(product, g), begin, end);
        }
      }
    });
  }

 private:
  // In vector multiply-adds.
  static double work(const Product<T>& p) {
    return 1.0 * p.count * p.rows * p.depth * ceil_div(p.columns, kLanes<T>);
  }

  static void multiply_rows(const Product<T>& p, int64_t g, Panels<T> b, int64_t begin,
                            int64_t end) {
    b.multiply(p.a.data + g * p.a.apart + begin * p.a.down, p.a.down, p.a.across, end - begin,
               p.c + (g * p.rows + begin) * p.columns);
  }

  Panels<T> panels(const Product<T>& p, int64_t g) const {
    return {packed_ + g * Panels<T>::numbers(p.depth, p.columns), p.depth, p.columns};
  }

  Host<T>& host_;
  Threads threads_;
  T* packed_ = nullptr;
  Product<T> each_step_{};
};

}  // namespace

STRUCTOPS_DEFINE_PASSES(float)
STRUCTOPS_DEFINE_PASSES(double)

}  // namespace structops::recurrent
