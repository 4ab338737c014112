#include "cuda/plan/attention.h"

#include <algorithm>

namespace nybble::cuda {

AttentionPlan plan_attention(const AttentionHeads& shape, int64_t tokens, bool batch_invariant,
                             const Gpu& gpu) {
  constexpr int kMaxSplits = 17;  // Their collector then takes two rounds.
  AttentionPlan plan{.head_groups = ceil_div(shape.heads / shape.kv_heads, attention_heads(shape.head_dim))};
  const int64_t of_token = int64_t{shape.kv_heads} * plan.head_groups;
  plan.splits = static_cast<int>(
      std::clamp<int64_t>(gpu.sms / (of_token * (batch_invariant ? 1 : tokens)), 1, kMaxSplits));
  plan.ctas = static_cast<int>(tokens * of_token * plan.splits);
  plan.mailbox_bytes = static_cast<size_t>(plan.splits > 1 ? plan.ctas : 1) * kMailboxBytes;
  return plan;
}

}  // namespace nybble::cuda
