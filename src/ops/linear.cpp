// The linear operation: validate, choose, launch.
#include "nybble/linear.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "ops/buffer.h"
#include "ops/choose.h"
#include "ops/staged_input.h"
#include "ops/validate.h"
#include "quant/activations.h"

namespace nybble {
namespace {

bool has_bias(const LinearArgs& args) { return args.bias.data != nullptr || args.bias.rows != 0; }

void check_shapes(const LinearArgs& args) {
  const WeightShape& shape = args.weight.shape;
  check_shape(shape);
  check_layout("the input", args.x, args.x.rows, shape.cols);
  check_layout("the output", args.y, args.x.rows, shape.rows);
  if (has_bias(args)) check_layout("the bias", args.bias, 1, shape.rows);
  if (args.y.dtype != args.x.dtype) {
    fail("expected the output in the input's type, {}; found {}", name(args.x.dtype), name(args.y.dtype));
  }
}

void check_activations(const LinearArgs& args) {
  const ActivationOptions& options = args.activations;
  const std::string_view mode = name(options.mode);
  const bool measures_batch = has_tensor_scale(options.mode) && options.scale == 0;
  if (args.batch_invariant &&
      (measures_batch || (options.mode != Activations::automatic && options.exact_tokens > 0))) {
    fail("expected activations that can be batch-invariant, found {} with {}", mode,
         measures_batch ? "a scale over the whole input" : "a small-M threshold");
  }
  if (options.scale != 0 &&
      (options.scale < 0 || !std::isnormal(options.scale) || !has_tensor_scale(options.mode))) {
    fail(
        "expected an activation scale that is positive and normal, for nvfp4 or fp8_tensor only; found {} "
        "for {}",
        options.scale, mode);
  }
}

void check_pointers(const LinearArgs& args) {
  check_pointer("the packed weight", args.weight.data, 16);
  check_pointer("the input", args.x.data, size_of(args.x.dtype));
  check_pointer("the output", args.y.data, size_of(args.y.dtype));
  if (has_bias(args)) check_pointer("the bias", args.bias.data, size_of(args.bias.dtype));
  if (args.x.data == args.y.data) fail("expected the input and the output in different memory");
}

/// Planning takes as long as a launch, and a model has only a few shapes.
[[maybe_unused]] const cuda::DecodePlan& cached_plan(const DecodeProblem& problem, int index,
                                                     const cuda::Gpu& gpu) {
  thread_local std::map<std::tuple<int64_t, int64_t, Format, int, bool, int>, cuda::DecodePlan> plans;
  const auto& [format, rows, cols] = problem.shape;
  const std::tuple key{rows, cols, format, problem.tokens, problem.hopper, index};
  const auto found = plans.find(key);
  return found != plans.end() ? found->second : plans.emplace(key, plan_decode(problem, gpu)).first->second;
}

[[maybe_unused]] const cuda::PrefillPlan& cached_plan(const PrefillProblem& problem, int index,
                                                      const cuda::Gpu& gpu) {
  thread_local std::map<std::tuple<int64_t, int64_t, Format, int64_t, bool, int>, cuda::PrefillPlan> plans;
  const auto& [format, rows, cols] = problem.shape;
  const std::tuple key{rows, cols, format, ceil_div(problem.tokens, 32), problem.batch_invariant,
                       index};  // Tiles are multiples of 32 wide.
  const auto found = plans.find(key);
  return found != plans.end() ? found->second : plans.emplace(key, plan_prefill(problem, gpu)).first->second;
}

/// With NYBBLE_TRACE set, says once on stderr how each kind of call runs.
void trace(const LinearArgs& args, Kernel kernel) {
  static const bool kWanted = std::getenv("NYBBLE_TRACE") != nullptr;
  if (!kWanted) return;
  const auto [format, rows, cols] = args.weight.shape;
  const std::string line =
      fmt::format("nybble: {} {} x {}, {} tokens of {}, activations {}: {}\n", name(format), rows, cols,
                  args.x.rows, name(args.x.dtype), name(args.activations.mode), name(kernel));
  thread_local std::set<std::string> said;
  if (said.insert(line).second) std::fputs(line.c_str(), stderr);
}

/// Callers may count on decode's sizes needing no workspace, and may have planned without the input's
/// address.
bool may_fall_back_on_decode(const LinearArgs& args, Kernel planned) {
  return args.kernel == Kernel::automatic && !args.batch_invariant && planned == Kernel::prefill_sm90 &&
         (args.x.rows <= kMostDecodeTokens || !cuda::suits_copy_engine(args.x));
}

void launch_on_gpu(const Product& args, Kernel kernel, std::byte* workspace) {
  if constexpr (cuda::kBuilt) {
    const int index = args.device.cuda_index;
    const cuda::Gpu& gpu = cuda::gpu(index);
    if (kernel == Kernel::prefill_sm90) {
      return cuda::prefill_linear(
          args, cached_plan(PrefillProblem{args.weight.shape, args.x.rows, args.batch_invariant}, index, gpu),
          workspace);
    }
    if (kernel == Kernel::expand_cublaslt) {
      return cuda::expand_linear(args, plan_expand(args.weight.shape, args.x.rows), workspace);
    }
    for (int64_t token = 0; token < args.x.rows; token += cuda::kDecodeTokens) {
      Product slice = args;
      slice.token_scales = args.scales_from(token);
      slice.x.rows = slice.y.rows = std::min<int64_t>(cuda::kDecodeTokens, args.x.rows - token);
      slice.x.data = static_cast<const uint16_t*>(args.x.data) + token * args.x.stride;
      slice.y.data = static_cast<uint16_t*>(args.y.data) + token * args.y.stride;
      const DecodeProblem problem{args.weight.shape,
                                  args.batch_invariant ? cuda::kDecodeTokens : static_cast<int>(slice.x.rows),
                                  kernel == Kernel::decode_sm90};
      cuda::decode_linear(slice, cached_plan(problem, index, gpu));
    }
  }
}

}  // namespace

LinearPlan plan_linear(const LinearArgs& args) {
  check_shapes(args);
  check_activations(args);
  LinearPlan plan{};
  if (!args.device.is_cuda()) {
    plan = {choose_cpu_kernel(args, cpu::features()), cpu::workspace_bytes(args)};
  } else if constexpr (cuda::kBuilt) {
    const cuda::Gpu& gpu = cuda::gpu(args.device.cuda_index);
    plan.kernel = choose_gpu_kernel(args, gpu);
    if (plan.kernel == Kernel::prefill_sm90 && args.x.rows > 0) {
      plan.workspace_bytes = cached_plan(PrefillProblem{args.weight.shape, args.x.rows, args.batch_invariant},
                                         args.device.cuda_index, gpu)
                                 .workspace_bytes;
    }
    if (plan.kernel == Kernel::expand_cublaslt && args.x.rows > 0) {
      plan.workspace_bytes = plan_expand(args.weight.shape, args.x.rows).workspace_bytes();
    }
  } else {
    require_usable(args.device);
  }
  plan.workspace_bytes += StagedInput(args, plan.kernel).bytes();
  if (plan.workspace_bytes > 0) plan.workspace_bytes += kWorkspaceAlignment;
  return plan;
}

void linear(const LinearArgs& args, std::span<std::byte> workspace) {
  LinearPlan plan = plan_linear(args);
  if (args.x.rows == 0) return;
  check_pointers(args);
  if (workspace.size() < plan.workspace_bytes && may_fall_back_on_decode(args, plan.kernel)) {
    LinearArgs by_decode = args;
    by_decode.kernel = Kernel::decode_sm90;
    plan = plan_linear(by_decode);
  }
  if (workspace.size() < plan.workspace_bytes) {
    fail("kernel {} expects a workspace of {} bytes, found {}", name(plan.kernel), plan.workspace_bytes,
         workspace.size());
  }
  trace(args, plan.kernel);
  std::byte* aligned =
      workspace.data() + -reinterpret_cast<uintptr_t>(workspace.data()) % kWorkspaceAlignment;
  const StagedInput input(args, plan.kernel);
  const Product product = input.prepare(args, aligned);
  if (args.device.is_cuda()) {
    launch_on_gpu(product, plan.kernel, aligned + input.bytes());
  } else {
    cpu::linear(product, plan.kernel, reinterpret_cast<float*>(aligned + input.bytes()));
  }
}

}  // namespace nybble
