#pragma once

#include "formats/elements.h"

namespace nybble::bench {

/// A bell-shaped value of about unit variance: the sum of four 16-bit fields of a hash of `index`.
NYBBLE_HD uint16_t random_value(int64_t index) {
  uint64_t hash = (static_cast<uint64_t>(index) + 1) * 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 31) * 0xD6E8FEB86659FD93;
  hash ^= hash >> 32;
  int sum = 0;
  for (int i = 0; i < 4; ++i) sum += static_cast<int16_t>(hash >> 16 * i);
  return encode_bf16(static_cast<float>(sum) / 37837);
}

}  // namespace nybble::bench
