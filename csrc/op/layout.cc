// Cuts a bucket's segments into chunks, and computes each chunk's offsets.
#include "op/layout.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace hvd_sparse {

Layout::Layout(std::vector<Segment> segments, Isa isa) : segments_(std::move(segments)) {
  // Horovod counts a collective's bytes in an int32.
  constexpr std::int64_t kMaxValues = std::int64_t{1} << 27;
  Chunk next{};
  for (const Segment& segment : segments_) {
    if (segment.values < 0 || segment.values > kMaxValues - next.dense_offset_bytes / 4) {
      throw std::invalid_argument("a bucket holds between 0 and 2^27 values");
    }
    const CodecKernels kernels = kernels_for(segment.codec, isa);
    if (segment.masked_momentum != 0 && kernels.clear_sent == nullptr) {
      throw std::invalid_argument("this codec cannot mask a momentum");
    }
    kernels_.push_back(kernels);
    for (next.start = 0; next.start < segment.values; next.start += kChunkValues) {
      next.count =
          static_cast<int>(std::min<std::int64_t>(kChunkValues, segment.values - next.start));
      chunks_.push_back(next);
      next.dense_offset_bytes += std::int64_t{4} * next.count;
      next.payload_offset_bytes += kernels.payload_bytes(segment.codec.parameter, next.count);
      next.residual_offset += kernels.lossless ? 0 : next.count;
    }
    ++next.segment;
  }
  chunks_.push_back(next);
}

}  // namespace hvd_sparse
