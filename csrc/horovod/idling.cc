#include "horovod/idling.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <mutex>

namespace hvd_sparse::idling {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kQuietTimePerNap = 8;
constexpr Clock::duration kShortestNap = 25us;  // The kernel would round a shorter one up.
constexpr Clock::duration kLongestNapWithOps = 1ms;
constexpr Clock::duration kLongestNap = 50ms;
// A turn of the polling loop that takes more processor time than this has moved a payload.
constexpr std::chrono::nanoseconds kBusyTurn = 50us;

struct State {
  std::mutex mutex;
  std::condition_variable wakeup;
  Clock::time_point last_event;
  int open_ops = 0;
  bool script_is_waiting = false;
  int installation = 0;
  int polling_threads = 0;  // since the last installation
};

// Never destroyed, since Horovod's thread may outlive the static objects.
State& state() {
  static auto* const kState = new State;
  return *kState;
}

std::chrono::nanoseconds processor_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Open MPI calls this in each turn of its polling loop. The result counts the events it has
// handled.
int nap() {
  thread_local int known_installation = 0;
  thread_local std::chrono::nanoseconds last_turn{};
  const bool was_busy = processor_time() - last_turn > kBusyTurn;
  State& shared = state();
  {
    std::unique_lock lock(shared.mutex);
    if (known_installation != shared.installation) {
      known_installation = shared.installation;
      ++shared.polling_threads;
    }
    // A second thread makes MPI calls of which we know nothing, as mpi4py does.
    const bool has_ops =
        shared.open_ops > 0 || shared.script_is_waiting || shared.polling_threads > 1;
    const Clock::time_point now = Clock::now();
    if (was_busy && has_ops) shared.last_event = now;
    const Clock::duration length = std::min((now - shared.last_event) / kQuietTimePerNap,
                                            has_ops ? kLongestNapWithOps : kLongestNap);
    if (length >= kShortestNap) shared.wakeup.wait_for(lock, length);
  }
  last_turn = processor_time();
  return 0;
}

template <typename Change>
void note_event(Change change) {
  State& shared = state();
  {
    const std::lock_guard lock(shared.mutex);
    change(shared);
    shared.last_event = Clock::now();
  }
  shared.wakeup.notify_all();
}

}  // namespace

void install(const std::string& library) {
  using Register = int (*)(int (*)());
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return;
  note_event([](State& shared) {
    ++shared.installation;
    shared.polling_threads = 0;
  });
  // Open MPI ignores a callback that it has already.
  if (void* add = dlsym(handle, "opal_progress_register")) reinterpret_cast<Register>(add)(nap);
}

void set_script_is_waiting(bool is_waiting) {
  note_event([is_waiting](State& shared) { shared.script_is_waiting = is_waiting; });
}

void op_begins() {
  note_event([](State& shared) { ++shared.open_ops; });
}

void op_ends() {
  note_event([](State& shared) { --shared.open_ops; });
}

}  // namespace hvd_sparse::idling
