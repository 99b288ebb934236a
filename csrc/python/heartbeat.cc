// Sends one datagram to some peers at a fixed interval. hvd_sparse/transport/heartbeat.py listens.
// This cannot be Python, since a busy rank may hold the GIL for minutes and must not seem frozen.
#include "python/heartbeat.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <netdb.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace hvd_sparse {
namespace {

using Endpoint = std::pair<std::string, int>;
using Address = std::shared_ptr<addrinfo>;

std::vector<Address> parse(const std::vector<Endpoint>& endpoints) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_DGRAM;
  std::vector<Address> addresses;
  for (const auto& [host, port] : endpoints) {
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) == 0) {
      addresses.emplace_back(found, freeaddrinfo);
    }
  }
  return addresses;
}

// A thread that sends heartbeats until `stop` is called. The socket must stay open until then.
class HeartbeatSender {
 public:
  HeartbeatSender(int socket, const std::vector<Endpoint>& peers, const std::string& message,
                  double interval_s) {
    std::thread([shared = shared_, socket, addresses = parse(peers), message, interval_s] {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals must interrupt the script's thread.
      std::unique_lock lock(shared->mutex);
      while (!shared->is_stopped) {
        for (const Address& to : addresses) {
          sendto(socket, message.data(), message.size(), MSG_DONTWAIT, to->ai_addr, to->ai_addrlen);
        }
        shared->wakes.wait_for(lock, std::chrono::duration<double>(interval_s));
      }
    }).detach();
  }

  void stop() {
    if (getpid() != process_) return;  // A forked child has no such thread.
    const std::lock_guard lock(shared_->mutex);
    shared_->is_stopped = true;
    shared_->wakes.notify_one();
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable wakes;
    bool is_stopped = false;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  pid_t process_ = getpid();
};

}  // namespace

void bind_heartbeat(nanobind::module_& module) {
  nanobind::class_<HeartbeatSender>(module, "HeartbeatSender")
      .def(nanobind::init<int, const std::vector<Endpoint>&, const std::string&, double>())
      .def("stop", &HeartbeatSender::stop);
}

}  // namespace hvd_sparse
