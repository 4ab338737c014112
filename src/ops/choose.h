// Which kernel runs a call, and in what shape. Pure functions of the problem and a description of the
// machine.
#pragma once

#include <vector>

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace nybble {

/// Both throw, with the reason, if `args` forces a kernel that cannot run the call.
Kernel choose_cpu_kernel(const LinearArgs& args, const cpu::Features& features);
Kernel choose_gpu_kernel(const LinearArgs& args, const cuda::Gpu& gpu);

struct DecodeProblem {
  WeightShape shape;
  int tokens;
  bool hopper;
};

/// Every plan worth considering. plan_decode() takes the one that its cost model likes best.
std::vector<cuda::DecodePlan> decode_candidates(const DecodeProblem& problem, const cuda::Gpu& gpu);
cuda::DecodePlan plan_decode(const DecodeProblem& problem, const cuda::Gpu& gpu);
cuda::ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens);

}  // namespace nybble
