// Moves a chunk between a tensor's element type and float32.
#pragma once

#include <cstdint>

#include "codecs/isa.h"
#include "codecs/upcoming.h"

namespace hvd_sparse {

enum class ElementType : std::uint8_t { kFloat32, kFloat16, kBfloat16, kFloat64 };

// The kernels for one element type. Each returns whether all values that it wrote are finite.
struct ElementKernels {
  int value_bytes;
  // sums = sums * decay + input
  bool (*accumulate)(const void* input, int count, float decay, float* sums, Upcoming upcoming);
  // momentum = momentum * factor + input, and then sums = sums * decay + momentum
  bool (*accumulate_through)(const void* input, int count, float factor, float* momentum,
                             float decay, float* sums, Upcoming upcoming);
  // output = sums * scale, rounded to nearest even
  bool (*write)(const float* sums, int count, float scale, void* output);
};

// Returns the kernels for `type`. The CPU must support `isa`.
ElementKernels kernels_for(ElementType type, Isa isa);

}  // namespace hvd_sparse
