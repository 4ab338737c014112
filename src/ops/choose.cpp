#include "ops/choose.h"

#include <algorithm>

#include "formats/packed.h"
#include "support/fail.h"

namespace nybble {
namespace {

using cuda::DecodePlan;

// Two CTAs of this size, with the 1 KB that the system adds to each, fill a Hopper SM. Every launch asks for
// all of it, so that any layer can start beside any other.
constexpr int kDecodeSharedBytes = 113 * 1024;

// Decode rereads the weight for each 16 tokens; expanding it costs about five such reads.
constexpr int64_t kMostDecodeTokens = 64;

// Blocks further below their row's largest than this would lose bits when expanded to F16.
constexpr int kF16ScaleSpread = 16;

bool expansion_is_exact(const LinearArgs& args) {
  return args.x.dtype != DType::f16 || args.weight.scale_spread <= kF16ScaleSpread;
}

double decode_cost(const DecodeProblem& problem, const DecodePlan& plan) {
  const PackedLayout layout(problem.shape);
  const auto strips = static_cast<double>(ceil_div(layout.strips, plan.clusters));
  const auto tiles = std::ceil(strips / plan.tile_strips);
  const auto steps = static_cast<double>(ceil_div(ceil_div(layout.columns, plan.split), plan.step_columns));
  return steps * (strips * plan.step_columns * 26 + tiles * (100 + problem.tokens * plan.step_columns * 2)) +
         tiles * 400 + (plan.split > 1 ? 500 : 0) + (plan.stages < 3 ? 1e9 : 0);
}

}  // namespace

Kernel choose_cpu_kernel(const LinearArgs& args, const cpu::Features& features) {
  switch (args.kernel) {
    case Kernel::automatic:
      return features.avx512 ? Kernel::cpu_avx512 : features.avx2 ? Kernel::cpu_avx2 : Kernel::cpu_portable;
    case Kernel::cpu_portable: return args.kernel;
    case Kernel::cpu_avx2:
    case Kernel::cpu_avx512:
      if (args.kernel == Kernel::cpu_avx2 ? features.avx2 : features.avx512) return args.kernel;
      fail("kernel {} needs instructions that this CPU lacks", name(args.kernel));
    default: fail("kernel {} expects a GPU, found the CPU", name(args.kernel));
  }
}

Kernel choose_gpu_kernel(const LinearArgs& args, const cuda::Gpu& gpu) {
  if (args.x.dtype == DType::f32) fail("expected bf16 or f16 activations on a GPU, found f32");
  switch (args.kernel) {
    case Kernel::automatic:
      if (args.x.rows > kMostDecodeTokens && expansion_is_exact(args)) return Kernel::expand_cublaslt;
      return gpu.is_hopper() ? Kernel::decode_sm90 : Kernel::decode_sm80;
    case Kernel::decode_sm80: return args.kernel;
    case Kernel::decode_sm90:
      if (gpu.is_hopper()) return args.kernel;
      fail("kernel decode_sm90 expects sm_90, found {} (sm_{})", gpu.name, gpu.compute);
    case Kernel::expand_cublaslt:
      if (expansion_is_exact(args)) return args.kernel;
      fail("kernel expand_cublaslt with f16 expects a row's block scales within 2^{} of each other, found 2^{}",
           kF16ScaleSpread, args.weight.scale_spread);
    default: fail("kernel {} expects the CPU, found a GPU", name(args.kernel));
  }
}

std::optional<DecodePlan> lay_out_decode(const DecodeProblem& problem, const DecodeTiling& tiling,
                                         const cuda::Gpu& gpu) {
  using namespace cuda;
  const PackedLayout layout(problem.shape);
  if (gpu.clusters[tiling.split] == 0 || tiling.split > (problem.hopper ? layout.columns : 1)) return {};

  DecodePlan plan{.hopper = problem.hopper, .split = tiling.split, .step_columns = tiling.step_columns};
  plan.clusters = static_cast<int>(std::min<int64_t>(gpu.clusters[plan.split], layout.strips));
  const auto strips = static_cast<int>(ceil_div(layout.strips, plan.clusters));
  // A tile is bounded by the warps' slots, and by one finishing thread a row.
  const int tallest = std::min({tiling.max_tile_strips, kDecodeSlots * kDecodeWarps / plan.step_columns,
                                kDecodeWarps * 32 / kAtomRows});
  const int tiles = ceil_div(strips, tallest);
  if (plan.split > 1 && tiles > 1) return {};
  plan.tile_strips = ceil_div(strips, tiles);

  const int inbox_bytes =
      plan.split > 1 ? round_up(plan.tile_strips, plan.split) * ceil_div(problem.tokens, 8) * kSumsBytes : 0;
  plan.shared_bytes = std::min(kDecodeSharedBytes, gpu.shared_limit);
  plan.ring_offset = round_up(kInboxOffset + inbox_bytes + 16, 128);
  plan.x_offset = round_up(plan.tile_strips * plan.step_columns * atom_bytes(layout.format), 128);
  plan.x_pitch = plan.step_columns * kAtomCols * 2 + 16;  // The 16 put each token's row in different banks.
  plan.stage_bytes = round_up(plan.x_offset + problem.tokens * plan.x_pitch + 16, 128);
  plan.stages = std::min((plan.shared_bytes - plan.ring_offset) / plan.stage_bytes, kMaxStages);
  if (plan.stages < 2) return {};
  plan.trigger_lead = -1, plan.evict_first = 1;
  return plan;
}

DecodePlan plan_decode(const DecodeProblem& problem, const cuda::Gpu& gpu) {
  std::optional<DecodePlan> best;
  double best_cost = 0;
  for (const int split : {1, 2, 4}) {
    for (const int step_columns : {8, 4}) {
      for (const int tile : {10, 5, 3}) {
        const auto plan = lay_out_decode(problem, {split, step_columns, tile}, gpu);
        if (!plan) continue;
        const double cost = decode_cost(problem, *plan);
        if (!best || cost < best_cost) best = plan, best_cost = cost;
      }
    }
  }
  if (!best) fail("{} has too little shared memory: {} bytes", gpu.name, gpu.shared_limit);
  return *best;
}

cuda::ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens) {
  constexpr int64_t kPieceBytes = 64 << 20;  // For the expansion, and as much again for the sums.
  const PackedLayout layout(shape);
  const int terms = shape.format == Format::fp8_block ? 2 : 1;
  const int64_t row_bytes = layout.columns * kAtomCols * 2;
  // Even pieces of whole cuBLASLt tiles, so that the last is no sliver.
  const auto piece = [](int64_t total, int64_t most) {
    const int64_t unit = most >= 256 ? 256 : kAtomRows;
    return std::min(total, round_up(ceil_div(total, ceil_div(total, std::max(most / unit, int64_t{1}) * unit)), unit));
  };
  const int64_t rows = piece(layout.rows(), std::min<int64_t>(kPieceBytes / (terms * row_bytes), 8192));
  const int64_t piece_tokens = piece(tokens, kPieceBytes / (rows * 4));
  return {.piece_rows = rows,
          .piece_tokens = piece_tokens,
          .terms = terms,
          .term_bytes = static_cast<size_t>(rows * row_bytes),
          .sums_bytes = static_cast<size_t>(round_up(rows * piece_tokens * 4, 256)),
          .blas_bytes = 8 << 20};
}

}  // namespace nybble
