// The linear operation: validate, choose, launch.
#include "nybble/linear.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "ops/buffer.h"
#include "ops/choose.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "quant/activations.h"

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

void check_activations(const ActivationOptions& options) {
  const std::string_view mode = name(options.mode);
  if (options.scale != 0 &&
      !(options.scale > 0 && std::isnormal(options.scale) && has_tensor_scale(options.mode))) {
    fail(
        "expected an activation scale that is positive and normal, for nvfp4 or fp8_tensor only; found {} "
        "for {}",
        options.scale, mode);
  }
}

/// The start of the workspace, when the input is quantised: rounded input | token scales | maxima.
class RoundedInput {
 public:
  explicit RoundedInput(const LinearArgs& args) {
    const ActivationOptions& options = args.activations;
    if (options.mode == Activations::automatic || args.x.rows <= options.exact_tokens) return;
    stride_ = round_up(args.x.cols, 8);
    scales_ = round_up(args.x.rows * stride_ * size_of(args.x.dtype), kWorkspaceAlignment);
    maxima_ = scales_ + round_up(args.x.rows * sizeof(float), kWorkspaceAlignment);
    bytes_ = maxima_ + round_up(args.x.rows * sizeof(uint64_t), kWorkspaceAlignment);
  }

  size_t bytes() const { return bytes_; }

  Product prepare(const LinearArgs& args, std::byte* workspace) const {
    Product product{args};
    if (bytes_ == 0) return product;
    const auto [mode, scale, exact_tokens] = args.activations;
    const Matrix& x = args.x;
    const int64_t pieces = ceil_div(x.cols, kActivationPiece);
    auto* maxima = reinterpret_cast<uint64_t*>(workspace + maxima_);
    if (mode == Activations::fp8 || (has_tensor_scale(mode) && scale == 0)) {
      fill_bytes(maxima, 0, bytes_ - maxima_, args.device);
      run_pass(MeasureActivationsPass{x, mode == Activations::fp8, maxima}, x.rows, pieces, args.device);
    }
    const MutableMatrix rounded{workspace, x.dtype, x.rows, x.cols, stride_};
    auto* scales = reinterpret_cast<float*>(workspace + scales_);
    run_pass(RoundActivationsPass{x, rounded, mode, scale, maxima, scales}, x.rows, pieces, args.device);
    product.x = rounded, product.token_scales = scales;
    return product;
  }

 private:
  int64_t stride_ = 0;
  size_t scales_ = 0, maxima_ = 0, bytes_ = 0;
};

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

void launch_on_gpu(const Product& args, Kernel kernel, std::byte* workspace) {
  if constexpr (cuda::kBuilt) {
    if (kernel == Kernel::expand_cublaslt) {
      return cuda::expand_linear(args, plan_expand(args.weight.shape, args.x.rows), workspace);
    }
    for (int64_t token = 0; token < args.x.rows; token += cuda::kDecodeTokens) {
      Product slice = args;
      slice.token_scales = args.scales_from(token);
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
  check_activations(args.activations);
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
  plan.workspace_bytes += RoundedInput(args).bytes();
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
  const RoundedInput input(args);
  const Product product = input.prepare(args, aligned);
  if (args.device.is_cuda()) {
    launch_on_gpu(product, plan.kernel, aligned + input.bytes());
  } else {
    cpu::linear(product, plan.kernel, reinterpret_cast<float*>(aligned + input.bytes()));
  }
}

}  // namespace nybble
