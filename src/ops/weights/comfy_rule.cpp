#include "ops/weights/comfy_rule.h"

#include <cmath>

#include "quant/quantize.h"
#include "support/fail.h"

namespace nybble {

void quantize_as_comfy(const Matrix& source, const MutableWeight& out, float tensor_scale) {
  constexpr int kBlock = block_size(Format::nvfp4);
  const float largest = max_abs(source);
  if (tensor_scale == 0)
    tensor_scale = largest == 0 ? 1 : round_to(source.dtype, largest / (kE2m1Max * kE4m3Max));
  if (!std::isnormal(tensor_scale) || tensor_scale < 0)
    fail("expected a positive, normal tensor scale, found {}", tensor_scale);
#pragma omp parallel for
  for (int64_t row = 0; row < source.rows; ++row) {
    store(out.row_scales, row, tensor_scale);
    for (int64_t col = 0; col < source.cols; col += kBlock) {
      const SourceRun<kBlock> in(source, row, col);
      const uint32_t scale =
          encode_e4m3(float_of(largest_magnitude<kBlock>(in.values)) / kE2m1Max / tensor_scale);
      const float step = tensor_scale * decode_e4m3(scale);
      const auto code = [&](int i) { return step == 0 ? 0 : encode_e2m1(in.values[i] / step); };
      store(out.block_scales, scale_index(out.shape, row, col), static_cast<uint8_t>(scale));
      for (int i = 0; i < kBlock; i += 2)
        store(out.codes, (row * source.cols + col + i) / 2, static_cast<uint8_t>(code(i) | code(i + 1) << 4));
    }
  }
}

}  // namespace nybble
