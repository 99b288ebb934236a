// The `sign` codec. Each block of 128 values becomes a bfloat16 scale and the values' sign bits.
//
// The scale is the block's mean magnitude. That leaves the least squared error, which is always
// below the block's own sum of squares. Larger scales trained worse under a decayed residual: see
// docs/reference/methods.md.
//
// One bit cannot represent zero, and Adam would magnify any value sent in its place. So a block
// that holds a zero is "halved": it sends only its even or its odd values, each as a sign bit and a
// bit for "not zero".
#include <algorithm>
#include <array>

#include "codecs/codec.h"
#include "codecs/floats.h"
#include "codecs/fold.h"

namespace hvd_sparse {
namespace {

constexpr int kBlockValues = 128;
constexpr float kLargestSum = 0x1p127F;  // so that no scale rounds up to inf

bool accepts(Parameter parameter) { return parameter == 0; }

int scale_bytes(int count) { return 2 * ceil_div(count, kBlockValues); }

int payload_bytes(Parameter /*parameter*/, int count) {
  return scale_bytes(count) + ceil_div(count, 8);
}

// Flags in a scale's 16-bit word. kHalved marks a halved block, and kOdd says that such a block
// sends its odd values.
constexpr std::uint16_t kHalved = 0x8000;
constexpr std::uint16_t kOdd = 1;

std::uint16_t word_at(const Byte* payload, int begin) {
  return load<std::uint16_t>(payload + scale_bytes(begin));
}

bool is_zero(float value) { return (bit_cast<std::uint32_t>(value) & kMagnitudeMask) == 0; }

std::uint16_t mean_of(float sum, int count) {
  return Bfloat16::narrow(std::min(sum, kLargestSum) * static_cast<float>(1.0 / count));
}

// Encodes a halved block, and returns its scale's word. This function and the next two take one
// block of `size` values, and `bits` points to that block's part of the payload.
std::uint16_t encode_halved(float* values, int size, Byte* bits) {
  std::array<std::array<float, kBlockValues / 2>, 2> halves{};
  for (int i = 0; i < size; ++i) halves[i % 2][i / 2] = values[i];
  const auto sum_of = [&](int odd) {
    return summed_magnitudes<kBlockValues / 2>(halves[odd].data(), kBlockValues / 2);
  };
  const std::array<float, 2> sums{sum_of(0), sum_of(1)};
  const int odd = static_cast<int>(sums[1] > sums[0]);
  const auto zeros = std::count_if(halves[odd].begin(), halves[odd].end(), is_zero);
  const int others = std::max(kBlockValues / 2 - static_cast<int>(zeros), 1);
  const std::uint16_t word = mean_of(sums[odd], others) & ~(kHalved | kOdd);
  const float scale = Bfloat16::widen(word);
  std::fill_n(bits, ceil_div(size, 8), Byte{0});
  for (int i = odd; i < size; i += 2) {
    if (is_zero(values[i])) continue;
    bits[i / 8] |= static_cast<int>(std::signbit(values[i])) << (i % 8) | 1 << ((i ^ 1) % 8);
    values[i] -= std::copysign(scale, values[i]);
  }
  return word | kHalved | odd;
}

void encode_whole(std::uint16_t word, float* values, int size, Byte* bits) {
  const float scale = Bfloat16::widen(word);
  for (int begin = 0; begin < size; begin += 8) {
    int byte = 0;
    for (int i = begin; i < std::min(begin + 8, size); ++i) {
      byte |= static_cast<int>(std::signbit(values[i])) << (i - begin);
      values[i] -= std::copysign(scale, values[i]);
    }
    bits[begin / 8] = static_cast<Byte>(byte);
  }
}

void decode_block(std::uint16_t word, const Byte* bits, int size, float* sums) {
  const auto bit = [bits](int i) { return static_cast<std::uint32_t>(bits[i / 8] >> (i % 8) & 1); };
  if ((word & kHalved) == 0) {
    const std::uint32_t whole = std::uint32_t{word} << 16;
    for (int i = 0; i < size; ++i) sums[i] += bit_cast<float>(whole ^ (bit(i) << 31));
    return;
  }
  const std::uint32_t scale = (word & ~(kHalved | kOdd)) << 16U;
  for (int i = 0; i < size; ++i) {
    const bool is_sent = i % 2 == (word & kOdd) && bit(i ^ 1) != 0;
    sums[i] += bit_cast<float>(is_sent ? scale ^ (bit(i) << 31) : 0U);
  }
}

// Stores the scales of the blocks from value `first` on, which must be the start of a block.
void store_scales_from(int first, const float* values, int count, Byte* payload) {
  for (int begin = first; begin < count; begin += kBlockValues) {
    const int size = std::min(kBlockValues, count - begin);
    store(payload + scale_bytes(begin),
          mean_of(summed_magnitudes<kBlockValues>(values + begin, size), size));
  }
}

// Encodes the blocks from value `first` on. Their scales must already be in the payload.
void encode_from(int first, float* values, int count, Byte* payload) {
  for (int begin = first; begin < count; begin += kBlockValues) {
    const int size = std::min(kBlockValues, count - begin);
    const std::uint16_t word = word_at(payload, begin);
    float* block = values + begin;
    Byte* bits = payload + scale_bytes(count) + begin / 8;
    if (word != 0 && std::any_of(block, block + size, is_zero)) {
      store(payload + scale_bytes(begin), encode_halved(block, size, bits));
    } else {
      encode_whole(word, block, size, bits);
    }
  }
}

void decode_from(int first, const Byte* payload, int count, float* sums) {
  for (int begin = first; begin < count; begin += kBlockValues) {
    decode_block(word_at(payload, begin), payload + scale_bytes(count) + begin / 8,
                 std::min(kBlockValues, count - begin), sums + begin);
  }
}

void encode(Parameter /*parameter*/, float* values, int count, Byte* payload,
            Upcoming /*upcoming*/) {
  store_scales_from(0, values, count, payload);
  encode_from(0, values, count, payload);
}

void decode_add(Parameter /*parameter*/, const Byte* payload, int count, float* sums) {
  decode_from(0, payload, count, sums);
}

#if HVD_SPARSE_HAS_AVX2

HVD_SPARSE_AVX2 bool holds_zero(const float* block) {
  __m256i least = magnitude_bits(_mm256_loadu_ps(block));
  for (int i = kLanes; i < kBlockValues; i += kLanes) {
    least = _mm256_min_epi32(least, magnitude_bits(_mm256_loadu_ps(block + i)));
  }
  return _mm256_movemask_epi8(_mm256_cmpeq_epi32(least, _mm256_setzero_si256())) != 0;
}

HVD_SPARSE_AVX2 void encode_avx2(Parameter /*parameter*/, float* values, int count, Byte* payload,
                                 Upcoming upcoming) {
  int done = 0;
  for (; done + kLanes * kBlockValues <= count; done += kLanes * kBlockValues) {
    const __m256 sums =
        _mm256_min_ps(summed_magnitudes8<kBlockValues>(values + done), _mm256_set1_ps(kLargestSum));
    Bfloat16::write8(payload + scale_bytes(done),
                     _mm256_mul_ps(sums, _mm256_set1_ps(1.0F / kBlockValues)));
  }
  store_scales_from(done, values, count, payload);

  const int whole = count - count % kBlockValues;
  Byte* signs = payload + scale_bytes(count);
  for (int begin = 0; begin < whole; begin += kBlockValues) {
    const std::uint16_t word = word_at(payload, begin);
    if (word != 0 && holds_zero(values + begin)) {
      store(payload + scale_bytes(begin),
            encode_halved(values + begin, kBlockValues, signs + begin / 8));
      continue;
    }
    const __m256 scale = _mm256_set1_ps(Bfloat16::widen(word));
    for (int line = begin; line < begin + kBlockValues; line += kLineValues) {
      upcoming.prefetch(kWhileEncoding, line, kLineValues);
      for (int i = line; i < line + kLineValues; i += kLanes) {
        const __m256 exact = _mm256_loadu_ps(values + i);
        const __m256 decoded = _mm256_xor_ps(scale, _mm256_and_ps(exact, _mm256_set1_ps(-0.0F)));
        _mm256_storeu_ps(values + i, _mm256_sub_ps(exact, decoded));
        signs[i / kLanes] = static_cast<Byte>(_mm256_movemask_ps(exact));
      }
    }
  }
  encode_from(whole, values, count, payload);
}

HVD_SPARSE_AVX2 void decode_add_avx2(Parameter /*parameter*/, const Byte* payload, int count,
                                     float* sums) {
  const int whole = count - count % kBlockValues;
  const Byte* signs = payload + scale_bytes(count);
  const __m256i shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
  for (int begin = 0; begin < whole; begin += kBlockValues) {
    const std::uint16_t word = word_at(payload, begin);
    if ((word & kHalved) != 0) {
      decode_block(word, signs + begin / 8, kBlockValues, sums + begin);
      continue;
    }
    const __m256 scale = _mm256_set1_ps(Bfloat16::widen(word));
    for (int i = begin; i < begin + kBlockValues; i += kLanes) {
      const __m256i byte = _mm256_set1_epi8(static_cast<char>(signs[i / kLanes]));
      const __m256 sign = _mm256_and_ps(_mm256_castsi256_ps(_mm256_sllv_epi32(byte, shifts)),
                                        _mm256_set1_ps(-0.0F));
      _mm256_storeu_ps(sums + i,
                       _mm256_add_ps(_mm256_loadu_ps(sums + i), _mm256_xor_ps(scale, sign)));
    }
  }
  decode_from(whole, payload, count, sums);
}

#endif

}  // namespace

CodecKernels sign_kernels([[maybe_unused]] Isa isa) {
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) return {false, accepts, payload_bytes, encode_avx2, decode_add_avx2};
#endif
  return {false, accepts, payload_bytes, encode, decode_add};
}

}  // namespace hvd_sparse
