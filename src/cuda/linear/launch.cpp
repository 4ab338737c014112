#include "cuda/linear/launch.h"

#include <map>
#include <tuple>

#include "formats/slices.h"

namespace nybble::cuda {
namespace {

MoreRows more_rows(Products parts) {
  MoreRows rows{};
  for (size_t i = 1; i < parts.size(); ++i) rows[i - 1] = parts[i].weight.shape.rows;
  return rows;
}

/// Planning takes as long as a launch, and a model has only a few shapes.
template <class Key, class Make>
const auto& cached(const Key& key, const Make& make) {
  thread_local std::map<Key, decltype(make())> plans;
  const auto found = plans.find(key);
  return found != plans.end() ? found->second : plans.emplace(key, make()).first->second;
}

const PrefillPlan& prefill_plan(Products parts, Kernel kernel) {
  const int index = parts[0].device.cuda_index;
  PrefillProblem problem = prefill_problem(parts[0], kernel);
  problem.more_rows = more_rows(parts);
  const auto& [format, rows, cols] = problem.shape;
  const int64_t widths = ceil_div(problem.tokens, 8);  // Tiles are multiples of 8 wide.
  return cached(
      std::tuple{rows, cols, format, widths, problem.loop, problem.batch_invariant, problem.more_rows, index},
      [&] { return plan_prefill(problem, gpu(index)); });
}

void decode_in_slices(const Product& args, Kernel kernel) {
  for (int64_t token = 0; token < args.x.rows; token += kDecodeTokens) {
    Product slice = args;
    slice.token_scales = args.scales_from(token);
    const int64_t count = std::min<int64_t>(kDecodeTokens, args.x.rows - token);
    slice.x = row_slice(args.x, token, count), slice.y = row_slice(args.y, token, count);
    decode_linear({&slice, 1}, decode_plan({&slice, 1}, kernel, Epilogue::none));
  }
}

MmaPlan mma_plan(const Product& args) {
  return plan_mma(prefill_problem(args, Kernel::prefill_sm80), gpu(args.device.cuda_index));
}

ExpandPlan expand_plan(const Product& args) {
  return plan_expand(prefill_problem(args, Kernel::expand_cublaslt).shape, args.x.rows);
}

}  // namespace

const DecodePlan& decode_plan(Products parts, Kernel kernel, Epilogue epilogue, const Fusion& fusion) {
  const Product& args = parts[0];
  const int index = args.device.cuda_index;
  const DecodeProblem problem{args.weight.shape,
                              args.batch_invariant ? kDecodeTokens : static_cast<int>(args.x.rows),
                              kernel == Kernel::decode_sm90,
                              epilogue == Epilogue::swiglu ? MoreRows{} : more_rows(parts),
                              epilogue,
                              epilogue == Epilogue::swiglu && parts[1].x.data != args.x.data,
                              args.batch_invariant ? 1 : fusion.draft_tokens,
                              args.rounds_x,
                              fusion.leaves_room};
  const auto& [format, rows, cols] = problem.shape;
  return cached(
      std::tuple{rows, cols, format, problem.tokens, problem.hopper, problem.more_rows, epilogue,
                 problem.has_two_inputs, problem.draft_tokens, problem.holds_x, problem.leaves_room, index},
      [&] { return plan_decode(problem, gpu(index)); });
}

size_t workspace_bytes(Products parts, Kernel kernel) {
  const Product& args = parts[0];
  if (args.x.rows == 0) return 0;
  if (kernel == Kernel::prefill_sm90 || kernel == Kernel::prefill_fp8)
    return prefill_plan(parts, kernel).workspace_bytes;
  if (kernel == Kernel::prefill_sm80) return mma_plan(args).workspace_bytes;
  if (kernel == Kernel::expand_cublaslt) return expand_plan(args).workspace_bytes();
  return kernel == Kernel::native_cublaslt ? plan_native(args.weight.shape, args.x.rows).workspace_bytes()
                                           : 0;
}

void multiply(Products parts, Kernel kernel, std::byte* workspace, Epilogue epilogue, const Fusion& fusion) {
  const Product& args = parts[0];
  switch (kernel) {
    case Kernel::decode_sm80:
    case Kernel::decode_sm90:
      if (args.x.rows > kDecodeTokens) return decode_in_slices(args, kernel);
      return decode_linear(parts, decode_plan(parts, kernel, epilogue, fusion), fusion);
    case Kernel::prefill_sm90:
    case Kernel::prefill_fp8: return prefill_linear(parts, prefill_plan(parts, kernel), workspace);
    case Kernel::prefill_sm80: return mma_linear(args, mma_plan(args), workspace);
    case Kernel::expand_cublaslt: return expand_linear(args, expand_plan(args), workspace);
    case Kernel::native_cublaslt: return native_linear(args, workspace);
    default: throw Error("expected a kernel for a GPU");
  }
}

}  // namespace nybble::cuda
