// The instruction sets that kernels can use. Only single functions are compiled for AVX2, so the
// library also loads on a CPU without it.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#define HVD_SPARSE_HAS_AVX2 1
#define HVD_SPARSE_AVX2 __attribute__((target("avx2,fma,f16c,bmi,popcnt")))
#else
#define HVD_SPARSE_HAS_AVX2 0
#endif

namespace hvd_sparse {

enum class Isa : std::uint8_t { kScalar, kAvx2 };

bool cpu_supports(Isa isa);

}  // namespace hvd_sparse
