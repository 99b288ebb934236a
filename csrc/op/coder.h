// The arithmetic of an allreduce, chunk by chunk: each chunk is read from memory once, and stays in
// the cache while it is summed, encoded and its residual updated.
#pragma once

#include <cstdint>
#include <vector>

#include "codecs/elements.h"
#include "op/layout.h"

namespace hvd_sparse {

// One segment's contiguous values.
struct TensorView {
  void* data;
  ElementType type;
  float* momentum = nullptr;  // as long as `data`; set for an input with a masked momentum
};

// Whether a payload holds plain float32, as inside a node, or each segment's codec.
enum class Form : std::uint8_t { kDense, kEncoded };

// Memory that holds consecutive chunks, starting with chunk number `first`.
template <typename T>
struct Span {
  T* data;
  std::int64_t first;
};

// Encodes and decodes a bucket's chunks. Each coding method works on the range `chunks`, and
// returns whether all values were finite.
class Coder {
 public:
  Coder(std::vector<Segment> segments, Isa isa);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t bytes(ChunkRange chunks, Form form) const;
  [[nodiscard]] std::int64_t residual_values(ChunkRange chunks) const;

  // Converts the inputs to Form::kDense.
  [[nodiscard]] bool widen(ChunkRange chunks, const std::vector<TensorView>& inputs,
                           Span<Byte> payload) const;
  // Encodes the decayed residual plus the inputs. For an input with a momentum, it updates the
  // momentum and adds that instead.
  [[nodiscard]] bool encode(ChunkRange chunks, const std::vector<TensorView>& inputs,
                            Span<float> residual, Span<Byte> payload) const;
  // Encodes the decayed residual plus the sources, added in their order.
  [[nodiscard]] bool recode(ChunkRange chunks, const std::vector<Span<const Byte>>& sources,
                            Form form, Span<float> residual, Span<Byte> payload) const;
  // Writes the sum of `copies` encoded payloads, `stride_bytes` apart, times `scale`.
  [[nodiscard]] bool decode(ChunkRange chunks, Span<const Byte> source, int copies,
                            std::int64_t stride_bytes, float scale,
                            const std::vector<TensorView>& outputs) const;

 private:
  template <typename T>
  T* locate(Span<T> payload, std::int64_t index, Form form) const;
  float* start_sums(std::int64_t index, Span<float> residual, float* scratch) const;
  void finish_chunk(std::int64_t index, bool finite, float* sums, Span<Byte> payload,
                    Upcoming upcoming) const;

  Layout layout_;
  Isa isa_;
  CodecKernels dense_;
  ElementKernels floats_;
};

}  // namespace hvd_sparse
