// The thread-safe state of an allreduce, and the guards that turn exceptions into failures.
#include "op/outcome.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace hvd_sparse {

void Outcome::enter(const char* phase) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
}

void Outcome::settle(State state, const char* detail) noexcept {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kPending) return;
  state_ = state;
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  settled_at_ = std::chrono::duration<double>(now).count();
  try {
    detail_ = detail;
  } catch (const std::bad_alloc&) {
    detail_ = "out of memory";  // short enough to need no allocation
  }
  settled_.notify_all();
}

State Outcome::wait(double seconds) {
  constexpr double kLongestSeconds = 1e9;  // far more would overflow the clock
  std::unique_lock lock(mutex_);
  if (seconds > 0) {
    settled_.wait_for(lock, std::chrono::duration<double>(std::min(seconds, kLongestSeconds)),
                      [this] { return state_ != State::kPending; });
  }
  return state_;
}

void Outcome::set_introductions(std::string introductions) {
  const std::lock_guard lock(mutex_);
  introductions_ = std::move(introductions);
}

const char* Outcome::phase() const {
  const std::lock_guard lock(mutex_);
  return phase_;
}

std::string Outcome::detail() const {
  const std::lock_guard lock(mutex_);
  return detail_;
}

std::string Outcome::introductions() const {
  const std::lock_guard lock(mutex_);
  return introductions_;
}

double Outcome::settled_at() const {
  const std::lock_guard lock(mutex_);
  return settled_at_;
}

void run_guarded(Outcome& outcome, const std::function<void()>& work) noexcept {
  try {
    work();
  } catch (const std::bad_alloc&) {
    outcome.settle(State::kFailed, "out of memory");
  } catch (const std::exception& error) {
    outcome.settle(State::kFailed, error.what());
  } catch (...) {
    outcome.settle(State::kFailed, "an unknown exception");
  }
}

Done on_success(OutcomePtr outcome, std::function<void()> next) {
  return [outcome = std::move(outcome), next = std::move(next)](const char* error) {
    if (error != nullptr) {
      outcome->settle(State::kFailed, error);
    } else {
      run_guarded(*outcome, next);
    }
  };
}

}  // namespace hvd_sparse
