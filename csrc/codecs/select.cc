// Selects a chunk's largest magnitudes by searching for a cutoff.
//
// A key is a value's magnitude, as integer bits. A value reaches a bound if its key is at or above
// it. A cutoff for `keep` is a key that at least `keep` values reach, and at most `keep` exceed.
//
// The AVX2 version first narrows the candidates. It deals the values into groups, and takes a
// cutoff of the groups' maxima. At least `keep` values reach that bound, and seldom many more.
#include "codecs/select.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include "codecs/avx2.h"

namespace hvd_sparse {
namespace {

using Key = std::int32_t;

// Compacts `indices` to `keep` entries: those whose key is above the cutoff, and the earliest ties.
void keep_by_cutoff(const Key* keys, int count, Key cutoff, int keep, std::uint16_t* indices) {
  int ties_left = keep;
  for (int i = 0; i < count; ++i) ties_left -= static_cast<int>(keys[i] > cutoff);
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    const int tie = static_cast<int>(keys[i] == cutoff) & static_cast<int>(ties_left > 0);
    ties_left -= tie;
    indices[kept] = indices[i];
    kept += static_cast<int>(keys[i] > cutoff) | tie;
  }
}

#if HVD_SPARSE_HAS_AVX2

constexpr int kWordBits = 64;
constexpr int kGroupsPerKept = 3;
constexpr Share kWhileBounding = {kWhileEncoding.begin, kChunkValues / 2};
constexpr Share kWhileListing = {kWhileBounding.end, kChunkValues};
constexpr int kCountedKeys = 4 * kLanes;  // keys that count_at_least reads at a time
constexpr int kDenseFrom = 32;  // if one value in this many is kept, `list_dense` is faster

// For each 8-bit mask, the positions of its set bits, ascending.
alignas(16) constexpr auto kLanesOf = [] {
  std::array<std::array<std::uint16_t, kLanes>, 1 << kLanes> table{};
  for (int mask = 0; mask < 1 << kLanes; ++mask) {
    for (int lane = 0, found = 0; lane < kLanes; ++lane) {
      if ((mask >> lane & 1) != 0) table[mask][found++] = lane;
    }
  }
  return table;
}();

HVD_SPARSE_AVX2 unsigned lanes_above(__m256i keys, __m256i below) {
  return _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpgt_epi32(keys, below)));
}

HVD_SPARSE_AVX2 int count_at_least(const Key* keys, int size, Key lowest) {
  const __m256i below = _mm256_set1_epi32(lowest - 1);
  __m256i found = _mm256_setzero_si256();
  for (const Key* end = keys + size; keys < end; keys += kCountedKeys) {
    for (int i = 0; i < kCountedKeys; i += kLanes) {
      found = _mm256_sub_epi32(found, _mm256_cmpgt_epi32(load_ints(keys + i), below));
    }
  }
  __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(found), _mm256_extracti128_si256(found, 1));
  sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4e));
  return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xb1)));
}

// Returns a bound, raised from `low` by bisection until at most `keep + slack` keys reach it or it
// can rise no further. With no slack, that is a cutoff. At least `keep` keys must reach `low`, and
// `keys` must be padded with zeros to a multiple of kCountedKeys.
HVD_SPARSE_AVX2 Key raise_bound(const Key* keys, int count, Key low, int keep, int slack) {
  Key least = kMagnitudeMask;
  Key high = 0;
  for (int i = 0; i < count; ++i) {
    least = std::min(least, keys[i]);
    high = std::max(high, keys[i]);
  }
  low = std::max(low, least);
  while (low < high) {
    const Key middle = high - (high - low) / 2;
    const int reaching = count_at_least(keys, count, middle);
    if (static_cast<unsigned>(reaching - keep) <= static_cast<unsigned>(slack)) return middle;
    const Key enough = -static_cast<Key>(reaching >= keep);  // a branch would be unpredictable
    low = (middle & enough) | (low & ~enough);
    high = (high & enough) | ((middle - 1) & ~enough);
  }
  return low;
}

// Returns a key that at least `keep` of the `count` values reach. kWordBits must divide `count`.
HVD_SPARSE_AVX2 Key find_bound(const float* values, int count, int keep, Key* maxima,
                               Upcoming upcoming) {
  const int groups = ceil_div(keep * kGroupsPerKept, kWordBits) * kWordBits;
  if (2 * groups > count) return 0;
  Key* next = maxima;
  for (int first = 0, done = 0; first < groups; first += kWordBits) {
    __m256i largest[kWordBits / kLanes];  // NOLINT(*-avoid-c-arrays): keeps its alignment
#pragma GCC unroll 8                      // or GCC emits a slow string instruction
    for (__m256i& keys : largest) keys = _mm256_setzero_si256();
    for (int i = first; i < count; i += groups, done += kWordBits) {
      upcoming.prefetch(kWhileBounding, done, kWordBits);
      for (int v = 0; v < kWordBits / kLanes; ++v) {
        const __m256i keys =
            magnitude_bits(_mm256_loadu_ps(values + i + std::ptrdiff_t{v} * kLanes));
        largest[v] = _mm256_max_epi32(largest[v], keys);
      }
    }
    for (const __m256i& keys : largest) store_ints(std::exchange(next, next + kLanes), keys);
  }
  return raise_bound(maxima, groups, 0, keep, keep / 8);
}

// Returns a mask of 32 bits, in which bit i tells whether the key of values[i] exceeds `below`.
HVD_SPARSE_AVX2 std::uint64_t above32(const float* values, __m256i below) {
  __m256i above[4];  // NOLINT(*-avoid-c-arrays)
  for (int v = 0; v < 4; ++v) {
    above[v] = _mm256_cmpgt_epi32(
        magnitude_bits(_mm256_loadu_ps(values + std::ptrdiff_t{v} * kLanes)), below);
  }
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(above[0], above[1]),
                                           _mm256_packs_epi32(above[2], above[3]));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  return static_cast<std::uint32_t>(
      _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, order)));
}

// Writes the indices of the values that reach the bound, and returns their number. There may be
// thousands of zeros, but only those among the first `keep` values can win, so most are skipped.
HVD_SPARSE_AVX2 int list_sparse(const float* values, int whole, int keep, Key bound,
                                std::uint16_t* indices, Upcoming upcoming) {
  const __m256i below = _mm256_set1_epi32(std::max(bound, 1) - 1);
  int found = 0;
  for (int base = 0; base < whole; base += kWordBits) {
    upcoming.prefetch(kWhileListing, base, kWordBits);
    std::uint64_t word = above32(values + base, below) | above32(values + base + 32, below) << 32;
    if (bound == 0 && base < keep) word = ~std::uint64_t{0};
    const int end = found + static_cast<int>(_mm_popcnt_u64(word));
    // Write four indices at a time, even if fewer remain, so that the loop's length is predictable.
    do {
      for (int n = 0; n < 4; ++n, word &= word - 1) {
        indices[found++] = static_cast<std::uint16_t>(base + _tzcnt_u64(word));
      }
    } while (word != 0);
    found = end;
  }
  return found;
}

// Does the same as list_sparse without branches. The bound must be above zero.
HVD_SPARSE_AVX2 int list_dense(const float* values, int whole, Key bound, std::uint16_t* indices,
                               Upcoming upcoming) {
  const __m256i below = _mm256_set1_epi32(bound - 1);
  __m128i first = _mm_setzero_si128();
  std::int64_t found = 0;
  for (int base = 0; base < whole; base += 32) {
    upcoming.prefetch(kWhileListing, base, 32);
    for (int i = 0; i < 32; i += kLanes) {
      const unsigned mask = lanes_above(magnitude_bits(_mm256_loadu_ps(values + base + i)), below);
      store(indices + found, _mm_add_epi16(first, load<__m128i>(&kLanesOf[mask])));
      found += _mm_popcnt_u32(mask);
      first = _mm_add_epi16(first, _mm_set1_epi16(kLanes));
    }
  }
  return static_cast<int>(found);
}

HVD_SPARSE_AVX2 void select_avx2(const float* values, int count, int keep, std::uint16_t* indices,
                                 Upcoming upcoming) {
  std::array<Key, kChunkValues + kCountedKeys> keys;
  const Key bound = find_bound(values, count - count % kWordBits, keep, keys.data(), upcoming);
  const bool is_dense = bound > 0 && keep * kDenseFrom >= count;
  const int whole = count - count % kWordBits;
  int found = is_dense ? list_dense(values, whole, bound, indices, upcoming)
                       : list_sparse(values, whole, keep, bound, indices, upcoming);
  for (int i = whole; i < count; ++i) indices[found++] = static_cast<std::uint16_t>(i);
  for (int i = 0; i < found; ++i) keys[i] = magnitude_bits(values[indices[i]]);
  std::fill_n(keys.begin() + found, kCountedKeys, 0);
  const Key cutoff = raise_bound(keys.data(), found, bound, keep, 0);
  if (count_at_least(keys.data(), found, cutoff) != keep) {
    keep_by_cutoff(keys.data(), found, cutoff, keep, indices);
    return;
  }
  // Exactly `keep` keys reach the cutoff, so no tie needs breaking.
  const __m256i below = _mm256_set1_epi32(cutoff - 1);
  for (int i = 0, kept = 0; i < found; i += kLanes) {
    const unsigned mask = lanes_above(load_ints(&keys[i]), below);
    const auto lanes = load<__m128i>(&kLanesOf[mask]);
    // Lane n of the indices has the bytes 2n and 2n + 1.
    const __m128i bytes =
        _mm_add_epi16(_mm_mullo_epi16(lanes, _mm_set1_epi16(0x202)), _mm_set1_epi16(0x100));
    store(indices + kept, _mm_shuffle_epi8(load<__m128i>(indices + i), bytes));
    kept += __builtin_popcount(mask);
  }
}

#endif

}  // namespace

template <>
void select_largest<Isa::kScalar>(const float* values, int count, int keep, std::uint16_t* indices,
                                  Upcoming /*upcoming*/) {
  std::array<Key, kChunkValues> keys;
  std::array<Key, kChunkValues> ranked;
  for (int i = 0; i < count; ++i) ranked[i] = keys[i] = magnitude_bits(values[i]);
  std::nth_element(ranked.begin(), ranked.begin() + keep - 1, ranked.begin() + count,
                   std::greater<>());
  std::iota(indices, indices + count, std::uint16_t{0});
  keep_by_cutoff(keys.data(), count, ranked[keep - 1], keep, indices);
}

#if HVD_SPARSE_HAS_AVX2
template <>
void select_largest<Isa::kAvx2>(const float* values, int count, int keep, std::uint16_t* indices,
                                Upcoming upcoming) {
  select_avx2(values, count, keep, indices, upcoming);
}
#endif

}  // namespace hvd_sparse
