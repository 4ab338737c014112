// The experts operation: validate, choose, launch.
#include "nybble/experts.h"

#include <cmath>
#include <optional>

#include "formats/slices.h"
#include "backend/arena.h"
#include "ops/buffer.h"
#include "cuda/plan/kernels.h"
#include "ops/input.h"
#include "ops/passes.h"
#include "ops/products.h"
#include "ops/staged_operands.h"
#include "ops/validate.h"
#include "backend/grouped.h"

namespace nybble {
namespace {

// Kernels count the strips of all groups in 32 bits, and address a row of their input in 36.
constexpr int64_t kMostExpertWidth = 1 << 20, kMostPairElements = int64_t{1} << 34, kMostPairs = 1 << 26;

void check_stack(const char* what, const ExpertStack& stack, const ExpertsArgs& args, int64_t rows,
                 int64_t cols) {
  const WeightShape& shape = stack.weight.shape;
  naming(what, [&] {
    check_shape(shape);
    if (shape.rows != rows || shape.cols != cols || greater(rows, cols) > kMostExpertWidth) {
      fail("expected experts of {} x {}, and at most {} either way; found {} x {}", rows, cols,
           kMostExpertWidth, shape.rows, shape.cols);
    }
    if (args.activations.mode == Activations::w8a8 && shape.format != Format::nvfp4) {
      fail("activations w8a8 expect a weight in nvfp4, found {}", name(shape.format));
    }
    check_pointer("the packed weights", stack.weight.data, 16);
    if (is_given(stack.bias)) check_matrix("the bias", stack.bias, args.experts, rows, stack.bias.dtype);
  });
}

void check_routing(const ExpertsArgs& args) {
  const auto& [ids, id_bytes, weights, first_expert] = args.routing;
  if (weights.cols < 1 || weights.cols > cuda::kMostDecodePairs) {
    fail("expected 1 to {} choices for each token, found {}", cuda::kMostDecodePairs, weights.cols);
  }
  check_matrix("the routing weights", weights, args.x.rows, weights.cols, weights.dtype);
  if (id_bytes != 4 && id_bytes != 8) fail("expected ids of 4 or 8 bytes, found {}", id_bytes);
  if (first_expert < 0 || first_expert > kMaxDimension) {
    fail("expected a first expert of 0 to {}, found {}", kMaxDimension, first_expert);
  }
  if (args.x.rows > 0) check_pointer("the ids", ids, id_bytes);
  const int64_t width = std::max({args.x.stride, args.down.weight.shape.cols, int64_t{kInputPiece}});
  if (const int64_t most = std::min(kMostPairs, kMostPairElements / width) / weights.cols;
      args.x.rows > most) {
    fail("expected at most {} tokens in a call on these experts, found {}", most, args.x.rows);
  }
}

void check(const ExpertsArgs& args) {
  const Matrix& x = args.x;
  require_usable(args.device);
  if (args.experts < 1 || args.experts > kMostExperts)
    fail("expected 1 to {} experts, found {}", kMostExperts, args.experts);
  const auto [format, inner, hidden] = args.gate.weight.shape;
  check_stack("gate", args.gate, args, inner, hidden);
  check_stack("up", args.up, args, inner, hidden);
  check_stack("down", args.down, args, hidden, inner);
  if (args.up.weight.shape.format != format) {
    fail("expected gate and up in one format, found {} and {}", name(format),
         name(args.up.weight.shape.format));
  }
  check_input(x, args.device);
  check_matrix("the input", x, x.rows, hidden, x.dtype);
  check_matrix("the output", args.y, x.rows, hidden, x.dtype);
  check_routing(args);
  const auto [function, alpha, limit, shift] = args.gating;
  if (function > GateFunction::gelu_tanh || !std::isfinite(alpha) || !(limit > 0) || !std::isfinite(shift)) {
    fail(
        "expected a known gating with a finite alpha, a positive limit and a finite shift; found {}, {}, {} "
        "and {}",
        static_cast<int>(function), alpha, limit, shift);
  }
  check_activation_options(args.activations, args.device);
  if (args.input_scales != nullptr) {
    if (!has_tensor_scale(args.activations.mode))
      fail("expected input scales for nvfp4 or fp8_tensor only, found them for {}",
           name(args.activations.mode));
    check_pointer("the input scales", args.input_scales, sizeof(float));
  }
  if (args.batch_invariant) {
    ActivationOptions options = args.activations;
    if (args.input_scales != nullptr) options.scale = 1;
    check_batch_invariant(options);
  }
}

#if NYBBLE_CUDA

/// The launches of one call on a GPU.
class GpuExperts {
 public:
  GpuExperts(const ExpertsArgs& args, const PairIds& ids, Arena& arena)
      : args_(args), ids_(ids), arena_(arena), gpu_(cuda::gpu(args.device.cuda_index)) {}

  void run() {
    const MutableMatrix inner = arena_.matrix(args_.x.dtype, ids_.pairs, args_.gate.weight.shape.rows);
    const GroupedProduct first{
        {args_.gate, args_.up}, true, args_.gating, ids_, top_k(), args_.x, nullptr, inner};
    GroupedProduct second{{args_.down}, false, {}, ids_, 1, inner, nullptr, args_.y};
    if (cuda::suits_copy_engine(args_.x) && takes_token_kernel(problem_of(first), gpu_) &&
        takes_token_kernel(problem_of(second), gpu_))
      return project_token(first), project_token(second);
    second.y = arena_.matrix(args_.x.dtype, ids_.pairs, args_.x.cols);
    project(first), project(second);
    if (arena_.is_live() && ids_.pairs > 0)
      cuda::mix_experts({ids_, args_.routing.weights, second.y, args_.y}, has_decoded_, args_.device);
  }

 private:
  int top_k() const { return static_cast<int>(args_.routing.weights.cols); }

  ExpertsProblem problem_of(const GroupedProduct& product) const {
    ExpertsProblem problem{{.weight = product.parts[0].weight,
                            .x = args_.x,
                            .device = args_.device,
                            .kernel = args_.kernel,
                            .activations = args_.activations,
                            .batch_invariant = args_.batch_invariant},
                           args_.experts,
                           top_k(),
                           product.gated};
    int& spread = problem.call.weight.scale_spread;
    spread = std::max(spread, product.parts[1].weight.scale_spread);
    return problem;
  }

  void project_token(const GroupedProduct& product) const {
    if (!arena_.is_live()) return;
    trace_experts(problem_of(product), Kernel::decode_sm90);
    cuda::token_experts(product, args_.routing.weights, plan_token_experts(problem_of(product), gpu_),
                        args_.device);
  }

  void project(GroupedProduct product) {
    const ExpertsProblem problem = problem_of(product);
    const Kernel kernel = choose_experts_kernel(problem, gpu_);
    if (ids_.pairs == 0) return;
    if (quantizes(problem.call)) {
      quantize(product, form_for(kernel));
    } else if (!cuda::suits_copy_engine(product.x) || (product.gated && product.x.cols % 8 != 0)) {
      // A row's last copy of 16 bytes reads only what is there, but compute-sanitizer wants room for all.
      const MutableMatrix copy = arena_.matrix(product.x.dtype, product.x.rows, product.x.cols);
      if (arena_.is_live()) cuda::copy_rows(copy, product.x, args_.device);
      product.x = copy;
    }
    if (arena_.is_live()) trace_experts(problem, kernel);
    if (kernel == Kernel::decode_sm90 || kernel == Kernel::decode_sm80)
      return decode(product, problem, kernel);
    const cuda::GroupTables& tables = sorted(plan_group_pairs(problem, kernel));
    if (kernel == Kernel::prefill_sm80) return multiply_parts(product, tables);
    if (arena_.is_live())
      cuda::prefill_experts(product, tables, prefill_problem(problem.call, kernel).loop, args_.device);
  }

  /// A tensor scale is an expert's, so then each pair needs its own copy of the token.
  void quantize(GroupedProduct& product, InputForm form) {
    const auto [mode, scale, exact_tokens] = args_.activations;
    const bool by_expert = has_tensor_scale(mode) && (scale == 0 || args_.input_scales != nullptr);
    const InputLayout layout{form, mode, product.x.dtype, by_expert ? ids_.pairs : product.x.rows,
                             product.x.cols};
    const InputQuantizer quantizer{product.x, layout, by_expert ? 0 : scale, arena_.take(layout.bytes())};
    ExpertScales scales{ids_};
    if (by_expert) {
      scales.repeats = std::exchange(product.repeats, 1);
      if (args_.input_scales != nullptr)
        scales.stored = args_.input_scales + (product.gated ? 0 : args_.experts);
      scales.maxima = reinterpret_cast<uint64_t*>(arena_.take(args_.experts * sizeof(uint64_t)));
      if (arena_.is_live()) fill_bytes(scales.maxima, 0, args_.experts * sizeof(uint64_t), args_.device);
    }
    if (arena_.is_live()) cuda::quantize_input(quantizer, args_.device, &scales);
    product.x = {quantizer.out, layout.dtype, layout.tokens, layout.cols, padded_channels(layout.cols)};
    product.token_scales = reinterpret_cast<const float*>(quantizer.out + layout.token_scales());
  }

  void decode(const GroupedProduct& product, ExpertsProblem problem, Kernel kernel) {
    const int64_t most_tokens = cuda::kMostDecodePairs / top_k();
    for (int64_t token = 0; token < args_.x.rows && arena_.is_live(); token += most_tokens) {
      problem.call.x.rows = std::min(most_tokens, args_.x.rows - token);
      const int64_t pair = token * top_k();
      GroupedProduct slice = product;
      slice.ids.data = static_cast<const std::byte*>(ids_.data) + pair * args_.routing.id_bytes;
      slice.ids.pairs = static_cast<int>(problem.call.x.rows * top_k());
      slice.x.data = element_address(product.x, pair / product.repeats, 0);
      slice.y.data = element_address(product.y, pair, 0);
      if (slice.token_scales != nullptr) slice.token_scales += pair / product.repeats;
      const bool hopper = kernel == Kernel::decode_sm90;
      cuda::decode_experts(slice, plan_decode_experts(problem, hopper, gpu_),
                           std::exchange(has_decoded_, hopper), args_.device);
    }
  }

  /// Both projections use the same tables.
  const cuda::GroupTables& sorted(int group_pairs) {
    if (tables_) return *tables_;
    const int groups = cuda::most_groups(ids_.experts, ids_.pairs, group_pairs);
    tables_ = {group_pairs, groups, reinterpret_cast<int*>(arena_.take(sizeof(int))),
               reinterpret_cast<cuda::Group*>(arena_.take(groups * sizeof(cuda::Group))),
               reinterpret_cast<int*>(arena_.take(sizeof(int) * groups * group_pairs))};
    if (arena_.is_live()) cuda::sort_pairs(ids_, *tables_, args_.device);
    return *tables_;
  }

  void multiply_parts(const GroupedProduct& product, const cuda::GroupTables& tables) {
    GroupedProduct up = product;
    if (product.gated)
      up.parts[0] = product.parts[1], up.y = arena_.matrix(product.y.dtype, product.y.rows, product.y.cols);
    if (!arena_.is_live()) return;
    cuda::mma_experts(product, tables, args_.device);
    if (!product.gated) return;
    cuda::mma_experts(up, tables, args_.device);
    run_pass(GatingPass{args_.gating, product.y, up.y}, up.y.rows, up.y.cols, args_.device);
  }

  const ExpertsArgs& args_;
  PairIds ids_;
  Arena& arena_;
  const cuda::Gpu& gpu_;
  std::optional<cuda::GroupTables> tables_;
  bool has_decoded_ = false;
};
#endif

void run(const ExpertsArgs& args, Arena arena) {
  check(args);
  const Routing& routing = args.routing;
  const PairIds ids{routing.ids, routing.first_expert, static_cast<int>(args.experts),
                    static_cast<int>(args.x.rows * routing.weights.cols), routing.id_bytes == 8};
  if (!args.device.is_cuda()) {
    const MutableMatrix outputs = arena.matrix(args.x.dtype, ids.pairs, args.x.cols);
    choose_cpu_kernel({.kernel = args.kernel}, cpu::features());
    if (arena.is_live()) cpu::experts(args, {ids, routing.weights, outputs, args.y}, outputs);
    return;
  }
#if NYBBLE_CUDA
  GpuExperts(args, ids, arena).run();
#endif
}

}  // namespace

size_t workspace_bytes(const ExpertsArgs& args) {
  return Arena::measure([&](Arena arena) { run(args, arena); });
}

void run_experts(const ExpertsArgs& args, std::span<std::byte> workspace) {
  Arena::run(workspace, [&](Arena arena) { run(args, arena); });
}

}  // namespace nybble
