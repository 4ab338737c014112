// What each Format is made of, and where things are in the portable form of a weight.
#pragma once

#include <type_traits>

#include "formats/elements.h"
#include "nybble/weight.h"

namespace nybble {

constexpr int kScaleTile = 128;  // The side of an `fp8_block` tile.

NYBBLE_HD constexpr bool is_fp4(Format f) { return f == Format::nvfp4 || f == Format::mxfp4; }
NYBBLE_HD constexpr bool is_mx(Format f) { return f == Format::mxfp4 || f == Format::mxfp8; }
NYBBLE_HD constexpr bool has_byte_scales(Format f) { return f == Format::nvfp4 || is_mx(f); }
NYBBLE_HD constexpr bool has_tensor_scale(Format f) { return f == Format::nvfp4 || f == Format::fp8_tensor; }

/// A row's length must be a multiple of this: the columns under one scale byte, where there are any.
NYBBLE_HD constexpr int block_size(Format f) { return f == Format::nvfp4 ? 16 : is_mx(f) ? 32 : 1; }

NYBBLE_HD constexpr int64_t code_bytes(Format f, int64_t elements) {
  return is_fp4(f) ? elements / 2 : elements;
}

NYBBLE_HD int64_t scale_rows(const WeightShape& s) {
  return has_byte_scales(s.format)       ? s.rows
         : s.format == Format::fp8_block ? ceil_div(s.rows, kScaleTile)
                                         : 0;
}

NYBBLE_HD int64_t scale_cols(const WeightShape& s) {
  if (s.format == Format::fp8_block) return ceil_div(s.cols, kScaleTile);
  return s.format == Format::nvfp4 ? s.cols / 16 : is_mx(s.format) ? s.cols / 32 : 0;
}

/// The index of the block scale that covers (row, col).
NYBBLE_HD int64_t scale_index(const WeightShape& s, int64_t row, int64_t col) {
  if (s.format == Format::fp8_block) return row / kScaleTile * scale_cols(s) + col / kScaleTile;
  return row * scale_cols(s) + (s.format == Format::nvfp4 ? col / 16 : col / 32);
}

NYBBLE_HD float element_at(const Weight& w, int64_t row, int64_t col) {
  const int64_t index = row * w.shape.cols + col;
  if (!is_fp4(w.shape.format)) return decode_e4m3(load<uint8_t>(w.codes, index));
  return decode_e2m1(load<uint8_t>(w.codes, index / 2) >> (index % 2 * 4));
}

NYBBLE_HD float block_scale_at(const Weight& w, int64_t row, int64_t col) {
  const int64_t index = scale_index(w.shape, row, col);
  if (w.shape.format == Format::nvfp4) return decode_e4m3(load<uint8_t>(w.block_scales, index));
  if (is_mx(w.shape.format)) return decode_e8m0(load<uint8_t>(w.block_scales, index));
  return w.shape.format == Format::fp8_block ? load<float>(w.block_scales, index) : 1;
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
    default: return f(FormatTag<Format::fp8>{});
  }
}

}  // namespace nybble
