#include "cuda/plan/attention.h"

#include <algorithm>

#include "cuda/plan/decode.h"

namespace nybble::cuda {

bool can_tile(const AttentionHeads& heads, const Gpu& gpu) {
  return gpu.is_hopper() && heads.head_dim <= kMaxTiledDim && heads.scale >= 0;
}

AttentionPlan plan_attention(const AttentionJob& job, bool batch_invariant, const Gpu& gpu) {
  constexpr int kLongWindow = 2048;        // Within this, one CTA takes about as long as a product.
  constexpr int64_t kMaxWork = 1LL << 24;  // Times the spare slots, it must fit 32 bits.
  const int64_t rows = job.tokens.rows;
  const bool has_prompts = !job.tokens.is_step() && rows > int64_t{kDecodeTokens} * job.tokens.batch.runs &&
                           rows * job.heads <= INT32_MAX / 2;
  if (has_prompts && !batch_invariant && can_tile(job, gpu)) return {.is_tiled = true};
  AttentionPlan plan{.head_groups = ceil_div(job.heads / job.kv_heads, attention_heads(job.head_dim))};
  const int tokens = job.tokens.rows, slot_ctas = job.kv_heads * plan.head_groups;
  const int at_once = std::min(gpu.sms / slot_ctas, 255);
  // A draft's keys are cut as those of single steps would be, so that its results have their bits.
  const bool is_draft = !job.tokens.is_step() && rows <= kDecodeTokens;
  plan.splits = std::clamp(at_once / (batch_invariant ? 1
                                      : is_draft      ? job.tokens.batch.runs
                                                      : tokens),
                           1, kMaxAttentionSplits);
  if (is_draft)
    plan.splits = std::min(plan.splits, ceil_div(job.window + kPageTokens - 1,
                                                 kAttentionWarps / head_slices(job.head_dim) * kPageTokens));
  const bool may_be_uneven = job.tokens.is_step() && tokens > 1 && job.window > kLongWindow;
  if (may_be_uneven && !batch_invariant && int64_t{tokens} * ceil_div(job.window, kShareKeys) <= kMaxWork) {
    // Equal lengths then get what `splits` would give them.
    plan.spare_slots = std::max({at_once - tokens, std::min(tokens, at_once) - 1, 0});
  }
  plan.ctas = (plan.spare_slots > 0 ? tokens + plan.spare_slots : tokens * plan.splits) * slot_ctas;
  const int mailboxes = plan.spare_slots > 0 ? plan.spare_slots * slot_ctas : plan.splits > 1 ? plan.ctas : 0;
  plan.mailbox_bytes = static_cast<size_t>(mailboxes) * kMailboxBytes;
  return plan;
}

}  // namespace nybble::cuda
