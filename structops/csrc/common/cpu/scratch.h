// Aligned, uninitialised working memory.
//
// Fresh pages cost more than the arithmetic done on them, so each thread keeps its last buffer for
// the next call, if it is small.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

#include "common/cpu/huge_pages.h"

namespace structops {

class Scratch {
 public:
  explicit Scratch(size_t bytes) {
    if (bytes <= kept().bytes) {
      std::swap(buffer_, kept());
    } else {
      buffer_ = {Memory(::operator new(bytes, kAlignment)), bytes};
      prefer_huge_pages(buffer_.memory.get(), bytes);
    }
  }

  ~Scratch() {
    if (buffer_.bytes <= kKeptBytes && buffer_.bytes > kept().bytes) std::swap(buffer_, kept());
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(buffer_.memory.get());
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kKeptBytes = 0;  // a reused buffer would hide overruns
#else
  static constexpr size_t kKeptBytes = 4 << 20;
#endif
  static constexpr std::align_val_t kAlignment{128};

  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };
  using Memory = std::unique_ptr<void, Free>;

  struct Buffer {
    Memory memory;
    size_t bytes = 0;
  };

  static Buffer& kept() {
    thread_local Buffer buffer;
    return buffer;
  }

  Buffer buffer_;
};

}  // namespace structops
