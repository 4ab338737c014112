// The packed form of an input transform. It is never written to disk.
//
//   buffer = F32 channel scales [128 groups] | a table for each group of 128 channels | F32 matrix
//   table  = F32 factors [32][4] | byte channels [32][4] | steps
//   step   = F32 [32][2][cos, sin] | 16-bit routes [32]
//
// A table is a program for 32 lanes. Each starts with four consecutive channels, as two pairs (kept, sent). A
// step turns both pairs, and then the sent values change lanes to meet their partners of the next layer.
// Two pairings together form cycles of even length, so one value of every pair can stay where it is, and two
// shuffles move the rest. The last step sends nothing: a lane multiplies by its factors, and `channels` says
// what it holds.
//
// A Hadamard transform's butterflies are such layers too. The first step only decides what is kept.
#pragma once

#include "formats/portable.h"
#include "nybble/producer.h"

namespace nybble {

constexpr int kTransformGroup = 128;
constexpr int kMaxRotationLayers = 8;

constexpr int kTableChannels = 512;  // Offsets in a table,
constexpr int kTableSteps = 640;
constexpr int kStepRoutes = 512;  // and in a step.
constexpr int kStepBytes = 576;

/// What a lane does after turning its pairs.
struct Route {
  uint32_t bits;

  static constexpr Route of(int first_source, int second_source, bool sends_crossed, bool takes_crossed) {
    return {
        static_cast<uint32_t>(first_source | second_source << 5 | sends_crossed << 10 | takes_crossed << 11)};
  }

  /// The lane that it reads in each shuffle.
  NYBBLE_HD int source(int shuffle) const { return static_cast<int>(bits >> 5 * shuffle & 31); }
  /// Whether pair 0 sends in the second shuffle, and whether it takes from the second.
  NYBBLE_HD bool sends_crossed() const { return (bits & 1 << 10) != 0; }
  NYBBLE_HD bool takes_crossed() const { return (bits & 1 << 11) != 0; }
};

NYBBLE_HD void turn(float& kept, float& sent, float cosine, float sine) {
  const float old = kept;
#ifdef __CUDA_ARCH__  // Spelled out, so that every kernel fuses the same products.
  kept = fmaf(cosine, old, sine * sent), sent = fmaf(cosine, sent, -sine * old);
#else
  kept = cosine * old + sine * sent, sent = cosine * sent - sine * old;
#endif
}

struct TransformLayout {
  int groups = 0, steps = 0;
  int block = 0;  // Of the part that mixes whole groups or has a matrix; zero if the tables do it all.
  bool has_matrix = false;

  TransformLayout() = default;
  explicit TransformLayout(const Transform& t)
      : groups(static_cast<int>(ceil_div(t.cols, kTransformGroup))),
        steps(t.rotation_layers),
        block(t.has_matrix || t.block > kTransformGroup ? static_cast<int>(t.block) : 0),
        has_matrix(t.has_matrix) {
    for (int64_t size = 2; !has_matrix && size <= lesser<int64_t>(t.block, kTransformGroup); size *= 2)
      ++steps;
    if (steps > 0) ++steps;
  }

  NYBBLE_HD int table_bytes() const { return kTableSteps + steps * kStepBytes; }
  NYBBLE_HD int64_t table(int group) const {
    return int64_t{groups} * kTransformGroup * 4 + int64_t{group} * table_bytes();
  }
  NYBBLE_HD int64_t matrix() const { return table(groups); }
  NYBBLE_HD int64_t bytes() const { return matrix() + (has_matrix ? int64_t{4} * block * block : 0); }
};

}  // namespace nybble
