// Installs the exit handler that ends the process before Horovod's static destructors run.
#include "horovod/shutdown.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace hvd_sparse {

void skip_exit_handlers() {
  // Exit handlers run newest first. Unlike atexit(), on_exit() passes the exit status to them.
  on_exit(
      [](int status, void* /*argument*/) {
        static_cast<void>(std::fflush(nullptr));
        _exit(status);
      },
      nullptr);
}

}  // namespace hvd_sparse
