// The progress and the end state of one allreduce. The callbacks and the waiting thread each hold a
// shared pointer to it, so its condition variable outlives every notification.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "op/transport.h"

namespace hvd_sparse {

// Whether an allreduce has ended, and how. Every state but kPending is final, or "settled".
enum class State : std::uint8_t {
  kPending,
  kComplete,
  kFailed,     // the transport failed, or memory ran out
  kRejected,   // a message did not match this rank's allreduce
  kJoined,     // some ranks are in Horovod's join(); detail() is the number of the others
  kDisagreed,  // the ranks' settings differ; see op/preflight.h
};

// The handle on which a caller waits for an allreduce. Any thread may call its methods.
class Outcome {
 public:
  // Records the phase that begins. `phase` must be a string literal, since it is not copied.
  void enter(const char* phase);
  // Sets the final state, and wakes the waiting threads. Only the first call has an effect.
  void settle(State state, const char* detail = "") noexcept;
  // Waits until the outcome is settled or the time is up, and returns the state.
  State wait(double seconds);
  void set_introductions(std::string introductions);

  [[nodiscard]] const char* phase() const;
  [[nodiscard]] std::string detail() const;
  [[nodiscard]] std::string introductions() const;
  // Returns when the outcome was settled, in seconds on the clock of Python's time.monotonic().
  [[nodiscard]] double settled_at() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable settled_;
  State state_ = State::kPending;
  const char* phase_ = "";
  std::string detail_;
  std::string introductions_;
  double settled_at_ = 0;
};

using OutcomePtr = std::shared_ptr<Outcome>;

// Runs `work`, and turns an exception into a failure: one that escaped would end Horovod's thread.
void run_guarded(Outcome& outcome, const std::function<void()>& work) noexcept;

// Returns a callback that fails `outcome` on an error, and otherwise runs `next` guarded.
Done on_success(OutcomePtr outcome, std::function<void()> next);

}  // namespace hvd_sparse
