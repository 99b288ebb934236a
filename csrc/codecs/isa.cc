// Detects which instruction sets this CPU supports.
#include "codecs/isa.h"

#if HVD_SPARSE_HAS_AVX2
#include <cpuid.h>
#endif

namespace hvd_sparse {
namespace {

bool cpu_has_avx2() {
#if HVD_SPARSE_HAS_AVX2
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
         __builtin_cpu_supports("popcnt") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

}  // namespace

bool cpu_supports(Isa isa) {
  static const bool avx2 = cpu_has_avx2();  // cached, because CPUID traps in a virtual machine
  return isa == Isa::kScalar || avx2;
}

}  // namespace hvd_sparse
