// Exposes the matrix passes of `lowrank` to Python, and checks their shapes.
#include "python/matrix.h"

#include <nanobind/stl/optional.h>

#include "codecs/basis.h"
#include "op/matrix.h"
#include "python/arrays.h"

namespace hvd_sparse {
namespace {

using Noise = nb::ndarray<std::int8_t, nb::c_contig, nb::device::cpu>;

void check_shapes(bool fit) {
  if (!fit) throw std::invalid_argument("the matrices' shapes do not fit each other");
}

Matrix<float> matrix_of(const Floats& array) {
  check_shapes(array.ndim() == 2 && array.size() > 0);
  return {array.data(), array.shape_ptr()[0], array.shape_ptr()[1]};
}

void combine(const Floats& factor_array, const Floats& matrix_array, bool transposed,
             const std::optional<Array>& gradient, float decay, const Floats& out_array, Isa isa,
             const Threads& threads) {
  const Matrix<float> factor = matrix_of(factor_array);
  const Matrix<float> matrix = matrix_of(matrix_array);
  const Matrix<float> out = matrix_of(out_array);
  const Matrix<float> right = transposed ? matrix.transposed() : matrix;
  check_shapes(factor.columns == right.rows && out.rows == factor.rows &&
               out.columns == right.columns &&
               (!gradient || gradient->size() == matrix_array.size()));
  const Addend addend =
      gradient ? Addend{{gradient->data(), element_type(*gradient)}, decay} : Addend{};
  without_gil([&] {
    (transposed ? combine_columns : combine_rows)(factor, matrix, addend, out, isa, threads);
    return true;
  });
}

void expand_into(const Floats& left_array, const Floats& right_array, bool subtracts,
                 const Floats& matrix_array, Isa isa, const Threads& threads) {
  const Matrix<float> left = matrix_of(left_array);
  const Matrix<float> right = matrix_of(right_array);
  const Matrix<float> matrix = matrix_of(matrix_array);
  check_shapes(left.rows == right.rows && left.columns == matrix.rows &&
               right.columns == matrix.columns);
  without_gil([&] {
    expand(left, right, subtracts ? Into::kSubtract : Into::kReplace, matrix, isa, threads);
    return true;
  });
}

void orthogonalize_in_place(const Floats& factor_array, const Noise& noise, Isa isa) {
  const Matrix<float> factor = matrix_of(factor_array);
  check_shapes(noise.size() >= factor_array.size());
  without_gil([&] {
    orthogonalize(factor, noise.data(), isa);
    return true;
  });
}

void settle_in_place(float share, const Floats& result, const Floats& unsent, const Floats& own,
                     const Floats& scales, const Floats& sizes) {
  const Matrix<float> matrix = matrix_of(result);
  check_shapes(unsent.size() == result.size() && own.size() == result.size() &&
               scales.size() == result.shape(1) && sizes.size() == result.shape(1));
  settle({matrix, unsent.data(), own.data(), scales.data(), sizes.data()}, share);
}

}  // namespace

void bind_matrix(nb::module_& module) {
  // Forbid implicit conversion, because the result would be written to a temporary copy.
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("combine", combine, exact("factor"), exact("matrix"), exact("transposed"),
             exact("gradient").none(), nb::arg("decay"), exact("out"), exact("isa"),
             exact("threads"));
  module.def("expand", expand_into, exact("left"), exact("right"), exact("subtracts"),
             exact("matrix"), exact("isa"), exact("threads"));
  module.def("settle", settle_in_place, nb::arg("share"), exact("result"), exact("unsent"),
             exact("own"), exact("scales"), exact("sizes"));
  module.def("orthogonalize", orthogonalize_in_place, exact("factor"), exact("noise"),
             exact("isa"));
}

}  // namespace hvd_sparse
