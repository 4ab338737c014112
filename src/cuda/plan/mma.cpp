#include "cuda/plan/mma.h"

#include <algorithm>

namespace nybble::cuda {

MmaPlan plan_mma(const PrefillProblem& problem, const Gpu& gpu) {
  const auto columns = static_cast<int>(PackedLayout(problem.shape).columns);
  const int64_t row_tiles = ceil_div(problem.shape.rows, kMmaRows);
  const auto lay_out = [&](int width, int slices) {
    MmaPlan plan{width, static_cast<int>(row_tiles), static_cast<int>(ceil_div(problem.tokens, width))};
    plan.slice_columns = ceil_div(columns, slices), plan.slices = ceil_div(columns, plan.slice_columns);
    if (plan.slices > 1) plan.workspace_bytes = plan.slices * problem.tokens * row_tiles * kMmaRows * 4;
    return plan;
  };
  // In units of one token and atom column of one CTA. An SM needs two CTAs to be busy, and three if they are
  // narrow. Expanding a column costs as much as 24 tokens.
  const auto cost = [&](const MmaPlan& plan) {
    const int64_t ctas = row_tiles * plan.token_tiles * plan.slices;
    const int64_t rounds = std::max<int64_t>(ceil_div(ctas, gpu.sms), plan.width == 128 ? 2 : 3);
    return rounds * (plan.slice_columns + 3) * (plan.width + 24) + (plan.slices > 1 ? 600 : 0) +
           static_cast<int64_t>(plan.workspace_bytes / 6000);
  };
  MmaPlan best = lay_out(kMmaWidths[0], 1);
  for (const int width : kMmaWidths) {
    for (int slices = 1; slices <= (problem.batch_invariant ? 1 : 16); ++slices) {
      const MmaPlan plan = lay_out(width, slices);
      if (plan.workspace_bytes <= 17 << 20 && cost(plan) < cost(best)) best = plan;
    }
  }
  return best;
}

}  // namespace nybble::cuda
