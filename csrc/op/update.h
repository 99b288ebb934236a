// The step of a sparse optimizer: SGD or AdamW, at the positions whose gradient is not zero.
#pragma once

#include <cstdint>

#include "codecs/isa.h"

namespace hvd_sparse {

// One parameter's factors for one step. hvd_sparse/optim.py has the formulas.
struct UpdateRule {
  float rate = 0;  // the learning rate, with AdamW's bias correction
  // SGD adds this fraction of the weight to the gradient. AdamW subtracts it from the weight.
  float weight_decay = 0;
  float first_memory = 0;  // SGD's momentum, or beta1
  float first_gain = 0;
  float second_memory = 0;  // beta2
  float second_gain = 0;
  float root_correction = 0;
  float epsilon = 0;
  bool nesterov = false;
};

// One parameter's rule, weights and moments. The arrays are equally long.
struct Update {
  UpdateRule rule;
  float* weights = nullptr;
  float* first = nullptr;   // null for SGD without momentum
  float* second = nullptr;  // null for SGD
};

// Applies `gradient` to the `count` positions from `start` on. `count` is at most kChunkValues.
void apply_update(const Update& update, std::int64_t start, const float* gradient, int count,
                  Isa isa);

}  // namespace hvd_sparse
