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
  std::string line;     // ends in a newline; the part before the first tab must match on all ranks
  bool is_new = false;  // asks all ranks to compare their lines
};

// Calls `proceed` if all ranks are present and agree, and otherwise settles `outcome`.
//
// An allreduce first counts the ranks that are not in Horovod's join(), because any other
// collective would crash or hang while one is. Then, if any rank's introduction is new, all
// introductions are gathered and compared.
void preflight(const std::shared_ptr<Transport>& transport, const std::string& name,
               const Introduction& introduction, const OutcomePtr& outcome,
               const std::function<void()>& proceed);

}  // namespace hvd_sparse
