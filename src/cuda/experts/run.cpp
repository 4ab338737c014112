#include <optional>

#include "backend/arena.h"
#include "backend/passes.h"
#include "backend/trace.h"
#include "cuda/experts/launch.h"
#include "cuda/linear/launch.h"
#include "cuda/plan/kernels.h"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"
#include "formats/slices.h"

namespace nybble::cuda {
namespace {

static_assert(kMaxTopK <= kMaxDecodePairs, "a decode launch takes at least one whole token");

void trace_experts(const ExpertsProblem& problem, Kernel kernel) {
  if (!is_traced()) return;
  trace(problem.call, formatted("{} experts of {}", problem.experts, problem.call.weight.shape.rows), kernel);
}

/// Gate and up, and then down.
std::array<GroupedProduct, 2> products_of(const ExpertsArgs& args, const PairIds& ids,
                                          const MutableMatrix& inner) {
  const bool gated = args.has_gate();
  return {GroupedProduct{.parts = {gated ? args.gate : args.up, gated ? args.up : ExpertStack{}},
                         .gated = gated,
                         .gating = args.gating,
                         .ids = ids,
                         .repeats = static_cast<int>(args.routing.weights.cols),
                         .x = args.x,
                         .y = inner,
                         .squares = args.gating.function == GateFunction::relu2},
          GroupedProduct{
              .parts = {args.down}, .ids = ids, .repeats = 1, .x = inner, .y = args.y, .is_down = true}};
}

ExpertsProblem problem_of(const ExpertsArgs& args, const GroupedProduct& product) {
  ExpertsProblem problem{{.weight = product.parts[0].weight,
                          .x = args.x,
                          .device = args.device,
                          .kernel = args.kernel,
                          .activations = args.activations,
                          .batch_invariant = args.batch_invariant},
                         args.experts,
                         static_cast<int>(args.routing.weights.cols),
                         product.gated,
                         product.is_down};
  int& spread = problem.call.weight.scale_spread;
  spread = std::max(spread, product.parts[1].weight.scale_spread);
  return problem;
}

/// Null unless each expert has its own.
const float* stored_scales(const ExpertsArgs& args, const GroupedProduct& product) {
  if (args.input_scales == nullptr || !has_tensor_scale(args.activations.mode)) return nullptr;
  return args.input_scales + (product.is_down ? args.experts : 0);
}

/// The launches of a call that sorts its pairs.
class GpuExperts {
 public:
  GpuExperts(const ExpertsArgs& args, const PairIds& ids, Arena& arena)
      : args_(args), ids_(ids), arena_(arena), gpu_(gpu(args.device.cuda_index)) {}

  void run() {
    const MutableMatrix inner = arena_.matrix(args_.x.dtype, ids_.pairs, args_.up.weight.shape.rows);
    auto [first, second] = products_of(args_, ids_, inner);
    second.y = arena_.matrix(args_.x.dtype, ids_.pairs, args_.x.cols);
    project(first);
    if (!first.gated && !first.squares) apply_gating(inner, {});
    project(second);
    if (arena_.is_live() && ids_.pairs > 0)
      mix_experts({ids_, args_.routing.weights, second.y, args_.y},
                  has_decoded_ && args_.x.rows <= kDecodeTokens, args_.device);
  }

 private:
  int top_k() const { return static_cast<int>(args_.routing.weights.cols); }

  void project(GroupedProduct product) {
    const ExpertsProblem problem = problem_of(args_, product);
    const Kernel kernel = choose_experts_kernel(problem, gpu_);
    if (ids_.pairs == 0) return;
    const bool decodes = kernel == Kernel::decode_sm90 || kernel == Kernel::decode_sm80;
    if (quantizes(problem.call)) {
      quantize(product, row_of(kernel).form,
               decodes && ids_.pairs <= kMaxDecodePairs && has_whole_chunks(product.x));
    } else if (!has_aligned_rows(product.x) || (!product.is_down && product.x.cols % 8 != 0)) {
      // A row's last copy of 16 bytes reads only what is there, but compute-sanitizer wants room for all.
      const MutableMatrix copy = arena_.matrix(product.x.dtype, product.x.rows, product.x.cols);
      if (arena_.is_live()) copy_rows(copy, product.x, args_.device);
      product.x = copy;
    }
    if (arena_.is_live()) trace_experts(problem, kernel);
    if (decodes) return decode(product, problem, kernel);
    const GroupTables& tables = sorted(plan_group_pairs(problem, kernel));
    if (kernel == Kernel::prefill_sm80) return multiply_parts(product, tables);
    if (arena_.is_live())
      prefill_experts(product, tables, prefill_problem(problem.call, kernel).loop, args_.device);
  }

  /// A tensor scale is an expert's, so then each pair needs its own copy of the token.
  void quantize(GroupedProduct& product, InputForm form, bool in_step) {
    const auto [mode, scale, exact_tokens] = args_.activations;
    const bool by_expert = has_tensor_scale(mode) && (scale == 0 || args_.input_scales != nullptr);
    const InputLayout layout{form, mode, product.x.dtype, by_expert ? ids_.pairs : product.x.rows,
                             product.x.cols};
    const InputQuantizer quantizer{product.x, layout, by_expert ? 0 : scale, arena_.take(layout.bytes())};
    ExpertScales scales{};
    if (by_expert) scales = {ids_, std::exchange(product.repeats, 1), stored_scales(args_, product)};
    if (by_expert && !in_step) {
      scales.maxima = reinterpret_cast<uint64_t*>(arena_.take(args_.experts * sizeof(uint64_t)));
      if (arena_.is_live()) fill(scales.maxima, 0, args_.experts * sizeof(uint64_t), args_.device);
    }
    if (arena_.is_live())
      in_step ? round_in_step({quantizer, scales}, args_.device)
              : quantize_input(quantizer, args_.device, &scales);
    product.x = {quantizer.out, layout.dtype, layout.tokens, layout.cols, padded_channels(layout.cols)};
    product.token_scales = reinterpret_cast<const float*>(quantizer.out + layout.token_scales());
  }

  void decode(const GroupedProduct& product, ExpertsProblem problem, Kernel kernel) {
    const int64_t max_tokens = kMaxDecodePairs / top_k();
    for (int64_t token = 0; token < args_.x.rows && arena_.is_live(); token += max_tokens) {
      problem.call.x.rows = std::min(max_tokens, args_.x.rows - token);
      const int64_t pair = token * top_k();
      GroupedProduct slice = product;
      slice.ids.data = static_cast<const std::byte*>(ids_.data) + pair * args_.routing.id_bytes;
      slice.ids.pairs = static_cast<int>(problem.call.x.rows * top_k());
      slice.x.data = element_address(product.x, pair / product.repeats, 0);
      slice.y.data = element_address(product.y, pair, 0);
      if (slice.token_scales != nullptr) slice.token_scales += pair / product.repeats;
      const bool hopper = kernel == Kernel::decode_sm90;
      decode_experts(slice, plan_decode_experts(problem, hopper, gpu_), std::exchange(has_decoded_, hopper),
                     args_.device);
    }
  }

  /// Both projections use the same tables.
  const GroupTables& sorted(int group_pairs) {
    if (tables_) return *tables_;
    const int groups = max_groups(ids_.experts, ids_.pairs, group_pairs);
    tables_ = {group_pairs, groups, reinterpret_cast<int*>(arena_.take(sizeof(int))),
               reinterpret_cast<Group*>(arena_.take(groups * sizeof(Group))),
               reinterpret_cast<int*>(arena_.take(sizeof(int) * groups * group_pairs))};
    if (arena_.is_live()) sort_pairs(ids_, *tables_, args_.device);
    return *tables_;
  }

  void multiply_parts(const GroupedProduct& product, const GroupTables& tables) {
    GroupedProduct up = product;
    if (product.gated)
      up.parts[0] = product.parts[1], up.y = arena_.matrix(product.y.dtype, product.y.rows, product.y.cols);
    if (!arena_.is_live()) return;
    mma_experts(product, tables, args_.device);
    if (product.gated) mma_experts(up, tables, args_.device);
    if (product.gated || product.squares) apply_gating(product.y, product.gated ? Matrix(up.y) : Matrix{});
  }

  void apply_gating(const MutableMatrix& values, const Matrix& up) const {
    if (arena_.is_live() && ids_.pairs > 0)
      run_pass({GatingPass{args_.gating, values, up}}, values.rows, values.cols, args_.device);
  }

  const ExpertsArgs& args_;
  PairIds ids_;
  Arena& arena_;
  const Gpu& gpu_;
  std::optional<GroupTables> tables_;
  bool has_decoded_ = false;
};

}  // namespace

bool takes_token_kernels(const ExpertsArgs& args) {
  const auto products = products_of(args, {}, {});
  return (products[0].gated || products[0].squares) && has_aligned_rows(args.x) &&
         std::ranges::all_of(products, [&](const GroupedProduct& product) {
           return takes_token_kernel(problem_of(args, product), gpu(args.device.cuda_index));
         });
}

void run_token_experts(const ExpertsArgs& args, const PairIds& ids, const TokenRouting& routing,
                       Arena arena) {
  const MutableMatrix inner = arena.matrix(args.x.dtype, ids.pairs, args.up.weight.shape.rows);
  if (!arena.is_live()) return;
  for (const GroupedProduct& product : products_of(args, ids, inner)) {
    const ExpertsProblem problem = problem_of(args, product);
    trace_experts(problem, Kernel::decode_sm90);
    const TokenRounding rounding{args.activations, {.stored = stored_scales(args, product)}};
    token_experts(product, problem, routing, rounding);
  }
}

void run_experts(const ExpertsArgs& args, const PairIds& ids, Arena arena) {
  if (takes_token_kernels(args)) return run_token_experts(args, ids, {args.routing.weights}, arena);
  GpuExperts(args, ids, arena).run();
}

}  // namespace nybble::cuda
