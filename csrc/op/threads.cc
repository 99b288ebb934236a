// Runs parallel loops on the OpenMP runtime that torch has loaded.
#include "op/threads.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cfenv>

namespace hvd_sparse {
namespace {

// About 50 microseconds of work, well above the cost of waking a thread.
constexpr std::int64_t kChunksPerTask = 32;

// The loop that the threads of one parallel region share.
struct Tasks {
  std::atomic<std::int64_t> next;
  std::int64_t end;
  const std::function<void(std::int64_t, std::int64_t)>* body;
  std::fenv_t arithmetic;  // the caller's floating-point environment
};

void run_tasks(void* data) {
  auto& tasks = *static_cast<Tasks*>(data);
  // Adopt the caller's floating-point environment. Flushing denormals is set per thread, and a
  // result must not depend on which thread computed it.
  std::fenv_t own;
  std::fegetenv(&own);
  std::fesetenv(&tasks.arithmetic);
  for (auto begin = tasks.next.fetch_add(kChunksPerTask); begin < tasks.end;
       begin = tasks.next.fetch_add(kChunksPerTask)) {
    (*tasks.body)(begin, std::min(begin + kChunksPerTask, tasks.end));
  }
  std::fesetenv(&own);
}

}  // namespace

Threads::Threads(const std::string& library, int limit) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return;
  parallel_ = reinterpret_cast<Parallel>(dlsym(handle, "GOMP_parallel"));
  dlclose(handle);
  if (parallel_ != nullptr) limit_ = std::max(limit, 1);
}

void Threads::for_chunks(std::int64_t begin, std::int64_t end,
                         const std::function<void(std::int64_t, std::int64_t)>& body) const {
  if (limit_ == 1 || end - begin < 2 * kChunksPerTask) {
    body(begin, end);
    return;
  }
  // Always ask for the whole team, because libgomp restarts threads when a team's size changes.
  Tasks tasks{{begin}, end, &body, {}};
  std::fegetenv(&tasks.arithmetic);
  parallel_(run_tasks, &tasks, limit_, 0);
}

bool all_of(const Threads& threads, ChunkRange chunks,
            const std::function<bool(ChunkRange)>& work) {
  std::atomic<bool> all{true};
  threads.for_chunks(chunks.begin, chunks.end, [&](std::int64_t begin, std::int64_t end) {
    if (!work(ChunkRange{begin, end})) all = false;
  });
  return all;
}

}  // namespace hvd_sparse
