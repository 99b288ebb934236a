// Scalar and AVX2 kernels that read and write tensors of each element type.
#include "codecs/elements.h"

#include <algorithm>

#include "codecs/floats.h"

namespace hvd_sparse {
namespace {

template <typename Type>
bool accumulate(const void* input, int count, float decay, float* sums,
                Upcoming /*upcoming*/ = {}) {
  const auto* from = static_cast<const typename Type::Stored*>(input);
  std::int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    sums[i] = sums[i] * decay + Type::widen(from[i]);
    largest = std::max(largest, magnitude_bits(sums[i]));
  }
  return largest < kInfinityBits;
}

template <typename Type>
bool accumulate_through(const void* input, int count, float factor, float* momentum, float decay,
                        float* sums, Upcoming /*upcoming*/ = {}) {
  accumulate<Type>(input, count, factor, momentum);
  return accumulate<Float32>(momentum, count, decay, sums);
}

template <typename Type>
bool write(const float* sums, int count, float scale, void* output) {
  auto* to = static_cast<typename Type::Stored*>(output);
  std::int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    const float value = sums[i] * scale;
    to[i] = Type::narrow(value);
    largest = std::max(largest, magnitude_bits(value));
  }
  return largest < Type::kOverflowBits;
}

#if HVD_SPARSE_HAS_AVX2

constexpr int kStep = 4 * kLineValues;

HVD_SPARSE_AVX2 bool all_below(__m256i keys, std::int32_t limit) {
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(_mm256_set1_epi32(limit), keys)) == -1;
}

// Computes sums = sums * decay + added for eight values, and returns the new sums.
HVD_SPARSE_AVX2 __m256 decay_and_add8(float* sums, float decay, __m256 added) {
  const __m256 sum =
      _mm256_add_ps(_mm256_mul_ps(_mm256_loadu_ps(sums), _mm256_set1_ps(decay)), added);
  _mm256_storeu_ps(sums, sum);
  return sum;
}

template <typename Type>
HVD_SPARSE_AVX2 bool accumulate_avx2(const void* input, int count, float decay, float* sums,
                                     Upcoming upcoming) {
  const auto* from = static_cast<const typename Type::Stored*>(input);
  const int whole = count - count % kStep;
  __m256i largest = _mm256_setzero_si256();
  for (int begin = 0; begin < whole; begin += kStep) {
    upcoming.prefetch(kWhileAdding, begin, kStep);
    for (int lane = 0; lane < kStep; lane += kLanes) {
      const __m256 sum =
          decay_and_add8(sums + begin + lane, decay, Type::read8(from + begin + lane));
      largest = _mm256_max_epi32(largest, magnitude_bits(sum));
    }
  }
  const bool finite = all_below(largest, kInfinityBits);
  return accumulate<Type>(from + whole, count - whole, decay, sums + whole) && finite;
}

template <typename Type>
HVD_SPARSE_AVX2 bool accumulate_through_avx2(const void* input, int count, float factor,
                                             float* momentum, float decay, float* sums,
                                             Upcoming upcoming) {
  const auto* from = static_cast<const typename Type::Stored*>(input);
  const int whole = count - count % kLanes;
  __m256i largest = _mm256_setzero_si256();
  for (int i = 0; i < whole; i += kLanes) {
    if (i % kStep == 0) upcoming.prefetch(kWhileAdding, i, kStep);
    const __m256 moving = decay_and_add8(momentum + i, factor, Type::read8(from + i));
    largest = _mm256_max_epi32(largest, magnitude_bits(decay_and_add8(sums + i, decay, moving)));
  }
  const bool finite = all_below(largest, kInfinityBits);
  return accumulate_through<Type>(from + whole, count - whole, factor, momentum + whole, decay,
                                  sums + whole) &&
         finite;
}

template <typename Type>
HVD_SPARSE_AVX2 bool write_avx2(const float* sums, int count, float scale, void* output) {
  auto* to = static_cast<typename Type::Stored*>(output);
  const int whole = count - count % kLanes;
  __m256i largest = _mm256_setzero_si256();
  for (int i = 0; i < whole; i += kLanes) {
    const __m256 values = _mm256_mul_ps(_mm256_loadu_ps(sums + i), _mm256_set1_ps(scale));
    Type::write8(to + i, values);
    largest = _mm256_max_epi32(largest, magnitude_bits(values));
  }
  const bool finite = all_below(largest, Type::kOverflowBits);
  return write<Type>(sums + whole, count - whole, scale, to + whole) && finite;
}

#endif

template <typename Type>
ElementKernels kernels_of([[maybe_unused]] Isa isa) {
  constexpr int kBytes = sizeof(typename Type::Stored);
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) {
    return {kBytes, accumulate_avx2<Type>, accumulate_through_avx2<Type>, write_avx2<Type>};
  }
#endif
  return {kBytes, accumulate<Type>, accumulate_through<Type>, write<Type>};
}

}  // namespace

ElementKernels kernels_for(ElementType type, Isa isa) {
  switch (type) {
    case ElementType::kFloat16:
      return kernels_of<Float16>(isa);
    case ElementType::kBfloat16:
      return kernels_of<Bfloat16>(isa);
    case ElementType::kFloat64:
      return kernels_of<Float64>(isa);
    case ElementType::kFloat32:
      break;
  }
  return kernels_of<Float32>(isa);
}

}  // namespace hvd_sparse
