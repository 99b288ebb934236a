// Finds the positions whose gradient is not zero, and applies SGD or AdamW to them.
#include "op/update.h"

#include <array>
#include <cmath>

#include "codecs/avx2.h"
#include "codecs/codec.h"

namespace hvd_sparse {
namespace {

using Positions = std::array<std::uint16_t, kChunkValues>;

// Appends the non-zero positions from `begin` on to the `found` ones, and returns the new count.
int find_from(int begin, const float* gradient, int count, Positions& positions, int found) {
  for (int i = begin; i < count; ++i) {
    positions[found] = static_cast<std::uint16_t>(i);
    found += gradient[i] != 0 ? 1 : 0;
  }
  return found;
}

#if HVD_SPARSE_HAS_AVX2
HVD_SPARSE_AVX2 int find_avx2(const float* gradient, int count, Positions& positions) {
  constexpr int kMaskValues = 64;
  int found = 0;
  int begin = 0;
  for (; begin + kMaskValues <= count; begin += kMaskValues) {
    std::uint64_t mask = 0;
    for (int i = 0; i < kMaskValues; i += kLanes) {
      const __m256 values = _mm256_loadu_ps(gradient + begin + i);
      const int lanes = _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_NEQ_UQ));
      mask |= static_cast<std::uint64_t>(lanes) << i;
    }
    for (; mask != 0; mask &= mask - 1) {
      positions[found++] = static_cast<std::uint16_t>(begin + __builtin_ctzll(mask));
    }
  }
  return find_from(begin, gradient, count, positions, found);
}
#endif

int find_received(const float* gradient, int count, Positions& positions,
                  [[maybe_unused]] Isa isa) {
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) return find_avx2(gradient, count, positions);
#endif
  return find_from(0, gradient, count, positions, 0);
}

void step_sgd(const Update& update, std::int64_t at, float gradient) {
  const UpdateRule& rule = update.rule;
  float direction = gradient + rule.weight_decay * update.weights[at];
  if (update.first != nullptr) {
    const float momentum = update.first[at] * rule.first_memory + direction;
    update.first[at] = momentum;
    direction = rule.nesterov ? direction + rule.first_memory * momentum : momentum;
  }
  update.weights[at] -= rule.rate * direction;
}

void step_adamw(const Update& update, std::int64_t at, float gradient) {
  const UpdateRule& rule = update.rule;
  const float first = update.first[at] * rule.first_memory + rule.first_gain * gradient;
  const float second =
      update.second[at] * rule.second_memory + rule.second_gain * gradient * gradient;
  update.first[at] = first;
  update.second[at] = second;
  const float direction = first / (std::sqrt(second) * rule.root_correction + rule.epsilon);
  update.weights[at] = update.weights[at] * (1 - rule.weight_decay) - rule.rate * direction;
}

}  // namespace

void apply_update(const Update& update, std::int64_t start, const float* gradient, int count,
                  Isa isa) {
  Positions positions;
  const int found = find_received(gradient, count, positions, isa);
  const Update local = update;  // a copy, so that the stores cannot alias the factors
  for (int i = 0; i < found; ++i) {
    if (local.second == nullptr) {
      step_sgd(local, start + positions[i], gradient[positions[i]]);
    } else {
      step_adamw(local, start + positions[i], gradient[positions[i]]);
    }
  }
}

}  // namespace hvd_sparse
