// The last step of choosing a token.
#pragma once

#include "formats/elements.h"

namespace nybble {

/// Ordered like the values, with every NaN highest. It is never zero.
NYBBLE_HD uint32_t rank_of(float value) {
  if (magnitude_bits(value) > kInfBits) return ~0U;
  const uint32_t bits = bits_of(value + 0);  // Both zeros are equal.
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

/// Ordered like the ranks. Of equal ones, the lower index is higher.
NYBBLE_HD uint64_t ranked_index(uint32_t rank, int index) {
  return uint64_t{rank} << 32 | ~static_cast<uint32_t>(index);
}

NYBBLE_HD int index_of(uint64_t ranked) { return static_cast<int>(~ranked); }

/// For each row, the index of its first highest value, and that value.
struct Argmax {
  Matrix x;
  int64_t* indices;
  float* values;
  uint64_t* scratch;  // Two for each row. They must be zero, and are left so.
};

}  // namespace nybble
