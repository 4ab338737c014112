// Which kernel runs a call, and in what shape. Pure functions of the problem and a description of the
// machine.
#pragma once

#include <array>
#include <vector>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/plan/gpu.h"
#include "formats/input.h"
#include "nybble/decoder.h"

namespace nybble {

/// A call of up to this many tokens is promised to run without workspace, on decode if need be.
constexpr int64_t kMostDecodeTokens = 80;

inline bool quantizes(const LinearArgs& args) {
  return args.activations.mode != Activations::automatic && args.x.rows > args.activations.exact_tokens;
}

inline bool rounds_weight(const LinearArgs& args) {
  return quantizes(args) && args.activations.mode == Activations::w8a8;
}

/// The weight that `kernel` reads: only the FP8 kernel can round one itself.
inline WeightShape staged_shape(const LinearArgs& args, Kernel kernel) {
  const WeightShape& shape = args.weight.shape;
  return rounds_weight(args) && kernel != Kernel::prefill_fp8
             ? WeightShape{Format::fp8, shape.rows, shape.cols}
             : shape;
}

/// What the GPU's fastest kernel for this mode takes.
InputForm narrowest_form(Activations mode, const cuda::Gpu& gpu);

/// Why a kernel cannot run a call on a GPU, or nothing if it can.
std::string obstacle(Kernel kernel, const LinearArgs& args, const cuda::Gpu& gpu);

/// Both throw, with the reason, if `args` forces a kernel that cannot run the call.
Kernel choose_cpu_kernel(const LinearArgs& args, const cpu::Features& features);
Kernel choose_gpu_kernel(const LinearArgs& args, const cuda::Gpu& gpu);

/// The best that needs nothing of Hopper or Blackwell.
Kernel choose_portable_kernel(const LinearArgs& args, const cuda::Gpu& gpu);

/// The rows of a launch's second and third parts, if it has them. The problem's shape is that of the first.
using MoreRows = std::array<int64_t, kMostParts - 1>;

struct DecodeProblem {
  WeightShape shape;
  int tokens;
  bool hopper;
  MoreRows more_rows{};  // Not SwiGLU's second part, which is as tall as the first.
  cuda::Epilogue epilogue = cuda::Epilogue::none;
};

/// Every plan worth considering. plan_decode() takes the one that its cost model likes best.
std::vector<cuda::DecodePlan> decode_candidates(const DecodeProblem& problem, const cuda::Gpu& gpu);
cuda::DecodePlan plan_decode(const DecodeProblem& problem, const cuda::Gpu& gpu);

struct PrefillProblem {
  WeightShape shape;
  int64_t tokens;
  cuda::Loop loop = cuda::Loop::wide;
  bool batch_invariant = false;  // No tile is shared, so every tiling adds in the same order.
  MoreRows more_rows{};
};

PrefillProblem prefill_problem(const LinearArgs& args, Kernel kernel);
std::vector<cuda::PrefillPlan> prefill_candidates(const PrefillProblem& problem, const cuda::Gpu& gpu);
cuda::PrefillPlan plan_prefill(const PrefillProblem& problem, const cuda::Gpu& gpu);

cuda::MmaPlan plan_mma(const PrefillProblem& problem, const cuda::Gpu& gpu);

cuda::ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens);
cuda::ExpandPlan plan_native(const WeightShape& shape, int64_t tokens);

/// One projection of the experts. `call` has one expert's weight, and the tokens before they are routed.
struct ExpertsProblem {
  LinearArgs call;
  int64_t experts;
  int top_k;
  bool gated;
};

Kernel choose_experts_kernel(const ExpertsProblem& problem, const cuda::Gpu& gpu);
cuda::DecodePlan plan_decode_experts(const ExpertsProblem& problem, bool hopper, const cuda::Gpu& gpu);
bool takes_token_kernel(const ExpertsProblem& problem, const cuda::Gpu& gpu);
cuda::DecodePlan plan_token_experts(const ExpertsProblem& problem, const cuda::Gpu& gpu);
int plan_group_pairs(const ExpertsProblem& problem, Kernel kernel);

cuda::GroupPlan plan_groups(const Production& job, const cuda::Gpu& gpu);

cuda::AttentionPlan plan_attention(const AttentionShape& shape, int64_t tokens, bool batch_invariant,
                                   const cuda::Gpu& gpu);

}  // namespace nybble
