#include "cuda/decode.h"

#include "cuda/runtime.h"
#include "cuda/tensor_map.h"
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

}  // namespace

void decode_linear(const Product& args, const DecodePlan& plan) {
  const WeightShape& shape = args.weight.shape;
  const PackedLayout layout(shape);
  const bool aligned = suits_copy_engine(args.x);
  const bool mapped = plan.hopper && aligned && shape.cols % 8 == 0;
  const DeviceScope scope(args.device);
  const DecodeParams params{.x_map = mapped ? activation_map(args.x, plan) : CUtensorMap{},
                            .plan = plan,
                            .atoms = static_cast<const char*>(args.weight.data),
                            .factors = row_factors(args.weight),
                            .token_scales = args.token_scales,
                            .x = static_cast<const uint16_t*>(args.x.data),
                            .y = static_cast<uint16_t*>(args.y.data),
                            .bias = args.bias,
                            .x_stride = args.x.stride,
                            .y_stride = args.y.stride,
                            .tokens = static_cast<int>(args.x.rows),
                            .rows = static_cast<int>(shape.rows),
                            .cols = static_cast<int>(shape.cols),
                            .strips = static_cast<int>(layout.strips),
                            .columns = static_cast<int>(layout.columns),
                            .copyable_columns = aligned ? static_cast<int>(shape.cols / kAtomCols) : 0,
                            .has_x_map = mapped};
  const void* kernel = with_format(shape.format, [&](auto format) {
    return decode_kernel<format()>(args.x.dtype, params.tokens, plan.hopper);
  });
  launch(kernel,
         {.blocks = plan.clusters * plan.split,
          .threads = kDecodeThreads,
          .shared_bytes = plan.shared_bytes,
          .cluster = plan.split,
          .overlap = plan.hopper},
         &params, args.device);
}

}  // namespace nybble::cuda
