// The `topk:D` codec. It sends a chunk's largest values, then the low bytes of their 12-bit
// indices, then the high nibbles, two to a byte. `dgc` sends the same payload.
#include <algorithm>
#include <array>

#include "codecs/select.h"
#include "codecs/sparse.h"

namespace hvd_sparse {
namespace {

using Indices = std::array<std::uint16_t, kChunkValues + kSelectionSlack>;

int value_bytes(Parameter parameter, int keep) {
  return ValueCodec(parameter, Isa::kScalar).payload_bytes(keep);
}

int payload_bytes(Parameter parameter, int count) {
  const int keep = kept(parameter, count);
  return value_bytes(parameter, keep) + keep + ceil_div(keep, 2);
}

// Reads the payload's indices, and returns their number.
int read_indices(Parameter parameter, const Byte* payload, int count, Indices& indices) {
  const int keep = kept(parameter, count);
  const Byte* low = payload + value_bytes(parameter, keep);
  const Byte* high = low + keep;
  for (int i = 0; i < keep; i += 2) {
    indices[i] = high[i / 2] & 0xf;
    indices[i + 1] = high[i / 2] >> 4;
  }
  // Clamp the indices, because a damaged payload may point past the chunk.
  const auto last = static_cast<std::uint16_t>(count - 1);
  for (int i = 0; i < keep; ++i) {
    indices[i] = std::min(static_cast<std::uint16_t>(indices[i] << 8 | low[i]), last);
  }
  return keep;
}

template <Isa kIsa>
void encode(Parameter parameter, float* values, int count, Byte* payload, Upcoming upcoming) {
  const int keep = kept(parameter, count);
  Indices indices;
  select_largest<kIsa>(values, count, keep, indices.data(), upcoming);
  indices[keep] = 0;  // pads an odd count of nibbles

  const ValueCodec codec(parameter, kIsa);
  std::array<float, kChunkValues> chosen;
  for (int i = 0; i < keep; ++i) chosen[i] = values[indices[i]];
  codec.encode(chosen.data(), keep, payload);
#pragma GCC unroll 4
  for (int i = 0; i < keep; ++i) values[indices[i]] = chosen[i];

  Byte* low = payload + codec.payload_bytes(keep);
  Byte* high = low + keep;
  for (int i = 0; i < keep; ++i) low[i] = static_cast<Byte>(indices[i]);
  for (std::ptrdiff_t i = 0; i < ceil_div(keep, 2); ++i) {
    const auto pair = load<std::uint32_t>(&indices[2 * i]);  // in this form it vectorizes
    high[i] = static_cast<Byte>((pair >> 8 & 0xf) | (pair >> 20 & 0xf0));
  }
}

template <Isa kIsa>
void decode_add(Parameter parameter, const Byte* payload, int count, float* sums) {
  Indices indices;
  const int keep = read_indices(parameter, payload, count, indices);
  std::array<float, kChunkValues> chosen;
  for (int i = 0; i < keep; ++i) chosen[i] = sums[indices[i]];
  ValueCodec(parameter, kIsa).decode_add(payload, keep, chosen.data());
  for (int i = 0; i < keep; ++i) sums[indices[i]] = chosen[i];
}

void clear_sent(Parameter parameter, const Byte* payload, int count, float* momentum) {
  Indices indices;
  const int keep = read_indices(parameter, payload, count, indices);
  for (int i = 0; i < keep; ++i) momentum[indices[i]] = 0.0F;
}

template <Isa kIsa>
CodecKernels kernels_of() {
  return {false, accepts_sparse, payload_bytes, encode<kIsa>, decode_add<kIsa>, clear_sent};
}

}  // namespace

CodecKernels topk_kernels([[maybe_unused]] Isa isa) {
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) return kernels_of<Isa::kAvx2>();
#endif
  return kernels_of<Isa::kScalar>();
}

}  // namespace hvd_sparse
