#include "cuda/plan/groups.h"

#include <algorithm>

#include "cuda/plan/decode.h"

namespace nybble::cuda {

bool fits_registers(const Transform& transform) {
  const TransformLayout layout(transform);
  return transform.data != nullptr && layout.block == 0 && layout.steps <= kMaxHeldSteps &&
         transform.cols % kTransformGroup == 0;
}

GroupPlan plan_groups(const Prologue& job, const Gpu& gpu) {
  const Matrix& x = job.x;
  int steps = 0;
  bool measures_tokens = false, only_tables = job.count > 0;
  for (const Target& target : std::span(job.targets, job.count)) {
    const TransformLayout layout(target.transform);
    steps = std::max(steps, layout.steps);
    only_tables &= fits_registers(target.transform) && !target.is_quantized();
    measures_tokens |= target.is_quantized() && target.quantizer.measures_tokens();
  }
  // Few tokens are all latency: a warp takes one, and a CTA fits in a decode launch's half of an SM.
  // That changes the order of a norm's sum.
  const bool few = x.rows <= kDecodeTokens && !job.batch_invariant;
  GroupPlan plan{.batch = few || !job.is_aligned() ? 1 : kGroupBatch,
                 .warp_bytes = kGroupTileBytes + kTableSteps + steps * kStepBytes};
  plan.in_step = few && only_tables && job.is_aligned() && job.producer.kind != ProducerKind::gated_norm;
  plan.is_beside_decodes = plan.in_step && job.has_room;
  const int most_warps = plan.is_beside_decodes ? kWarpsBesideDecodes : kMaxGroupWarps / (few ? 2 : 1);
  const int room =
      (few ? std::min(kDecodeSharedBytes, gpu.shared_limit) : gpu.shared_limit) - kReductionBytes;
  const auto groups = static_cast<int>(ceil_div(x.cols, kTransformGroup));
  plan.slices = ceil_div(groups, std::min(most_warps, room / plan.warp_bytes));
  plan.warps = ceil_div(groups, plan.slices);
  plan.clustered = measures_tokens && gpu.is_hopper() && plan.slices > 1 && plan.slices <= kMaxClusterCtas;
  plan.spans_token = plan.slices == 1 || plan.clustered;

  // A cluster of more than two finds room only in the seven or more GPCs that have 16 SMs.
  const int tokens_at_once = plan.clustered && plan.slices > 2 ? (gpu.sms / 18) * (16 / plan.slices)
                             : few ? gpu.sms / plan.slices
                                   : gpu.sms * (kMaxGroupWarps / plan.warps) / plan.slices;
  plan.workers = static_cast<int>(
      std::clamp<int64_t>(tokens_at_once / std::max(job.count, 1), 1, ceil_div(x.rows, plan.batch)));
  return plan;
}

}  // namespace nybble::cuda
