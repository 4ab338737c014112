// Quantised activations for kernels that multiply 16-bit values. Element x block scale is exact in 16 bits,
// so the passes write that, and leave one F32 scale a token for the kernel to apply to its sums.
//
// The rules are those of the runtimes that use each mode. NaN and Inf count for no maximum and pass through,
// so they spoil their own token and no other.
#pragma once

#include "nybble/linear.h"
#include "quant/quantize.h"

namespace nybble {

constexpr int kActivationPiece = 128;  // Columns; the longest run that shares a block scale.

NYBBLE_HD constexpr bool has_tensor_scale(Activations mode) {
  return mode == Activations::nvfp4 || mode == Activations::fp8_tensor;
}

NYBBLE_HD float finite_max(const float* values, int count) {
  uint32_t top = 0;
  for (int i = 0; i < count; ++i) {
    top = greater(top, magnitude_bits(values[i]) < kInfBits ? magnitude_bits(values[i]) : 0);
  }
  return float_of(top);
}

/// Raises maxima[token], or maxima[0] for a tensor scale.
struct MeasureActivationsPass {
  Matrix x;
  bool per_token;
  uint64_t* maxima;

  NYBBLE_HD void operator()(int64_t token, int64_t piece) const {
    const int64_t col = piece * kActivationPiece;
    const auto count = static_cast<int>(lesser<int64_t>(kActivationPiece, x.cols - col));
    float values[kActivationPiece];
    read_floats(x, token, col, count, values);
    raise_to(maxima + (per_token ? token : 0), bits_of(finite_max(values, count)));
  }
};

struct RoundActivationsPass {
  Matrix x;
  MutableMatrix out;
  Activations mode;
  float stored_scale;      // Zero if there is none.
  const uint64_t* maxima;  // From MeasureActivationsPass, where the scale needs it.
  float* token_scales;

  NYBBLE_HD void operator()(int64_t token, int64_t piece) const {
    const int64_t col = piece * kActivationPiece;
    const auto count = static_cast<int>(lesser<int64_t>(kActivationPiece, x.cols - col));
    const float outer = token_scale(token);
    if (piece == 0) token_scales[token] = outer;

    float values[kActivationPiece];
    read_floats(x, token, col, count, values);
    const int block = mode == Activations::nvfp4 ? 16 : is_mx() ? 32 : kActivationPiece;
    const float limit = x.dtype == DType::f16 ? 65504.F : float_of(0x7F7F0000);  // Rounding up may pass it.
    for (int first = 0; first < count; first += block) {
      const int end = lesser(first + block, count);
      const float scale = block_scale(finite_max(values + first, end - first), outer), step = scale * outer;
      for (int i = first; i < end; ++i) {
        if (magnitude_bits(values[i]) >= kInfBits) continue;
        const float scaled = step == 0 ? 0 : values[i] / step;
        const float element = is_fp4() ? decode_e2m1(encode_e2m1(scaled)) : decode_e4m3(encode_e4m3(scaled));
        values[i] = greater(lesser(element * scale, limit), -limit);
      }
    }
    write_floats(out, token, col, count, values);
  }

 private:
  NYBBLE_HD bool is_mx() const { return mode == Activations::mxfp8 || mode == Activations::mxfp4; }
  NYBBLE_HD bool is_fp4() const { return mode == Activations::nvfp4 || mode == Activations::mxfp4; }

  NYBBLE_HD float token_scale(int64_t token) const {
    if (mode == Activations::fp8) return greater(maximum(token) / kE4m3Max, 1e-10F);
    if (!has_tensor_scale(mode)) return 1;
    if (stored_scale > 0) return stored_scale;
    const float scale = greater(maximum(0) / (is_fp4() ? kE2m1Max * kE4m3Max : kE4m3Max), pow2(-100));
    return x.dtype == DType::bf16 ? decode_bf16(encode_bf16(scale)) : scale;
  }

  NYBBLE_HD float maximum(int64_t index) const { return float_of(static_cast<uint32_t>(maxima[index])); }

  NYBBLE_HD float block_scale(float max, float outer) const {
    switch (mode) {
      case Activations::nvfp4: return decode_e4m3(encode_e4m3(max / kE2m1Max / outer));
      case Activations::mxfp8: return decode_e8m0(encode_e8m0_covering(greater(max, 1e-10F), kE4m3Max));
      case Activations::mxfp4: return decode_e8m0(greater((bits_of(max) + 0x200000) >> 23, 2U) - 2);
      case Activations::fp8_block: return greater(max, 1e-4F) * (1 / kE4m3Max);
      case Activations::fp8_block_e8m0:
        return decode_e8m0(encode_e8m0_covering(greater(max, 1e-4F), kE4m3Max));
      default: return 1;
    }
  }
};

}  // namespace nybble
