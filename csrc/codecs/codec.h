// A codec turns one chunk of a tensor into a payload whose size depends on the chunk's length
// alone. docs/internals/formats.md describes each payload.
#pragma once

#include <cstdint>

#include "codecs/bits.h"
#include "codecs/isa.h"
#include "codecs/upcoming.h"

namespace hvd_sparse {

enum class CodecId : std::uint8_t { kNone, kQuant, kTopK, kFp16, kBf16, kSign, kBlockTopK };

using Parameter = std::uint64_t;  // quant: bits; topk and blocktopk: see codecs/sparse.h

// A method with its setting.
struct Codec {
  CodecId id = CodecId::kNone;
  Parameter parameter = 0;
};

// One codec's functions for one instruction set. In all of them, 1 <= count <= kChunkValues.
struct CodecKernels {
  bool lossless;
  bool (*accepts)(Parameter parameter);
  int (*payload_bytes)(Parameter parameter, int count);
  // Writes every byte of the payload. A lossy codec needs finite values, and leaves in them
  // what the payload does not hold.
  void (*encode)(Parameter parameter, float* values, int count, Byte* payload, Upcoming upcoming);
  // Adds the payload's values to `sums`. Any bytes are safe to decode.
  void (*decode_add)(Parameter parameter, const Byte* payload, int count, float* sums);
  // Zeroes the positions that the payload holds. Only a codec that can mask a momentum has it.
  void (*clear_sent)(Parameter parameter, const Byte* payload, int count,
                     float* momentum) = nullptr;
};

// Returns the number of codecs. Their ids count from 0.
int codec_count();

// Returns the codec's kernels. Throws std::invalid_argument for an unknown codec or parameter, or
// for an instruction set that the CPU lacks.
CodecKernels kernels_for(Codec codec, Isa isa);

CodecKernels none_kernels(Isa isa);
CodecKernels quant_kernels(Isa isa);
CodecKernels topk_kernels(Isa isa);
CodecKernels fp16_kernels(Isa isa);
CodecKernels bf16_kernels(Isa isa);
CodecKernels sign_kernels(Isa isa);
CodecKernels blocktopk_kernels(Isa isa);

}  // namespace hvd_sparse
