// Huge pages for large blocks of fresh memory.
//
// The first touch of each 4 kB page is a fault, and those take several times longer than a kernel
// that fills the block. Many Linux systems give out pages of 2 MB only when asked. NumPy asks from
// the same size on.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace structops {

constexpr size_t kLeastHugeBytes = 4 << 20;

// Only pages that lie wholly within the block are asked for. A refusal changes nothing.
inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (bytes < kLeastHugeBytes) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage,
                  end = (start + bytes) / kPage * kPage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace structops
