// Sees every access that a kernel makes to memory, and fails the launch on a data race.
//
// Threads that take turns never lose an update, so `+=` in place of atomicAdd would give the right
// sum here. The kernels are therefore compiled with -fsanitize=thread, for its calls before each
// load and store, and this file answers those calls in place of ThreadSanitizer's runtime.
//
// Two accesses to one place, in one launch, race if they come from different threads, are not both
// reads or both atomic, and no barrier of a common block lies between them.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "state.h"

namespace emulator {
namespace {

// One word, as there are three for every two bytes that a launch touches. From the top: the block,
// the barriers that it has passed, the thread, and whether the access is atomic. Zero is no visit.
using Visit = uint64_t;
constexpr int kBlockShift = 33, kBarrierShift = 12, kThreadShift = 2;
constexpr Visit kAtomic = 2, kMade = 1;

Visit visit_now(Access access) {
  if (running.barriers >> (kBlockShift - kBarrierShift)) fail("too many barriers to tell apart");
  return Visit{running.block} << kBlockShift | Visit{running.barriers} << kBarrierShift |
         running.thread << kThreadShift | (access == Access::kAtomic) * kAtomic | kMade;
}

// The last write, and two reads: the later one may be the next writer's own.
struct History {
  Visit write, reads[2];
};

constexpr uintptr_t kGrain = 2, kPageBytes = 1024;
using Page = std::array<History, kPageBytes / kGrain>;
std::unordered_map<uintptr_t, Page> pages;
std::array<std::pair<uintptr_t, Page*>, 256> recent_pages;

Page& page_of(uintptr_t address) {
  const uintptr_t number = address / kPageBytes;
  auto& recent = recent_pages[number % recent_pages.size()];
  if (!recent.second || recent.first != number) recent = {number, &pages[number]};
  return *recent.second;
}

inline bool concurrent(Visit earlier, Visit now, bool shared) {
  if (!earlier) return false;
  const Visit changed = earlier ^ now;
  if (changed >> kBlockShift) return !shared;  // each block has shared memory of its own
  return changed >> kThreadShift && !(changed >> kBarrierShift);
}

[[noreturn, gnu::noinline]] void report_race(Visit earlier, Visit now, bool shared) {
  const auto name = [](Visit visit) {
    return "thread " + std::to_string(visit % (1 << kBarrierShift) >> kThreadShift) + " of block " +
           std::to_string(visit >> kBlockShift);
  };
  fail(std::string("data race in ") + (shared ? "shared" : "global") + " memory between " +
       name(earlier) + " and " + name(now));
}

inline void require_ordered(Visit earlier, Visit now, bool shared) {
  if (concurrent(earlier, now, shared) && !(earlier & now & kAtomic)) {
    report_race(earlier, now, shared);
  }
}

inline void record(History& history, Visit now, bool shared, Access access) {
  require_ordered(history.write, now, shared);
  if (access == Access::kRead) {
    if (concurrent(history.reads[0], now, shared)) history.reads[1] = history.reads[0];
    history.reads[0] = now;
  } else {
    for (const Visit read : history.reads) require_ordered(read, now, shared);
    history.write = now;
  }
}

void count(uintptr_t address, size_t bytes, Access access) {
  State& state = emulator_state;
  const bool watched = int64_t(address) >= state.watch_begin && int64_t(address) < state.watch_end;
  state.atomics += access == Access::kAtomic;
  state.bytes_written += access == Access::kWrite ? bytes : 0;
  state.watched_reads += access == Access::kRead && watched ? bytes : 0;
}

bool on_a_fibres_stack(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - running.stack < running.stack_bytes;
}

// Host code is instrumented too, and may be running in other threads.
bool in_kernel() { return on_a_fibres_stack(__builtin_frame_address(0)); }

}  // namespace

void note_access(const void* pointer, size_t bytes, Access access) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (on_a_fibres_stack(pointer) || !in_kernel()) return;
  const bool shared = address - running.shared < running.shared_capacity;
  if (shared && address + bytes > running.shared + running.shared_bytes) {
    fail("access past the end of shared memory");
  }
  if (!shared) count(address, bytes, access);
  if (!emulator_state.finds_races) return;
  const Visit now = visit_now(access);
  // A lone byte at an odd address has a history of its own, where nothing else is.
  const uintptr_t first = bytes == 1 && address % kGrain ? ~address : address;
  for (uintptr_t at = first, end = first + bytes; at < end;) {
    Page& page = page_of(at);
    for (const uintptr_t stop = std::min(end, (at | (kPageBytes - 1)) + 1); at < stop;
         at += kGrain) {
      record(page[at % kPageBytes / kGrain], now, shared, access);
    }
  }
}

void forget_accesses() {
  pages.clear();
  recent_pages = {};
}

// A GPU faults on a load or store that is not aligned to its size.
static void note_aligned(const void* address, size_t bytes, Access access) {
  if (reinterpret_cast<uintptr_t>(address) % bytes && in_kernel()) fail("misaligned address");
  note_access(address, bytes, access);
}

}  // namespace emulator

using emulator::Access;
using emulator::note_access;

#define HOOKS(bytes)                                                                        \
  void __tsan_read##bytes(void* at) { emulator::note_aligned(at, bytes, Access::kRead); }   \
  void __tsan_write##bytes(void* at) { emulator::note_aligned(at, bytes, Access::kWrite); } \
  void __tsan_unaligned_read##bytes(void* at) { note_access(at, bytes, Access::kRead); }    \
  void __tsan_unaligned_write##bytes(void* at) { note_access(at, bytes, Access::kWrite); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* at, size_t bytes) {
  note_access(at, bytes, Access::kRead);
}
void __tsan_write_range(void* at, size_t bytes) { note_access(at, bytes, Access::kWrite); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
}
