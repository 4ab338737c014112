#include "cuda/linear/decode/decode.h"

#include "cuda/linear/launch.h"
#include "cuda/runtime/runtime.h"
#include "cuda/runtime/tensor_map.h"
#include "formats/packed.h"

namespace nybble::cuda {

namespace {

/// A step's activations as one copy. The map counts in 8-byte elements, so that a box can be as wide as a
/// padded row in shared memory; the padding is simply the next 16 bytes of x. A copy per token, or
/// per 16 bytes, cannot be issued fast enough: at 16 tokens it made short tiles 1.3 to 1.7 times slower.
CUtensorMap activation_map(const Matrix& x, const DecodePlan& plan) {
  const int64_t pitch = 2 * (x.rows == 1 ? x.cols : x.stride);
  return tensor_map({x.data, 8, {x.cols / 4, x.rows}, {pitch}, {plan.x_pitch / 8, static_cast<int>(x.rows)}});
}

CUtensorMap plain_weight_map(const PackedWeight& weight, const DecodePlan& plan) {
  return tensor_map({.data = weight.data,
                     .element_bytes = 2,
                     .sizes = {kAtomCols, weight.shape.rows, weight.shape.cols / kAtomCols},
                     .pitches = {2 * weight.shape.cols, int64_t{2} * kAtomCols},
                     .box = {kAtomCols, kAtomRows, plan.step_columns},
                     .swizzled = true,
                     .prefetches = true});
}

}  // namespace

void decode_linear(std::span<const Product> parts, const DecodePlan& plan, const Fusion& fusion) {
  const Product& args = parts[0];
  const WeightShape& shape = args.weight.shape;
  const bool aligned = std::ranges::all_of(parts, has_aligned_rows, &Product::x);
  const DeviceScope scope(args.device);
  const bool is_plain = shape.format == kPlain;
  PlainDecodeParams params{
      {.plan = plan,
       .y_stride = args.y.stride,
       .tokens = static_cast<int>(args.x.rows),
       .cols = static_cast<int>(shape.cols),
       .columns = static_cast<int>(PackedLayout(shape).columns),
       .copyable_columns = aligned ? static_cast<int>(shape.cols / kAtomCols) : 0,
       .has_x_map = plan.hopper && !plan.holds_x && aligned && shape.cols % 8 == 0,
       .scales_tokens = args.token_scales != nullptr || plan.holds_x || fusion.finished.exists(),
       .fusion = fusion,
       .rounding = {args.x, {InputForm::wide, args.activations.mode}, args.activations.scale}}};
  for (size_t i = 0; i < parts.size(); ++i) {
    const Product& part = parts[i];
    if (params.has_x_map) params.x_maps[i] = activation_map(part.x, plan);
    if (is_plain) params.weight_maps[i] = plain_weight_map(part.weight, plan);
    params.parts[i] = {.atoms = static_cast<const char*>(part.weight.data),
                       .factors = is_plain ? nullptr : row_factors(part.weight),
                       .token_scales = part.token_scales,
                       .x = static_cast<const uint16_t*>(part.x.data),
                       .y = static_cast<uint16_t*>(part.y.data),
                       .bias = part.bias,
                       .x_stride = part.x.stride,
                       .rows = static_cast<int>(part.weight.shape.rows),
                       .strips = static_cast<int>(PackedLayout(part.weight.shape).strips)};
  }
  const void* kernel =
      is_plain ? plain_decode_kernel(args.x.dtype, params.tokens)
               : with_format(shape.format, [&](auto format) {
                   return decode_kernel<format()>(args.x.dtype, params.tokens, plan.hopper, plan.holds_x);
                 });
  // Only in a decoder is it known that the launches on both sides are of another kind.
  const bool balances = plan.hopper && plan.epilogue == Epilogue::swiglu && !fusion.is_alone;
  launch(kernel,
         {.blocks = plan.clusters * plan.split,
          .threads = kDecodeThreads,
          .shared_bytes = balances ? kBalancingSharedBytes : plan.shared_bytes,
          .cluster = plan.split,
          .overlap = plan.hopper},
         &params, args.device);
}

}  // namespace nybble::cuda
