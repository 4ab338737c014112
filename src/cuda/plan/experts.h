// How launches on experts divide their work and their shared memory.
//
// A group is some pairs of one expert, few enough for one tile. Only the device knows how many groups there
// are, so the grid is sized for the largest possible number.
#pragma once

#include "cuda/plan/decode.h"
#include "cuda/plan/prefill.h"
#include "nybble/model.h"

namespace nybble::cuda {

NYBBLE_HD constexpr int max_groups(int experts, int pairs, int group_pairs) {
  return lesser(pairs, experts + pairs / group_pairs);
}

// ---- Decode: each CTA sorts the pairs for itself, before its ring. ----

constexpr int kMaxDecodePairs = 1024;
constexpr int kDecodeGroupPairs = kDecodeTokens;
constexpr int kMaxTokenChoices = 8;  // For the kernels of a single token.

/// Shared memory: a sum for each warp | each expert's count | each pair's expert | groups | the pairs of this
/// CTA's groups.
struct SortLayout {
  int counts, experts_of_pairs, groups, members, bytes;

  NYBBLE_HD SortLayout(int experts, int pairs, int ctas)
      : counts(128),
        experts_of_pairs(counts + 4 * experts),
        groups(experts_of_pairs + 2 * round_up(pairs, 32)),
        members(round_up(groups + 4 * pairs, 16)),
        bytes(members + 4 * kDecodeGroupPairs * (2 * pairs / ctas + 3)) {}
};

/// Where a CTA chooses a single token's experts.
struct alignas(16) ChoiceTables {
  uint32_t bests[kDecodeWarps];
  uint64_t candidates[kMaxRoutedExperts];  // Each is a ranked_index().
  int chosen[kMaxTokenChoices];
  int count;
};

/// For a single token, the ring follows an output and its weight for each thread, and those tables.
constexpr int kMixingBytes = kDecodeWarps * 32 * 8;
constexpr int kTokenTableBytes = kMixingBytes + sizeof(ChoiceTables);

// ---- Prefill: a launch of its own writes these tables. ----

struct alignas(8) Group {
  int expert, pairs;
};

struct GroupTables {
  int group_pairs;  // The most in a group; a multiple of 16.
  int max_groups;
  int* count;
  Group* groups;
  int* pairs;  // [max_groups][group_pairs]
};

/// A wgmma tile is 128 rows by the least of these widths that holds its group.
constexpr int kExpertWidths[] = {16, 32, 64, 96, 128, 144, 160};
constexpr int kMaxExpertTileWidth = 160;
constexpr int kExpertStages = 4;
constexpr int kExpertStageBytes = 51 * 1024;

/// Every width has the same stages, so a narrow tile takes more of k in a step. That keeps enough weights in
/// flight where they are what takes the time.
NYBBLE_HD constexpr Tiling expert_tiling(Format format, Loop loop, int width) {
  Tiling tiling{2, width, 4, 1, 0, loop};
  while (tiling.stage_bytes(format) > kExpertStageBytes) tiling.columns /= 2;
  return tiling;
}

// ---- Planning. It may depend on how many pairs there are, but not on their ids. ----

/// One projection of the experts. `call` has one expert's weight, and the tokens before they are routed.
struct ExpertsProblem {
  LinearArgs call;
  int64_t experts;
  int top_k;
  bool gated, is_down;

  /// How many matrices a single token's tile has strips of.
  int ways() const { return gated ? 2 : is_down ? top_k : 1; }
};

Kernel choose_experts_kernel(const ExpertsProblem& problem, const Gpu& gpu);
DecodePlan plan_decode_experts(const ExpertsProblem& problem, bool hopper, const Gpu& gpu);
bool takes_token_kernel(const ExpertsProblem& problem, const Gpu& gpu);
DecodePlan plan_token_experts(const ExpertsProblem& problem, const Gpu& gpu);
int plan_group_pairs(const ExpertsProblem& problem, Kernel kernel);

}  // namespace nybble::cuda
