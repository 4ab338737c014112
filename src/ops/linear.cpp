// The linear operation: validate, choose, launch.
#include "nybble/linear.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "ops/buffer.h"
#include "ops/choose.h"
#include "ops/validate.h"

namespace nybble {
namespace {

constexpr size_t kWorkspaceAlignment = 256;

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

void launch_on_gpu(const LinearArgs& args, Kernel kernel, std::byte* workspace) {
  if constexpr (cuda::kBuilt) {
    if (kernel == Kernel::expand_cublaslt) {
      return cuda::expand_linear(args, plan_expand(args.weight.shape, args.x.rows), workspace);
    }
    for (int64_t token = 0; token < args.x.rows; token += cuda::kDecodeTokens) {
      LinearArgs slice = args;
      slice.x.rows = slice.y.rows = std::min<int64_t>(cuda::kDecodeTokens, args.x.rows - token);
      slice.x.data = static_cast<const uint16_t*>(args.x.data) + token * args.x.stride;
      slice.y.data = static_cast<uint16_t*>(args.y.data) + token * args.y.stride;
      const DecodeProblem problem{args.weight.shape, static_cast<int>(slice.x.rows),
                                  kernel == Kernel::decode_sm90};
      cuda::decode_linear(slice,
                          cached_plan(problem, args.device.cuda_index, cuda::gpu(args.device.cuda_index)));
    }
  }
}

}  // namespace

LinearPlan plan_linear(const LinearArgs& args) {
  check_shapes(args);
  LinearPlan plan{};
  if (!args.device.is_cuda()) {
    plan = {choose_cpu_kernel(args, cpu::features()), cpu::workspace_bytes(args)};
  } else if constexpr (cuda::kBuilt) {
    plan.kernel = choose_gpu_kernel(args, cuda::gpu(args.device.cuda_index));
    if (plan.kernel == Kernel::expand_cublaslt && args.x.rows > 0) {
      plan.workspace_bytes = plan_expand(args.weight.shape, args.x.rows).workspace_bytes();
    }
  } else {
    require_usable(args.device);
  }
  if (plan.workspace_bytes > 0) plan.workspace_bytes += kWorkspaceAlignment;
  return plan;
}

void linear(const LinearArgs& args, std::span<std::byte> workspace) {
  const LinearPlan plan = plan_linear(args);
  if (args.x.rows == 0) return;
  check_pointers(args);
  if (workspace.size() < plan.workspace_bytes) {
    fail("kernel {} expects a workspace of {} bytes, found {}", name(plan.kernel), plan.workspace_bytes,
         workspace.size());
  }
  std::byte* aligned =
      workspace.data() + -reinterpret_cast<uintptr_t>(workspace.data()) % kWorkspaceAlignment;
  if (args.device.is_cuda()) {
    launch_on_gpu(args, plan.kernel, aligned);
  } else {
    cpu::linear(args, plan.kernel, reinterpret_cast<float*>(aligned));
  }
}

}  // namespace nybble
