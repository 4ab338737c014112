// Where contexts can be long, the sequences of a step share attention's CTAs by their lengths.
#pragma once

#include "cuda/device/chain.cuh"
#include "cuda/plan/attention.h"

namespace nybble::cuda {

/// A slot is a CTA for each group of heads. A token has `splits` neighbouring slots.
struct Share {
  int token, first_slot, splits;
};

/// By a whole warp. Each token has one slot, and a part of the spare ones that follows its length.
NYBBLE_DEVICE Share share_by_length(const AttentionJob& a, int spare, int slot) {
  const int tokens = a.tokens.rows, lane = ptx::lane_index();
  const auto work_of = [&](int token) -> uint32_t {
    if (token >= tokens) return 0;
    return static_cast<uint32_t>(min(max(a.tokens.lengths[token], 0), a.window - 1)) / kShareKeys + 1;
  };
  uint32_t total = 0;
  for (int first = 0; first < tokens; first += 32) total += work_of(first + lane);
  total = __reduce_add_sync(~0U, total);
#pragma unroll 1
  for (int first = 0, before = 0; first < tokens; first += 32) {
    const uint32_t work = work_of(first + lane);
    const int splits = work == 0 ? 0 : min(static_cast<int>(work * spare / total) + 1, kMaxAttentionSplits);
    const int end = before + running_sum(splits),
              owner = __ffs(static_cast<int>(__ballot_sync(~0U, end > slot))) - 1;
    if (owner >= 0)
      return {first + owner, __shfl_sync(~0U, end - splits, owner), __shfl_sync(~0U, splits, owner)};
    before = __shfl_sync(~0U, end, 31);
  }
  return {tokens, slot, 1};
}

}  // namespace nybble::cuda
