// How attention divides its work.
#pragma once

#include <cstddef>
#include "backend/attention.h"
#include "cuda/plan/gpu.h"
#include "formats/portable.h"

namespace nybble::cuda {

constexpr int kAttentionThreads = 256;
constexpr int kAttentionWarps = kAttentionThreads / 32;
constexpr int kSliceChannels = 128;  // What one warp has of a head.
constexpr int kMaxTiledDim = 256;
constexpr float kLog2E = 1.442695041F;
constexpr int kMailboxBytes = kAttentionThreads * 32;

NYBBLE_HD constexpr int head_slices(int head_dim) {
  return head_dim <= kSliceChannels ? 1 : head_dim <= 2 * kSliceChannels ? 2 : 4;
}

/// Query heads in a CTA. A warp finishes one slice of one.
NYBBLE_HD constexpr int attention_heads(int head_dim) { return kAttentionWarps / head_slices(head_dim); }

constexpr int kMaxAttentionSplits = 17;  // Their collector then takes two rounds.
constexpr int kShareKeys = 128;          // Lengths are compared in such units.

struct AttentionPlan {
  bool is_tiled;    // By the kernel for prompts. The rest is for the one that takes a token at a time.
  int head_groups;  // Of each KV head.
  int splits;       // The most CTAs that share one group's keys. How many do depends on the position.
  int spare_slots;  // If not zero, `splits` does not count: each token has one, and its length earns it
                    // these.
  int ctas;
  size_t mailbox_bytes;
};

bool can_tile(const AttentionHeads& heads, const Gpu& gpu);

AttentionPlan plan_attention(const AttentionJob& job, bool batch_invariant, const Gpu& gpu);

}  // namespace nybble::cuda
