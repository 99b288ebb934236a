// Code shared by the codecs that send a fixed fraction of each chunk. The low 32 bits of their
// parameter hold the density in parts per billion, and the high bits hold the bits per value.
#pragma once

#include "codecs/codec.h"

namespace hvd_sparse {

constexpr Parameter sparse_parameter(std::uint32_t density_ppb, int value_bits) {
  return static_cast<Parameter>(value_bits) << 32 | density_ppb;
}

bool accepts_sparse(Parameter parameter);

// Returns how many of `count` values or lines are sent, which is at least one.
int kept(Parameter parameter, int count);

// Encodes the chosen values as if they were a chunk of their own.
class ValueCodec {
 public:
  ValueCodec(Parameter sparse, Isa isa);

  [[nodiscard]] int payload_bytes(int count) const {
    return passes_ * kernels_.payload_bytes(parameter_, count);
  }
  // Writes the payload, and leaves the encoding error in `chosen`: zeros, if there is no error.
  void encode(float* chosen, int count, Byte* payload) const;
  void decode_add(const Byte* payload, int count, float* sums) const;

 private:
  CodecKernels kernels_{};
  Parameter parameter_ = 0;
  int passes_ = 1;  // each pass encodes the error of the one before
};

}  // namespace hvd_sparse
