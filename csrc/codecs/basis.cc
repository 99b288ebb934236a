// Orthogonalizes and rounds the factors of `lowrank`, with the bits that codecs/basis.py gives.
#include "codecs/basis.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace hvd_sparse {
namespace {

constexpr int kGridBits = 8;
constexpr int kWeightBits = 27;
constexpr int kDoubleBits = 52;
constexpr float kSmallestBasisPeak = 0x1p-20F;
constexpr float kSmallestCoefficientPeak = 0x1p-90F;
constexpr std::int64_t kBlockColumns = 64;  // so many columns at a time stay in the cache

// Returns a grid's spacing: the smallest power of two for which peak < 2^bits * spacing.
float unit_of(float peak, int bits, float smallest_peak) {
  const std::int32_t size = std::max(magnitude_bits(peak), magnitude_bits(smallest_peak));
  return bit_cast<float>(size & kInfinityBits) / static_cast<float>(1 << (bits - 1));
}

// Rounds to the nearest integer, ties to even, and never to -0. Unlike std::rint, this vectorizes
// on every target.
template <typename T>
T rounded(T value) {
  constexpr T kRounder = T{1.5} / std::numeric_limits<T>::epsilon();
  return value + kRounder - kRounder;
}

// Scales each row to whole numbers, whose products add up exactly, and adds the noise.
void make_whole(Matrix<float> factor, const std::int8_t* noise) {
  const int length_bits = 64 - __builtin_clzll(factor.columns);
  const int bits = std::min(16, (kDoubleBits - length_bits) / 2);
  for (std::int64_t row = 0; row < factor.rows; ++row, noise += factor.columns) {
    float* values = &factor(row, 0);
    std::int32_t peak = 0;
    for (std::int64_t i = 0; i < factor.columns; ++i) {
      peak = std::max(peak, magnitude_bits(values[i]));
    }
    const float inverse = 1 / unit_of(bit_cast<float>(peak), bits, kSmallestCoefficientPeak);
    for (std::int64_t i = 0; i < factor.columns; ++i) {
      values[i] = rounded(values[i] * inverse) + static_cast<float>(noise[i]);
    }
  }
}

// Runs Gaussian elimination on a matrix with an identity to its right. It updates only the entries
// that matter: those right of each pivot, up to the identity's diagonal.
void eliminate(Matrix<double> system) {
  for (std::int64_t pivot = 0; pivot < system.rows; ++pivot) {
    const double* above = &system(pivot, pivot);
    for (std::int64_t row = pivot + 1; row < system.rows; ++row) {
      double* below = &system(row, pivot);
      const double ratio = below[0] / above[0];
      for (std::int64_t i = 1; i <= system.rows; ++i) below[i] -= ratio * above[i];
    }
  }
}

// Turns the right half of an eliminated system into weights on a grid, and returns it.
Matrix<double> weights_of(Matrix<double> system) {
  const Matrix<double> weights = system.column_range(system.rows, system.columns);
  for (std::int64_t row = 0; row < system.rows; ++row) {
    const auto squared_length = static_cast<float>(std::max(system(row, row), 1.0));
    const int halved_exponent = ((magnitude_bits(squared_length) >> 23) - 127) >> 1;
    const double scale = bit_cast<float>((127 - halved_exponent) << 23);
    double peak = 0;
    for (std::int64_t i = 0; i <= row; ++i) {
      weights(row, i) *= scale;
      peak = std::max(peak, std::abs(weights(row, i)));
    }
    const double unit = unit_of(static_cast<float>(peak), kWeightBits, kSmallestCoefficientPeak);
    for (std::int64_t i = 0; i <= row; ++i)
      weights(row, i) = rounded(weights(row, i) / unit) * unit;
  }
  return weights;
}

// Writes `exact` to `basis`, with each column rounded to a grid of its own.
void round_columns(Matrix<double> exact, Matrix<float> basis) {
  std::array<float, kBlockColumns> units{};
  std::array<float, kBlockColumns> inverses;
  for (std::int64_t row = 0; row < exact.rows; ++row) {
    const double* from = &exact(row, 0);
    for (std::int64_t i = 0; i < exact.columns; ++i) {
      units[i] = std::max(units[i], std::abs(static_cast<float>(from[i])));
    }
  }
  for (std::int64_t i = 0; i < exact.columns; ++i) {
    units[i] = unit_of(units[i], kGridBits, kSmallestBasisPeak);
    inverses[i] = 1 / units[i];
  }
  for (std::int64_t row = 0; row < exact.rows; ++row) {
    const double* from = &exact(row, 0);
    float* to = &basis(row, 0);
    for (std::int64_t i = 0; i < exact.columns; ++i) {
      to[i] = rounded(static_cast<float>(from[i]) * inverses[i]) * units[i];
    }
  }
}

}  // namespace

void orthogonalize(Matrix<float> factor, const std::int8_t* noise, Isa isa) {
  const std::int64_t rank = factor.rows;
  const std::int64_t length = factor.columns;
  std::vector<double> memory(rank * (2 * rank + kBlockColumns));
  const Matrix<double> system{memory.data(), rank, 2 * rank};
  for (std::int64_t i = 0; i < rank; ++i) system(i, i) = system(i, rank + i) = 1;

  make_whole(factor, noise);
  const auto widen = [&](Matrix<float> part) {
    const Matrix<double> block{memory.data() + 2 * rank * rank, rank, part.columns};
    for (std::int64_t row = 0; row < rank; ++row) {
      std::copy_n(&part(row, 0), part.columns, &block(row, 0));
    }
    return block;
  };
  for (std::int64_t begin = 0; begin < length; begin += kBlockColumns) {
    const auto block = widen(factor.column_range(begin, std::min(begin + kBlockColumns, length)));
    multiply(block, Panels(block.transposed()), 0, Into::kAdd, system.column_range(0, rank), isa);
  }
  eliminate(system);
  const Matrix<double> weights = weights_of(system);
  for (std::int64_t begin = 0; begin < length; begin += kBlockColumns) {
    const Matrix<float> part = factor.column_range(begin, std::min(begin + kBlockColumns, length));
    const Matrix<double> block = widen(part);
    multiply(weights, Panels(block), 0, Into::kReplace, block, isa);
    round_columns(block, part);
  }
}

void settle(const Coefficients& coefficients, float share) {
  const auto [result, unsent, own, scales, sizes] = coefficients;
  std::vector<std::int32_t> peaks(result.columns);
  for (std::int64_t row = 0; row < result.rows; ++row) {
    float* exact = &result(row, 0);
    for (std::int64_t i = 0; i < result.columns; ++i) {
      exact[i] *= scales[i];
      peaks[i] = std::max(peaks[i], magnitude_bits(exact[i]));
    }
  }
  std::vector<float> units(result.columns);
  for (std::int64_t i = 0; i < result.columns; ++i) {
    const auto peak = bit_cast<float>(peaks[i]);
    units[i] = unit_of(peak, kGridBits, kSmallestCoefficientPeak);
    sizes[i] = rounded(peak / units[i]) * units[i];
  }
  for (std::int64_t first = 0; first < result.rows * result.columns; first += result.columns) {
    for (std::int64_t i = 0; i < result.columns; ++i) {
      const float exact = result.data[first + i];
      const float on_grid = rounded(exact / units[i]) * units[i];
      own[first + i] = own[first + i] - unsent[first + i] * scales[i] - (exact - on_grid) * share;
      unsent[first + i] = on_grid;
    }
  }
}

}  // namespace hvd_sparse
