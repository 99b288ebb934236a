// Binds the thread that sends a rank's heartbeats.
#pragma once

#include <nanobind/nanobind.h>

namespace hvd_sparse {

void bind_heartbeat(nanobind::module_& module);

}  // namespace hvd_sparse
