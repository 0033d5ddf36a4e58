// Chooses the sizes of plan.h: a call's jobs, tiles, stages and panels.
// Derived in nbs/butterfly/11_multiply.ipynb, and explained in nbs/butterfly/30_kernel.ipynb.
#include "butterfly/plan.h"

#include <algorithm>
#include <numeric>

namespace structops::butterfly {
namespace {

// Lines in a tile. Loading a twiddle costs as much as using it on two or three lines, so a tile has
// the least number even if it then outgrows L2.
constexpr int64_t kLeastLines = 16, kMostLines = 32;
// Half of a small L1 and of a small L2: twiddles stream through the other half.
constexpr int64_t kPanelBytes = 16 << 10, kTileBytes = 256 << 10;
// With fewer lines each, threads do better to share out the positions.
constexpr int64_t kFewLines = 4;
// Factors in a stage of scattered panels. Each doubles the streams of twiddles read at once.
constexpr int kUpperBits = 4;
// Below this much, extra memory is not worth saving.
constexpr int64_t kSmallBytes = 256 << 10;

int floor_log2(int64_t n) { return ceil_log2(n + 1) - 1; }

}  // namespace

Plan::Plan(const Chain& chain, int64_t rows, Pass pass, Threads available)
    : numbers(Numbers::of(chain.dtype)), rows(rows), width(int64_t{1} << chain.log_n) {
  const bool backward = pass == Pass::kBackward || pass == Pass::kLevelsBackward;
  const bool fused = pass == Pass::kForward || pass == Pass::kBackward;
  fold = std::max<int64_t>(1, 2 * numbers.lanes / width);
  vectors = width * fold / numbers.lanes;
  const int64_t line_bytes = vectors * numbers.vector_bytes, all_lines = ceil_div(rows, fold);
  const int64_t factors = chain.nblocks * chain.log_n, twiddle_lines = chain.tied ? 4 : 2 * factors;

  // Loading the twiddles counts as two more lines.
  double work = 2.0 * (all_lines + 2) * chain.nstack * vectors * factors * numbers.parts *
                numbers.parts * (backward ? 4 : 1);
  // With very few rows, threads pass the data to each other between stages, which must be earned.
  if (all_lines * chain.nstack < 2 * kFewLines) work /= 8;
  const Threads threads = available.for_work(work);
  const int64_t wanted = threads.count / std::gcd<int64_t>(threads.count, chain.nstack);
  shares = std::min(wanted, all_lines);
  // Each share after the first needs a twiddle gradient of its own.
  if (backward && twiddle_lines * line_bytes * shares > kSmallBytes) {
    shares = std::min(shares, 2 + all_lines / (2 * twiddle_lines));
  }
  const bool few_rows = shares < wanted || (wanted > 1 && all_lines < wanted * kFewLines);
  const bool long_rows = line_bytes * kFewLines > kTileBytes;
  const bool split = threads.count > 1 && fused && !(backward && chain.tied) &&
                     (few_rows || long_rows) && vectors >= 64 * threads.count;
  if (split) shares = 1;
  (split ? panel_threads : job_threads) = threads;

  const int64_t job_lines = ceil_div(all_lines, shares);
  if (!fused) {
    lines = std::clamp<int64_t>(kTileBytes / 4 / line_bytes, 1, std::min(kMostLines, job_lines));
    tile_bytes = lines * line_bytes;
    return;
  }

  // A backward's tiles and extra gradients stay within 2 inputs and 2.5 twiddles, which keeps a
  // training step within 4 of each.
  const int64_t busy = std::min<int64_t>(job_threads.count, shares * chain.nstack);
  const int64_t spare = (2 * all_lines + (7 - 2 * shares) * twiddle_lines / 2) * chain.nstack;
  const int64_t budget = std::max(spare, kSmallBytes / line_bytes) / busy;
  const int shrink = backward ? 2 : 1;  // as it holds several tiles and panels at once
  for (int64_t most = std::clamp(kTileBytes / shrink / line_bytes, kLeastLines, kMostLines);;
       most = lines - 1) {
    lines = ceil_div(job_lines, ceil_div(job_lines, most));
    const int64_t fit = std::max<int64_t>(4, kPanelBytes / shrink / (lines * numbers.vector_bytes));
    cut_stages(chain, std::min(vectors, int64_t{1} << floor_log2(fit)));
    if (!backward || lines == 1 || lines * static_cast<int64_t>(stages.size() + 1) <= budget) break;
  }
  tile_bytes = lines * line_bytes;
}

// The stage with the smallest strides fills a panel with neighbours; the others share the rest.
void Plan::cut_stages(const Chain& chain, int64_t panel_vectors) {
  const int all_bits = floor_log2(vectors), panel_bits = floor_log2(panel_vectors);
  const int lowest = std::min(chain.log_n, floor_log2(numbers.lanes) + panel_bits);
  Stage block[64];
  Stage* end = block;
  *end++ = {0, lowest, 0, panel_bits, 1};
  int left = ceil_div(all_bits - panel_bits, std::min(panel_bits, kUpperBits));
  for (int low = panel_bits; left > 0; --left) {
    const int bits = ceil_div(all_bits - low, left);
    *end++ = {0, bits, low, bits, panel_vectors >> bits};
    low += bits;
  }
  if (!chain.increasing_stride) std::reverse(block, end);
  stages.clear();
  for (int64_t b = 0, first = 0; b < chain.nblocks; ++b) {
    for (Stage* stage = block; stage != end; ++stage) {
      stage->first = first;
      first += stage->count;
      stages.push_back(*stage);
    }
    std::reverse(block, end);
  }
  longest_stage = lowest;
  panel_bytes = panel_vectors * lines * numbers.vector_bytes;
}

int64_t Plan::first_row(int64_t share) const {
  return std::min(rows, share_start(ceil_div(rows, fold), shares, share) * fold);
}

}  // namespace structops::butterfly
