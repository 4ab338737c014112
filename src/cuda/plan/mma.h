// How a launch of prefill_sm80 divides its work.
#pragma once

#include "cuda/plan/prefill.h"
#include "formats/packed.h"

namespace nybble::cuda {

constexpr int kMmaWarps = 4;
constexpr int kMmaWarpStrips = 2;
constexpr int kMmaRows = kMmaWarps * kMmaWarpStrips * kAtomRows;
constexpr int kMmaStages = 3;  // Two CTAs fit on an A100's SM, and one in the 99 KB of a smaller card.
constexpr int kMmaWidths[] = {32, 64, 128};

/// A stage is one atom column: 128 bytes of each token, then the atoms.
NYBBLE_HD constexpr int mma_stage_bytes(Format f, int width) {
  return width * 128 + kMmaRows / kAtomRows * atom_bytes(f);
}

/// A CTA for each tile and slice of k.
struct MmaPlan {
  int width;  // Of a tile, in tokens.
  int row_tiles, token_tiles;
  int slices, slice_columns;
  size_t workspace_bytes;  // With several slices, F32 sums [slices][tokens][row_tiles x 128].
};

MmaPlan plan_mma(const PrefillProblem& problem, const Gpu& gpu);

}  // namespace nybble::cuda
