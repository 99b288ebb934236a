// The `fp16` and `bf16` codecs, which round each value to nearest even. A value past the type's
// range is sent as the largest finite one, and the rest of it stays in the residual.
#include <algorithm>

#include "codecs/codec.h"
#include "codecs/floats.h"

namespace hvd_sparse {
namespace {

using Half = std::uint16_t;

bool accepts(Parameter parameter) { return parameter == 0; }

int payload_bytes(Parameter /*parameter*/, int count) { return 2 * count; }

template <typename Type>
void encode(Parameter /*parameter*/, float* values, int count, Byte* payload,
            Upcoming /*upcoming*/) {
  for (int i = 0; i < count; ++i) {
    const Half half = Type::narrow(std::clamp(values[i], -Type::kLargest, Type::kLargest));
    store(payload + sizeof(Half) * i, half);
    values[i] -= Type::widen(half);
  }
}

template <typename Type>
void decode_add(Parameter /*parameter*/, const Byte* payload, int count, float* sums) {
  for (int i = 0; i < count; ++i) sums[i] += Type::widen(load<Half>(payload + sizeof(Half) * i));
}

#if HVD_SPARSE_HAS_AVX2

template <typename Type>
HVD_SPARSE_AVX2 void encode_avx2(Parameter parameter, float* values, int count, Byte* payload,
                                 Upcoming upcoming) {
  const int whole = count - count % kLineValues;
  const __m256 lowest = _mm256_set1_ps(-Type::kLargest);
  const __m256 highest = _mm256_set1_ps(Type::kLargest);
  for (int line = 0; line < whole; line += kLineValues) {
    upcoming.prefetch(kWhileEncoding, line, kLineValues);
    for (int i = line; i < line + kLineValues; i += kLanes) {
      const __m256 exact = _mm256_loadu_ps(values + i);
      Byte* halves = payload + sizeof(Half) * i;
      Type::write8(halves, _mm256_min_ps(_mm256_max_ps(exact, lowest), highest));
      _mm256_storeu_ps(values + i, _mm256_sub_ps(exact, Type::read8(halves)));
    }
  }
  encode<Type>(parameter, values + whole, count - whole, payload + sizeof(Half) * whole, {});
}

template <typename Type>
HVD_SPARSE_AVX2 void decode_add_avx2(Parameter parameter, const Byte* payload, int count,
                                     float* sums) {
  const int whole = count - count % kLanes;
  for (int i = 0; i < whole; i += kLanes) {
    const __m256 decoded = Type::read8(payload + sizeof(Half) * i);
    _mm256_storeu_ps(sums + i, _mm256_add_ps(_mm256_loadu_ps(sums + i), decoded));
  }
  decode_add<Type>(parameter, payload + sizeof(Half) * whole, count - whole, sums + whole);
}

#endif

template <typename Type>
CodecKernels kernels_of([[maybe_unused]] Isa isa) {
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) {
    return {false, accepts, payload_bytes, encode_avx2<Type>, decode_add_avx2<Type>};
  }
#endif
  return {false, accepts, payload_bytes, encode<Type>, decode_add<Type>};
}

}  // namespace

CodecKernels fp16_kernels(Isa isa) { return kernels_of<Float16>(isa); }

CodecKernels bf16_kernels(Isa isa) { return kernels_of<Bfloat16>(isa); }

}  // namespace hvd_sparse
