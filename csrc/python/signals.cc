// Lets a child process survive a signal that its rank catches, unless the rank sent it.
// This cannot be Python, whose handlers are not told who sent a signal.
#include "python/signals.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <string_view>

namespace hvd_sparse {
namespace {

std::array<struct sigaction, NSIG> earlier_actions;
pid_t rank_id = 0;

// Returns whether a process catches a signal. It runs in a signal handler, so it must not allocate.
bool catches(pid_t process, int number) {
  constexpr int kFieldsFromNameToMask = 32;  // proc(5) lists comm as field 2, and sigcatch as 34
  std::array<char, 32> path{"/proc/"};
  char* end = std::to_chars(path.data() + 6, path.data() + 24, process).ptr;
  std::string_view("/stat").copy(end, 5);
  std::array<char, 1024> buffer{};
  const int file = open(path.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const ssize_t size = read(file, buffer.data(), buffer.size());
  close(file);
  const std::string_view text(buffer.data(), size > 0 ? size : 0);
  size_t at = text.rfind(')');
  for (int field = 0; field < kFieldsFromNameToMask && at != std::string_view::npos; ++field) {
    at = text.find(' ', at + 1);
  }
  if (at == std::string_view::npos) return false;
  uint64_t mask = 0;
  std::from_chars(text.data() + at + 1, text.data() + text.size(), mask);
  return (mask >> (number - 1)) & 1U;
}

void on_signal(int number, siginfo_t* info, void* context) {
  const int interrupted_error = errno;
  const struct sigaction& earlier = earlier_actions[number];
  // A process that this one forks inherits the handler, and must still obey its own parent.
  if (info->si_pid == rank_id || info->si_pid == getppid() || !catches(rank_id, number)) {
    if (earlier.sa_handler != SIG_DFL) {
      earlier.sa_sigaction(number, info, context);
    } else {
      sigaction(number, &earlier, nullptr);
      static_cast<void>(raise(number));
    }
  }
  errno = interrupted_error;
}

// Makes this process ignore signal `number` while the process `rank` has a handler for it, unless
// `rank` or this process's parent sent it.
void survive_with(pid_t rank, int number) {
  rank_id = rank;
  struct sigaction action {};
  sigaction(number, nullptr, &action);
  // Only the default action and torch's handler are wrapped. Python's handlers lack SA_SIGINFO.
  const bool is_torchs = (action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_IGN;
  if (action.sa_sigaction == on_signal || !(action.sa_handler == SIG_DFL || is_torchs)) return;
  earlier_actions.at(number) = action;
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace

void bind_signals(nanobind::module_& module) { module.def("survive_with", &survive_with); }

}  // namespace hvd_sparse
