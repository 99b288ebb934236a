// Checks that an allreduce can start, for callers that have not made sure of it themselves.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "op/outcome.h"
#include "op/transport.h"

namespace hvd_sparse {

constexpr int kMaxRanks = 1 << 14;

// What a rank tells the others about itself before an allreduce.
struct Introduction {
  std::string line;  // ends in a newline; up to its first tab, it must be alike on all ranks
  bool is_new = false;
};

// Counts the ranks that have not joined: Horovod crashes or hangs in any other collective while
// one has. Then, if any rank's introduction is new, it gathers and compares them all. Calls
// `proceed`, or settles `outcome`.
void preflight(const std::shared_ptr<Transport>& transport, const std::string& name,
               const Introduction& introduction, const OutcomePtr& outcome,
               const std::function<void()>& proceed);

}  // namespace hvd_sparse
