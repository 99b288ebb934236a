// Allocates memory that outlives a step. Large blocks get pages of their own. In malloc's heap they
// would lie among the gradients, which are freed at every step, and keep the heap from shrinking.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>
#include <vector>

// Use only the heap under AddressSanitizer, which guards nothing else. The heap is also where
// tests/native makes allocations fail.
#if defined(__SANITIZE_ADDRESS__)
#define HVD_SPARSE_HEAP_ONLY
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define HVD_SPARSE_HEAP_ONLY
#endif
#endif

namespace hvd_sparse {

constexpr bool gets_own_pages([[maybe_unused]] std::size_t bytes) {
#ifdef HVD_SPARSE_HEAP_ONLY
  return false;
#else
  return bytes >= std::size_t{128} * 1024;  // glibc's mmap threshold, until a free raises it
#endif
}

// Returns a block for release_lasting() to free, or throws std::bad_alloc.
inline void* allocate_lasting(std::size_t bytes) {
  if (!gets_own_pages(bytes)) return ::operator new(bytes);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return pages;
}

inline void release_lasting(void* memory, std::size_t bytes) noexcept {
  if (gets_own_pages(bytes)) {
    munmap(memory, bytes);
  } else {
    ::operator delete(memory);
  }
}

// Lets a standard container use allocate_lasting().
template <typename T>
struct LastingAllocator {
  using value_type = T;

  T* allocate(std::size_t count) { return static_cast<T*>(allocate_lasting(count * sizeof(T))); }
  void deallocate(T* values, std::size_t count) { release_lasting(values, count * sizeof(T)); }
  bool operator==(const LastingAllocator& /*other*/) const { return true; }
  bool operator!=(const LastingAllocator& /*other*/) const { return false; }
};

using Residual = std::vector<float, LastingAllocator<float>>;

}  // namespace hvd_sparse
