// Exposes Coder to Python, and checks that every frame fits its buffer before it is used.
#include "python/coder.h"

#include <algorithm>

#include "op/threads.h"
#include "python/arrays.h"

namespace hvd_sparse {
namespace {

using Bytes = nb::ndarray<Byte, nb::c_contig, nb::device::cpu>;

// Where a buffer holds its payloads, as in hvd_sparse/allreduce/wire.py.
struct Frame {
  struct Part {
    ChunkRange chunks;
    std::int64_t start;   // the byte offset of its first payload
    std::int64_t stride;  // the bytes from one copy to the next
  };

  std::vector<Part> parts;
  int copies;
  Form form;

  [[nodiscard]] ChunkRange chunks() const {
    return parts.empty() ? ChunkRange{}
                         : ChunkRange{parts[0].chunks.begin, parts.back().chunks.end};
  }
};

using PartFields = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t>;

void make_frame(Frame* self, const std::vector<PartFields>& fields, int copies, bool dense) {
  new (self) Frame{{}, copies, dense ? Form::kDense : Form::kEncoded};
  for (const auto& [begin, end, start, stride] : fields) {
    self->parts.push_back({{begin, end}, start, stride});
  }
}

void check_fits(const Coder& coder, const Frame& frame, const Bytes& buffer) {
  std::int64_t next = frame.chunks().begin;
  for (const auto& [chunks, start, stride] : frame.parts) {
    const bool fits =
        chunks.begin == next && 0 <= next && next <= chunks.end &&
        chunks.end <= coder.layout().chunk_count() && start >= 0 && stride >= 0 &&
        start + std::max(frame.copies - 1, 0) * stride + coder.bytes(chunks, frame.form) <=
            static_cast<std::int64_t>(buffer.size());
    if (!fits) throw std::invalid_argument("a frame does not fit its bucket or its buffer");
    next = chunks.end;
  }
}

Span<float> residual_for(const Coder& coder, const Frame& target, const Floats& residual) {
  const ChunkRange chunks = target.form == Form::kDense ? ChunkRange{} : target.chunks();
  if (coder.residual_values(chunks) > static_cast<std::int64_t>(residual.size())) {
    throw std::invalid_argument("the residual is too short");
  }
  return {residual.data(), chunks.begin};
}

// Calls `work(chunks, payload, stride)` on the threads, and tells whether all was finite.
template <typename Work>
bool for_parts(const Coder& coder, const Frame& frame, const Bytes& buffer, const Threads& threads,
               Work work) {
  check_fits(coder, frame, buffer);
  return without_gil([&] {
    return all_of(threads, frame.chunks(), [&](ChunkRange task) {
      bool finite = true;
      for (const auto& [chunks, start, stride] : frame.parts) {
        finite &=
            work(overlap(task, chunks), Span<Byte>{buffer.data() + start, chunks.begin}, stride);
      }
      return finite;
    });
  });
}

bool encode(const Coder& coder, const std::vector<Array>& inputs,
            const std::vector<Floats>& momenta, const Floats& residual, const Frame& target,
            const Bytes& sent, const Threads& threads) {
  const auto views = views_of(coder.layout().segments(), inputs, &momenta);
  check_fits(coder, target, sent);
  const Span<float> held = residual_for(coder, target, residual);
  return for_parts(coder, target, sent, threads, [&](ChunkRange chunks, Span<Byte> payload, auto) {
    return target.form == Form::kDense ? coder.widen(chunks, views, payload)
                                       : coder.encode(chunks, views, held, payload);
  });
}

bool recode(const Coder& coder, const Frame& source, const Bytes& received, const Floats& residual,
            const Frame& target, const Bytes& sent, const Threads& threads) {
  check_fits(coder, source, received);
  check_fits(coder, target, sent);
  if (source.parts.size() != 1 || target.form == Form::kDense ||
      source.chunks().begin != target.chunks().begin ||
      source.chunks().end != target.chunks().end) {
    throw std::invalid_argument("the source must be one part that spans the encoded target");
  }
  const Frame::Part& whole = source.parts[0];
  std::vector<Span<const Byte>> copies(source.copies);
  for (int copy = 0; copy < source.copies; ++copy) {
    copies[copy] = {received.data() + whole.start + copy * whole.stride, whole.chunks.begin};
  }
  const Span<float> held = residual_for(coder, target, residual);
  return for_parts(coder, target, sent, threads, [&](ChunkRange chunks, Span<Byte> payload, auto) {
    return coder.recode(chunks, copies, source.form, held, payload);
  });
}

bool decode(const Coder& coder, const Frame& source, const Bytes& received,
            const std::vector<Array>& outputs, float scale, const Threads& threads) {
  if (source.form == Form::kDense) throw std::invalid_argument("the source must be encoded");
  const auto views = views_of(coder.layout().segments(), outputs);
  return for_parts(coder, source, received, threads,
                   [&](ChunkRange chunks, Span<Byte> payload, std::int64_t stride) {
                     return coder.decode(chunks, {payload.data, payload.first}, source.copies,
                                         stride, scale, views);
                   });
}

}  // namespace

void bind_coder(nb::module_& module) {
  nb::class_<Frame>(module, "Frame").def("__init__", make_frame);
  // Forbid implicit conversion, because the result would be written to a temporary copy.
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  nb::class_<Coder>(module, "Coder")
      .def("__init__", [](Coder* self, const std::vector<SegmentFields>& fields,
                          Isa isa) { new (self) Coder(segments_of(fields), isa); })
      .def("encode", encode, exact("inputs"), exact("momenta"), exact("residual"), exact("target"),
           exact("sent"), exact("threads"))
      .def("recode", recode, exact("source"), exact("received"), exact("residual"), exact("target"),
           exact("sent"), exact("threads"))
      .def("decode", decode, exact("source"), exact("received"), exact("outputs"), nb::arg("scale"),
           exact("threads"));
}

}  // namespace hvd_sparse
