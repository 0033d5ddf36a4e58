// A recurrent layer on the CPU. Columns lie in the lanes, and a row's last vector is masked.
//
// Samples never meet, so each thread takes some through all the steps of a chunk, with w_hh packed
// once, and waits for no other. A large step of few samples is shared out by columns instead.
//
// Derived in nbs/recurrent/11_through_time.ipynb, and explained in nbs/recurrent/30_kernels.ipynb.
#include "recurrent/passes.h"
#include "recurrent/products_cpu.h"

namespace structops::recurrent {
namespace {

template <class T>
struct Columns {
  int64_t first;

  STRUCTOPS_INLINE static Vec<T> zero() { return Vec<T>{}; }
  STRUCTOPS_INLINE static Vec<T> only(Vec<T> value) { return value; }
  STRUCTOPS_INLINE Vec<T> load(const T* row) const { return structops::load<Vec<T>>(row + first); }
  STRUCTOPS_INLINE void store(T* row, Vec<T> value) const { structops::store(row + first, value); }
};

template <class T>
struct LastColumns : Columns<T> {
  int count;

  // Zero in the lanes past the row's end.
  STRUCTOPS_INLINE Vec<T> only(Vec<T> value) const {
    return load_first(reinterpret_cast<const T*>(&value), count);
  }
  STRUCTOPS_INLINE Vec<T> load(const T* row) const { return load_first(row + this->first, count); }
  STRUCTOPS_INLINE void store(T* row, Vec<T> value) const {
    store_first(row + this->first, value, count);
  }
};

template <class T>
struct Row {
  int64_t width;

  template <class Work>
  STRUCTOPS_INLINE void operator()(Work work) const {
    const int64_t whole = width & -kLanes<T>;
    for (int64_t first = 0; first < whole; first += kLanes<T>) work(Columns<T>{first});
    if (whole < width) work(LastColumns<T>{{whole}, static_cast<int>(width - whole)});
  }

  template <class Work>
  STRUCTOPS_INLINE T sum(Work work) const {
    Vec<T> total{};
    (*this)([&](auto at) { total += work(at); });
    return lane_sum(total);
  }
};

template <class T, class Job>
__attribute__((flatten, noinline)) void run_rows(const Job& job, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) job(row, Row<T>{job.width});
}

// One thread's samples.
template <class T>
struct Worker {
  int64_t begin, end;

  template <class Job>
  void run(const Job& job) const {
    run_rows<T>(job, begin, end);
  }

  void multiply(const Product<T>& p) const { Panels<T>(p).multiply_rows(begin, end); }
};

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

  // Packing is wasted on a row or two. And without wide vectors, torch's library may know better.
  void multiply(const Product<T>& p) const {
    const Panels<T> panels(p);
    const bool suits = p.packed || p.depth * p.columns <= 64 || (p.rows > 3 && kVectorBytes > 16);
    suits || panels.work() <= 20000 ? panels.multiply(threads_) : by_torch_(host_, *this, p);
  }

  Product<T> prepared(Product<T> p, int64_t steps) const {
    if (steps < 2) return p;
    const Panels<T> panels(p);
    panels.pack(p.packed = host_.allocate(panels.numbers()), threads_);
    return p;
  }

  template <class Step>
  void loop(int64_t count, const Product<T>& p, Step step) const {
    // Each thread would read all of w_hh, which takes a few samples to pay for.
    const double work = Panels<T>(p).work();
    if (!p.packed || p.rows < 4 * (threads_.for_work(work).count - 1)) {
      for (int64_t i = 0; i < count; ++i) step(i, *this);
      return;
    }
    const double gates = 100.0 * p.rows * ceil_div(p.depth, kLanes<T>);
    Threads threads = threads_.for_work(count * (work + gates));
    threads.count = std::min<int64_t>(threads.count, p.rows);
    threads.split(p.rows, [&](int, int64_t begin, int64_t end) {
      for (int64_t i = 0; i < count; ++i) step(i, Worker<T>{begin, end});
    });
  }

 private:
  Host<T>& host_;
  Threads threads_;
  mutable LibraryProduct<T> by_torch_;
};

}  // namespace

STRUCTOPS_DEFINE_PASSES(float)
STRUCTOPS_DEFINE_PASSES(double)

}  // namespace structops::recurrent
