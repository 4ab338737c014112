#include "cuda/plan/experts.h"

#include <algorithm>
#include <cmath>

#include "cuda/plan/kernels.h"
#include "cuda/plan/mma.h"
#include "support/fail.h"
#include "support/warn.h"

namespace nybble::cuda {
namespace {

/// The counts scatter about their mean, and decode reads an expert once for every 16 of its pairs.
bool is_large(const ExpertsProblem& problem) {
  const int64_t tokens = problem.call.x.rows, pairs = tokens * problem.top_k;
  return problem.call.batch_invariant || pairs > kMaxDecodePairs ||
         (tokens > 8 && pairs > (tokens > kDecodeTokens ? 8 : 6) * problem.experts);
}

std::string why_not_for_experts(Kernel kernel, const LinearArgs& call, const Gpu& gpu) {
  if (row_of(kernel).uses_blas) return "runs no experts";
  if (!row_of(kernel).rounds_weight && rounds_weight(call)) return "cannot round a stack of experts for w8a8";
  if (prefill_problem(call, kernel).loop == Loop::fp8_scaled) return "takes no F32 block scales for experts";
  return row_of(kernel).why_not(call, gpu);
}

/// A CTA has `share` strips of each of `ways` matrices, and a stage `x_rows` tokens.
DecodePlan plan_ring(const ExpertsProblem& problem, DecodePlan plan, const Gpu& gpu, int64_t share, int ways,
                     int x_rows, int table_bytes) {
  const PackedLayout layout(problem.call.weight.shape);
  plan.shared_bytes = std::min(kDecodeSharedBytes, gpu.shared_limit);
  plan.ring_offset = round_up(table_bytes + 16, 128);
  const bool is_short = ways * share <= kDecodeSlots && layout.columns >= 16 && !problem.call.batch_invariant;
  plan.step_columns = is_short ? 8 : 4;
  if (!plan.holds_x) plan.x_pitch = x_pitch(plan.step_columns);
  int tallest = std::min(kDecodeSlots * kDecodeWarps / plan.step_columns, kFinishedStrips) / ways;
  for (const int enough = plan.clusters > gpu.sms ? 3 : 4; tallest > 0 && plan.stages < enough; --tallest) {
    plan.tile_strips = ways * static_cast<int>(ceil_div(share, ceil_div(share, tallest)));
    const int weight_bytes = round_up(plan.tile_strips * plan.step_columns * atom_bytes(layout.format), 128);
    if (!plan.holds_x) plan.x_offset = weight_bytes;
    plan.stage_bytes = round_up(weight_bytes + (plan.holds_x ? 0 : plan.x_pitch * x_rows) + 16, 128);
    plan.stages = std::min((plan.shared_bytes - plan.ring_offset) / plan.stage_bytes, kMaxStages);
  }
  if (plan.stages < 2) fail("{} has too little shared memory: {} bytes", gpu.name, gpu.shared_limit);
  return plan;
}

/// It must leave the ring room for three steps of the least tile that plan_ring() can make.
bool can_hold_for_token(const ExpertsProblem& problem) {
  const PackedLayout layout(problem.call.weight.shape);
  const int rows = problem.is_down ? problem.top_k : 1, ways = std::max(problem.ways(), 2);
  const int stage = ways * (ways <= kDecodeSlots ? 8 : 4) * atom_bytes(layout.format);
  DecodePlan plan{};
  return can_hold({nullptr, problem.call.x.dtype, rows, layout.columns * kAtomCols}) &&
         hold_input(plan, kTokenTableBytes, rows, layout.columns) + 3 * (stage + 256) <= kDecodeSharedBytes;
}

}  // namespace

Kernel choose_experts_kernel(const ExpertsProblem& problem, const Gpu& gpu) {
  const LinearArgs& call = problem.call;
  check_type(call.x.dtype);
  const auto why_not = [&](Kernel kernel) { return why_not_for_experts(kernel, call, gpu); };
  const Kernel forced = call.kernel != Kernel::automatic ? call.kernel
                        : rounds_weight(call)            ? Kernel::prefill_fp8
                                                         : Kernel::automatic;
  if (forced != Kernel::automatic) {
    if (!why_not(forced).empty()) {
      fail("kernel {}{} {}", name(forced), forced == call.kernel ? "" : ", which experts need for w8a8,",
           why_not(forced));
    }
    return forced;
  }
  const Kernel decode = gpu.is_hopper() ? Kernel::decode_sm90 : Kernel::decode_sm80;
  if (!is_large(problem)) return decode;
  if (why_not(Kernel::prefill_fp8).empty()) return Kernel::prefill_fp8;
  const Kernel wide = gpu.is_hopper() ? Kernel::prefill_sm90 : Kernel::prefill_sm80;
  if (why_not(wide).empty()) return wide;
  const auto [format, rows, cols] = call.weight.shape;
  warn("experts of {} x {} in {} take 16 tokens at a time, which is exact but slower: kernel {} {}", rows,
       cols, name(format), name(wide), why_not(wide));
  return decode;
}

bool takes_token_kernel(const ExpertsProblem& problem, const Gpu& gpu) {
  const LinearArgs& call = problem.call;
  return call.x.rows == 1 && problem.top_k <= kMaxTokenChoices && call.weight.shape.cols % kAtomCols == 0 &&
         (!quantizes(call) || can_hold_for_token(problem)) &&
         choose_experts_kernel(problem, gpu) == Kernel::decode_sm90;
}

DecodePlan plan_token_experts(const ExpertsProblem& problem, const Gpu& gpu) {
  const PackedLayout layout(problem.call.weight.shape);
  const int ways = problem.ways(), x_rows = problem.is_down ? ways : 1;
  const int ctas = problem.is_down ? gpu.sms : std::max(gpu.sms / problem.top_k, 1);
  const int64_t share = ceil_div(layout.strips, ctas);
  DecodePlan plan{true, gpu.sms, 1};
  const int used =
      quantizes(problem.call) ? hold_input(plan, kTokenTableBytes, x_rows, layout.columns) : kTokenTableBytes;
  plan = plan_ring(problem, plan, gpu, share, ways, x_rows, used);
  // If down filled its ring at once, gate and up would wait 3 us longer for their first weights. But no CTA
  // may end before the last has released it, or its SM takes two of down's; and long ones drift apart.
  constexpr int64_t kLeadSteps = 7, kLongBytes = 700'000;
  const bool is_late = !problem.is_down && ways * share * layout.atom(1, 0) < kLongBytes;
  plan.trigger_lead = is_late ? kLeadSteps : kTriggerAtOnce;
  return plan;
}

DecodePlan plan_decode_experts(const ExpertsProblem& problem, bool hopper, const Gpu& gpu) {
  const auto tokens = static_cast<int>(problem.call.x.rows), experts = static_cast<int>(problem.experts);
  // A second CTA multiplies while the first finishes a tile. That gains more than leaving half of each SM to
  // the next launch.
  DecodePlan plan{.hopper = hopper, .clusters = gpu.sms * (hopper ? 2 : 1), .split = 1};
  const int group_pairs = tokens > kDecodeTokens ? kDecodeGroupPairs : std::min(tokens, 8);
  while (1 << plan.group_shift < group_pairs) ++plan.group_shift;

  // If tokens choose evenly and at random.
  const double missed = std::pow(1 - std::min(1.0, static_cast<double>(problem.top_k) / experts), tokens);
  const int64_t strips =
      std::llround(experts * (1 - missed)) * PackedLayout(problem.call.weight.shape).strips;
  return plan_ring(problem, plan, gpu, std::max<int64_t>(ceil_div(strips, plan.clusters), 1),
                   problem.gated ? 2 : 1, 1 << plan.group_shift,
                   SortLayout(experts, tokens * problem.top_k, plan.clusters).bytes);
}

int plan_group_pairs(const ExpertsProblem& problem, Kernel kernel) {
  if (kernel != Kernel::prefill_sm80) return kMaxExpertTileWidth;
  const int64_t mean = problem.call.x.rows * problem.top_k / problem.experts;
  return kMmaWidths[(mean > 24) + (mean > 160)];
}

}  // namespace nybble::cuda
