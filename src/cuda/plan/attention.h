// How a step's attention divides its work.
#pragma once

#include <cstddef>
#include "cuda/plan/gpu.h"
#include "nybble/decoder.h"

namespace nybble::cuda {

constexpr int kAttentionThreads = 256;
constexpr int kAttentionHeads = 8;  // Query heads in a CTA.
constexpr int kMailboxBytes = kAttentionThreads * 32;

struct AttentionPlan {
  int head_groups;  // Of each KV head.
  int splits;       // The most CTAs that share one group's keys. How many do depends on the position.
  int ctas;
  size_t mailbox_bytes;
};

AttentionPlan plan_attention(const AttentionShape& shape, int64_t tokens, bool batch_invariant,
                             const Gpu& gpu);

}  // namespace nybble::cuda
