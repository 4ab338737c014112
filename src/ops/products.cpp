#include "ops/products.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "formats/slices.h"
#include "ops/buffer.h"
#include "cuda/plan/kernels.h"
#include "ops/native.h"
#include "support/fail.h"
#include "support/warn.h"

namespace nybble {
namespace {

using Parts = std::span<const Product>;

bool is_decode(Kernel kernel) { return kernel == Kernel::decode_sm80 || kernel == Kernel::decode_sm90; }

/// With NYBBLE_TRACE set, each kind of call says once on stderr how it runs.
bool is_traced() {
  static const bool kWanted = std::getenv("NYBBLE_TRACE") != nullptr;
  return kWanted;
}

void trace(const LinearArgs& args, std::string_view rows, Kernel kernel) {
  say_once(formatted("{} {} x {}, {} tokens of {}, activations {}: {}", name(args.weight.shape.format), rows,
                     args.weight.shape.cols, args.x.rows, name(args.x.dtype), name(args.activations.mode),
                     name(kernel)));
}

void trace(Parts parts, Kernel kernel) {
  if (!is_traced()) return;
  std::vector<int64_t> rows;
  for (const Product& part : parts) rows.push_back(part.weight.shape.rows);
  trace(parts[0], formatted("{}", fmt::join(rows, " + ")), kernel);
}

#if NYBBLE_CUDA
MoreRows more_rows(Parts parts) {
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

const cuda::DecodePlan& decode_plan(Parts parts, Kernel kernel, cuda::Epilogue epilogue) {
  const Product& args = parts[0];
  const int index = args.device.cuda_index;
  const DecodeProblem problem{args.weight.shape,
                              args.batch_invariant ? cuda::kDecodeTokens : static_cast<int>(args.x.rows),
                              kernel == Kernel::decode_sm90,
                              epilogue == cuda::Epilogue::swiglu ? MoreRows{} : more_rows(parts), epilogue};
  const auto& [format, rows, cols] = problem.shape;
  return cached(
      std::tuple{rows, cols, format, problem.tokens, problem.hopper, problem.more_rows, epilogue, index},
      [&] { return plan_decode(problem, cuda::gpu(index)); });
}

const cuda::PrefillPlan& prefill_plan(Parts parts, Kernel kernel) {
  const int index = parts[0].device.cuda_index;
  PrefillProblem problem = prefill_problem(parts[0], kernel);
  problem.more_rows = more_rows(parts);
  const auto& [format, rows, cols] = problem.shape;
  const int64_t widths = ceil_div(problem.tokens, 32);  // Tiles are multiples of 32 wide.
  return cached(
      std::tuple{rows, cols, format, widths, problem.loop, problem.batch_invariant, problem.more_rows, index},
      [&] { return plan_prefill(problem, cuda::gpu(index)); });
}

Kernel choose_on_gpu(const LinearArgs& args) {
  const cuda::Gpu& gpu = cuda::gpu(args.device.cuda_index);
  const Kernel kernel = choose_gpu_kernel(args, gpu);
  if (kernel != Kernel::native_cublaslt || native_passes_trial(args)) return kernel;
  if (args.kernel == kernel) fail("kernel native_cublaslt failed its trial on this shape");
  return choose_portable_kernel(args, gpu);
}

size_t bytes_on_gpu(Parts parts, Kernel kernel) {
  if (parts[0].x.rows == 0) return 0;
  const PrefillProblem problem = prefill_problem(parts[0], kernel);
  switch (kernel) {
    case Kernel::prefill_sm90:
    case Kernel::prefill_fp8: return prefill_plan(parts, kernel).workspace_bytes;
    case Kernel::prefill_sm80:
      return plan_mma(problem, cuda::gpu(parts[0].device.cuda_index)).workspace_bytes;
    case Kernel::expand_cublaslt: return plan_expand(problem.shape, problem.tokens).workspace_bytes();
    case Kernel::native_cublaslt: return plan_native(problem.shape, problem.tokens).workspace_bytes();
    default: return 0;
  }
}

void decode_in_slices(const Product& args, Kernel kernel) {
  for (int64_t token = 0; token < args.x.rows; token += cuda::kDecodeTokens) {
    Product slice = args;
    slice.token_scales = args.scales_from(token);
    const int64_t count = std::min<int64_t>(cuda::kDecodeTokens, args.x.rows - token);
    slice.x = row_slice(args.x, token, count), slice.y = row_slice(args.y, token, count);
    cuda::decode_linear({&slice, 1}, decode_plan({&slice, 1}, kernel, cuda::Epilogue::none));
  }
}

void launch_on_gpu(Parts parts, Kernel kernel, std::byte* workspace, cuda::Epilogue epilogue,
                   const cuda::DecodeFusion& fusion) {
  const Product& args = parts[0];
  if (has_epilogue(args, kernel))
    return cuda::decode_linear(parts, decode_plan(parts, kernel, epilogue), fusion);
  const PrefillProblem problem = prefill_problem(args, kernel);
  switch (kernel) {
    case Kernel::prefill_sm90:
    case Kernel::prefill_fp8: return cuda::prefill_linear(parts, prefill_plan(parts, kernel), workspace);
    case Kernel::prefill_sm80:
      return cuda::mma_linear(args, plan_mma(problem, cuda::gpu(args.device.cuda_index)), workspace);
    case Kernel::expand_cublaslt:
      return cuda::expand_linear(args, plan_expand(problem.shape, problem.tokens), workspace);
    case Kernel::native_cublaslt:
      return for_each_native_gemm(args, workspace,
                                  [&](const cuda::NativeGemm& piece) { cuda::native_gemm(args, piece); });
    default: return decode_in_slices(args, kernel);
  }
}
#else
Kernel choose_on_gpu(const LinearArgs& args) { return require_usable(args.device), Kernel{}; }
size_t bytes_on_gpu(Parts /*parts*/, Kernel /*kernel*/) { return 0; }
void launch_on_gpu(Parts parts, auto... /*rest*/) { require_usable(parts[0].device); }
#endif

}  // namespace

Kernel choose_kernel(const LinearArgs& args) {
  return args.device.is_cuda() ? choose_on_gpu(args) : choose_cpu_kernel(args, cpu::features());
}

void trace_experts(const ExpertsProblem& problem, Kernel kernel) {
  if (!is_traced()) return;
  trace(problem.call, formatted("{} experts of {}", problem.experts, problem.call.weight.shape.rows), kernel);
}

bool has_epilogue(const LinearArgs& args, Kernel kernel) {
  return is_decode(kernel) && args.x.rows <= cuda::kDecodeTokens;
}

bool can_join(const LinearArgs& a, const LinearArgs& b, Kernel kernel) {
  const auto traits = [&](const LinearArgs& args) {
    return std::pair(with_format(staged_shape(args, kernel).format, [](auto format) { return format(); }),
                     quantizes(args) ? args.activations.mode : Activations::automatic);
  };
  return (has_epilogue(a, kernel) || kernel == Kernel::prefill_sm90 || kernel == Kernel::prefill_fp8) &&
         traits(a) == traits(b);
}

size_t product_bytes(Parts parts, Kernel kernel) {
  return parts[0].device.is_cuda() ? bytes_on_gpu(parts, kernel) : cpu::workspace_bytes(parts[0]);
}

void multiply(Parts parts, Kernel kernel, std::byte* workspace, cuda::Epilogue epilogue,
              const cuda::DecodeFusion& fusion) {
  trace(parts, kernel);
  if (parts[0].device.is_cuda()) return launch_on_gpu(parts, kernel, workspace, epilogue, fusion);
  cpu::linear(parts[0], kernel, reinterpret_cast<float*>(workspace));
}

}  // namespace nybble
