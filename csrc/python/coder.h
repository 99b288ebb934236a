// Binds the coder without a bucket, for the Python schedule.
#pragma once

#include <nanobind/nanobind.h>

namespace hvd_sparse {

void bind_coder(nanobind::module_& module);

}  // namespace hvd_sparse
