// Lets Horovod's thread sleep where Open MPI would have it spin.
//
// That thread meets its peers in an allreduce every millisecond, with or without work, and Open MPI
// waits by polling. On a rank that has no core to spare, this takes time from training. So a
// callback in Open MPI's polling loop naps, for a small share of the time for which nothing has
// happened.
#pragma once

#include <string>

namespace hvd_sparse::idling {

// Call it after each start of Horovod, whose torch extension is `library`. Under any other MPI, or
// Gloo, it does nothing.
void install(const std::string& library);

// While no op is open on this rank, no peer can be waiting for it, so the naps may be long. Each of
// these calls ends the present nap.
void set_script_is_waiting(bool is_waiting);
void op_begins();
void op_ends();

}  // namespace hvd_sparse::idling
