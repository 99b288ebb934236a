// How one allreduce is going. Callbacks and the waiter each hold a shared pointer, so its condition
// variable outlives every notification.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "op/transport.h"

namespace hvd_sparse {

enum class State : std::uint8_t {
  kPending,
  kComplete,
  kFailed,     // the transport failed, or memory ran out
  kRejected,   // a message did not match this rank's allreduce
  kJoined,     // some ranks have joined; the detail counts the others
  kDisagreed,  // the introductions differ
};

class Outcome {
 public:
  // `phase` must be a literal.
  void enter(const char* phase);
  // The first call decides.
  void settle(State state, const char* detail = "") noexcept;
  // Sleeps until it is settled, or the time is up.
  State wait(double seconds);
  void set_introductions(std::string introductions);

  [[nodiscard]] const char* phase() const;
  [[nodiscard]] std::string detail() const;
  [[nodiscard]] std::string introductions() const;
  // In seconds, on the clock of Python's time.monotonic().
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

// A callback that settles `outcome` on an error, and otherwise runs `next` guarded.
Done on_success(OutcomePtr outcome, std::function<void()> next);

}  // namespace hvd_sparse
