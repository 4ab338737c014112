// Ranks, by which tokens are compared, and the choice of the highest.
#pragma once

#include "formats/elements.h"

namespace nybble {

/// Ordered like the values, with every NaN highest. It is never zero.
NYBBLE_HD uint32_t rank_of(float value) {
  if (magnitude_bits(value) > kInfBits) return ~0U;
  const uint32_t bits = bits_of(value + 0);  // Both zeros are equal.
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

NYBBLE_HD float value_of(uint32_t rank) { return float_of((rank & kSignBit) != 0 ? rank ^ kSignBit : ~rank); }

/// Ordered like the ranks. Of equal ones, the lower index is higher.
NYBBLE_HD uint64_t ranked_index(uint32_t rank, int index) {
  return uint64_t{rank} << 32 | ~static_cast<uint32_t>(index);
}

NYBBLE_HD int index_of(uint64_t ranked) { return static_cast<int>(~ranked); }
NYBBLE_HD uint32_t rank_in(uint64_t ranked) { return static_cast<uint32_t>(ranked >> 32); }

/// A rank that the k highest reach, with all that tie with them, and up to `spare` others. Zero if there are
/// fewer. It is found a bit at a time, from how many reach a trial.
template <class Count>
NYBBLE_HD uint32_t floor_of_highest(uint32_t k, uint32_t spare, const Count& count_from) {
  uint32_t floor = 0;
  NYBBLE_NO_UNROLL
  for (uint32_t bit = kSignBit; bit != 0; bit >>= 1) {
    const uint32_t count = count_from(floor | bit);
    if (count >= k) floor |= bit;
    if (count >= k && count <= k + spare) break;
  }
  return floor;
}

/// For each row, the index of its first highest value, and that value.
struct Argmax {
  Matrix x;
  int64_t* indices;
  float* values;
  uint64_t* scratch;  // Two for each row. They must be zero, and are left so.
};

}  // namespace nybble
