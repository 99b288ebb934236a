// The `quant:B` codec. Each block of 128 values becomes a float32 scale and B-bit levels.
//
// The levels run from -2^(B-1) to 2^(B-1) - 1, and the scale's sign puts the block's largest
// magnitude on the lowest one (the idea of ggml's Q4_0). So every level is in use, zero stays
// zero, and no error exceeds its value, which keeps error feedback stable even at two bits.
#include <algorithm>
#include <array>

#include "codecs/avx2.h"
#include "codecs/codec.h"

namespace hvd_sparse {
namespace {

constexpr int kBlockValues = 128;
// A block whose largest magnitude is below this stays in the residual, because the inverse of its
// scale could overflow.
constexpr float kSmallestExtreme = 0x1p-90F;
// Adding this and taking it away rounds to the nearest integer, ties to even.
constexpr float kRounder = 0x1.8p23F;

bool accepts(Parameter bits) { return bits == 2 || bits == 4 || bits == 8; }

int scale_bytes(int count) { return 4 * ceil_div(count, kBlockValues); }

int payload_bytes(Parameter bits, int count) {
  return scale_bytes(count) + ceil_div(count * static_cast<int>(bits), 8);
}

// The scalar kernels. They can start at any block, so that they can finish a chunk for Avx2.
template <int kBits>
struct Scalar {
  static constexpr int kZeroCode = 1 << (kBits - 1);
  static constexpr int kPerByte = 8 / kBits;
  static constexpr int kCodeMask = (1 << kBits) - 1;

  static void encode_from(int first, float* values, int count, Byte* payload) {
    Byte* codes = payload + scale_bytes(count);
    for (int begin = first; begin < count; begin += kBlockValues) {
      const int end = std::min(begin + kBlockValues, count);
      const auto [low, high] = std::minmax_element(values + begin, values + end);
      const float extreme = *high >= -*low ? *high : *low;
      const bool usable = std::max(*high, -*low) >= kSmallestExtreme;
      const float scale = usable ? extreme * (-1.0F / kZeroCode) : 0.0F;
      const float inverse = usable ? 1.0F / scale : 0.0F;
      store(payload + scale_bytes(begin), scale);
      std::fill(codes + begin / kPerByte, codes + ceil_div(end, kPerByte), Byte{0});
      for (int i = begin; i < end; ++i) {
        const float level = std::min(values[i] * inverse + kRounder - kRounder, kZeroCode - 1.0F);
        values[i] -= level * scale;
        codes[i / kPerByte] |= (static_cast<int>(level) + kZeroCode) << (i % kPerByte * kBits);
      }
    }
  }

  static void decode_from(int first, const Byte* payload, int count, float* sums) {
    const Byte* codes = payload + scale_bytes(count);
    for (int begin = first; begin < count; begin += kBlockValues) {
      const auto scale = load<float>(payload + scale_bytes(begin));
      for (int i = begin; i < std::min(begin + kBlockValues, count); ++i) {
        const int code = (codes[i / kPerByte] >> (i % kPerByte * kBits)) & kCodeMask;
        sums[i] += static_cast<float>(code - kZeroCode) * scale;
      }
    }
  }

  static void encode(float* values, int count, Byte* payload, Upcoming /*upcoming*/) {
    encode_from(0, values, count, payload);
  }

  static void decode_add(const Byte* payload, int count, float* sums) {
    decode_from(0, payload, count, sums);
  }
};

#if HVD_SPARSE_HAS_AVX2

// The AVX2 kernels. They handle whole blocks, and leave a short last block to the scalar code.
template <int kBits>
struct Avx2 {
  using Tail = Scalar<kBits>;
  static constexpr int kZeroCode = Tail::kZeroCode;
  static constexpr int kPerByte = Tail::kPerByte;

  // Returns the block's scale and its inverse.
  HVD_SPARSE_AVX2 static std::array<float, 2> find_scale(const float* block) {
    __m256 high = _mm256_loadu_ps(block);
    __m256 low = high;
    for (int i = kLanes; i < kBlockValues; i += kLanes) {
      const __m256 values = _mm256_loadu_ps(block + i);
      high = _mm256_max_ps(high, values);
      low = _mm256_min_ps(low, values);
    }
    // One reduction serves both: the lower half holds the highs, the upper the negated lows.
    low = _mm256_xor_ps(low, _mm256_set1_ps(-0.0F));
    __m256 both = _mm256_max_ps(_mm256_permute2f128_ps(high, low, 0x20),
                                _mm256_permute2f128_ps(high, low, 0x31));
    both = _mm256_max_ps(both, _mm256_permute_ps(both, 0x4e));
    both = _mm256_max_ps(both, _mm256_permute_ps(both, 0xb1));
    const __m128 above = _mm256_castps256_ps128(both);
    const __m128 below = _mm256_extractf128_ps(both, 1);
    const __m128 size = _mm_max_ps(above, below);
    const __m128 sign = _mm_and_ps(_mm_cmpge_ps(above, below), _mm_set1_ps(-0.0F));
    const __m128 usable = _mm_cmpge_ps(size, _mm_set1_ps(kSmallestExtreme));
    const __m128 scale = _mm_mul_ps(_mm_xor_ps(size, sign), _mm_set1_ps(1.0F / kZeroCode));
    const __m128 inverse = _mm_div_ps(_mm_set1_ps(1.0F), scale);
    return {_mm_cvtss_f32(_mm_and_ps(scale, usable)), _mm_cvtss_f32(_mm_and_ps(inverse, usable))};
  }

  HVD_SPARSE_AVX2 static __m256i round8(float* values, __m256 scale, __m256 inverse) {
    const __m256 exact = _mm256_loadu_ps(values);
    const __m256i levels = _mm256_min_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(exact, inverse)),
                                            _mm256_set1_epi32(kZeroCode - 1));
    _mm256_storeu_ps(values,
                     _mm256_sub_ps(exact, _mm256_mul_ps(_mm256_cvtepi32_ps(levels), scale)));
    return levels;
  }

  HVD_SPARSE_AVX2 static void encode32(float* values, __m256 scale, __m256 inverse, Byte* out) {
    const __m256i first = _mm256_packs_epi32(round8(values, scale, inverse),  //
                                             round8(values + 8, scale, inverse));
    const __m256i second = _mm256_packs_epi32(round8(values + 16, scale, inverse),
                                              round8(values + 24, scale, inverse));
    const __m256i levels = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second),
                                                       _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    __m256i codes = _mm256_add_epi8(levels, _mm256_set1_epi8(static_cast<char>(kZeroCode)));
    if constexpr (kBits == 8) {
      store_ints(out, codes);
    } else {
      codes = _mm256_maddubs_epi16(codes, _mm256_set1_epi16(1 | (1 << kBits << 8)));
      if constexpr (kBits == 2) codes = _mm256_madd_epi16(codes, _mm256_set1_epi32(1 | (16 << 16)));
      const __m128i lower = _mm256_castsi256_si128(codes);
      const __m128i upper = _mm256_extracti128_si256(codes, 1);
      if constexpr (kBits == 4) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm_packus_epi16(lower, upper));
      } else {
        const __m128i words = _mm_packs_epi32(lower, upper);
        store(out, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
      }
    }
  }

  HVD_SPARSE_AVX2 static void encode(float* values, int count, Byte* payload, Upcoming upcoming) {
    const int whole = count - count % kBlockValues;
    Byte* codes = payload + scale_bytes(count);
    std::array<float, 2> next = whole > 0 ? find_scale(values) : std::array<float, 2>{};
    for (int begin = 0; begin < whole; begin += kBlockValues) {
      const auto [scale, inverse] = next;
      // Finding the scale one block ahead hides the latency of the reduction and the division.
      if (begin + kBlockValues < whole) next = find_scale(values + begin + kBlockValues);
      store(payload + scale_bytes(begin), scale);
      upcoming.prefetch(kWhileEncoding, begin, kBlockValues);
      Byte* block = codes + begin / kPerByte;
      for (int i = 0; i < kBlockValues; i += 32) {
        encode32(values + begin + i, _mm256_set1_ps(scale), _mm256_set1_ps(inverse),
                 block + i / kPerByte);
      }
    }
    Tail::encode_from(whole, values, count, payload);
  }

  HVD_SPARSE_AVX2 static __m256i unpack8(const Byte* codes) {
    if constexpr (kBits == 8) {
      return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(codes)));
    } else {
      const __m256i word = kBits == 4 ? _mm256_set1_epi32(load<std::int32_t>(codes))
                                      : _mm256_set1_epi16(load<std::int16_t>(codes));
      const __m256i shifts = _mm256_setr_epi32(0, kBits, 2 * kBits, 3 * kBits, 4 * kBits, 5 * kBits,
                                               6 * kBits, 7 * kBits);
      return _mm256_and_si256(_mm256_srlv_epi32(word, shifts), _mm256_set1_epi32(Tail::kCodeMask));
    }
  }

  HVD_SPARSE_AVX2 static void decode_add(const Byte* payload, int count, float* sums) {
    const int whole = count - count % kBlockValues;
    const Byte* codes = payload + scale_bytes(count);
    for (int begin = 0; begin < whole; begin += kBlockValues) {
      const __m256 scale = _mm256_set1_ps(load<float>(payload + scale_bytes(begin)));
      const Byte* block = codes + begin / kPerByte;
      for (int i = 0; i < kBlockValues; i += kLanes) {
        const __m256i levels =
            _mm256_sub_epi32(unpack8(block + i / kPerByte), _mm256_set1_epi32(kZeroCode));
        const __m256 decoded = _mm256_mul_ps(_mm256_cvtepi32_ps(levels), scale);
        float* sum = sums + begin + i;
        _mm256_storeu_ps(sum, _mm256_add_ps(_mm256_loadu_ps(sum), decoded));
      }
    }
    Tail::decode_from(whole, payload, count, sums);
  }
};

#endif

template <template <int> class Version>
void encode(Parameter bits, float* values, int count, Byte* payload, Upcoming upcoming) {
  constexpr std::array kByBits = {Version<2>::encode, Version<4>::encode, Version<8>::encode};
  kByBits[bits / 4](values, count, payload, upcoming);
}

template <template <int> class Version>
void decode_add(Parameter bits, const Byte* payload, int count, float* sums) {
  constexpr std::array kByBits = {Version<2>::decode_add, Version<4>::decode_add,
                                  Version<8>::decode_add};
  kByBits[bits / 4](payload, count, sums);
}

}  // namespace

CodecKernels quant_kernels([[maybe_unused]] Isa isa) {
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) return {false, accepts, payload_bytes, encode<Avx2>, decode_add<Avx2>};
#endif
  return {false, accepts, payload_bytes, encode<Scalar>, decode_add<Scalar>};
}

}  // namespace hvd_sparse
