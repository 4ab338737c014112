// How a decode launch divides its work and its shared memory. Plain data: ops/choose_decode.cpp fills it in.
#pragma once

#include <string>

namespace nybble::cuda {

constexpr int kDecodeTokens = 16;
constexpr int kDecodeWarps = 8;  // Those that multiply; two more load.
constexpr int kDecodeSlots = 5;  // Strips per warp and tile. Their sums must fit in 96 registers.
constexpr int kMaxStages = 32;
constexpr int kSumsBytes = 512;   // A strip's F32 sums for 8 tokens.
constexpr int kInboxOffset = 16;  // After its barrier.
constexpr int kTriggerAtOnce = -1;

struct Gpu {
  std::string name;
  int compute = 0;  // 90 for sm_90.
  int sms = 0;
  int shared_limit = 0;  // Bytes that one CTA may have.

  bool is_hopper() const { return compute == 90; }
  bool is_blackwell() const { return compute >= 100; }
};

struct DecodePlan {
  bool hopper;       // Bulk copies and dependent launch, or the sm_80 form.
  int clusters;      // Strips are dealt evenly to clusters,
  int split;         // and atom columns to the 1 or 2 CTAs of a cluster. A pair has a single tile.
  int tile_strips;   // A CTA takes its strips in tiles of at most this many,
  int step_columns;  // and a tile in steps of 2, 4 or 8 atom columns.
  int trigger_lead;  // The next kernel may start when this many steps are left to load, or kTriggerAtOnce.

  // Shared memory: inbox | stages. A stage holds one step: its atoms, then its activations.
  int shared_bytes;
  int ring_offset;
  int stages;
  int stage_bytes;
  int x_offset;
  int x_pitch;

  bool operator==(const DecodePlan&) const = default;
};

}  // namespace nybble::cuda
