// Lets a process exit when a peer has stopped answering. One of Horovod's static destructors waits
// for Horovod's thread, which under MPI then never ends.
#pragma once

namespace hvd_sparse {

// Makes exit() end the process, with its status, before any static destructor runs.
void skip_exit_handlers();

}  // namespace hvd_sparse
