// How a launch with transforms divides its work.
#pragma once

#include "backend/prologue.h"
#include "cuda/plan/gpu.h"
namespace nybble::cuda {

constexpr int kMaxTokenCols = 32768;  // For produce_by_token.cu.
constexpr int kGroupBatch = 8;
constexpr int kMaxGroupWarps = 20;  // Of 96 registers.
constexpr int kMaxClusterCtas = 8;
constexpr int kMaxHeldSteps = 9;  // For a HeldTable.

// Shared memory: reductions | for each warp, a tile of results and its table.
constexpr int kReductionBytes = 5 * 1024;
constexpr int kGroupTileBytes = 2048;

struct GroupPlan {
  int batch;    // Tokens that a warp takes at a time: 1, or if all rows are aligned kGroupBatch.
  int warps;    // Each keeps to one group of one target,
  int slices;   // so this many CTAs span a token.
  int workers;  // They take batches in turn.
  int warp_bytes;
  bool spans_token;  // One CTA or one cluster does, so a token's maximum can be found.
  bool clustered;
  bool in_step;            // produce_in_step.cu can do the job.
  bool is_beside_decodes;  // Its CTAs are so small that they fit beside two decode CTAs.
};

/// Whether a warp can run it on whole groups with a HeldTable, and nothing more.
bool fits_registers(const Transform& transform);

GroupPlan plan_groups(const Prologue& job, const Gpu& gpu);

}  // namespace nybble::cuda
