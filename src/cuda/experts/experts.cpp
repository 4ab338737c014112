#include "cuda/experts/experts.h"

#include "cuda/experts/launch.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/tensor_map.h"

namespace nybble::cuda {
namespace {

ExpertsParams params_of(const GroupedProduct& product) {
  const PackedLayout layout(product.parts[0].weight.shape);
  return {product, layout.bytes(), layout.factors(), static_cast<int>(layout.strips),
          static_cast<int>(layout.columns)};
}

/// A box is half of a tile's rows.
CUtensorMap map_of(const PackedWeight& stack, int experts, int columns) {
  const PackedLayout layout(stack.shape);
  const int atom = atom_bytes(layout.format);
  return tensor_map({.data = stack.data,
                     .element_bytes = 8,
                     .sizes = {atom / 8, layout.columns, layout.strips, experts},
                     .pitches = {atom, layout.atom(1, 0), layout.bytes()},
                     .box = {atom / 8, columns, kGroupRows / kAtomRows, 1},
                     .prefetches = true});
}

}  // namespace

void decode_experts(const GroupedProduct& product, const DecodePlan& plan, bool follows_decode,
                    const Device& device) {
  const DecodeExpertsParams params{params_of(product), plan, follows_decode};
  const void* kernel = with_format(product.parts[0].weight.shape.format, [&](auto format) {
    return decode_experts_kernel<format()>(product.y.dtype, plan);
  });
  launch(kernel,
         {.blocks = plan.clusters,
          .threads = kDecodeExpertsThreads,
          .shared_bytes = plan.shared_bytes,
          .overlap = plan.hopper},
         &params, device);
}

void token_experts(const GroupedProduct& product, const ExpertsProblem& problem, const TokenRouting& routing,
                   const TokenRounding& rounding) {
  const Device& device = problem.call.device;
  const DecodePlan plan = plan_token_experts(problem, gpu(device.cuda_index));
  const TokenExpertsParams params{params_of(product), routing, plan, problem.ways(), rounding};
  const void* kernel = with_format(product.parts[0].weight.shape.format, [&](auto format) {
    return token_experts_kernel<format()>(product.y.dtype, plan.holds_x);
  });
  launch(kernel,
         {.blocks = plan.clusters,
          .threads = kDecodeExpertsThreads,
          .shared_bytes = product.is_down ? plan.shared_bytes : kBalancingSharedBytes,
          .overlap = true},
         &params, device);
}

void prefill_experts(const GroupedProduct& product, const GroupTables& tables, Loop loop,
                     const Device& device) {
  const DeviceScope scope(device);
  const Matrix& x = product.x;
  const bool wide = loop == Loop::wide;
  PrefillExpertsParams params{params_of(product)};
  params.tables = tables;
  params.row_tiles = static_cast<int>(ceil_div(product.y.cols, product.gated ? kGroupRows : 2 * kGroupRows));
  params.x_bytes = static_cast<int>(wide ? 2 * x.cols : x.stride);
  params.x_pitch_16 = static_cast<int>(x.stride / (wide ? 8 : 16));
  for (int i = 0; i < 3; ++i) {
    auto& [first, second] = params.weight_maps[i];
    first = map_of(product.parts[0].weight, product.ids.experts, 1 << i);
    second = product.gated ? map_of(product.parts[1].weight, product.ids.experts, 1 << i) : first;
  }
  const void* kernel = with_format(product.parts[0].weight.shape.format, [&](auto format) {
    return prefill_experts_kernel<format()>(product.y.dtype, loop);
  });
  const Gpu& card = gpu(device.cuda_index);
  const int64_t most_tiles = int64_t{tables.max_groups} * params.row_tiles;
  launch(kernel,
         {.blocks = static_cast<int>(std::min<int64_t>(card.sms, most_tiles)),
          .threads = kPrefillExpertsThreads,
          .shared_bytes = kHopperSharedBytes,
          .overlap = true},
         &params, device);
}

}  // namespace nybble::cuda
