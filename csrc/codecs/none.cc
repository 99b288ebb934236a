// The `none` codec, which sends the float32 values themselves. It is limited by memory bandwidth,
// so one version serves every CPU.
#include "codecs/codec.h"

namespace hvd_sparse {
namespace {

bool accepts(Parameter parameter) { return parameter == 0; }

int payload_bytes(Parameter /*parameter*/, int count) { return 4 * count; }

void encode(Parameter /*parameter*/, float* values, int count, Byte* payload,
            Upcoming /*upcoming*/) {
  std::memcpy(payload, values, sizeof(float) * count);
}

void decode_add(Parameter /*parameter*/, const Byte* payload, int count, float* sums) {
  for (int i = 0; i < count; ++i) sums[i] += load<float>(payload + sizeof(float) * i);
}

}  // namespace

CodecKernels none_kernels(Isa /*isa*/) {
  return {true, accepts, payload_bytes, encode, decode_add};
}

}  // namespace hvd_sparse
