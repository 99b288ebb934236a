// Reads a sparse codec's parameter, and picks the codec for the values that it sends.
#include "codecs/sparse.h"

#include <algorithm>

namespace hvd_sparse {
namespace {

constexpr std::int64_t kBillion = 1'000'000'000;

std::int64_t density_ppb(Parameter parameter) { return static_cast<std::uint32_t>(parameter); }

Parameter value_bits(Parameter parameter) { return parameter >> 32; }

}  // namespace

bool accepts_sparse(Parameter parameter) {
  const Parameter bits = value_bits(parameter);
  return density_ppb(parameter) >= 1 && density_ppb(parameter) <= kBillion && bits <= 32 &&
         __builtin_popcountll(bits) == 1;
}

int kept(Parameter parameter, int count) {
  return static_cast<int>(ceil_div(density_ppb(parameter) * count, kBillion));
}

ValueCodec::ValueCodec(Parameter sparse, Isa isa) {
  switch (value_bits(sparse)) {
    case 1:
    case 2:  // chosen values are alike in magnitude, which would waste the levels of quant:2
      kernels_ = sign_kernels(isa);
      passes_ = static_cast<int>(value_bits(sparse));
      break;
    case 16:
      kernels_ = bf16_kernels(isa);
      break;
    case 32:
      kernels_ = none_kernels(isa);
      break;
    default:
      kernels_ = quant_kernels(isa);
      parameter_ = value_bits(sparse);
  }
}

void ValueCodec::encode(float* chosen, int count, Byte* payload) const {
  for (int pass = 0; pass < passes_; ++pass) {
    kernels_.encode(parameter_, chosen, count, payload, {});
    payload += kernels_.payload_bytes(parameter_, count);
  }
  if (kernels_.lossless) std::fill_n(chosen, count, 0.0F);
}

void ValueCodec::decode_add(const Byte* payload, int count, float* sums) const {
  for (int pass = 0; pass < passes_; ++pass) {
    kernels_.decode_add(parameter_, payload, count, sums);
    payload += kernels_.payload_bytes(parameter_, count);
  }
}

}  // namespace hvd_sparse
