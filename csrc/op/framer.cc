// Lays out the messages that a rank sends, and checks the headers of those that it receives.
#include "op/framer.h"

namespace hvd_sparse {

void Framer::begin(std::uint32_t step) {
  step_ = step;
  finite_ = true;
  fault_.clear();
}

std::int64_t Framer::message_bytes(ChunkRange chunks, Form form) const {
  return kHeaderBytes + header_for(chunks, form).payload_bytes;
}

void Framer::compose(Buffer& buffer, const Messages& messages, Form form,
                     const std::function<bool(const BlankPayloads&)>& fill) {
  std::int64_t total = 0;
  for (const Message& message : messages) total += message_bytes(message.chunks, form);
  buffer.resize(total);
  BlankPayloads payloads;
  Byte* next = buffer.data();
  for (const Message& message : messages) {
    payloads.push_back({next + kHeaderBytes, message.chunks.begin});
    next += message_bytes(message.chunks, form);
  }
  if (fault_.empty()) finite_ &= fill(payloads);
  for (std::size_t i = 0; i < messages.size(); ++i) {
    store(payloads[i].data - kHeaderBytes, header_for(messages[i].chunks, form));
  }
}

Payloads Framer::accept(const Buffer& buffer, const Messages& expected, Form form) {
  if (!fault_.empty()) return {};
  Payloads payloads;
  std::int64_t offset = 0;
  for (const Message& message : expected) {
    const Byte* start = buffer.data() + offset;
    const std::string fault =
        find_fault(start, buffer.size() - offset, header_for(message.chunks, form));
    if (!fault.empty()) {
      fault_ = "rank " + std::to_string(message.rank) + " " + fault;
      return {};
    }
    finite_ &= (load<Header>(start).flags & kNonFiniteFlag) == 0;
    payloads.push_back({start + kHeaderBytes, message.chunks.begin});
    offset += message_bytes(message.chunks, form);
  }
  if (offset != buffer.size()) fault_ = "more bytes arrived than were expected";
  return payloads;
}

Header Framer::header_for(ChunkRange chunks, Form form) const {
  Header header;
  header.flags = (finite_ ? 0 : kNonFiniteFlag) | (fault_.empty() ? 0 : kRejectedFlag);
  header.step = step_;
  header.fingerprint = fingerprint_;
  header.payload_bytes = fault_.empty() ? coder_.bytes(chunks, form) : 0;
  return header;
}

}  // namespace hvd_sparse
