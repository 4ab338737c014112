// How a prefill launch divides its work and its shared memory. Plain data: ops/choose.cpp fills it in.
#pragma once

#include "formats/packed.h"

namespace nybble::cuda {

constexpr int kGroupRows = 64;  // Of one wgmma.
constexpr int kBandTokens =
    1024;  // Run side by side, so that their activations stay in L2 while the rows go by.

/// What one compiled kernel is made for.
struct Tiling {
  int groups;   // Warpgroups that multiply, each with its own rows.
  int tokens;   // A tile's width.
  int columns;  // Atom columns in a step.
  int per_sm;   // CTAs that fit on an SM.
  int atom_ns;  // A warpgroup's time for one atom column on a busy H100 (bench/sweep_prefill).

  NYBBLE_HD constexpr int rows() const { return groups * kGroupRows; }
  NYBBLE_HD constexpr int sums() const { return tokens / 2; }  // Of one thread.

  /// With this many sums, the loading warps are a whole warpgroup, which gives up its registers.
  NYBBLE_HD constexpr bool trades_registers() const { return sums() >= 64; }
  NYBBLE_HD constexpr int threads() const { return groups * 128 + (trades_registers() ? 128 : 64); }

  // Shared memory: token scales | outboxes | stages. A stage is a panel of x for each column, then the atoms.
  NYBBLE_HD constexpr int box_tokens() const { return tokens % 64 == 0 && per_sm == 1 ? 64 : 32; }
  NYBBLE_HD constexpr int box_bytes() const { return box_tokens() * kGroupRows * 2; }
  NYBBLE_HD constexpr int outbox_offset() const { return round_up(groups * tokens * 4, 1024); }
  NYBBLE_HD constexpr int ring_offset() const { return outbox_offset() + groups * 2 * box_bytes() + 1024; }
  NYBBLE_HD constexpr int panel_bytes() const { return tokens * kAtomCols * 2; }
  NYBBLE_HD constexpr int weight_bytes(Format f) const {
    return rows() / kAtomRows * columns * atom_bytes(f);
  }
  NYBBLE_HD constexpr int stage_bytes(Format f) const {
    return round_up(columns * panel_bytes() + weight_bytes(f) + 16, 1024);
  }

  /// How many warps' sums fit in a stage, short of the next one's barriers.
  NYBBLE_HD constexpr int stage_parts(Format f) const { return (stage_bytes(f) - 16) / (32 * sums() * 4); }
};

// A tiling whose registers spill loses a quarter of its speed on small layers, even outside its main loop.
constexpr Tiling kTilings[] = {{1, 32, 4, 2, 90},   {1, 64, 2, 2, 122},  {2, 64, 2, 1, 108},
                               {2, 96, 2, 1, 141},  {2, 128, 2, 1, 161}, {3, 128, 2, 1, 161},
                               {2, 160, 2, 1, 204}, {2, 256, 1, 1, 309}};

/// CTAs take whole tiles in turn. The last tiles, which would leave some idle, are cut along k into equal
/// shares.
struct PrefillPlan {
  int tiling;   // An index into kTilings.
  int workers;  // CTAs.
  int row_tiles, token_tiles;
  int steps;        // In a tile.
  int whole_tiles;  // The others are shared,
  int share;        // this many steps to a CTA.
  int stages;
  int shared_bytes;

  // Workspace, if any tile is shared: a flag for each warp | a tile of F32 sums for each CTA.
  size_t sums_offset, workspace_bytes;

  bool operator==(const PrefillPlan&) const = default;
};

}  // namespace nybble::cuda
