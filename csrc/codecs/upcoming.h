// Prefetches the next chunk while the kernels work on the current one, which is in the cache.
// Memory is slower than the kernels, so each pass over a chunk prefetches a part, to keep it busy.
#pragma once

#include <cstdint>

#include "codecs/bits.h"

namespace hvd_sparse {

constexpr int kChunkValues = 4096;
constexpr int kLineValues = 16;  // the float32 values of a cache line

// The range of the next chunk's values that one pass over the current chunk prefetches.
struct Share {
  int begin;
  int end;
};

constexpr Share kWhileAdding = {0, kChunkValues / 4};
constexpr Share kWhileEncoding = {kWhileAdding.end, kChunkValues};

// The addresses of the next chunk. They are only prefetched, never dereferenced.
struct Upcoming {
  const void* input = nullptr;
  const float* residual = nullptr;
  int input_value_bytes = 0;
  const float* momentum = nullptr;

  // Prefetches the part of `share` that is due while a pass works on `count` values from `index`
  // on. It must be inlined, because GCC sees no effect in it and drops the calls that remain.
  [[gnu::always_inline]] void prefetch(Share share, unsigned index, unsigned count) const {
    if (input == nullptr) return;  // each prefetch of an unmapped address walks the page tables
    const unsigned size = share.end - share.begin;
    const std::int64_t first = share.begin + index * size / kChunkValues;
    for (std::int64_t i = 0; i < count * size / kChunkValues; i += kLineValues) {
      __builtin_prefetch(static_cast<const Byte*>(input) + (first + i) * input_value_bytes, 0, 2);
      __builtin_prefetch(residual + first + i, 0, 2);
      if (momentum != nullptr) __builtin_prefetch(momentum + first + i, 0, 2);
    }
  }
};

}  // namespace hvd_sparse
