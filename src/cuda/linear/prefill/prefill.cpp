#include "cuda/linear/prefill/prefill.h"

#include "cuda/linear/launch.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/tensor_map.h"
#include "formats/input.h"

namespace nybble::cuda {
namespace {

/// Boxes of 64 columns, which are one swizzled row.
CUtensorMap map_of(const Matrix& matrix, int box_rows) {
  const int64_t stride = matrix.rows == 1 ? round_up(matrix.cols, 8) : matrix.stride;
  return tensor_map({matrix.data, 2, {matrix.cols, matrix.rows}, {2 * stride}, {64, box_rows}, true, true});
}

CUtensorMap map_of_scales(const Product& args, const Tiling& tiling) {
  const int64_t pitch = piece_scale_pitch(args.x.rows);
  return tensor_map({args.block_scales,
                     8,
                     {pitch / 2, ceil_div(args.x.cols, kInputPiece)},
                     {4 * pitch},
                     {tiling.tokens / 2, tiling.panels()}});
}

CUtensorMap map_of(const PackedWeight& weight, const Tiling& tiling) {
  const PackedLayout layout(weight.shape);
  const int atom = atom_bytes(layout.format);
  if (tiling.by_tokens) {  // The codes alone, a column after another, so that their rows lie evenly apart.
    const int codes = atom_code_bytes(layout.format) / 8;
    return tensor_map({.data = weight.data,
                       .element_bytes = 8,
                       .sizes = {codes, layout.strips, layout.columns},
                       .pitches = {layout.atom(1, 0), atom},
                       .box = {codes, tiling.rows() / kAtomRows, tiling.columns},
                       .prefetches = true});
  }
  return tensor_map({weight.data,
                     8,
                     {atom / 8, layout.columns, layout.strips},
                     {atom, layout.atom(1, 0)},
                     {atom / 8, tiling.columns, tiling.rows() / kAtomRows},
                     false,
                     true});
}

PrefillPart part_of(const Product& args, const Tiling& tiling, const PrefillParams& params) {
  // E4M3 codes travel in pairs, so that a box is the same 128 bytes.
  const Matrix x =
      tiling.loop == Loop::wide ? args.x : Matrix{args.x.data, DType::f16, args.x.rows, args.x.stride / 2};
  const auto last_tokens = static_cast<int>(x.rows % tiling.tokens);
  return {
      .weight_map = map_of(args.weight, tiling),
      .x_map = x.rows > last_tokens ? map_of(x, tiling.tokens) : CUtensorMap{},
      .last_x_map = last_tokens > 0 ? map_of(x, last_tokens) : CUtensorMap{},
      .scale_map = params.has_scale_map ? map_of_scales(args, tiling) : CUtensorMap{},
      .y_map = params.has_y_map ? map_of(args.y, tiling.box_tokens(args.weight.shape.format)) : CUtensorMap{},
      .atoms = static_cast<const char*>(args.weight.data),
      .factors = row_factors(args.weight),
      .token_scales = args.token_scales,
      .bias = args.bias,
      .y = static_cast<uint16_t*>(args.y.data),
      .rows = static_cast<int>(args.y.cols)};
}

}  // namespace

void prefill_linear(std::span<const Product> parts, const PrefillPlan& plan, std::byte* workspace) {
  const Product& args = parts[0];
  const Tiling& tiling = kTilings[plan.tiling];
  const bool wide = tiling.loop == Loop::wide;
  const DeviceScope scope(args.device);
  PrefillParams params{.plan = plan,
                       .y_stride = args.y.stride,
                       .flags = reinterpret_cast<uint64_t*>(workspace),
                       .sums = reinterpret_cast<float4*>(workspace + plan.sums_offset),
                       .tokens = static_cast<int>(args.x.rows),
                       .columns = static_cast<int>(PackedLayout(args.weight.shape).columns),
                       .y_dtype = args.y.dtype,
                       .has_token_scales = args.token_scales != nullptr,
                       .has_scale_map = !wide && args.block_scales != nullptr,
                       .has_y_map = std::ranges::all_of(parts, [](const Product& part) {
                         return has_aligned_rows(part.y) && part.y.cols % 8 == 0;
                       })};
  for (int i = 0, tiles = 0; i < kMostParts; ++i) {
    params.first_tiles[i] = tiles;
    if (i >= std::ssize(parts)) continue;
    params.parts[i] = part_of(parts[i], tiling, params);
    tiles += ceil_div(params.parts[i].rows, tiling.rows());
  }
  const void* kernel = with_format(args.weight.shape.format, [&](auto format) {
    return wide ? prefill_kernel<format()>(args.x.dtype, plan.tiling)
                : prefill_fp8_kernel<format()>(plan.tiling);
  });
  launch(kernel,
         {.blocks = plan.workers,
          .threads = tiling.threads(),
          .shared_bytes = plan.shared_bytes,
          .overlap = true},
         &params, args.device);
}

}  // namespace nybble::cuda
