// The Walsh-Hadamard transform on a CPU: shares out the rows, and stages those in half precision.
// Derived in nbs/butterfly/14_hadamard.ipynb.
#include "butterfly/hadamard_passes.h"
#include "butterfly/tile.h"
#include "common/cpu/scratch.h"

namespace structops::butterfly {
namespace {

Rows one_row(const void* data, const Hadamard& job) {
  Rows row;
  row.data = static_cast<char*>(const_cast<void*>(data));
  row.dtype = job.dtype, row.length = job.count, row.step = bytes_of(job.dtype);
  return row;
}

template <class T>
void run(const Hadamard& job, Threads threads) {
  const WalshHadamard<T> transform(job.low, job.high, job.scale);
  const int64_t piece = int64_t{1} << std::max(job.high, kCachedBits);
  threads = threads.for_work(0.5 * job.count * (job.high + 1) / kLanes<T>);
  threads.split(ceil_div(job.count, piece), [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t first = begin * piece; first < end * piece; first += piece) {
      const int64_t count = std::min(piece, job.count - first);
      if (bytes_of(job.dtype) == sizeof(T) && count % kLanes<T> == 0) {
        transform(static_cast<const T*>(job.input) + first, static_cast<T*>(job.output) + first,
                  count);
        continue;
      }
      const Window window{0, 0, 1, 1, ceil_div(count, kLanes<T>) * kLanes<T>, 1, first};
      const Scratch tile(window.width * sizeof(T));
      gather(one_row(job.input, job), window, tile.as<T>());
      transform(tile.as<T>(), tile.as<T>(), window.width);
      scatter(one_row(job.output, job), window, tile.as<T>());
    }
  });
}

}  // namespace

void hadamard(const Hadamard& job, Threads threads) {
  (job.dtype == Dtype::kFloat64 ? run<double> : run<float>)(job, threads);
}

}  // namespace structops::butterfly
