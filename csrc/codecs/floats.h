// Conversions between float32 and the floating-point types of tensors and payloads, one struct for
// each type. `widen` and `narrow` convert one value, and `read8` and `write8` convert eight, which
// for the 16-bit types may be unaligned. `kOverflowBits` is the least magnitude stored as inf.
#pragma once

#include <cmath>
#include <cstdint>

#include "codecs/avx2.h"
#include "codecs/bits.h"

namespace hvd_sparse {

struct Float32 {
  using Stored = float;
  static constexpr std::int32_t kOverflowBits = kInfinityBits;
  static float widen(Stored value) { return value; }
  static Stored narrow(float value) { return value; }
#if HVD_SPARSE_HAS_AVX2
  HVD_SPARSE_AVX2 static __m256 read8(const Stored* from) { return _mm256_loadu_ps(from); }
  HVD_SPARSE_AVX2 static void write8(Stored* to, __m256 values) { _mm256_storeu_ps(to, values); }
#endif
};

struct Float64 {
  using Stored = double;
  static constexpr std::int32_t kOverflowBits = kInfinityBits;
  static float widen(Stored value) { return static_cast<float>(value); }
  static Stored narrow(float value) { return value; }
#if HVD_SPARSE_HAS_AVX2
  HVD_SPARSE_AVX2 static __m256 read8(const Stored* from) {
    return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(from + 4)),
                           _mm256_cvtpd_ps(_mm256_loadu_pd(from)));
  }
  HVD_SPARSE_AVX2 static void write8(Stored* to, __m256 values) {
    _mm256_storeu_pd(to, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
    _mm256_storeu_pd(to + 4, _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
  }
#endif
};

struct Bfloat16 {
  using Stored = std::uint16_t;
  static constexpr std::int32_t kOverflowBits = 0x7f7f8000;
  static constexpr float kLargest = 0x1.fep127F;
  static constexpr Stored kNan = 0x7fc0;
  static float widen(Stored value) { return bit_cast<float>(std::uint32_t{value} << 16); }
  static Stored narrow(float value) {
    const auto bits = bit_cast<std::uint32_t>(value);
    return std::isnan(value) ? kNan : static_cast<Stored>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
#if HVD_SPARSE_HAS_AVX2
  HVD_SPARSE_AVX2 static __m256 read8(const void* from) {
    const __m128i halves = _mm_loadu_si128(static_cast<const __m128i*>(from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
  HVD_SPARSE_AVX2 static void write8(void* to, __m256 values) {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i halves = _mm256_blendv_epi8(_mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16),
                                              _mm256_set1_epi32(kNan), nan);
    _mm_storeu_si128(
        static_cast<__m128i*>(to),
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
#endif
};

struct Float16 {
  using Stored = std::uint16_t;
  static constexpr std::int32_t kOverflowBits = 0x477ff000;  // 65520
  static constexpr float kLargest = 65504.0F;
  static constexpr std::int32_t kSmallestNormalBits = 0x38800000;
  static constexpr std::int32_t kRebias = (127 - 15) << 23;
  static constexpr std::int32_t kHalfInfinity = 0x7c00;
  static float widen(Stored value) {
    const std::int32_t size = value & 0x7fff;
    float wide = static_cast<float>(size) * 0x1p-24F;
    if (size >= 0x400) wide = bit_cast<float>((size << 13) + kRebias);
    if (size >= kHalfInfinity) wide = bit_cast<float>(size << 13 | kInfinityBits);
    return (value & 0x8000) != 0 ? -wide : wide;
  }
  static Stored narrow(float value) {
    const std::int32_t size = magnitude_bits(value);
    std::int32_t half = kHalfInfinity;
    if (size > kInfinityBits) {
      half |= 0x200 | (size >> 13 & 0x3ff);
    } else if (size < kSmallestNormalBits) {
      // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
      half = magnitude_bits(std::abs(value) + 0.5F) - magnitude_bits(0.5F);
    } else if (size < kOverflowBits) {
      half = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    }
    return static_cast<Stored>(half | (std::signbit(value) ? 0x8000 : 0));
  }
#if HVD_SPARSE_HAS_AVX2
  HVD_SPARSE_AVX2 static __m256 read8(const void* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  }
  HVD_SPARSE_AVX2 static void write8(void* to, __m256 values) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
};

}  // namespace hvd_sparse
