// The plans of the short launches between products.
#include <algorithm>

#include "cuda/plan/kernels.h"
#include "backend/prologue.h"

namespace nybble {

cuda::GroupPlan plan_groups(const Production& job, const cuda::Gpu& gpu) {
  using namespace cuda;
  const Matrix& x = job.x;
  int steps = 0;
  bool measures_tokens = false, only_tables = job.count > 0;
  for (const Target& target : std::span(job.targets, job.count)) {
    const TransformLayout layout(target.transform);
    steps = std::max(steps, layout.steps);
    only_tables &= target.transform.data != nullptr && layout.block == 0 && !target.is_quantized();
    measures_tokens |= target.is_quantized() && target.quantizer.measures_tokens();
  }
  // Few tokens are all latency: a warp takes one, and a CTA fits in a decode launch's half of an SM.
  // That changes the order of a norm's sum.
  const bool few = x.rows <= kDecodeTokens && !job.batch_invariant;
  GroupPlan plan{.batch = few || !job.is_aligned() ? 1 : kGroupBatch,
                 .warp_bytes = kGroupTileBytes + kTableSteps + steps * kStepBytes};
  const int room =
      (few ? std::min(kDecodeSharedBytes, gpu.shared_limit) : gpu.shared_limit) - kReductionBytes;
  const auto groups = static_cast<int>(ceil_div(x.cols, kTransformGroup));
  plan.slices = ceil_div(groups, std::min(kMostGroupWarps / (few ? 2 : 1), room / plan.warp_bytes));
  plan.warps = ceil_div(groups, plan.slices);
  plan.clustered = measures_tokens && gpu.is_hopper() && plan.slices > 1 && plan.slices <= kMostClusterCtas;
  plan.in_step = few && only_tables && steps <= kMostHeldSteps && job.is_aligned() &&
                 x.cols % kTransformGroup == 0 && job.producer.kind != ProducerKind::gated_norm;
  plan.spans_token = plan.slices == 1 || plan.clustered;

  // A cluster of more than two finds room only in the seven or more GPCs that have 16 SMs.
  const int tokens_at_once = plan.clustered && plan.slices > 2 ? (gpu.sms / 18) * (16 / plan.slices)
                             : few ? gpu.sms / plan.slices
                                   : gpu.sms * (kMostGroupWarps / plan.warps) / plan.slices;
  plan.workers = static_cast<int>(
      std::clamp<int64_t>(tokens_at_once / std::max(job.count, 1), 1, ceil_div(x.rows, plan.batch)));
  return plan;
}

cuda::AttentionPlan plan_attention(const AttentionShape& shape, int64_t tokens, bool batch_invariant,
                                   const cuda::Gpu& gpu) {
  constexpr int kMostSplits = 17;  // Their collector then takes two rounds.
  cuda::AttentionPlan plan{.head_groups = ceil_div(shape.heads / shape.kv_heads, cuda::kAttentionHeads)};
  const int64_t of_token = int64_t{shape.kv_heads} * plan.head_groups;
  plan.splits = static_cast<int>(
      std::clamp<int64_t>(gpu.sms / (of_token * (batch_invariant ? 1 : tokens)), 1, kMostSplits));
  plan.ctas = static_cast<int>(tokens * of_token * plan.splits);
  plan.mailbox_bytes = static_cast<size_t>(plan.splits > 1 ? plan.ctas : 1) * cuda::kMailboxBytes;
  return plan;
}

}  // namespace nybble
