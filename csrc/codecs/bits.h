// Helpers for unaligned loads and stores, and for reading a float's bits.
#pragma once

#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire format is little-endian");

namespace hvd_sparse {

using Byte = std::uint8_t;

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <typename To, typename From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

constexpr std::int32_t kMagnitudeMask = 0x7fffffff;
constexpr std::int32_t kInfinityBits = 0x7f800000;

// Returns an integer that orders floats by magnitude, with inf and then NaN above all others.
inline std::int32_t magnitude_bits(float value) {
  return bit_cast<std::int32_t>(value) & kMagnitudeMask;
}

template <typename T>
constexpr T ceil_div(T numerator, T denominator) {
  return (numerator + denominator - 1) / denominator;
}

}  // namespace hvd_sparse
