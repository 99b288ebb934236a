// Splits the matrix products of `lowrank` among threads, and runs them band by band.
#include "op/matrix.h"

#include <algorithm>
#include <vector>

namespace hvd_sparse {
namespace {

constexpr std::int64_t kCombinedRows = 64;  // per band; with fewer, sums are read too often

// Calls `body(begin, end)` on the threads, with ranges of whole tiles that cover [0, count).
template <typename Body>
void for_ranges(const Threads& threads, std::int64_t count, Body body) {
  constexpr std::int64_t kUnit = kTileRows / 2;  // tasks hold an even number of units: whole tiles
  threads.for_chunks(0, ceil_div(count, kUnit), [&](std::int64_t begin, std::int64_t end) {
    body(begin * kUnit, std::min(end * kUnit, count));
  });
}

// Calls `body(band, first_row, ahead)` for each band of `part`, which is a view into `matrix`. It
// applies the addend to the band first.
template <typename Body>
void for_bands(Matrix<float> matrix, Matrix<float> part, std::int64_t band_rows, Addend addend,
               Isa isa, Body body) {
  const ElementKernels elements = kernels_for(addend.gradient.type, isa);
  const auto bytes_like = [&](Matrix<float> band, const void* tensor, std::int64_t value_bytes) {
    if (tensor == nullptr || band.rows == 0) return Matrix<const Byte>{};
    return Matrix<const Byte>{
        static_cast<const Byte*>(tensor) + (band.data - matrix.data) * value_bytes, band.rows,
        band.columns * value_bytes, band.row_stride * value_bytes};
  };
  const auto band_from = [&](std::int64_t row) {
    return row < part.rows ? part.row_range(row, std::min(row + band_rows, part.rows))
                           : Matrix<float>{};
  };
  for (std::int64_t first = 0; first < part.rows; first += band_rows) {
    const Matrix<float> band = band_from(first);
    const auto gradient = bytes_like(band, addend.gradient.data, elements.value_bytes);
    for (std::int64_t row = 0; row < gradient.rows; ++row) {
      for (std::int64_t column = 0; column < band.columns; column += kChunkValues) {
        const auto count = std::min<std::int64_t>(kChunkValues, band.columns - column);
        elements.accumulate(&gradient(row, column * elements.value_bytes), static_cast<int>(count),
                            addend.decay, &band(row, column), {});
      }
    }
    const Matrix<float> next = band_from(first + band_rows);
    body(band, first,
         Ahead{bytes_like(next, matrix.data, sizeof(float)),
               bytes_like(next, addend.gradient.data, elements.value_bytes)});
  }
}

}  // namespace

void combine_rows(Matrix<float> factor, Matrix<float> matrix, Addend addend, Matrix<float> out,
                  Isa isa, const Threads& threads) {
  const Panels panels(factor.transposed());
  std::vector<float> memory(matrix.columns * panels.columns());
  for_ranges(threads, matrix.columns, [&](std::int64_t begin, std::int64_t end) {
    const auto sums = Matrix<float>{memory.data(), end, panels.columns()}.row_range(begin, end);
    for_bands(matrix, matrix.column_range(begin, end), kCombinedRows, addend, isa,
              [&](Matrix<float> band, std::int64_t first, const Ahead& ahead) {
                multiply(band.transposed(), panels, first, Into::kAdd, sums, isa, ahead);
              });
    copy(sums.column_range(0, out.rows), out.column_range(begin, end).transposed());
  });
}

void combine_columns(Matrix<float> factor, Matrix<float> matrix, Addend addend, Matrix<float> out,
                     Isa isa, const Threads& threads) {
  const Panels panels(factor.transposed());
  std::vector<float> memory(matrix.rows * panels.columns());
  for_ranges(threads, matrix.rows, [&](std::int64_t begin, std::int64_t end) {
    const auto sums = Matrix<float>{memory.data(), end, panels.columns()}.row_range(begin, end);
    for_bands(matrix, matrix.row_range(begin, end), kTileRows, addend, isa,
              [&](Matrix<float> band, std::int64_t first, const Ahead& ahead) {
                multiply(band, panels, 0, Into::kAdd, sums.row_range(first, first + band.rows), isa,
                         ahead);
              });
    copy(sums.column_range(0, out.rows), out.column_range(begin, end).transposed());
  });
}

void expand(Matrix<float> left, Matrix<float> right, Into into, Matrix<float> matrix, Isa isa,
            const Threads& threads) {
  const Panels panels(right);
  std::vector<float> memory(left.rows * left.columns);
  const Matrix<float> weights{memory.data(), left.columns, left.rows};
  copy(left.transposed(), weights);
  for_ranges(threads, matrix.rows, [&](std::int64_t begin, std::int64_t end) {
    for_bands(matrix, matrix.row_range(begin, end), kTileRows, {}, isa,
              [&](Matrix<float> band, std::int64_t first, const Ahead& ahead) {
                multiply(weights.row_range(begin + first, begin + first + band.rows), panels, 0,
                         into, band, isa, ahead);
              });
  });
}

}  // namespace hvd_sparse
