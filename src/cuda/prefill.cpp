#include "cuda/prefill.h"

#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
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
  return tensor_map({weight.data,
                     8,
                     {atom / 8, layout.columns, layout.strips},
                     {atom, layout.atom(1, 0)},
                     {atom / 8, tiling.columns, tiling.rows() / kAtomRows},
                     false,
                     true});
}

}  // namespace

void prefill_linear(const Product& args, const PrefillPlan& plan, std::byte* workspace) {
  const Tiling& tiling = kTilings[plan.tiling];
  const bool has_y_map = suits_copy_engine(args.y) && args.y.cols % 8 == 0;
  const bool wide = tiling.loop == Loop::wide, has_scale_map = !wide && args.block_scales != nullptr;
  // E4M3 codes travel in pairs, so that a box is the same 128 bytes.
  const Matrix x = wide ? args.x : Matrix{args.x.data, DType::f16, args.x.rows, args.x.stride / 2};
  const auto last_tokens = static_cast<int>(x.rows % tiling.tokens);
  const DeviceScope scope(args.device);
  const PrefillParams params{
      .weight_map = map_of(args.weight, tiling),
      .x_map = x.rows > last_tokens ? map_of(x, tiling.tokens) : CUtensorMap{},
      .last_x_map = last_tokens > 0 ? map_of(x, last_tokens) : CUtensorMap{},
      .scale_map = has_scale_map ? map_of_scales(args, tiling) : CUtensorMap{},
      .y_map = has_y_map ? map_of(args.y, tiling.box_tokens(args.weight.shape.format)) : CUtensorMap{},
      .plan = plan,
      .factors = row_factors(args.weight),
      .token_scales = args.token_scales,
      .bias = args.bias,
      .y = static_cast<uint16_t*>(args.y.data),
      .y_stride = args.y.stride,
      .flags = reinterpret_cast<uint64_t*>(workspace),
      .sums = reinterpret_cast<float4*>(workspace + plan.sums_offset),
      .tokens = static_cast<int>(args.x.rows),
      .rows = static_cast<int>(args.y.cols),
      .y_dtype = args.y.dtype,
      .has_scale_map = has_scale_map,
      .has_y_map = has_y_map};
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
