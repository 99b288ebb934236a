// A tiled matrix product, in a scalar and an AVX2 version.
#include "codecs/product.h"

#include <algorithm>

#include "codecs/avx2.h"

namespace hvd_sparse {
namespace {

// The number of terms that a tile sums. It is small enough that the prefetches between two tiles do
// not fill the CPU's queue.
constexpr std::int64_t kTileDepth = 64;

template <typename T>
using Line = typename Panels<T>::Line;

// Prefetches some rows of memory, spread over `calls` calls of advance(). It may skip a few lines.
class Prefetcher {
 public:
  Prefetcher(Matrix<const Byte> bytes, std::int64_t calls)
      : rest_(bytes),
        lines_per_call_(
            ceil_div(bytes.rows * ceil_div<std::int64_t>(bytes.columns, kLineBytes), calls)) {}

  void advance() {
    if (row_ == rest_.rows) return;
    const Byte* row = &rest_(row_, 0);
    const std::int64_t end = std::min(column_ + lines_per_call_ * kLineBytes, rest_.columns);
    for (std::int64_t at = column_; at < end; at += kLineBytes) __builtin_prefetch(row + at, 0, 2);
    column_ = end < rest_.columns ? end : 0;
    row_ += end < rest_.columns ? 0 : 1;
  }

 private:
  Matrix<const Byte> rest_;
  std::int64_t lines_per_call_;
  std::int64_t row_ = 0;
  std::int64_t column_ = 0;
};

// Transposes a 4 x 4 block. The compiler turns these loops into shuffles.
template <typename T>
void transpose4(const T* from, std::int64_t from_stride, T* to, std::int64_t to_stride) {
  std::array<std::array<T, 4>, 4> rows;
  for (int i = 0; i < 4; ++i) rows[i] = load<std::array<T, 4>>(from + i * from_stride);
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 4; ++j) to[i * to_stride + j] = rows[j][i];
  }
}

template <typename T>
void put(const Line<T>* sums, Into into, const Matrix<T>& out) {
  for (std::int64_t row = 0; row < out.rows; ++row) {
    for (std::int64_t column = 0; column < out.columns; ++column) {
      const T sum = into == Into::kSubtract ? -sums[row][column] : sums[row][column];
      out(row, column) = into == Into::kReplace ? sum : out(row, column) + sum;
    }
  }
}

// Computes one tile of the product. A tile is up to kTileRows rows of one panel.
template <typename T>
void multiply_tile(const Matrix<T>& left, const Line<T>* right, Into into, const Matrix<T>& out) {
  std::array<Line<T>, kTileRows> sums{};
  for (std::int64_t row = 0; row < left.rows; ++row) {
    for (std::int64_t k = 0; k < left.columns; ++k) {
      for (int i = 0; i < Panels<T>::kWidth; ++i) sums[row][i] += left(row, k) * right[k][i];
    }
  }
  put(sums.data(), into, out);
}

#if HVD_SPARSE_HAS_AVX2

HVD_SPARSE_AVX2 __m256 load_vector(const float* from) { return _mm256_loadu_ps(from); }
HVD_SPARSE_AVX2 __m256d load_vector(const double* from) { return _mm256_loadu_pd(from); }
HVD_SPARSE_AVX2 void store_vector(float* to, __m256 values) { _mm256_storeu_ps(to, values); }
HVD_SPARSE_AVX2 void store_vector(double* to, __m256d values) { _mm256_storeu_pd(to, values); }
HVD_SPARSE_AVX2 __m256 multiply_add(float factor, __m256 values, __m256 sums) {
  return _mm256_fmadd_ps(_mm256_set1_ps(factor), values, sums);
}
HVD_SPARSE_AVX2 __m256d multiply_add(double factor, __m256d values, __m256d sums) {
  return _mm256_fmadd_pd(_mm256_set1_pd(factor), values, sums);
}

// Computes one tile with AVX2. The sums stay in 12 of the 16 vector registers, provided that each
// loop over them is unrolled.
template <typename T>
HVD_SPARSE_AVX2 void multiply_tile_avx2(const Matrix<T>& left, const Line<T>* right, Into into,
                                        const Matrix<T>& out) {
  constexpr int kHalf = Panels<T>::kWidth / 2;
  using Vector = decltype(load_vector(left.data));
  Vector lower[kTileRows];
  Vector upper[kTileRows];
  const T* rows[kTileRows];
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    lower[row] = upper[row] = Vector{};
    rows[row] = &left(std::min<std::int64_t>(row, left.rows - 1), 0);
  }
  const Line<T>* end = right + left.columns;
  for (std::int64_t at = 0; right != end; ++right, at += left.column_stride) {
    const Vector first = load_vector(right->data());
    const Vector second = load_vector(right->data() + kHalf);
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      lower[row] = multiply_add(rows[row][at], first, lower[row]);
      upper[row] = multiply_add(rows[row][at], second, upper[row]);
    }
  }

  const bool is_whole = out.rows == kTileRows && out.columns == Panels<T>::kWidth;
  std::array<Line<T>, kTileRows> spare;
  T* const target = is_whole ? out.data : spare[0].data();
  const std::int64_t stride = is_whole ? out.row_stride : Panels<T>::kWidth;
  const T sign = into == Into::kSubtract ? -1 : 1;
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    T* to = target + row * stride;
    if (is_whole && into != Into::kReplace) {
      lower[row] = multiply_add(sign, lower[row], load_vector(to));
      upper[row] = multiply_add(sign, upper[row], load_vector(to + kHalf));
    }
    store_vector(to, lower[row]);
    store_vector(to + kHalf, upper[row]);
  }
  if (!is_whole) put(spare.data(), into, out);
}

#endif

}  // namespace

template <typename T>
void copy(Matrix<T> from, Matrix<T> to) {
  // Copy one cache line of each row at a time, because rows that lie a power of two apart compete
  // for a few cache sets.
  constexpr std::int64_t kWidth = Panels<T>::kWidth;
  if (from.column_stride != 1) {
    from = from.transposed();
    to = to.transposed();
  }
  for (std::int64_t begin = 0; begin < from.columns; begin += kWidth) {
    const std::int64_t count = std::min(kWidth, from.columns - begin);
    std::int64_t row = 0;
    if (count == kWidth && from.column_stride == 1 && to.column_stride == 1) {
      for (; row < from.rows; ++row) std::memcpy(&to(row, begin), &from(row, begin), kLineBytes);
    } else if (count == kWidth && from.column_stride == 1 && to.row_stride == 1) {
      for (; row + 4 <= from.rows; row += 4) {
        for (std::int64_t i = begin; i < begin + kWidth; i += 4) {
          transpose4(&from(row, i), from.row_stride, &to(row, i), to.column_stride);
        }
      }
    }
    for (; row < from.rows; ++row) {
      for (std::int64_t i = begin; i < begin + count; ++i) to(row, i) = from(row, i);
    }
  }
}

template <typename T>
Panels<T>::Panels(Matrix<T> matrix)
    : rows_(matrix.rows),
      panels_(ceil_div<std::int64_t>(matrix.columns, kWidth)),
      lines_(new Line[rows_ * panels_]) {
  for (std::int64_t begin = 0; begin < matrix.columns; begin += kWidth) {
    const Matrix<T> panel = matrix.column_range(begin, std::min(begin + kWidth, matrix.columns));
    if (panel.columns < kWidth) std::fill_n(line(0, begin), rows_, Line{});
    copy(panel, {line(0, begin)->data(), rows_, panel.columns, kWidth});
  }
}

template <typename T>
void multiply(Matrix<T> left, const Panels<T>& right, std::int64_t first_row, Into into,
              Matrix<T> out, [[maybe_unused]] Isa isa, const Ahead& ahead) {
  constexpr std::int64_t kWidth = Panels<T>::kWidth;
  auto* tile = multiply_tile<T>;
#if HVD_SPARSE_HAS_AVX2
  if (isa == Isa::kAvx2) tile = multiply_tile_avx2<T>;
#endif
  const std::int64_t tiles = ceil_div<std::int64_t>(out.rows, kTileRows) *
                             ceil_div(left.columns, kTileDepth) * ceil_div(out.columns, kWidth);
  if (tiles == 0) return;
  std::array prefetchers = {Prefetcher(ahead[0], tiles), Prefetcher(ahead[1], tiles)};
  for (std::int64_t row = 0; row < out.rows; row += kTileRows) {
    const std::int64_t end = std::min(row + kTileRows, out.rows);
    for (std::int64_t k = 0; k < left.columns; k += kTileDepth) {
      const Matrix<T> part =
          left.row_range(row, end).column_range(k, std::min(k + kTileDepth, left.columns));
      const Into now = k > 0 && into == Into::kReplace ? Into::kAdd : into;
      for (std::int64_t column = 0; column < out.columns; column += kWidth) {
        for (Prefetcher& prefetcher : prefetchers) prefetcher.advance();
        tile(part, right.line(first_row + k, column), now,
             out.row_range(row, end).column_range(column, std::min(column + kWidth, out.columns)));
      }
    }
  }
}

template class Panels<float>;
template class Panels<double>;
template void copy(Matrix<float>, Matrix<float>);
template void multiply(Matrix<float>, const Panels<float>&, std::int64_t, Into, Matrix<float>, Isa,
                       const Ahead&);
template void multiply(Matrix<double>, const Panels<double>&, std::int64_t, Into, Matrix<double>,
                       Isa, const Ahead&);

}  // namespace hvd_sparse
