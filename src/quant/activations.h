// Quantising activations into the forms of formats/input.h, 32 channels at a time. The CPU and the GPU share
// this, and differ only in how they find the maxima.
//
// The rules are those of the runtimes that use each mode. NaN and Inf count for no maximum, and spoil their
// own token and no other.
#pragma once

#include <cmath>

#include "formats/fold.h"
#include "formats/input.h"

namespace nybble {

constexpr int kInputRun = 32, kInputChunk = 8;
using InputRun = float[kInputRun];

/// Values below this in magnitude are tame: finite, and far from overflowing.
constexpr float kLargestTame = 0x1p50F;

NYBBLE_HD float finite_max(const float* values, int count) {
#ifdef __CUDA_ARCH__
  float top = 0;
  NYBBLE_UNROLL
  for (int i = 0; i < count; ++i) top = fmaxf(top, fabsf(fmaf(values[i], 0, values[i])));  // Inf becomes NaN.
  return top;
#else
  uint32_t top = 0;
  for (int i = 0; i < count; ++i) {
    top = greater(top, magnitude_bits(values[i]) < kInfBits ? magnitude_bits(values[i]) : 0);
  }
  return float_of(top);
#endif
}

/// By halves, whose maxima the compiler then has at hand for blocks of 16.
NYBBLE_HD float run_max(const InputRun& values) {
  return fmaxf(finite_max(values, 16), finite_max(values + 16, 16));
}

/// The least power of two that fits `max` into 127 steps. Their multiples are exact in BF16.
NYBBLE_HD float int8_step(float max) {
  return float_of((greater((bits_of(max) + 0x1FFFF) >> 23, 27U) - 6) << 23);
}

/// Ties to even; for magnitudes under 2^22.
NYBBLE_HD float round_to_integer(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

/// `to` is aligned to 16 bytes.
template <int kCount>
NYBBLE_HD void store_words(std::byte* to, const uint32_t (&words)[kCount]) {
#ifdef __CUDA_ARCH__
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; i += 4) {
    reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
#else
  memcpy(to, words, sizeof words);
#endif
}

/// A finite element times its scale, short of the type's largest value, which rounding up may pass.
NYBBLE_HD float wide_value(float element, float scale, DType dtype) {
  const float limit = dtype == DType::f16 ? 65504.F : float_of(0x7F7F0000);
  return greater(lesser(element * scale, limit), -limit);
}

template <DType kType, int kCount>
NYBBLE_HD void store_pairs(std::byte* to, const float (&values)[kCount]) {
  uint32_t words[kCount / 2];
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; i += 2) words[i / 2] = encode_pair(kType, values[i], values[i + 1]);
  store_words(to, words);
}

template <int kCount>
NYBBLE_HD void store_wide(std::byte* to, DType dtype, const float (&values)[kCount]) {
#ifndef __CUDA_ARCH__
  if (dtype == DType::f32) {
    memcpy(to, values, sizeof values);
    return;
  }
#endif
  dtype == DType::f16 ? store_pairs<DType::f16>(to, values) : store_pairs<DType::bf16>(to, values);
}

/// Gives NaN for NaN and Inf. On a GPU, one correction of the product with the rounded reciprocal gives the
/// rounded quotient, at a third of a division's cost. That needs both to be far from the ends of F32, which
/// a kFitted step ensures: it has a floor, and was fitted to the value. Any other step may be zero, and gives
/// zeros.
template <bool kFitted>
class Divider {
 public:
  NYBBLE_HD explicit Divider(float step)
      : step_(step), lift_(!kFitted && step < 0x1p-64F ? 0x1p64F : 1), inverse_(1 / (step * lift_)) {}

  NYBBLE_HD float operator()(float value) const {
#ifdef __CUDA_ARCH__
    if constexpr (!kFitted) value = fmaf(fminf(fmaxf(value, -1024 * step_), 1024 * step_), lift_, value * 0);
    const float guess = value * inverse_,
                quotient = fmaf(fmaf(-guess, step_ * lift_, value), inverse_, guess);
#else
    const float quotient = magnitude_bits(value) < kInfBits ? value / step_ : float_of(kNanBits);
#endif
    return !kFitted && step_ == 0 ? 0 : quotient;
  }

 private:
  float step_, lift_;
  [[maybe_unused]] float inverse_;
};

struct InputQuantizer {
  Matrix x;
  InputLayout layout;
  float stored_scale;  // Zero if there is none.
  std::byte* out;
  bool is_measured = false;  // Whether the kernel that makes x also raises *input_max().

  /// If so, a first pass must raise *input_max(), from zero, to the bits of the input's finite_max().
  NYBBLE_HD bool measures_input() const { return has_tensor_scale(layout.mode) && stored_scale == 0; }
  NYBBLE_HD uint64_t* input_max() const { return reinterpret_cast<uint64_t*>(out + layout.maximum()); }

  NYBBLE_HD bool measures_tokens() const {
    if (layout.mode == Activations::fp8 || layout.mode == Activations::w8a8) return true;
    return layout.form == InputForm::e4m3 &&
           (layout.mode == Activations::mxfp8 || layout.mode == Activations::fp8_block_e8m0);
  }

  NYBBLE_HD float token_scale(float token_max) const {
    if (measures_tokens()) {
      const bool plain = layout.mode == Activations::fp8 || layout.mode == Activations::w8a8;
      return plain ? greater(token_max / kE4m3Max, 1e-10F) : block_scale(token_max, 1);
    }
    if (!measures_input()) return stored_scale > 0 ? stored_scale : 1;
    return fitted_scale(*input_max());
  }

  /// The same from the maximum of whatever the scale spans.
  NYBBLE_HD float scale_for(float max) const {
    return measures_input() ? fitted_scale(bits_of(max)) : token_scale(max);
  }

  NYBBLE_HD float fitted_scale(uint64_t max_bits) const {
    const float top = float_of(static_cast<uint32_t>(max_bits));
    const float scale = greater(top / (is_fp4(layout.mode) ? kE2m1Max * kE4m3Max : kE4m3Max), pow2(-100));
    return x.dtype == DType::bf16 ? decode_bf16(encode_bf16(scale)) : scale;
  }

  /// `outer` is the token's scale, and `piece_max` is over the 128 channels that hold the run.
  template <InputForm kForm>
  NYBBLE_HD void write(int64_t token, int64_t col, InputRun& values, float outer, float piece_max) const {
    std::byte* to = out + layout.element(token, col);
    if (col == 0) at<float>(layout.token_scales() + 4 * token) = outer;
    if constexpr (kForm == InputForm::e4m3) {
      const bool by_piece = layout.mode == Activations::fp8_block;
      const float step = by_piece ? block_scale(piece_max, 1) : outer;
      if (by_piece && col % kInputPiece == 0) at<float>(layout.piece_scale(token, col)) = step;
      has_tensor_scale(layout.mode) ? write_e4m3<false>(to, values, step)
                                    : write_e4m3<true>(to, values, step);
    } else {
      const float halves[] = {finite_max(values, 16), finite_max(values + 16, 16)};
      float scales[2];
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) {
        const int block = layout.block();
        scales[h] = block_scale(block == 16   ? halves[h]
                                : block == 32 ? greater(halves[0], halves[1])
                                              : piece_max,
                                outer);
      }
      if constexpr (kForm == InputForm::native) {
        write_native(token, col, values, scales, outer);
      } else {
        write_wide(to, values, scales, outer, are_tame(values));
      }
    }
  }

  /// A chunk in the wide form, without the token's scale. `max` is over the block that holds it.
  NYBBLE_HD void write_chunk(std::byte* to, float (&values)[kInputChunk], float max, float outer,
                             bool is_tame) const {
    write_wide(to, values, {block_scale(max, outer)}, outer, is_tame);
  }

  NYBBLE_HD void write_any(int64_t token, int64_t col, InputRun& values, float outer, float piece_max) const {
    switch (layout.form) {
      case InputForm::wide: return write<InputForm::wide>(token, col, values, outer, piece_max);
      case InputForm::e4m3: return write<InputForm::e4m3>(token, col, values, outer, piece_max);
      case InputForm::native: return write<InputForm::native>(token, col, values, outer, piece_max);
    }
  }

 private:
  template <class T>
  NYBBLE_HD T& at(int64_t offset) const {
    return *reinterpret_cast<T*>(out + offset);
  }

  NYBBLE_HD float block_scale(float max, float outer) const {
    switch (layout.mode) {
      case Activations::nvfp4: return round_to_e4m3(Divider<false>(outer)(Divider<true>(kE2m1Max)(max)));
      case Activations::mxfp8: return decode_e8m0(encode_e8m0_covering(greater(max, 1e-10F), kE4m3Max));
      case Activations::mxfp4: return decode_e8m0(greater((bits_of(max) + 0x200000) >> 23, 2U) - 2);
      case Activations::fp8_block: return greater(max, 1e-4F) * (1 / kE4m3Max);
      case Activations::fp8_block_e8m0:
        return decode_e8m0(encode_e8m0_covering(greater(max, 1e-4F), kE4m3Max));
      default: return 1;
    }
  }

  template <bool kFitted>
  NYBBLE_HD void write_e4m3(std::byte* to, const InputRun& values, float step) const {
    const Divider<kFitted> divide(step);
    uint32_t words[kInputRun / 4];
    NYBBLE_UNROLL
    for (int k = 0; k < 8; ++k) {
      words[fp8_slot(k, false) / 4] = encode_e4m3x4(divide(values[k]), divide(values[k + 8]),
                                                    divide(values[k + 16]), divide(values[k + 24]));
    }
    if (layout.mode == Activations::w8a8) {
      NYBBLE_UNROLL
      for (int t = 0; t < 4; ++t) {
        const uint32_t even = words[t], odd = words[4 + t];
        words[t] = select_bytes(even, odd, 0x5410), words[4 + t] = select_bytes(even, odd, 0x7632);
      }
    }
    store_words(to, words);
  }

  NYBBLE_HD uint32_t code_of(float scaled) const {
    return is_fp4(layout.mode) ? encode_e2m1(scaled) : encode_e4m3(scaled);
  }

  /// Nearly every run is tame and has ordinary scales. On a GPU it is then a third of the work, without
  /// guards.
  NYBBLE_HD static bool are_tame([[maybe_unused]] const InputRun& values) {
#ifdef __CUDA_ARCH__
    float squares = 0;
    NYBBLE_UNROLL
    for (const float value : values) squares = fmaf(value, value, squares);
    return squares < kLargestTame * kLargestTame;
#else
    return false;
#endif
  }

  NYBBLE_HD bool is_ordinary(float scale, float outer) const {
    const float largest = scale * (is_fp4(layout.mode) ? kE2m1Max : kE4m3Max);
    return (scale == 0 || scale * outer > 0x1p-64F) && largest * outer < 0x1p64F &&
           wide_value(largest, 1, x.dtype) == largest;
  }

  template <bool kFp4, bool kOrdinary, int kCount, int kScales>
  NYBBLE_HD void round_wide(float (&values)[kCount], const float (&scales)[kScales], float outer) const {
    // With bounds that depend on s, nvcc unrolls too late to keep `values` in registers.
    constexpr int kBlock = kCount / kScales;
    NYBBLE_UNROLL
    for (int s = 0; s < kScales; ++s) {
      const float scale = scales[s];
      const Divider<kOrdinary> divide(kOrdinary && scale == 0 ? 1 : scale * outer);
      NYBBLE_UNROLL
      for (int i = 0; i < kBlock; ++i) {
        float& value = values[s * kBlock + i];
        const float element = kFp4 ? round_to_e2m1(divide(value)) : round_to_e4m3(divide(value));
        if (kOrdinary || magnitude_bits(value) < kInfBits) {
          value = kOrdinary ? element * scale : wide_value(element, scale, x.dtype);
        }
      }
    }
  }

  template <int kCount, int kScales>
  NYBBLE_HD void write_wide(std::byte* to, float (&values)[kCount], const float (&scales)[kScales],
                            float outer, bool is_tame) const {
    const bool ordinary = is_tame && is_ordinary(scales[0], outer) && is_ordinary(scales[kScales - 1], outer);
    if (is_fp4(layout.mode)) {
      ordinary ? round_wide<true, true>(values, scales, outer)
               : round_wide<true, false>(values, scales, outer);
    } else {
      ordinary ? round_wide<false, true>(values, scales, outer)
               : round_wide<false, false>(values, scales, outer);
    }
    store_wide(to, x.dtype, values);
  }

  /// E2M1 has no NaN, so a block's scale carries it.
  NYBBLE_HD void write_native(int64_t token, int64_t col, const InputRun& values, const float (&scales)[2],
                              float outer) const {
    uint32_t nibbles[kInputRun / 8] = {}, bytes[kInputRun / 4] = {};
    const Divider<false> divide[] = {Divider<false>(scales[0] * outer), Divider<false>(scales[1] * outer)};
    bool spoilt[2] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kInputRun; ++i) {
      const bool finite = magnitude_bits(values[i]) < kInfBits;
      const uint32_t code = finite ? code_of(divide[i / 16](values[i])) : 0x7F;
      spoilt[i / 16] |= !finite;
      nibbles[i / 8] |= (code & 15) << i % 8 * 4, bytes[i / 4] |= code << i % 4 * 8;
    }
    if (is_fp4(layout.mode)) {
      store_words(out + layout.element(token, col), nibbles);
      NYBBLE_UNROLL
      for (int h = 0; h < 2; ++h) {
        at<uint8_t>(layout.native_scale(token, col + 16 * h)) = spoilt[h] ? 0x7F : encode_e4m3(scales[h]);
      }
    } else {
      store_words(out + layout.element(token, col), bytes);
      at<uint8_t>(layout.native_scale(token, col)) = bits_of(scales[0]) >> 23;
    }
  }
};

/// From a narrow form to the wide one, for a layer whose kernel needs that. A piece is a chunk.
struct WidenInputPass {
  InputLayout from, to;
  const std::byte* in;
  std::byte* out;

  NYBBLE_HD int64_t pieces() const { return padded_channels(to.cols) / kInputChunk; }

  NYBBLE_HD void operator()(int64_t token, int64_t chunk) const {
    const int64_t col = chunk * kInputChunk;
    const auto first = static_cast<int>(col % kInputRun);
    const std::byte* run = in + from.element(token, col - first);
    // All loads come first, so that a GPU waits for them once.
    uint32_t codes[kInputChunk];
    NYBBLE_UNROLL
    for (int i = 0; i < kInputChunk; ++i) codes[i] = load<uint8_t>(run, byte_of(first + i));
    const float outer = load<float>(in + from.token_scales(), token), scale = block_scale(token, col);
    float values[kInputChunk];
    NYBBLE_UNROLL
    for (int i = 0; i < kInputChunk; ++i) {
      const float element =
          is_fp4(from.mode) ? decode_e2m1(codes[i] >> i % 2 * 4 & 15) : decode_e4m3(codes[i]);
      values[i] = wide_value(element, scale, to.dtype);
    }
    store_wide(out + to.element(token, col), to.dtype, values);
    if (chunk == 0) store(out + to.token_scales(), token, outer);
  }

 private:
  /// Of a channel's code, within its run.
  NYBBLE_HD int byte_of(int channel) const {
    if (from.form == InputForm::e4m3) return fp8_slot(channel, from.mode == Activations::w8a8);
    return is_fp4(from.mode) ? channel / 2 : channel;
  }

  NYBBLE_HD float block_scale(int64_t token, int64_t col) const {
    if (from.form == InputForm::e4m3) {
      return from.mode == Activations::fp8_block ? load<float>(in + from.piece_scale(token, col)) : 1;
    }
    const auto byte = load<uint8_t>(in + from.native_scale(token, col));
    return is_fp4(from.mode) ? decode_e4m3(byte) : decode_e8m0(byte);
  }
};

}  // namespace nybble
