// The passes of `lowrank` over a whole matrix. Each reads it from memory once, in bands of rows,
// and prefetches the next band while it multiplies. The thread count does not change the result.
#pragma once

#include "codecs/product.h"
#include "op/coder.h"
#include "op/threads.h"

namespace hvd_sparse {

// An update that a pass applies before it multiplies: matrix = matrix * decay + gradient.
struct Addend {
  TensorView gradient{};  // if its data is null, the matrix stays as it is
  float decay = 1;
};

// All matrices here are contiguous, and none is empty.

// Computes out = factor * matrix.
void combine_rows(Matrix<float> factor, Matrix<float> matrix, Addend addend, Matrix<float> out,
                  Isa isa, const Threads& threads);

// Computes out = factor * transpose(matrix).
void combine_columns(Matrix<float> factor, Matrix<float> matrix, Addend addend, Matrix<float> out,
                     Isa isa, const Threads& threads);

// Computes transpose(left) * right, and combines it with `matrix` as `into` says.
void expand(Matrix<float> left, Matrix<float> right, Into into, Matrix<float> matrix, Isa isa,
            const Threads& threads);

}  // namespace hvd_sparse
