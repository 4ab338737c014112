#include "cuda/decode.h"

#include "cuda/runtime.h"
#include "formats/packed.h"
#include "support/fail.h"

namespace nybble::cuda {

namespace {

/// A step's activations as one copy. The map counts in 8-byte elements, so that a box can be as wide as a
/// padded row in shared memory; the padding is simply the next 16 bytes of x. A copy per token, or
/// per 16 bytes, cannot be issued fast enough: at 16 tokens it made short tiles 1.3 to 1.7 times slower.
CUtensorMap activation_map(const Matrix& x, const DecodePlan& plan) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking up cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t size[] = {static_cast<cuuint64_t>(x.cols / 4), static_cast<cuuint64_t>(x.rows)};
  const auto pitch = static_cast<cuuint64_t>(2 * (x.rows == 1 ? x.cols : x.stride));
  const cuuint32_t box[] = {static_cast<cuuint32_t>(plan.x_pitch / 8), static_cast<cuuint32_t>(x.rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 2, const_cast<void*>(x.data), size, &pitch, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA failed with status {} while describing the input", int{status});
  return map;
}

}  // namespace

void decode_linear(const Product& args, const DecodePlan& plan) {
  const WeightShape& shape = args.weight.shape;
  const PackedLayout layout(shape);
  const bool aligned =
      reinterpret_cast<uintptr_t>(args.x.data) % 16 == 0 && (args.x.rows == 1 || args.x.stride % 8 == 0);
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
