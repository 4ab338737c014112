#include "cuda/decode.h"

#include "cuda/runtime.h"
#include "formats/packed.h"

namespace nybble::cuda {

void decode_linear(const LinearArgs& args, const DecodePlan& plan) {
  const WeightShape& shape = args.weight.shape;
  const PackedLayout layout(shape);
  const bool aligned =
      reinterpret_cast<uintptr_t>(args.x.data) % 16 == 0 && (args.x.rows == 1 || args.x.stride % 8 == 0);
  const DecodeParams params{.plan = plan,
                            .atoms = static_cast<const char*>(args.weight.data),
                            .factors = row_factors(args.weight),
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
                            .split_reciprocal = ceil_div(256, plan.split),
 .copyable_columns = aligned ? static_cast<int>(shape.cols / kAtomCols) : 0};
  const void* kernel = with_format(
      shape.format, [&](auto format) { return decode_kernel<format()>(args.x.dtype, params.tokens, plan.hopper); });
  launch(kernel,
         {.blocks = plan.clusters * plan.split,
          .threads = kDecodeThreads,
          .shared_bytes = plan.shared_bytes,
          .cluster = plan.split,
          .overlap = plan.hopper},
         &params, args.device);
}

}  // namespace nybble::cuda
