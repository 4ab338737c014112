#include "cuda/plan/prefill.h"

#include <algorithm>
#include <cmath>

#include "cuda/plan/decode.h"
#include "cuda/plan/kernels.h"

namespace nybble::cuda {
namespace {

constexpr int kMaxShares = 31;            // Of one tile: a lane waits for each.
constexpr int kMaxSharedSteps = 1 << 20;  // Of a tile; those of all shared tiles are counted in an int.

/// With no tile shared.
PrefillPlan whole_tiles(const PrefillProblem& problem, int index, const Gpu& gpu) {
  const Tiling& tiling = kTilings[index];
  PrefillPlan plan{.tiling = index, .workers = gpu.sms * tiling.per_sm};
  for (const int64_t rows : {problem.shape.rows, problem.more_rows[0], problem.more_rows[1]}) {
    plan.row_tiles += static_cast<int>(ceil_div(rows, tiling.rows()));
  }
  plan.token_tiles = static_cast<int>(ceil_div(problem.tokens, tiling.tokens));
  plan.steps = static_cast<int>(ceil_div(PackedLayout(problem.shape).columns, tiling.columns));
  plan.span = plan.steps;
  plan.whole_tiles = plan.row_tiles * plan.token_tiles;
  const int room = (gpu.shared_limit + 1024) / tiling.per_sm - 1024,
            stage = tiling.stage_bytes(problem.shape.format);
  plan.stages = std::min((room - tiling.ring_offset(problem.shape.format)) / stage, kMaxStages);
  plan.shared_bytes = room;
  return plan;
}

PrefillPlan sharing(PrefillPlan plan, int tiles, int share, int span) {
  const Tiling& tiling = kTilings[plan.tiling];
  plan.whole_tiles -= tiles;
  plan.share = std::max(share, ceil_div(plan.steps, kMaxShares));
  plan.span = span;
  if (plan.whole_tiles == 0) plan.workers = ceil_div(tiles * span, plan.share);
  const size_t ctas = plan.workers;
  plan.sums_offset = round_up(ctas * tiling.groups * 4 * sizeof(uint64_t), 256);
  plan.workspace_bytes = plan.sums_offset + ctas * tiling.rows() * tiling.tokens * sizeof(float);
  return plan;
}

/// In nanoseconds, fitted to bench/sweep_prefill on an H100: over its 150 cases, the cheapest plan averages
/// 2% behind the fastest.
double prefill_cost(const PrefillProblem& problem, const PrefillPlan& plan, const Gpu& gpu) {
  const Tiling& tiling = kTilings[plan.tiling];
  const bool wide = tiling.loop == Loop::wide;
  const double rounds = ceil_div(plan.whole_tiles, plan.workers), size = 2 * tiling.groups * tiling.sums();
  // Sharing CTAs are at different k, so they only find each other's activations in L2 if all of those fit.
  const int64_t band = std::min<int64_t>(problem.tokens, kBandTokens) * problem.shape.cols;
  const bool fits = band * (wide ? 2 : 1) <= 24 << 20;
  const double share_cost = fits ? 1 : 1.5;
  // Idle SMs leave their power to the others, which then run faster.
  const double mean_steps =
      static_cast<double>(plan.row_tiles) * plan.token_tiles * plan.steps / (gpu.sms * tiling.per_sm);
  const double idle_steps = wide ? rounds * plan.steps + plan.share - mean_steps : 0;
  const double multiplying = (rounds * plan.steps + plan.share * share_cost - 0.15 * idle_steps) *
                             tiling.columns * tiling.groups * tiling.per_sm * tiling.atom_ns;
  WeightShape whole = problem.shape;
  whole.rows += problem.more_rows[0] + problem.more_rows[1];
  const double reading = static_cast<double>(PackedLayout(whole).bytes()) / 2550;
  const double overlapped = std::sqrt(std::hypot(multiplying * multiplying, reading * reading));
  // A CTA that has parts of two tiles both hands sums on and collects some.
  const bool straddles = plan.share > 0 && plan.span % plan.share != 0;
  const int parts = plan.share == 0 ? 0 : plan.span / plan.share + (straddles ? 1 : -1);
  const double after_rounds = rounds == 0 ? 1 : wide ? 0.87 : 1.45;
  const double collecting = (plan.share == 0 ? 0 : (2300 + size * (0.6 + 3.3 * parts)) * after_rounds) +
                            (straddles && wide ? size * (rounds == 0 ? 3.2 : 8) : 0);
  return overlapped + collecting + size * std::max(rounds, 1.0) * (wide ? 1 : 5);
}

}  // namespace

PrefillProblem prefill_problem(const LinearArgs& args, Kernel kernel) {
  const bool scaled =
      args.weight.shape.format == Format::fp8_block || args.activations.mode == Activations::fp8_block;
  const Loop loop = kernel != Kernel::prefill_fp8 ? Loop::wide : scaled ? Loop::fp8_scaled : Loop::fp8;
  return {row_of(kernel).weight_for(args), args.x.rows, loop, args.batch_invariant};
}

std::vector<PrefillPlan> prefill_candidates(const PrefillProblem& problem, const Gpu& gpu) {
  std::vector<PrefillPlan> plans;
  const auto add = [&](const PrefillPlan& plan) {
    if (std::ranges::count(plans, plan) == 0) plans.push_back(plan);
  };
  for (int index = 0; index < std::ssize(kTilings); ++index) {
    if (kTilings[index].loop != problem.loop || !kTilings[index].suits(problem.shape.format)) continue;
    if (problem.batch_invariant && kTilings[index].splits_totals()) continue;  // It rounds differently.
    const PrefillPlan plan = whole_tiles(problem, index, gpu);
    PrefillPlan unshared = plan;
    unshared.workers = std::min(plan.workers, plan.whole_tiles);
    add(unshared);
    const int left = plan.whole_tiles % plan.workers;
    if (left == 0 || plan.steps == 1 || plan.steps > kMaxSharedSteps || problem.batch_invariant) continue;
    add(sharing(plan, left, ceil_div(left * plan.steps, plan.workers), plan.steps));
    for (const int ways : {2, 3, 4, 6}) {
      const int share = ceil_div(plan.steps, ways);
      if (left * ways <= plan.workers && share < plan.steps)
        add(sharing(plan, left, share, round_up(plan.steps, share)));
    }
  }
  return plans;
}

PrefillPlan plan_prefill(const PrefillProblem& problem, const Gpu& gpu) {
  return std::ranges::min(prefill_candidates(problem, gpu), {},
                          [&](const PrefillPlan& plan) { return prefill_cost(problem, plan, gpu); });
}

}  // namespace nybble::cuda
