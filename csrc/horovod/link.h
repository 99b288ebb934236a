// A transport that enqueues on Horovod's own core.
#pragma once

#include <memory>
#include <string>

#include "op/transport.h"

namespace hvd_sparse {

// Returns a transport over a Horovod process set. `library` is Horovod's torch extension, already
// loaded. `rank` and `size` are those within the process set. Throws std::runtime_error, with the
// reason, if it cannot link to that library.
std::shared_ptr<Transport> link_to_horovod(const std::string& library, int process_set, int rank,
                                           int size);

}  // namespace hvd_sparse
