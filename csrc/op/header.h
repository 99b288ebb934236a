// The header in front of every message, checked before anything is decoded.
#pragma once

#include <cstdint>
#include <string>

#include "codecs/bits.h"

namespace hvd_sparse {

constexpr std::uint8_t kWireVersion = 3;
constexpr std::uint8_t kNonFiniteFlag = 1;  // this phase or an earlier one met inf or NaN
constexpr std::uint8_t kRejectedFlag = 2;   // the sender rejected a message, and has no payload

// The 16 bytes in front of a payload, as they lie on the wire.
struct Header {
  std::uint16_t magic = 0x5348;  // "HS"
  std::uint8_t version = kWireVersion;
  std::uint8_t flags = 0;
  std::uint32_t step = 0;
  std::uint32_t fingerprint = 0;  // a checksum of the bucket's codecs and lengths
  std::uint32_t payload_bytes = 0;
};

constexpr std::int64_t kHeaderBytes = 16;
static_assert(sizeof(Header) == kHeaderBytes);

// Returns what is wrong with the message, as text to follow "rank N ", or "" if it is valid.
std::string find_fault(const Byte* message, std::int64_t available_bytes, const Header& expected);

}  // namespace hvd_sparse
