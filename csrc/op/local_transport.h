// A transport for ranks in one process, used by tests and convergence studies. The last rank to
// enter a collective moves the data and runs every rank's callback. If some rank never enters a
// collective, the other ranks' buckets are never freed.
#pragma once

#include <memory>
#include <vector>

#include "op/transport.h"

namespace hvd_sparse {

// Returns one transport for each rank, all connected to each other.
std::vector<std::shared_ptr<Transport>> make_local_transports(int size);

}  // namespace hvd_sparse
