// The linear operation: validate, choose, launch.
#include "nybble/linear.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "ops/buffer.h"
#include "ops/check.h"
#include "ops/choose.h"
#include "ops/input.h"
#include "ops/native.h"
#include "ops/staged_operands.h"
#include "ops/validate.h"
#include "support/warn.h"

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
  check_activation_scale(options);
  if (options.mode == Activations::w8a8 && args.weight.shape.format != Format::nvfp4) {
    fail("activations w8a8 expect a weight in nvfp4, found {}, for which fp8 is as fast",
         name(args.weight.shape.format));
  }
  const QuantizedInput& given = args.quantized;
  if (given.mode == Activations::automatic) return;
  if (std::tie(given.mode, given.scale, given.dtype, given.rows, given.cols) !=
      std::tie(options.mode, options.scale, args.x.dtype, args.x.rows, args.x.cols)) {
    fail(
        "expected an input of {} [{}, {}] quantised as {} with scale {}, found {} [{}, {}] as {} with scale "
        "{}",
        name(args.x.dtype), args.x.rows, args.x.cols, mode, options.scale, name(given.dtype), given.rows,
        given.cols, name(given.mode), given.scale);
  }
}

void check_pointers(const LinearArgs& args) {
  check_pointer("the packed weight", args.weight.data, 16);
  if (quantizes(args) && args.quantized.mode != Activations::automatic) {
    check_pointer("the quantised input", args.quantized.data, args.device.is_cuda() ? 256 : 16);
  } else {
    check_pointer("the input", args.x.data, size_of(args.x.dtype));
  }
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
  thread_local std::map<std::tuple<int64_t, int64_t, Format, int64_t, cuda::Loop, bool, int>,
                        cuda::PrefillPlan>
      plans;
  const auto& [format, rows, cols] = problem.shape;
  const std::tuple key{
      rows, cols, format, ceil_div(problem.tokens, 32), problem.loop, problem.batch_invariant,
      index};  // Tiles are multiples of 32 wide.
  const auto found = plans.find(key);
  return found != plans.end() ? found->second : plans.emplace(key, plan_prefill(problem, gpu)).first->second;
}

/// With NYBBLE_TRACE set, says once on stderr how each kind of call runs.
void trace(const LinearArgs& args, Kernel kernel) {
  static const bool kWanted = std::getenv("NYBBLE_TRACE") != nullptr;
  if (!kWanted) return;
  const auto [format, rows, cols] = args.weight.shape;
  say_once(fmt::format("{} {} x {}, {} tokens of {}, activations {}: {}", name(format), rows, cols,
                       args.x.rows, name(args.x.dtype), name(args.activations.mode), name(kernel)));
}

/// Callers may count on decode's sizes needing no workspace, and may have planned without the input's
/// address.
bool may_fall_back_on_decode(const LinearArgs& args, Kernel planned) {
  return args.kernel == Kernel::automatic && !args.batch_invariant &&
         (planned == Kernel::prefill_sm90 || planned == Kernel::prefill_sm80) &&
         (args.x.rows <= kMostDecodeTokens || !cuda::suits_copy_engine(args.x));
}

#if NYBBLE_CUDA
LinearPlan plan_on_gpu(const LinearArgs& args) {
  const int index = args.device.cuda_index;
  const cuda::Gpu& gpu = cuda::gpu(index);
  Kernel kernel = choose_gpu_kernel(args, gpu);
  if (kernel == Kernel::native_cublaslt && !native_passes_trial(args)) {
    if (args.kernel == kernel) fail("kernel native_cublaslt failed its trial on this shape");
    kernel = choose_portable_kernel(args, gpu);
  }
  if (args.x.rows == 0) return {kernel, 0};
  const PrefillProblem problem = prefill_problem(args, kernel);
  switch (kernel) {
    case Kernel::prefill_sm90:
    case Kernel::prefill_fp8: return {kernel, cached_plan(problem, index, gpu).workspace_bytes};
    case Kernel::prefill_sm80: return {kernel, plan_mma(problem, gpu).workspace_bytes};
    case Kernel::expand_cublaslt:
      return {kernel, plan_expand(problem.shape, problem.tokens).workspace_bytes()};
    case Kernel::native_cublaslt:
      return {kernel, plan_native(problem.shape, problem.tokens).workspace_bytes()};
    default: return {kernel, 0};
  }
}

void decode_in_slices(const Product& args, bool hopper, const cuda::Gpu& gpu) {
  for (int64_t token = 0; token < args.x.rows; token += cuda::kDecodeTokens) {
    Product slice = args;
    slice.token_scales = args.scales_from(token);
    slice.x.rows = slice.y.rows = std::min<int64_t>(cuda::kDecodeTokens, args.x.rows - token);
    slice.x.data = static_cast<const uint16_t*>(args.x.data) + token * args.x.stride;
    slice.y.data = static_cast<uint16_t*>(args.y.data) + token * args.y.stride;
    const int tokens = args.batch_invariant ? cuda::kDecodeTokens : static_cast<int>(slice.x.rows);
    cuda::decode_linear(
        slice, cached_plan(DecodeProblem{args.weight.shape, tokens, hopper}, args.device.cuda_index, gpu));
  }
}

void launch_on_gpu(const Product& args, Kernel kernel, std::byte* workspace) {
  const int index = args.device.cuda_index;
  const cuda::Gpu& gpu = cuda::gpu(index);
  const PrefillProblem problem = prefill_problem(args, kernel);
  switch (kernel) {
    case Kernel::prefill_sm90:
    case Kernel::prefill_fp8: return cuda::prefill_linear(args, cached_plan(problem, index, gpu), workspace);
    case Kernel::prefill_sm80: return cuda::mma_linear(args, plan_mma(problem, gpu), workspace);
    case Kernel::expand_cublaslt:
      return cuda::expand_linear(args, plan_expand(problem.shape, problem.tokens), workspace);
    case Kernel::native_cublaslt:
      return for_each_native_gemm(args, workspace,
                                  [&](const cuda::NativeGemm& piece) { cuda::native_gemm(args, piece); });
    default: return decode_in_slices(args, kernel == Kernel::decode_sm90, gpu);
  }
}
#else
LinearPlan plan_on_gpu(const LinearArgs& args) { return require_usable(args.device), LinearPlan{}; }
void launch_on_gpu(const Product& args, Kernel /*kernel*/, std::byte* /*workspace*/) {
  require_usable(args.device);
}
#endif

}  // namespace

LinearPlan plan_linear(const LinearArgs& args) {
  check_shapes(args);
  check_activations(args);
  LinearPlan plan = args.device.is_cuda()
                        ? plan_on_gpu(args)
                        : LinearPlan{choose_cpu_kernel(args, cpu::features()), cpu::workspace_bytes(args)};
  plan.workspace_bytes += StagedOperands(args, plan.kernel).bytes();
  if (plan.workspace_bytes > 0) plan.workspace_bytes += kWorkspaceAlignment;
  return plan;
}

void linear(const LinearArgs& args, std::span<std::byte> workspace) {
  LinearPlan plan = plan_linear(args);
  if (args.x.rows == 0) return;
  check_pointers(args);
  if (workspace.size() < plan.workspace_bytes && may_fall_back_on_decode(args, plan.kernel)) {
    LinearArgs by_decode = args;
    by_decode.kernel = plan.kernel == Kernel::prefill_sm90 ? Kernel::decode_sm90 : Kernel::decode_sm80;
    plan = plan_linear(by_decode);
  }
  if (workspace.size() < plan.workspace_bytes) {
    fail("kernel {} expects a workspace of {} bytes, found {}", name(plan.kernel), plan.workspace_bytes,
         workspace.size());
  }
  trace(args, plan.kernel);
  std::byte* aligned =
      workspace.data() + -reinterpret_cast<uintptr_t>(workspace.data()) % kWorkspaceAlignment;
  const StagedOperands staged(args, plan.kernel);
  const Product product = staged.prepare(args, aligned);
  if (args.device.is_cuda()) {
    launch_on_gpu(product, plan.kernel, aligned + staged.bytes());
  } else {
    cpu::linear(product, plan.kernel, reinterpret_cast<float*>(aligned + staged.bytes()));
  }
  check_if_asked(args);
}

}  // namespace nybble
