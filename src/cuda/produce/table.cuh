// What the two kernels that run a transform's tables (formats/transform.h) share.
#pragma once

#include "cuda/plan/groups.h"
#include "cuda/produce/operands.cuh"

namespace nybble::cuda {

struct GroupParams {
  Prologue job;
  GroupPlan plan;
  TransformLayout layouts[kMostParts];

  GroupParams(const Prologue& production, const GroupPlan& group_plan) : job(production), plan(group_plan) {
    for (int i = 0; i < job.count; ++i) layouts[i] = TransformLayout(job.targets[i].transform);
  }
};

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

}  // namespace nybble::cuda
