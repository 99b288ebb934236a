// Host memory that the op and a transport share. Any thread may drop the last reference.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "codecs/bits.h"
#include "op/pages.h"

namespace hvd_sparse {

// A resizable block of uninitialized bytes.
class Buffer {
 public:
  explicit Buffer(std::int64_t bytes = 0) { resize(bytes); }

  // Sets the size, and loses the contents. It keeps memory that is large enough, so that a step
  // causes no page faults.
  void resize(std::int64_t bytes) {
    if (data_ == nullptr && borrows_) data_.swap(spare());
    if (data_ == nullptr || bytes > data_.get_deleter().capacity) {
      data_ = {static_cast<Byte*>(allocate_lasting(bytes)), Release{bytes}};
    }
    size_ = bytes;
  }

  // Empties the buffer, and lends its memory to the next buffer emptied in this way that is resized
  // on this thread. Horovod fills one buffer at a time, so buffers that are read as soon as they
  // are filled can all share one block.
  void pass_on() {
    spare() = std::move(data_);
    size_ = 0;
    borrows_ = true;
  }

  [[nodiscard]] Byte* data() const { return data_.get(); }
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  struct Release {
    std::int64_t capacity;
    void operator()(Byte* data) const { release_lasting(data, capacity); }
  };

  using Block = std::unique_ptr<Byte, Release>;

  static Block& spare() {
    thread_local Block block{nullptr, Release{0}};
    return block;
  }

  Block data_{nullptr, Release{0}};
  std::int64_t size_ = 0;
  bool borrows_ = false;
};

using BufferPtr = std::shared_ptr<Buffer>;

}  // namespace hvd_sparse
