// Looks up a codec's kernels by its id.
#include "codecs/codec.h"

#include <array>
#include <stdexcept>

namespace hvd_sparse {
namespace {

constexpr std::array kById = {none_kernels, quant_kernels, topk_kernels,     fp16_kernels,
                              bf16_kernels, sign_kernels,  blocktopk_kernels};

}  // namespace

int codec_count() { return kById.size(); }

CodecKernels kernels_for(Codec codec, Isa isa) {
  if (!cpu_supports(isa)) throw std::invalid_argument("this CPU lacks the instruction set");
  const auto id = static_cast<std::size_t>(codec.id);
  if (id >= kById.size()) throw std::invalid_argument("unknown codec");
  const CodecKernels kernels = kById[id](isa);
  if (!kernels.accepts(codec.parameter)) throw std::invalid_argument("bad codec parameter");
  return kernels;
}

}  // namespace hvd_sparse
