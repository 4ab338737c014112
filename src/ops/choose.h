// Which kernel runs a call, and in what shape. Pure functions of the problem and a description of the
// machine.
#pragma once

#include <vector>

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace nybble {

// Decode rereads the weight for each 16 tokens; on an H100, expanding it costs as much as five to eight such
// launches (`nybble bench --kernel`, 4B and 70B layers).
constexpr int64_t kMostDecodeTokens = 80;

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

struct PrefillProblem {
  WeightShape shape;
  int64_t tokens;
  bool batch_invariant = false;  // No tile is shared, so every tiling adds in the same order.
};

std::vector<cuda::PrefillPlan> prefill_candidates(const PrefillProblem& problem, const cuda::Gpu& gpu);
cuda::PrefillPlan plan_prefill(const PrefillProblem& problem, const cuda::Gpu& gpu);

cuda::ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens);

}  // namespace nybble
