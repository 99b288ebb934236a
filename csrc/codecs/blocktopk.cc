// The `blocktopk:D` codec. It sends the lines of 16 values whose summed magnitude is largest in
// their chunk, then a byte for each line's index. A short last line is padded with zeros.
//
// Selecting cache lines is StellaTrain's idea. StellaTrain compares them with a running threshold,
// while this codec takes exactly the largest.
#include <algorithm>
#include <array>

#include "codecs/fold.h"
#include "codecs/select.h"
#include "codecs/sparse.h"

namespace hvd_sparse {
namespace {

using Chosen = std::array<float, kChunkValues>;

int payload_bytes(Parameter parameter, int count) {
  const int keep = kept(parameter, ceil_div(count, kLineValues));
  return ValueCodec(parameter, Isa::kScalar).payload_bytes(keep * kLineValues) + keep;
}

// Returns where a line starts. It clamps, because a damaged payload may point past the chunk.
int start_of(Byte line, int count) {
  return std::min<int>(line, (count - 1) / kLineValues) * kLineValues;
}

void copy_line(const float* from, int values_left, float* to) {
  if (values_left >= kLineValues) {
    std::memcpy(to, from, sizeof(float) * kLineValues);  // a fixed-size copy is inlined
  } else {
    std::copy_n(from, values_left, to);
  }
}

void gather(const float* values, int count, const Byte* lines, int keep, float* chosen) {
  for (int i = 0; i < keep; ++i, chosen += kLineValues) {
    const int start = start_of(lines[i], count);
    std::fill_n(chosen, kLineValues, 0.0F);
    copy_line(values + start, count - start, chosen);
  }
}

void scatter(const float* chosen, const Byte* lines, int keep, float* values, int count) {
  for (int i = 0; i < keep; ++i, chosen += kLineValues) {
    const int start = start_of(lines[i], count);
    copy_line(chosen, count - start, values + start);
  }
}

void weigh_lines(const float* values, int count, float* weights, Upcoming /*upcoming*/) {
  for (int start = 0; start < count; start += kLineValues) {
    weights[start / kLineValues] =
        summed_magnitudes<kLineValues>(values + start, std::min(kLineValues, count - start));
  }
}

#if HVD_SPARSE_HAS_AVX2

HVD_SPARSE_AVX2 void weigh_lines_avx2(const float* values, int count, float* weights,
                                      Upcoming upcoming) {
  constexpr int kStep = kLanes * kLineValues;
  int done = 0;
  for (; done + kStep <= count; done += kStep, weights += kLanes) {
    upcoming.prefetch(kWhileEncoding, done, kStep);
    _mm256_storeu_ps(weights, summed_magnitudes8<kLineValues>(values + done));
  }
  weigh_lines(values + done, count - done, weights, {});
}

#endif

template <Isa kIsa, auto kWeighLines>
void encode(Parameter parameter, float* values, int count, Byte* payload, Upcoming upcoming) {
  const int line_count = ceil_div(count, kLineValues);
  const int keep = kept(parameter, line_count);
  std::array<float, kChunkValues / kLineValues> weights;
  kWeighLines(values, count, weights.data(), upcoming);
  std::array<std::uint16_t, kChunkValues + kSelectionSlack> heaviest;
  select_largest<kIsa>(weights.data(), line_count, keep, heaviest.data(), {});

  const ValueCodec codec(parameter, kIsa);
  Byte* lines = payload + codec.payload_bytes(keep * kLineValues);
  for (int i = 0; i < keep; ++i) lines[i] = static_cast<Byte>(heaviest[i]);
  Chosen chosen;
  gather(values, count, lines, keep, chosen.data());
  codec.encode(chosen.data(), keep * kLineValues, payload);
  scatter(chosen.data(), lines, keep, values, count);
}

template <Isa kIsa>
void decode_add(Parameter parameter, const Byte* payload, int count, float* sums) {
  const int keep = kept(parameter, ceil_div(count, kLineValues));
  const ValueCodec codec(parameter, kIsa);
  const Byte* lines = payload + codec.payload_bytes(keep * kLineValues);
  Chosen chosen;
  gather(sums, count, lines, keep, chosen.data());
  codec.decode_add(payload, keep * kLineValues, chosen.data());
  scatter(chosen.data(), lines, keep, sums, count);
}

template <Isa kIsa, auto kWeighLines>
CodecKernels kernels_of() {
  return {false, accepts_sparse, payload_bytes, encode<kIsa, kWeighLines>, decode_add<kIsa>};
}

}  // namespace

CodecKernels blocktopk_kernels([[maybe_unused]] Isa isa) {
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) return kernels_of<Isa::kAvx2, weigh_lines_avx2>();
#endif
  return kernels_of<Isa::kScalar, weigh_lines>();
}

}  // namespace hvd_sparse
