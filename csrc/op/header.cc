// Compares a received header with the expected one, and describes the first difference.
#include "op/header.h"

namespace hvd_sparse {

std::string find_fault(const Byte* message, std::int64_t available_bytes, const Header& expected) {
  using std::to_string;
  if (available_bytes < kHeaderBytes) return "sent a message that is cut short";
  const auto header = load<Header>(message);
  if (header.magic != expected.magic) return "sent something that is not an hvd_sparse message";
  if (header.version != expected.version) {
    return "uses wire format " + to_string(header.version) + ", not " + to_string(expected.version);
  }
  if ((header.flags & kRejectedFlag) != 0) return "rejected another rank's message";
  if (header.step != expected.step) {
    return "is at step " + to_string(header.step) + ", not " + to_string(expected.step);
  }
  if (header.fingerprint != expected.fingerprint) return "uses other codecs or lengths";
  if (header.payload_bytes != expected.payload_bytes) {
    return "sent " + to_string(header.payload_bytes) + " bytes, not " +
           to_string(expected.payload_bytes);
  }
  if (available_bytes - kHeaderBytes < header.payload_bytes) {
    return "sent a message that is cut short";
  }
  return {};
}

}  // namespace hvd_sparse
