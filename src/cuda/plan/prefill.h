// How a prefill launch divides its work and its shared memory.
#pragma once

#include <vector>
#include "cuda/plan/gpu.h"
#include "formats/packed.h"

namespace nybble::cuda {

constexpr int kGroupRows = 64;     // Of one wgmma.
constexpr int kBandTokens = 1024;  // Run side by side, so that they stay in L2 while the rows go by.
constexpr int kHopperSharedBytes = 227 * 1024;

/// What the tensor cores multiply.
enum class Loop : uint8_t {
  wide,        // 16-bit values.
  fp8,         // E4M3, with one scale for each row and token.
  fp8_scaled,  // E4M3, with F32 scales for each 128 k.
};

/// What one compiled kernel is made for.
struct Tiling {
  int groups;   // Warpgroups that multiply.
  int tokens;   // A tile's width.
  int columns;  // Atom columns in a step.
  int per_sm;   // CTAs that fit on an SM.
  int atom_ns;  // A warpgroup's time for one atom column on a busy H100 (bench/sweep_prefill).
  Loop loop = Loop::wide;
  bool by_tokens = false;  // Each group has its own tokens, and not its own rows: see prefill_block.cuh.

  /// Each kernel lengthens the build, so only the FP4 formats have widths in steps of 8.
  constexpr bool suits(Format f) const {
    return by_tokens ? f == Format::fp8_block : tokens % 16 == 0 || is_fp4(f);
  }

  NYBBLE_HD constexpr int rows() const { return by_tokens ? kScaleTile : groups * kGroupRows; }
  NYBBLE_HD constexpr int sums() const { return rows() * tokens / (groups * 128); }  // Of one thread.

  /// With this many sums, the loading warps are a whole warpgroup, which gives up its registers.
  NYBBLE_HD constexpr bool trades_registers() const { return sums() >= 64; }
  NYBBLE_HD constexpr int threads() const { return groups * 128 + (trades_registers() ? 128 : 64); }

  /// Whether the FP8 loop lacks the registers for a second set of F32 sums.
  NYBBLE_HD constexpr bool splits_totals() const {
    return loop == Loop::fp8 && (groups == 3 || tokens > 192);
  }

  // Shared memory: fold table, or each group's row terms | token scales | outboxes | stages. A stage is
  // panels of x, 128 bytes of each token in a panel, then their block scales, then the atoms.
  NYBBLE_HD constexpr int table_bytes() const {
    return by_tokens ? groups * rows() * 8 : loop == Loop::wide ? 0 : 2048;
  }
  NYBBLE_HD constexpr int outbox_offset() const {
    return table_bytes() + round_up(groups * tokens * 4, 1024);
  }
  NYBBLE_HD constexpr int ring_offset(Format f) const {
    return outbox_offset() + groups * boxes(f) * box_tokens(f) * kGroupRows * 2 + 1024;
  }

  // All CTAs finish their tiles together, and L2 takes microseconds to swallow that. So the outboxes hold as
  // much of a tile as four stages leave room for; by tokens, all of it.
  NYBBLE_HD constexpr int outbox_room(Format f) const {
    return (kHopperSharedBytes / per_sm - outbox_offset() - 1024 - 4 * stage_bytes(f)) / (rows() * 2);
  }
  NYBBLE_HD constexpr int box_tokens(Format f) const {
    if (by_tokens) return kGroupRows;
    const int stored = round_up(tokens, 16);
    if (stored % 32 != 0) return stored % 48 == 0 ? 48 : 16;
    return stored % 64 == 0 && per_sm == 1 && outbox_room(f) >= lesser(tokens, 128) ? 64 : 32;
  }
  NYBBLE_HD constexpr int boxes(Format f) const {
    if (by_tokens) return 2 * sums() / box_tokens(f);
    return lesser(ceil_div(tokens, box_tokens(f)), greater(outbox_room(f) / box_tokens(f), 2));
  }

  NYBBLE_HD constexpr int panels() const { return loop == Loop::wide ? columns : columns / 2; }
  NYBBLE_HD constexpr int panel_bytes() const { return tokens * 128; }
  NYBBLE_HD constexpr int scales_offset() const { return panels() * panel_bytes(); }
  NYBBLE_HD constexpr int atoms_offset() const {
    return scales_offset() + (loop == Loop::fp8_scaled ? panels() * tokens * 4 : 0);
  }
  NYBBLE_HD constexpr int weight_bytes(Format f) const {
    return rows() / kAtomRows * columns * atom_bytes(f);
  }
  NYBBLE_HD constexpr int stage_bytes(Format f) const {
    return round_up(atoms_offset() + weight_bytes(f) + 16, 1024);
  }

  /// How many warps' sums fit in a stage, short of the next one's barriers.
  NYBBLE_HD constexpr int stage_parts(Format f) const { return (stage_bytes(f) - 16) / (32 * sums() * 4); }
};

// A tiling whose registers spill loses a quarter of its speed on small layers, even outside its main loop.
constexpr Tiling kTilings[] = {
    {1, 32, 4, 2, 90},
    {1, 64, 2, 2, 122},
    {2, 64, 2, 1, 108},
    {2, 96, 2, 1, 141},
    {2, 112, 2, 1, 150},
    {2, 128, 2, 1, 161},
    {3, 128, 2, 1, 161},
    {2, 136, 2, 1, 173},
    {2, 144, 2, 1, 183},
    {2, 152, 2, 1, 194},
    {2, 160, 2, 1, 204},
    {2, 168, 2, 1, 213},
    {2, 176, 2, 1, 222},
    {2, 184, 2, 1, 231},
    {2, 192, 1, 1, 240},
    {2, 200, 1, 1, 249},
    {2, 208, 1, 1, 257},
    {2, 216, 1, 1, 266},
    {2, 224, 1, 1, 274},
    {2, 232, 1, 1, 283},
    {2, 240, 1, 1, 292},
    {2, 248, 1, 1, 301},
    {2, 256, 1, 1, 309},
    {1, 32, 4, 2, 72, Loop::fp8},
    {1, 64, 4, 2, 96, Loop::fp8},
    {2, 64, 4, 1, 91, Loop::fp8},
    {2, 96, 4, 1, 102, Loop::fp8},
    {2, 128, 4, 1, 113, Loop::fp8},
    {3, 128, 2, 1, 115, Loop::fp8},
    {2, 160, 2, 1, 131, Loop::fp8},
    {2, 192, 2, 1, 154, Loop::fp8},
    {2, 256, 2, 1, 183, Loop::fp8},
    {1, 32, 4, 2, 100, Loop::fp8_scaled},
    {2, 64, 4, 1, 120, Loop::fp8_scaled},
    {2, 128, 2, 1, 165, Loop::fp8_scaled},
    {2, 160, 2, 1, 195, Loop::fp8_scaled},
    {2, 128, 2, 1, 138, Loop::fp8_scaled, true},
    {3, 192, 2, 1, 116, Loop::fp8_scaled, true},
    {2, 256, 2, 1, 212, Loop::fp8_scaled, true},
};

/// NVFP4 meets FP8 only with a scale for each token, and F32 block scales need their own loop.
constexpr bool is_compiled(Loop loop, Format format) {
  return loop == Loop::wide || format != (loop == Loop::fp8 ? Format::fp8_block : Format::nvfp4);
}

/// CTAs take whole tiles in turn. The last tiles, which would leave some idle, are cut along k into equal
/// shares.
struct PrefillPlan {
  int tiling;   // An index into kTilings.
  int workers;  // CTAs.
  int row_tiles, token_tiles;
  int steps;        // In a tile.
  int whole_tiles;  // The others are shared,
  int share;        // this many steps to a CTA,
  int span;         // which count a tile as so many. If a multiple of the share, no CTA has parts of two.
  int stages;
  int shared_bytes;

  // Workspace, if any tile is shared: a flag for each warp | a tile of F32 sums for each CTA.
  size_t sums_offset, workspace_bytes;

  bool operator==(const PrefillPlan&) const = default;
};

struct PrefillProblem {
  WeightShape shape;
  int64_t tokens;
  Loop loop = Loop::wide;
  bool batch_invariant = false;  // No tile is shared, so every tiling adds in the same order.
  MoreRows more_rows{};
};

PrefillProblem prefill_problem(const LinearArgs& args, Kernel kernel);
std::vector<PrefillPlan> prefill_candidates(const PrefillProblem& problem, const Gpu& gpu);
PrefillPlan plan_prefill(const PrefillProblem& problem, const Gpu& gpu);

}  // namespace nybble::cuda
