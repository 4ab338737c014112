// What each Format is made of, and where things are in the portable form of a weight.
#pragma once

#include <type_traits>

#include "formats/elements.h"
#include "nybble/weight.h"

namespace nybble {

constexpr int kScaleTile = 128;  // The side of an `fp8_block` tile.

enum class BlockScale : uint8_t { none, e4m3, e8m0, f32 };

/// What quantising fits the row scales to. With `none` they are 1, since the block scales have the range.
enum class RowScale : uint8_t { none, per_row, per_tensor };

struct FormatTraits {
  int element_bits;  // 4 is E2M1, and 8 is E4M3.
  BlockScale block_scale;
  int block_rows, block_cols;  // The elements under one block scale.
  RowScale row_scale;
};

/// The table of formats. It is a switch without a default, so the compiler asks for a new format's row.
NYBBLE_HD constexpr FormatTraits traits_of(Format format) {
  switch (format) {
    case Format::nvfp4: return {4, BlockScale::e4m3, 1, 16, RowScale::per_tensor};
    case Format::mxfp4: return {4, BlockScale::e8m0, 1, 32, RowScale::none};
    case Format::mxfp8: return {8, BlockScale::e8m0, 1, 32, RowScale::none};
    case Format::fp8: return {8, BlockScale::none, 1, 1, RowScale::per_row};
    case Format::fp8_tensor: return {8, BlockScale::none, 1, 1, RowScale::per_tensor};
    case Format::fp8_block: return {8, BlockScale::f32, kScaleTile, kScaleTile, RowScale::none};
  }
  return {};  // No Format has this value, and check_shape() refuses it.
}

NYBBLE_HD constexpr bool is_fp4(Format f) { return traits_of(f).element_bits == 4; }
NYBBLE_HD constexpr bool is_mx(Format f) { return traits_of(f).block_scale == BlockScale::e8m0; }
NYBBLE_HD constexpr bool has_byte_scales(Format f) {
  return traits_of(f).block_scale == BlockScale::e4m3 || is_mx(f);
}
NYBBLE_HD constexpr bool has_tensor_scale(Format f) { return traits_of(f).row_scale == RowScale::per_tensor; }

/// A row's length must be a multiple of this: the columns under one scale byte, where there are any.
NYBBLE_HD constexpr int block_size(Format f) { return has_byte_scales(f) ? traits_of(f).block_cols : 1; }

NYBBLE_HD constexpr int64_t code_bytes(Format f, int64_t elements) {
  return is_fp4(f) ? elements / 2 : elements;
}

/// value / size, for the side of a block. Those are powers of two, and a true division would be the slowest
/// step of a pass.
NYBBLE_HD constexpr int64_t in_blocks(int64_t value, int size) {
  return size == 16           ? value / 16
         : size == 32         ? value / 32
         : size == kScaleTile ? value / kScaleTile
                              : value / size;
}

NYBBLE_HD int64_t scale_rows(const WeightShape& s) {
  if (has_byte_scales(s.format)) return s.rows;
  return traits_of(s.format).block_scale == BlockScale::none ? 0 : ceil_div(s.rows, kScaleTile);
}

NYBBLE_HD int64_t scale_cols(const WeightShape& s) {
  const FormatTraits traits = traits_of(s.format);
  return traits.block_scale == BlockScale::none
             ? 0
             : in_blocks(s.cols + traits.block_cols - 1, traits.block_cols);
}

/// The index of the block scale that covers (row, col).
NYBBLE_HD int64_t scale_index(const WeightShape& s, int64_t row, int64_t col) {
  const FormatTraits traits = traits_of(s.format);
  if (traits.block_scale == BlockScale::none) return 0;
  return (traits.block_rows == 1 ? row : row / kScaleTile) * scale_cols(s) +
         in_blocks(col, traits.block_cols);
}

NYBBLE_HD float element_at(const Weight& w, int64_t row, int64_t col) {
  const int64_t index = row * w.shape.cols + col;
  if (!is_fp4(w.shape.format)) return decode_e4m3(load<uint8_t>(w.codes, index));
  return decode_e2m1(load<uint8_t>(w.codes, index / 2) >> (index % 2 * 4));
}

NYBBLE_HD float block_scale_at(const Weight& w, int64_t row, int64_t col) {
  const int64_t index = scale_index(w.shape, row, col);
  switch (traits_of(w.shape.format).block_scale) {
    case BlockScale::e4m3: return decode_e4m3(load<uint8_t>(w.block_scales, index));
    case BlockScale::e8m0: return decode_e8m0(load<uint8_t>(w.block_scales, index));
    case BlockScale::f32: return load<float>(w.block_scales, index);
    case BlockScale::none: break;
  }
  return 1;
}

template <Format kFormat>
using FormatTag = std::integral_constant<Format, kFormat>;

/// Calls `f` with the format as a compile-time tag. `fp8_tensor` is stored as `fp8`, and arrives as that.
template <class F>
decltype(auto) with_format(Format format, F&& f) {
  switch (format) {
    case Format::nvfp4: return f(FormatTag<Format::nvfp4>{});
    case Format::mxfp4: return f(FormatTag<Format::mxfp4>{});
    case Format::mxfp8: return f(FormatTag<Format::mxfp8>{});
    case Format::fp8_block: return f(FormatTag<Format::fp8_block>{});
    case Format::fp8:
    case Format::fp8_tensor: return f(FormatTag<Format::fp8>{});
  }
  throw Error("expected a Format, found another value");
}

}  // namespace nybble
