// How a decode launch divides its work and its shared memory.
#pragma once

#include <vector>
#include "backend/product.h"
#include "cuda/plan/gpu.h"
#include "formats/portable.h"
#include "nybble/fused.h"

namespace nybble::cuda {

constexpr int kDecodeTokens = 16;
constexpr int kDecodeWarps = 8;  // Those that multiply; two more load.
constexpr int kDecodeSlots = 5;  // Strips per warp and tile. Their sums must fit in 96 registers.
constexpr int kFinishedStrips = 2 * kDecodeWarps;  // At once, with half a warp for each.
constexpr int kMaxStages = 32;
constexpr int kSumsBytes = 512;  // A strip's F32 sums for 8 tokens.
constexpr int kTokenScalesOffset = 16;
constexpr int kInboxOffset = kTokenScalesOffset + 2 * kDecodeTokens * 4;
constexpr int kTriggerAtOnce = -1;

// Two CTAs of 113 KB, with the 1 KB that the system adds to each, fill a Hopper SM. Every launch asks for
// nearly that, so that any layer can start beside any other.
constexpr int kDecodeSharedBytes = 113 * 1024 - 128;

// An SM that both earlier launches have left takes two CTAs of the next, and from then on two of every other
// launch, at half speed. A launch of this size still fits beside the others, but not beside itself, and so
// restores the balance. It must be a long one, which is still there when the next is placed: gate and up.
constexpr int kBalancingSharedBytes = 113 * 1024 + 128;

// The transform of a few tokens needs no half of an SM: a CTA of two warps fits in what two decode CTAs
// leave. A product that follows one asks for so much less shared memory, which is room for two such CTAs.
constexpr int kWarpsBesideDecodes = 2;
constexpr int kBytesBesideDecodes = 2560;

// A CTA can hold an input of up to so many values (held_input.cuh). A float for each warp and one for each
// row come before them.
constexpr int kMaxHeldValues = 20480;
constexpr int kHeldHeaderBytes = 2 * kDecodeWarps * 4;

/// Of a row of activations in shared memory. The 16 put each token's in different banks.
constexpr int x_pitch(int64_t columns) { return static_cast<int>(columns) * kAtomCols * 2 + 16; }

bool can_hold(const Matrix& x);

struct DecodePlan {
  bool hopper;       // Bulk copies and dependent launch, or the sm_80 form.
  int clusters;      // Strips are dealt evenly to clusters,
  int split;         // and atom columns to the 1 or 2 CTAs of a cluster. A pair has a single tile.
  int tile_strips;   // A CTA takes its strips in tiles of at most this many,
  int step_columns;  // and a tile in steps of 2, 4 or 8 atom columns.
  int trigger_lead;  // The next kernel may start when this many steps are left to load, or kTriggerAtOnce.

  // A cluster keeps to one part. With SwiGLU all take the first, and a tile has each of its strips followed
  // by that of the second. A step is then 2 or 4 columns, so that a warp keeps to one part too.
  Epilogue epilogue;
  int first_clusters[kMostParts + 1];

  // Shared memory: the inbox's barrier | token scales | inbox | stages. A stage holds one step: its
  // atoms, then its activations.
  int shared_bytes;
  int ring_offset;
  int stages;
  int stage_bytes;
  int x_offset;
  int x_pitch;
  int second_x;  // From the first, if SwiGLU's parts have different inputs. Otherwise zero.

  bool finishes_octets;  // A thread finishes eight tokens of its row at once, and not two.

  bool holds_x;  // If so, a stage has no activations. They come before the ring, at x_offset.

  int group_shift;  // For experts: a stage has rows for 2^this tokens.

  bool operator==(const DecodePlan&) const = default;
};

struct DecodeProblem {
  WeightShape shape;
  int tokens;
  bool hopper;
  MoreRows more_rows{};  // Not SwiGLU's second part, which is as tall as the first.
  Epilogue epilogue = Epilogue::none;
  bool has_two_inputs = false;
  int draft_tokens = 1;      // As in FusedArgs.
  bool holds_x = false;      // Then it has one input.
  bool leaves_room = false;  // For a transform beside it.
};

/// Puts so many rows of held activations after `used` bytes, and returns where they end.
int hold_input(DecodePlan& plan, int used, int rows, int64_t columns);

/// Every plan worth considering. plan_decode() takes the one that its cost model likes best.
std::vector<DecodePlan> decode_candidates(const DecodeProblem& problem, const Gpu& gpu);
DecodePlan plan_decode(const DecodeProblem& problem, const Gpu& gpu);

}  // namespace nybble::cuda
