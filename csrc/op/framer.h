// Puts payloads behind their headers, and checks those that arrive. It keeps what the headers of
// one allreduce pass on: whether all values were finite, and whether a message was rejected.
//
// After a fault the schedule goes on with bare headers, so that the other ranks learn of it.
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

class Framer {
 public:
  // `coder` must outlive it.
  Framer(const Coder& coder, std::uint32_t fingerprint)
      : coder_(coder), fingerprint_(fingerprint) {}

  void begin(std::uint32_t step);

  [[nodiscard]] bool all_finite() const { return finite_; }
  [[nodiscard]] const std::string& fault() const { return fault_; }
  // Header included.
  [[nodiscard]] std::int64_t message_bytes(ChunkRange chunks, Form form) const;

  // Lays the messages out in `buffer`. Unless there is a fault, `fill` writes their payloads and
  // returns whether all values were finite.
  void compose(Buffer& buffer, const Messages& messages, Form form,
               const std::function<bool(const BlankPayloads&)>& fill);
  // Returns the payloads within `buffer`, or else notes the fault.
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
