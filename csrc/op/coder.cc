// Runs the element and codec kernels over ranges of a bucket's chunks.
#include "op/coder.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hvd_sparse {
namespace {

// Room for one chunk's values, aligned to a cache line.
struct alignas(64) Scratch : std::array<float, kChunkValues> {};

Byte* values_of(const Chunk& chunk, const TensorView& tensor, const ElementKernels& elements) {
  return static_cast<Byte*>(tensor.data) + chunk.start * elements.value_bytes;
}

}  // namespace

Coder::Coder(std::vector<Segment> segments, Isa isa)
    : layout_(std::move(segments), isa),
      isa_(isa),
      dense_(kernels_for(Codec{}, isa)),
      floats_(kernels_for(ElementType::kFloat32, isa)) {}

std::int64_t Coder::bytes(ChunkRange chunks, Form form) const {
  const auto offset =
      form == Form::kDense ? &Chunk::dense_offset_bytes : &Chunk::payload_offset_bytes;
  return layout_.chunk(chunks.end).*offset - layout_.chunk(chunks.begin).*offset;
}

std::int64_t Coder::residual_values(ChunkRange chunks) const {
  return layout_.chunk(chunks.end).residual_offset - layout_.chunk(chunks.begin).residual_offset;
}

template <typename T>
T* Coder::locate(Span<T> payload, std::int64_t index, Form form) const {
  return payload.data + bytes({payload.first, index}, form);
}

// Returns the memory in which to sum a chunk: its residual if it is lossy, or else zeroed scratch.
float* Coder::start_sums(std::int64_t index, Span<float> residual, float* scratch) const {
  const Chunk& chunk = layout_.chunk(index);
  if (!layout_.kernels(chunk).lossless) {
    return residual.data + residual_values({residual.first, index});
  }
  std::fill_n(scratch, chunk.count, 0.0F);
  return scratch;
}

void Coder::finish_chunk(std::int64_t index, bool finite, float* sums, Span<Byte> payload,
                         Upcoming upcoming) const {
  const Chunk& chunk = layout_.chunk(index);
  const CodecKernels& codec = layout_.kernels(chunk);
  const auto parameter = layout_.segment(chunk).codec.parameter;
  Byte* target = locate(payload, index, Form::kEncoded);
  if (finite || codec.lossless) {
    codec.encode(parameter, sums, chunk.count, target, upcoming);
    return;
  }
  // No lossy codec can carry inf or NaN, so send zeros and keep the whole chunk in the residual.
  Scratch zeros{};
  codec.encode(parameter, zeros.data(), chunk.count, target, upcoming);
}

bool Coder::widen(ChunkRange chunks, const std::vector<TensorView>& inputs,
                  Span<Byte> payload) const {
  Scratch sums;
  bool finite = true;
  for (auto index = chunks.begin; index < chunks.end; ++index) {
    const Chunk& chunk = layout_.chunk(index);
    const TensorView& input = inputs[chunk.segment];
    const ElementKernels elements = kernels_for(input.type, isa_);
    std::fill_n(sums.data(), chunk.count, 0.0F);
    finite &=
        elements.accumulate(values_of(chunk, input, elements), chunk.count, 1, sums.data(), {});
    dense_.encode(0, sums.data(), chunk.count, locate(payload, index, Form::kDense), {});
  }
  return finite;
}

bool Coder::encode(ChunkRange chunks, const std::vector<TensorView>& inputs, Span<float> residual,
                   Span<Byte> payload) const {
  Scratch scratch;
  bool all_finite = true;
  for (auto index = chunks.begin; index < chunks.end; ++index) {
    const Chunk& chunk = layout_.chunk(index);
    const Segment& segment = layout_.segment(chunk);
    const TensorView& input = inputs[chunk.segment];
    const ElementKernels elements = kernels_for(input.type, isa_);
    const Byte* values = values_of(chunk, input, elements);
    float* sums = start_sums(index, residual, scratch.data());
    float* momentum = input.momentum == nullptr ? nullptr : input.momentum + chunk.start;
    Upcoming upcoming;
    if (index + 1 < chunks.end && chunk.start + std::int64_t{2} * kChunkValues <= segment.values) {
      upcoming = {values + std::int64_t{kChunkValues} * elements.value_bytes, sums + kChunkValues,
                  elements.value_bytes, momentum == nullptr ? nullptr : momentum + kChunkValues};
    }
    const bool finite =
        momentum == nullptr
            ? elements.accumulate(values, chunk.count, segment.decay, sums, upcoming)
            : elements.accumulate_through(values, chunk.count, segment.masked_momentum, momentum,
                                          segment.decay, sums, upcoming);
    all_finite &= finite;
    finish_chunk(index, finite, sums, payload, upcoming);
    if (momentum != nullptr) {
      layout_.kernels(chunk).clear_sent(
          segment.codec.parameter, locate(payload, index, Form::kEncoded), chunk.count, momentum);
    }
  }
  return all_finite;
}

bool Coder::recode(ChunkRange chunks, const std::vector<Span<const Byte>>& sources, Form form,
                   Span<float> residual, Span<Byte> payload) const {
  Scratch scratch;
  bool all_finite = true;
  for (auto index = chunks.begin; index < chunks.end; ++index) {
    const Chunk& chunk = layout_.chunk(index);
    const Segment& segment = layout_.segment(chunk);
    const CodecKernels& codec = form == Form::kDense ? dense_ : layout_.kernels(chunk);
    float* sums = start_sums(index, residual, scratch.data());
    if (segment.decay != 1) floats_.write(sums, chunk.count, segment.decay, sums);
    for (const auto& source : sources) {
      codec.decode_add(segment.codec.parameter, locate(source, index, form), chunk.count, sums);
    }
    const bool finite = floats_.write(sums, chunk.count, 1, sums);
    all_finite &= finite;
    finish_chunk(index, finite, sums, payload, {});
  }
  return all_finite;
}

bool Coder::decode(ChunkRange chunks, Span<const Byte> source, int copies,
                   std::int64_t stride_bytes, float scale,
                   const std::vector<TensorView>& outputs) const {
  Scratch sums;
  bool finite = true;
  for (auto index = chunks.begin; index < chunks.end; ++index) {
    const Chunk& chunk = layout_.chunk(index);
    const Byte* payload = locate(source, index, Form::kEncoded);
    std::fill_n(sums.data(), chunk.count, 0.0F);
    for (int copy = 0; copy < copies; ++copy) {
      layout_.kernels(chunk).decode_add(layout_.segment(chunk).codec.parameter,
                                        payload + copy * stride_bytes, chunk.count, sums.data());
    }
    const TensorView& output = outputs[chunk.segment];
    const ElementKernels elements = kernels_for(output.type, isa_);
    finite &= elements.write(sums.data(), chunk.count, scale, values_of(chunk, output, elements));
  }
  return finite;
}

}  // namespace hvd_sparse
