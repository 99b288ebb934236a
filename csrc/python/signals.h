// Binds the signal handler of a rank's child processes.
#pragma once

#include <nanobind/nanobind.h>

namespace hvd_sparse {

void bind_signals(nanobind::module_& module);

}  // namespace hvd_sparse
