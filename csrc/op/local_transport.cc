// Runs collectives between ranks of one process, by copying between their buffers.
#include "op/local_transport.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace hvd_sparse {
namespace {

// One rank's call of a collective.
struct Entry {
  BufferPtr sent;
  std::vector<std::int64_t> offsets;  // alltoall: where each rank's share starts, then the end
  BufferPtr received;                 // null for sum_int
  Done done;
};

using Entries = std::map<int, Entry>;  // by rank

// The place where calls wait until every rank has made its own.
struct Hub {
  std::mutex mutex;
  std::map<std::string, Entries> waiting;
};

std::pair<const Byte*, std::int64_t> share_for(const Entry& sender, int rank) {
  if (sender.offsets.empty()) return {sender.sent->data(), sender.sent->size()};
  return {sender.sent->data() + sender.offsets[rank],
          sender.offsets[rank + 1] - sender.offsets[rank]};
}

void move_bytes(const Entries& entries) {
  for (const auto& [rank, receiver] : entries) {
    std::int64_t total = 0;
    for (const auto& sender : entries) total += share_for(sender.second, rank).second;
    receiver.received->resize(total);
    Byte* to = receiver.received->data();
    for (const auto& sender : entries) {
      const auto [from, bytes] = share_for(sender.second, rank);
      to = std::copy_n(from, bytes, to);
    }
  }
}

void sum_ints(const Entries& entries) {
  std::int64_t sum = 0;
  for (const auto& entry : entries) sum += load<std::int64_t>(entry.second.sent->data());
  for (const auto& entry : entries) store(entry.second.sent->data(), sum);
}

// A transport between ranks that share one process.
class LocalTransport final : public Transport {
 public:
  LocalTransport(int rank, int size, std::shared_ptr<Hub> hub)
      : Transport(rank, size), hub_(std::move(hub)) {}

  void alltoall(const std::string& name, BufferPtr sent,
                const std::vector<std::int32_t>& split_bytes, BufferPtr received,
                Done done) override {
    std::vector<std::int64_t> offsets(split_bytes.size() + 1);
    std::partial_sum(split_bytes.begin(), split_bytes.end(), offsets.begin() + 1);
    enter("alltoall " + name,
          {std::move(sent), std::move(offsets), std::move(received), std::move(done)}, move_bytes);
  }

  void allgather(const std::string& name, BufferPtr sent, BufferPtr received, Done done) override {
    enter("allgather " + name, {std::move(sent), {}, std::move(received), std::move(done)},
          move_bytes);
  }

  void sum_int(const std::string& name, BufferPtr value, Done done) override {
    enter("sum " + name, {std::move(value), {}, nullptr, std::move(done)}, sum_ints);
  }

 private:
  void enter(const std::string& key, Entry entry, void (*perform)(const Entries&)) {
    Entries entries;
    {
      const std::lock_guard lock(hub_->mutex);
      Entries& waiting = hub_->waiting[key];
      if (!waiting.emplace(rank(), std::move(entry)).second) {
        throw std::logic_error(key + " is already in flight");
      }
      if (static_cast<int>(waiting.size()) < size()) return;
      entries = std::move(waiting);
      hub_->waiting.erase(key);
    }
    const char* error = nullptr;
    try {
      perform(entries);
    } catch (const std::bad_alloc&) {
      error = "out of memory";
    }
    for (const auto& finished : entries) finished.second.done(error);
  }

  std::shared_ptr<Hub> hub_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> make_local_transports(int size) {
  const auto hub = std::make_shared<Hub>();
  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    transports.push_back(std::make_shared<LocalTransport>(rank, size, hub));
  }
  return transports;
}

}  // namespace hvd_sparse
