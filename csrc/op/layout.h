// Where each chunk of a bucket lies: in its tensor, in a payload and in a residual.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "codecs/codec.h"

namespace hvd_sparse {

// The part of a bucket that holds one tensor's values. No chunk spans two segments.
struct Segment {
  std::int64_t values = 0;
  Codec codec;
  float decay = 1.0F;
  // If not zero, the factor of a momentum that is added to the residual in place of the input. The
  // momentum is cleared at the positions that are sent, as `dgc` requires.
  float masked_momentum = 0.0F;
};

// Up to kChunkValues consecutive values of one segment. The offsets count from the bucket's start.
struct Chunk {
  int segment;
  int count;
  std::int64_t start;  // within the segment
  std::int64_t dense_offset_bytes;
  std::int64_t payload_offset_bytes;
  std::int64_t residual_offset;  // lossless segments take no room
};

// The half-open range of chunks [begin, end).
struct ChunkRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

inline ChunkRange overlap(ChunkRange one, ChunkRange other) {
  return {std::max(one.begin, other.begin), std::min(one.end, other.end)};
}

// The table of a bucket's chunks, with each segment's codec kernels.
class Layout {
 public:
  Layout(std::vector<Segment> segments, Isa isa);

  [[nodiscard]] const std::vector<Segment>& segments() const { return segments_; }
  [[nodiscard]] std::int64_t chunk_count() const {
    return static_cast<std::int64_t>(chunks_.size()) - 1;
  }
  // Returns a chunk. `index` may be chunk_count(), which gives an entry whose offsets are totals.
  [[nodiscard]] const Chunk& chunk(std::int64_t index) const { return chunks_[index]; }
  [[nodiscard]] const Segment& segment(const Chunk& of) const { return segments_[of.segment]; }
  [[nodiscard]] const CodecKernels& kernels(const Chunk& of) const { return kernels_[of.segment]; }

 private:
  std::vector<Segment> segments_;
  std::vector<CodecKernels> kernels_;
  std::vector<Chunk> chunks_;
};

}  // namespace hvd_sparse
