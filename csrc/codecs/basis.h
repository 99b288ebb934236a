// The arithmetic on the factors of `lowrank`. Results that all ranks must agree on have the same
// bits as in hvd_sparse/codecs/basis.py, which explains the approach.
#pragma once

#include <cstdint>

#include "codecs/product.h"

namespace hvd_sparse {

// Makes the rows of `factor` orthogonal, in place. `factor` must be contiguous and not empty, and
// `noise` must have as many values.
void orthogonalize(Matrix<float> factor, const std::int8_t* noise, Isa isa);

// One matrix's coefficients after their allreduce, as in Python's `Matrices.deliver`. `result`,
// `unsent` and `own` are contiguous and of one shape. `scales` and `sizes` have a value per column.
struct Coefficients {
  Matrix<float> result;  // is multiplied by the scales
  float* unsent;         // is overwritten with that product, rounded to a grid per column
  float* own;            // this rank's coefficients, reduced to the part that was delivered
  const float* scales;
  float* sizes;  // receives each column's largest magnitude after rounding
};

// Scales and rounds the result, and takes what was not delivered out of `own`. That includes
// `share` times the rounding error, which is this rank's part of it.
void settle(const Coefficients& coefficients, float share);

}  // namespace hvd_sparse
