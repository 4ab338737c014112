#include "cuda/plan/decode.h"

#include <algorithm>
#include <optional>

#include "formats/input.h"
#include "formats/packed.h"
#include "support/fail.h"

namespace nybble::cuda {
namespace {

using PartCounts = std::array<int64_t, kMostParts>;

PartCounts strips_of(const DecodeProblem& problem) {
  PartCounts strips{problem.shape.rows, problem.more_rows[0], problem.more_rows[1]};
  for (int64_t& count : strips) count = ceil_div(count, kAtomRows);
  return strips;
}

/// One to each part, and then always to the part whose clusters have the most to do. False if they are too
/// few.
bool deal_clusters(const PartCounts& strips, DecodePlan& plan) {
  PartCounts clusters{};
  int left = plan.clusters;
  for (int i = 0; i < kMostParts && strips[i] > 0; ++i) clusters[i] = 1, --left;
  if (left < 0) return false;
  for (; left > 0; --left) {
    int busiest = 0;
    for (int i = 1; i < kMostParts; ++i) {
      if (strips[i] * clusters[busiest] > strips[busiest] * clusters[i]) busiest = i;
    }
    ++clusters[busiest];
  }
  for (int i = 0; i < kMostParts; ++i)
    plan.first_clusters[i + 1] = plan.first_clusters[i] + static_cast<int>(clusters[i]);
  return true;
}

/// Of one part, in the busiest cluster.
int max_strips_in(const PartCounts& strips, const DecodePlan& plan) {
  int64_t most = 0;
  for (int i = 0; i < kMostParts && strips[i] > 0; ++i) {
    most = std::max(most, ceil_div(strips[i], plan.first_clusters[i + 1] - plan.first_clusters[i]));
  }
  return static_cast<int>(most);
}

/// How many parts a tile has strips of.
int ways_of(const DecodePlan& plan) { return plan.epilogue == Epilogue::swiglu ? 2 : 1; }

/// What the busiest CTA of a plan has to do.
struct Share {
  int64_t strips, tiles, columns, steps, step_bytes;

  Share(const DecodeProblem& problem, const DecodePlan& plan)
      : strips(int64_t{ways_of(plan)} * max_strips_in(strips_of(problem), plan)),
        tiles(ceil_div(strips, plan.tile_strips)),
        columns(ceil_div(PackedLayout(problem.shape).columns, plan.split)),
        steps(tiles * ceil_div(columns, plan.step_columns)),
        step_bytes(int64_t{plan.tile_strips} * plan.step_columns * atom_bytes(problem.shape.format)) {}
};

/// In SM clocks, fitted to bench/sweep_decode on an H100: over 128 of its cases, the cheapest
/// plan averages 3% behind the fastest.
int64_t decode_cost(const DecodeProblem& problem, const DecodePlan& plan) {
  const Share share(problem, plan);
  const int64_t atoms = share.strips * share.columns, copies = share.strips * share.steps / share.tiles;
  const int64_t x_bytes = share.tiles * share.columns * problem.tokens * kAtomCols * 2;
  const int64_t preloaded_bytes = std::min<int64_t>(plan.stages, share.steps) * share.step_bytes;
  const bool coarse_trigger =
      plan.trigger_lead != kTriggerAtOnce && plan.trigger_lead < share.steps && plan.step_columns == 8;
  // With so few stages, a short gate and up leave much of their ring unused, and release down at a poor
  // moment.
  const bool coarse_ring = plan.epilogue == Epilogue::swiglu && share.tiles == 1 && plan.stages < 5;
  const Format format = problem.shape.format;
  const int64_t atom_clocks = format == kPlain ? 90 : 30;
  // An 8-bit format waits for memory, which hides most of a tile's end.
  const int64_t tile_clocks = format == kPlain || is_fp4(format) ? 600 : 200;
  // One stage is always being read, so three keep too little in flight.
  const int64_t ring_clocks = plan.stages < 3 ? 5000 : plan.stages == 3 && format != kPlain ? 1600 : 0;
  return atom_clocks * atoms + 20 * (copies + share.steps) + tile_clocks * share.tiles + 200 * plan.split +
         (x_bytes + plan.stage_bytes - preloaded_bytes) / 25 + (coarse_trigger ? 1000 : 0) +
         (coarse_ring ? 3000 : 0) + ring_clocks;
}

/// When to let the next kernel start filling its ring. It was fitted to whole steps and to bench/sweep_decode
/// on an H100.
///
/// Ideally just before our last loads, so that DRAM stays busy through our tail: that saves about 1.3 us.
/// Down follows SwiGLU, and must have its whole ring before that tail, or its loads hold up our last stores.
/// But a short kernel must trigger at once, or the launch is not done in time. So must a long one, whose CTAs
/// drift apart: if one ends before another has triggered, its SM takes two CTAs of the next kernel. Even
/// waiting for its input first would cost 2 us, since the next launch is then not ready when the last ends.
int trigger_lead(const DecodeProblem& problem, const DecodePlan& plan) {
  const bool is_gated = plan.epilogue == Epilogue::swiglu;
  const int64_t lead_bytes = !is_gated || problem.tokens > 1 ? 50'000
                             : problem.leaves_room           ? 90'000
                                                             : 125'000,
                long_bytes = is_gated ? 600'000 : 400'000;
  const Share share(problem, plan);
  const bool is_short = 2 * share.steps <= 3 * int64_t{plan.stages};
  if (is_short || share.steps * share.step_bytes > long_bytes) return kTriggerAtOnce;
  const int64_t lead = (lead_bytes + share.step_bytes / 2) / share.step_bytes;
  // With a held input it is the weights' warp that triggers, which fills the ring before any input exists.
  return plan.holds_x && lead + plan.stages >= share.steps ? kTriggerAtOnce : static_cast<int>(lead);
}

/// Empty if these choices do not fit the problem or the GPU.
std::optional<DecodePlan> lay_out_decode(const DecodeProblem& problem, int split, int step_columns,
                                         int max_strips, const Gpu& gpu) {
  const PackedLayout layout(problem.shape);
  if (split > (problem.hopper && problem.epilogue != Epilogue::swiglu ? layout.columns : 1)) return {};

  DecodePlan plan{
      .hopper = problem.hopper, .split = split, .step_columns = step_columns, .epilogue = problem.epilogue};
  // One CTA on every SM, so that the next kernel finds exactly one free place on each. That is why k is split
  // two ways at most: larger clusters leave 12 of an H100's SMs empty, which then get double work.
  plan.clusters = gpu.sms / plan.split;
  const PartCounts parts = strips_of(problem);
  if (!plan.hopper)
    plan.clusters = static_cast<int>(std::min<int64_t>(plan.clusters, parts[0] + parts[1] + parts[2]));
  if (!deal_clusters(parts, plan)) return {};
  const int strips = max_strips_in(parts, plan);
  // A tile is bounded by the warps' slots, and by one finishing thread a row.
  const int tallest =
      std::min({max_strips, kDecodeSlots * kDecodeWarps / plan.step_columns, kFinishedStrips});
  const int ways = ways_of(plan), tiles = ceil_div(strips, tallest / ways);
  if ((plan.split > 1 && tiles > 1) || ways * step_columns > kDecodeWarps) return {};
  plan.tile_strips = ways * ceil_div(strips, tiles);

  const int octets = ceil_div(problem.tokens, 8);
  plan.shared_bytes =
      std::min(kDecodeSharedBytes - (problem.leaves_room ? kBytesBesideDecodes : 0), gpu.shared_limit);
  const int inbox_end =
      kInboxOffset + (plan.split > 1 ? round_up(plan.tile_strips, plan.split) * octets * kSumsBytes : 0);
  const int alignment = layout.format == kPlain ? 1024 : 128;  // The swizzle repeats after that.
  const int weight_bytes = round_up(plan.tile_strips * plan.step_columns * atom_bytes(layout.format), 128);
  int used = inbox_end, x_bytes = 0;
  if (problem.holds_x) {  // The second CTA of a pair may begin within a piece.
    used = hold_input(plan, used, problem.tokens, ceil_div(layout.columns, split) + split - 1);
  } else {
    plan.x_offset = weight_bytes, plan.x_pitch = x_pitch(plan.step_columns);
    plan.second_x = problem.has_two_inputs ? round_up(problem.tokens * plan.x_pitch, 128) : 0;
    x_bytes = plan.second_x + problem.tokens * plan.x_pitch;
  }
  plan.ring_offset = round_up(used + 16, alignment);
  plan.stage_bytes = round_up(weight_bytes + x_bytes + 16, alignment);
  plan.stages = std::min((plan.shared_bytes - plan.ring_offset) / plan.stage_bytes, kMaxStages);
  if (plan.stages < 2) return {};
  plan.trigger_lead = trigger_lead(problem, plan);
  const int turns = ceil_div(ceil_div(std::min(problem.tokens, 8), 2), kFinishedStrips / plan.tile_strips);
  plan.finishes_octets =
      !plan.holds_x && (plan.epilogue == Epilogue::none || (plan.epilogue == Epilogue::swiglu && turns > 1));
  return plan;
}

DecodePlan cheapest(const std::vector<DecodePlan>& plans, const DecodeProblem& problem, const Gpu& gpu) {
  if (plans.empty()) fail("{} has too little shared memory: {} bytes", gpu.name, gpu.shared_limit);
  return std::ranges::min(plans, {}, [&](const DecodePlan& plan) { return decode_cost(problem, plan); });
}

}  // namespace

bool can_hold(const Matrix& x) {
  return x.rows <= kDecodeWarps && x.rows * padded_channels(x.cols) <= kMaxHeldValues && has_whole_chunks(x);
}

int hold_input(DecodePlan& plan, int used, int rows, int64_t columns) {
  plan.holds_x = true;
  plan.x_offset = round_up(used + kHeldHeaderBytes, 16), plan.x_pitch = x_pitch(round_up(columns, 2));
  return plan.x_offset + rows * plan.x_pitch;
}

std::vector<DecodePlan> decode_candidates(const DecodeProblem& problem, const Gpu& gpu) {
  std::vector<DecodePlan> plans;
  for (const int split : {1, 2}) {
    for (const int step_columns : {8, 4, 2}) {
      int taller = 0;
      for (const int max_strips : {16, 10, 7, 5, 3}) {
        const auto plan = lay_out_decode(problem, split, step_columns, max_strips, gpu);
        if (!plan || plan->tile_strips == taller) continue;
        if (step_columns == 2 && plan->tile_strips < 6) {
          continue;  // Steps too small to pay for their barriers.
        }
        taller = plan->tile_strips;
        plans.push_back(*plan);
      }
    }
  }
  return plans;
}

DecodePlan plan_decode(const DecodeProblem& problem, const Gpu& gpu) {
  // The order of a sum follows from the split and the step alone. A draft keeps that of a plain step, and a
  // ring that must leave room that of a whole one.
  DecodeProblem plain = problem;
  plain.tokens /= problem.draft_tokens, plain.draft_tokens = 1;
  plain.holds_x = false, plain.leaves_room = false;
  const DecodePlan order = cheapest(decode_candidates(plain, gpu), plain, gpu);
  const bool is_cramped = problem.holds_x || problem.leaves_room;
  if (problem.draft_tokens == 1 && !is_cramped) return order;
  std::vector<DecodePlan> plans;
  for (const int max_strips : {order.tile_strips, 16, 10, 7, 5, 3, 2}) {
    const auto plan = lay_out_decode(problem, order.split, order.step_columns, max_strips, gpu);
    if (!plan) continue;
    if (is_cramped && plan->tile_strips == order.tile_strips && plan->stages >= 3) return *plan;
    plans.push_back(*plan);
  }
  return cheapest(plans.empty() ? decode_candidates(problem, gpu) : plans, problem, gpu);
}

}  // namespace nybble::cuda
