// Matrix products in which one operand is thin, for `lowrank`. Like a BLAS, they round differently
// on different instruction sets. Where ranks must agree, the operands must make the product exact.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "codecs/bits.h"
#include "codecs/isa.h"

namespace hvd_sparse {

constexpr int kLineBytes = 64;
constexpr int kTileRows = 6;  // `multiply` is fastest on multiples of this

// A strided view of a matrix. It does not own the memory.
template <typename T>
struct Matrix {
  T* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;

  T& operator()(std::int64_t row, std::int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix row_range(std::int64_t begin, std::int64_t end) const {
    return {data + begin * row_stride, end - begin, columns, row_stride, column_stride};
  }
  Matrix column_range(std::int64_t begin, std::int64_t end) const {
    return transposed().row_range(begin, end).transposed();
  }
};

template <typename T>
void copy(Matrix<T> from, Matrix<T> to);

// The right operand of a product, copied into panels that are a cache line wide.
template <typename T>
class Panels {
 public:
  static constexpr int kWidth = kLineBytes / sizeof(T);
  struct alignas(kLineBytes) Line : std::array<T, kWidth> {};

  explicit Panels(Matrix<T> matrix);

  // Returns the number of columns, including the zeros that pad the last panel.
  std::int64_t columns() const { return panels_ * kWidth; }
  // Returns the line that holds this value. The panel's lines for the next rows follow it.
  Line* line(std::int64_t row, std::int64_t column) const {
    return &lines_[column / kWidth * rows_ + row];
  }

 private:
  std::int64_t rows_;
  std::int64_t panels_;
  std::unique_ptr<Line[]> lines_;
};

// Memory that the caller reads next. `multiply` prefetches it, and never dereferences it.
using Ahead = std::array<Matrix<const Byte>, 2>;

// How a product is combined with what the output already holds.
enum class Into : std::uint8_t { kReplace, kAdd, kSubtract };

// Multiplies `left` by the `left.columns` rows of `right` that start at `first_row`, and puts the
// product into `out`. `left` needs at least one column. The rows of `out` must be contiguous, and
// no longer than those of `right`. Each sum starts from +0.
template <typename T>
void multiply(Matrix<T> left, const Panels<T>& right, std::int64_t first_row, Into into,
              Matrix<T> out, Isa isa, const Ahead& ahead = {});

}  // namespace hvd_sparse
