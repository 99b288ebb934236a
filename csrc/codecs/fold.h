// Sums magnitudes in one fixed order: the second half of the values is added to the first, until
// one sum is left. Vectors of any width can keep that order, so all kernels give the same bits.
#pragma once

#include <array>
#include <cmath>

#include "codecs/avx2.h"

namespace hvd_sparse {

// Sums the magnitudes of `count` values, padded with zeros to kSize, which is a power of two.
template <int kSize>
float summed_magnitudes(const float* values, int count) {
  std::array<float, kSize> sums{};
  for (int i = 0; i < count; ++i) sums[i] = std::abs(values[i]);
  for (int half = kSize / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

#if HVD_SPARSE_HAS_AVX2

// Folds the magnitudes of kSize values down to one vector. Only the recursion sets kStride.
template <int kSize, int kStride = kLanes>
HVD_SPARSE_AVX2 inline __m256 fold_to_lanes(const float* values) {
  if constexpr (kStride == kSize) {
    return _mm256_castsi256_ps(magnitude_bits(_mm256_loadu_ps(values)));
  } else {
    return _mm256_add_ps(fold_to_lanes<kSize, 2 * kStride>(values),
                         fold_to_lanes<kSize, 2 * kStride>(values + kStride));
  }
}

// Folds run 0 and run 4, of kSize values each, down to half a vector each.
template <int kSize>
HVD_SPARSE_AVX2 inline __m256 fold_to_halves(const float* run) {
  const __m256 lower = fold_to_lanes<kSize>(run);
  const __m256 upper = fold_to_lanes<kSize>(run + std::ptrdiff_t{4} * kSize);
  return _mm256_add_ps(_mm256_permute2f128_ps(lower, upper, 0x20),
                       _mm256_permute2f128_ps(lower, upper, 0x31));
}

// Folds runs 0, 1, 4 and 5 down to two lanes each.
template <int kSize>
HVD_SPARSE_AVX2 inline __m256 fold_to_pairs(const float* runs) {
  const __m256 first = fold_to_halves<kSize>(runs);
  const __m256 second = fold_to_halves<kSize>(runs + kSize);
  return _mm256_add_ps(_mm256_shuffle_ps(first, second, 0x44),
                       _mm256_shuffle_ps(first, second, 0xee));
}

// Returns the summed magnitudes of eight consecutive runs of kSize values, one in each lane.
template <int kSize>
HVD_SPARSE_AVX2 inline __m256 summed_magnitudes8(const float* runs) {
  return _mm256_hadd_ps(fold_to_pairs<kSize>(runs),
                        fold_to_pairs<kSize>(runs + std::ptrdiff_t{2} * kSize));
}

#endif

}  // namespace hvd_sparse
