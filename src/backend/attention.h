// One block's attention as the kernels see it.
#pragma once

#include "backend/prologue.h"
#include "nybble/decoder.h"

namespace nybble {

constexpr int kMaxHeadDim = 128;

struct Attention : AttentionShape {
  Matrix qkv;
  MutableMatrix out;  // The result of a step, or a prompt's queries.
  Norm query_norm, key_norm;
  void *keys, *values;
  const int32_t* positions;
  const int32_t* owners;  // Each token's sequence; null in a step.
  int window;             // At most the capacity.

  /// Where a token goes.
  struct Place {
    int sequence, position;
    bool valid;
  };

  NYBBLE_HD Place place(int64_t token) const {
    const int sequence = owners != nullptr ? owners[token] : static_cast<int>(token),
              position = positions[token];
    const bool valid = sequence >= 0 && sequence < sequences && position >= 0 && position < capacity;
    return valid ? Place{sequence, position, true} : Place{};
  }

  /// The row of the cache, as a matrix of heads.
  NYBBLE_HD int64_t row(int sequence, int kv_head, int position) const {
    return (int64_t{sequence} * kv_heads + kv_head) * capacity + position;
  }

  NYBBLE_HD int first_seen(int position) const { return greater(position + 1 - window, 0); }
};

}  // namespace nybble
