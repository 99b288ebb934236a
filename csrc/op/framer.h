// Puts headers in front of outgoing payloads, and checks the headers of incoming messages.
//
// After a message is rejected, the schedule continues with headers that have no payload, so that
// the other ranks learn of the fault.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "op/buffer.h"
#include "op/coder.h"
#include "op/header.h"
#include "op/route.h"

namespace hvd_sparse {

using Payloads = std::vector<Span<const Byte>>;
using BlankPayloads = std::vector<Span<Byte>>;

// Frames the messages of one allreduce at a time. It remembers what their headers pass on: whether
// all values were finite, and whether a message was rejected.
class Framer {
 public:
  // `coder` must outlive the framer.
  Framer(const Coder& coder, std::uint32_t fingerprint)
      : coder_(coder), fingerprint_(fingerprint) {}

  void begin(std::uint32_t step);

  [[nodiscard]] bool all_finite() const { return finite_; }
  [[nodiscard]] const std::string& fault() const { return fault_; }
  // Returns the size of a message, including its header.
  [[nodiscard]] std::int64_t message_bytes(ChunkRange chunks, Form form) const;

  // Lays the messages out in `buffer`. Unless there is a fault, `fill` writes their payloads and
  // returns whether all values were finite.
  void compose(Buffer& buffer, const Messages& messages, Form form,
               const std::function<bool(const BlankPayloads&)>& fill);
  // Checks the messages in `buffer`, and returns their payloads. A mismatch is recorded in fault().
  Payloads accept(const Buffer& buffer, const Messages& expected, Form form);

 private:
  [[nodiscard]] Header header_for(ChunkRange chunks, Form form) const;

  const Coder& coder_;
  std::uint32_t fingerprint_;
  std::uint32_t step_ = 0;
  bool finite_ = true;
  std::string fault_;
};

}  // namespace hvd_sparse
