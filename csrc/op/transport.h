// The collectives that the C++ schedule needs. Ranks match them by name, in any order.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "op/buffer.h"

namespace hvd_sparse {

// A collective's completion callback. It is called once, on any thread, perhaps before the
// collective's call returns. `error` is null on success. It must not throw, and after an error it
// must start no collective.
using Done = std::function<void(const char* error)>;

// Runs asynchronous collectives on byte buffers. It resizes `received` to fit the incoming bytes,
// which lie in the order of the senders' ranks.
class Transport {
 public:
  Transport(int rank, int size) : rank_(rank), size_(size) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  // Rank r gets the next `split_bytes[r]` bytes of `sent`.
  virtual void alltoall(const std::string& name, BufferPtr sent,
                        const std::vector<std::int32_t>& split_bytes, BufferPtr received,
                        Done done) = 0;
  virtual void allgather(const std::string& name, BufferPtr sent, BufferPtr received,
                         Done done) = 0;
  // Sums one int64 in place. This is the only collective that is safe while a rank is in Horovod's
  // join(). Such a rank adds zero.
  virtual void sum_int(const std::string& name, BufferPtr value, Done done) = 0;

 private:
  int rank_;
  int size_;
};

}  // namespace hvd_sparse
