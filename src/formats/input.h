// The layout of a quantised input. Like the packed layout, it is never written to disk.
//
//   buffer = elements [tokens][channels, padded with zeros to 128] | F32 [tokens] | block scales | a maximum
//
//   form     elements                              block scales
//   wide     element x block scale, in x's type    none
//   e4m3     codes, in the order of fp8_slot()     `fp8_block` only: F32 [channels / 128][tokens]
//   native   codes, low nibble first               bytes, in the order of native_scale_index()
//
// Each token's F32 multiplies its sums. In the e4m3 form, a mode whose block scales are powers of two takes
// the largest of them for the whole token, which moves only elements that fall below 2^-6.
#pragma once

#include "formats/elements.h"
#include "nybble/linear.h"

namespace nybble {

/// For 16-bit kernels, for Hopper's FP8 tensor cores, and for Blackwell's block-scaled ones.
enum class InputForm : uint8_t { wide, e4m3, native };

constexpr int kInputPiece = 128;  // Channels; the most that share a block scale.

NYBBLE_HD constexpr bool has_tensor_scale(Activations mode) {
  return mode == Activations::nvfp4 || mode == Activations::fp8_tensor;
}

NYBBLE_HD constexpr bool has_block_scales(Activations mode) {
  return mode != Activations::fp8 && mode != Activations::w8a8 && mode != Activations::fp8_tensor;
}

NYBBLE_HD constexpr bool is_fp4(Activations mode) {
  return mode == Activations::nvfp4 || mode == Activations::mxfp4;
}

NYBBLE_HD constexpr bool is_fp8(Activations mode) {
  return mode != Activations::automatic && mode != Activations::int8 && !is_fp4(mode);
}

/// The mode that rounds an input as the format rounds a weight.
constexpr Activations mode_like(Format format) {
  switch (format) {
    case Format::nvfp4: return Activations::nvfp4;
    case Format::mxfp4: return Activations::mxfp4;
    case Format::mxfp8: return Activations::mxfp8;
    case Format::fp8: return Activations::fp8;
    case Format::fp8_tensor: return Activations::fp8_tensor;
    case Format::fp8_block: return Activations::fp8_block;
  }
  return Activations::automatic;
}

/// `w8a8` is `fp8` for every weight but NVFP4, since no other needs rounding for FP8 tensor cores.
constexpr Activations mode_for(Activations mode, Format format) {
  return mode == Activations::w8a8 && format != Format::nvfp4 ? Activations::fp8 : mode;
}

/// The largest input of a mode that has a tensor scale, in units of that scale. Zero for the other modes.
constexpr float scaled_range(Activations mode) {
  return mode == Activations::nvfp4 ? kE2m1Max * kE4m3Max : mode == Activations::fp8_tensor ? kE4m3Max : 0;
}

/// Whether Blackwell multiplies it with a weight that is rounded in the same way.
NYBBLE_HD constexpr bool has_native_form(Activations mode) {
  return mode == Activations::nvfp4 || mode == Activations::mxfp8;
}

NYBBLE_HD constexpr int64_t padded_channels(int64_t cols) { return round_up(cols, kInputPiece); }
NYBBLE_HD constexpr int64_t piece_scale_pitch(int64_t tokens) { return round_up(tokens, 4); }

constexpr int kNativeScaleRows = 128;

/// cuBLASLt wants block scales in tiles of 128 rows x 4 blocks. `blocks`, of a row, is a multiple of 4.
NYBBLE_HD constexpr int64_t native_scale_index(int64_t row, int64_t block, int64_t blocks) {
  return 512 * (row / 128 * (blocks / 4) + block / 4) + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
}

struct InputLayout {
  InputForm form;
  Activations mode;
  DType dtype;
  int64_t tokens, cols;

  /// The bytes of so many elements.
  NYBBLE_HD int64_t element_bytes(int64_t count) const {
    return form == InputForm::wide ? count * size_of(dtype) : is_fp4(mode) ? count / 2 : count;
  }
  NYBBLE_HD int64_t element(int64_t token, int64_t col) const {
    return element_bytes(token * padded_channels(cols) + col);
  }

  NYBBLE_HD int block() const {
    return mode == Activations::nvfp4                                 ? 16
           : mode == Activations::mxfp4 || mode == Activations::mxfp8 ? 32
                                                                      : kInputPiece;
  }
  NYBBLE_HD int64_t blocks() const { return padded_channels(cols) / block(); }

  NYBBLE_HD int64_t block_scale_bytes() const {
    if (form == InputForm::native) return round_up(tokens, kNativeScaleRows) * blocks();
    return form == InputForm::e4m3 && mode == Activations::fp8_block
               ? 4 * piece_scale_pitch(tokens) * blocks()
               : 0;
  }

  NYBBLE_HD int64_t token_scales() const { return round_up(element(tokens, 0), 256); }
  NYBBLE_HD int64_t block_scales() const { return token_scales() + round_up(4 * tokens, 256); }
  NYBBLE_HD int64_t maximum() const { return block_scales() + round_up(block_scale_bytes(), 256); }
  NYBBLE_HD int64_t bytes() const { return maximum() + 256; }

  NYBBLE_HD int64_t piece_scale(int64_t token, int64_t col) const {
    return block_scales() + 4 * (col / kInputPiece * piece_scale_pitch(tokens) + token);
  }
  NYBBLE_HD int64_t native_scale(int64_t token, int64_t col) const {
    return block_scales() + native_scale_index(token, is_fp4(mode) ? col / 16 : col / 32, blocks());
  }
};

}  // namespace nybble
