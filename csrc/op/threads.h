// Borrows torch's OpenMP threads. The library links to no OpenMP runtime: a second one in the
// process would start a second pool on the same cores.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "op/layout.h"

namespace hvd_sparse {

// A handle that runs loops over chunks in parallel.
class Threads {
 public:
  Threads() = default;  // the calling thread alone

  // Uses up to `limit` threads of the OpenMP runtime of `library`, which must already be loaded. If
  // there is no such runtime, only the calling thread works.
  Threads(const std::string& library, int limit);

  [[nodiscard]] int limit() const { return limit_; }

  // Calls `body(begin, end)` on ranges that cover [begin, end) once. `body` must not throw.
  void for_chunks(std::int64_t begin, std::int64_t end,
                  const std::function<void(std::int64_t, std::int64_t)>& body) const;

 private:
  // GOMP_parallel, which LLVM's and Intel's runtimes offer too.
  using Parallel = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  Parallel parallel_ = nullptr;
  int limit_ = 1;
};

// Runs `work` on ranges that cover `chunks`, and tells whether it returned true for all.
bool all_of(const Threads& threads, ChunkRange chunks, const std::function<bool(ChunkRange)>& work);

}  // namespace hvd_sparse
