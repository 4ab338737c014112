// Running a transform's tables (formats/transform.h) on a warp.
#pragma once

#include "cuda/device/operands.cuh"
#include "cuda/plan/groups.h"

namespace nybble::cuda {

/// A lane's part of a step. Its four values are two pairs of (kept, sent).
struct TableStep {
  float4 turns;
  Route route;

  NYBBLE_DEVICE void turn_pairs(float (&v)[4]) const {
    turn(v[0], v[1], turns.x, turns.y), turn(v[2], v[3], turns.z, turns.w);
  }

  NYBBLE_DEVICE void send(float (&v)[4]) const {
    const float first = __shfl_sync(~0U, route.sends_crossed() ? v[3] : v[1], route.source(0));
    const float second = __shfl_sync(~0U, route.sends_crossed() ? v[1] : v[3], route.source(1));
    v[1] = route.takes_crossed() ? second : first, v[3] = route.takes_crossed() ? first : second;
  }
};

/// A lane's part of a transform, in registers.
class HeldTable {
 public:
  NYBBLE_DEVICE HeldTable(const void* tables, const TransformLayout& layout, int group)
      : count_(layout.steps) {
    const int lane = ptx::lane_index();
    const char* table = static_cast<const char*>(tables) + layout.table(group);
    scales_ = static_cast<const float4*>(tables)[group * 32 + lane];
    factors_ = reinterpret_cast<const float4*>(table)[lane];
    channels_ = reinterpret_cast<const uint32_t*>(table + kTableChannels)[lane];
#pragma unroll
    for (int i = 0; i < kMaxHeldSteps; ++i) {
      const char* step = table + kTableSteps + i * kStepBytes;
      if (i >= count_) continue;
      steps_[i] = {reinterpret_cast<const float4*>(step)[lane],
                   {reinterpret_cast<const uint16_t*>(step + kStepRoutes)[lane]}};
    }
  }

  /// `out` is the start of the group.
  template <DType kType>
  NYBBLE_DEVICE void apply(const Chunks<1, 2>& in, uint16_t* out) const {
    float v[] = {in.at(kType, 0, 0) * scales_.x, in.at(kType, 0, 1) * scales_.y,
                 in.at(kType, 0, 2) * scales_.z, in.at(kType, 0, 3) * scales_.w};
#pragma unroll
    for (int i = 0; i < kMaxHeldSteps; ++i) {
      if (i >= count_) break;
      if (i > 0) steps_[i - 1].send(v);
      steps_[i].turn_pairs(v);
    }
    const uint32_t pairs[] = {encode_pair(kType, v[0] * factors_.x, v[1] * factors_.y),
                              encode_pair(kType, v[2] * factors_.z, v[3] * factors_.w)};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      out[channels_ >> 8 * e & 0xFF] = static_cast<uint16_t>(pairs[e / 2] >> e % 2 * 16);
    }
  }

 private:
  int count_;
  float4 scales_, factors_;
  uint32_t channels_;
  TableStep steps_[kMaxHeldSteps] = {};
};

}  // namespace nybble::cuda
