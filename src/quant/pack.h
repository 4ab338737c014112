// Between the portable form of a weight and the layout of formats/packed.h.
#pragma once

#include <cmath>

#include "formats/packed.h"
#include "quant/quantize.h"

namespace nybble {

NYBBLE_HD bool codes_are_zero(Format format, const uint8_t* codes, int64_t bytes) {
  for (int64_t i = 0; i < bytes; ++i) {
    if (codes[i] & (is_fp4(format) ? 0x77 : 0x7F)) return false;
  }
  return true;
}

/// One row of one atom, in the portable order and padded with zeros.
template <Format kFormat>
struct AtomRow {
  static constexpr int kBits = 32 / word_elements(kFormat);
  static constexpr int kWords = 8 * planes(kFormat);
  static constexpr uint32_t kMask = (1U << kBits) - 1;

  uint8_t codes[code_bytes(kFormat, kAtomCols)] = {};

  NYBBLE_HD void write_to(char* atom, int row) const {
    for_each_word(row, [&](int offset, int plane, int t, int w) {
      uint32_t word = 0;
      for (int e = 0; e < word_elements(kFormat); ++e) {
        const int bit = element_k(kFormat, plane, t, w, e) * kBits;
        word |= (codes[bit / 8] >> bit % 8 & kMask) << e * kBits;
      }
      *reinterpret_cast<uint32_t*>(atom + offset) = word;
    });
  }

  NYBBLE_HD void read_from(const char* atom, int row) {
    for_each_word(row, [&](int offset, int plane, int t, int w) {
      const uint32_t word = *reinterpret_cast<const uint32_t*>(atom + offset);
      for (int e = 0; e < word_elements(kFormat); ++e) {
        const int bit = element_k(kFormat, plane, t, w, e) * kBits;
        codes[bit / 8] |= static_cast<uint8_t>((word >> e * kBits & kMask) << bit % 8);
      }
    });
  }

 private:
  template <class F>
  NYBBLE_HD static void for_each_word(int row, F f) {
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int plane = i / 8, t = i / 2 % 4, w = i % 2 * 2;
      f(word_offset(kFormat, plane, row % 8, t, w + row / 8), plane, t, w);
    }
  }
};

/// First pass, one piece a row: finds the row's top exponent, and from it the factor.
/// The report's maximum is the widest scale spread.
struct PackRowsPass {
  Weight weight;
  char* packed;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t /*piece*/) const {
    const PackedLayout layout(weight.shape);
    const bool real = row < weight.shape.rows;
    // Padding rows share an atom, and so an F32 block scale, with the last real row.
    const int top = top_exponent(lesser(row, weight.shape.rows - 1));
    const float scale = real ? load<float>(weight.row_scales, row) : 0;
    const double multiplier = real && weight.row_scales_divide ? 1 / double{scale} : scale;
    const auto factor = static_cast<float>(ldexp(multiplier, top + unit_exponent(weight.shape.format)));
    if (real && !is_valid_row_scale(weight, row)) report->flag(Fault::row_scale, row, 0);
    if (!is_valid_scale(factor)) report->flag(Fault::overflow, row, 0);
    store(packed + layout.factors(), row, factor);
    store(packed + layout.row_scales(), row, scale);
    store(packed + layout.notes(), row, RowNote{static_cast<int16_t>(top), weight.row_scales_divide});
  }

 private:
  /// True weight = unit weight x 2^(top + this) x row scale.
  NYBBLE_HD static int unit_exponent(Format format) {
    switch (format) {
      case Format::nvfp4:
      case Format::mxfp4: return -1;
      case Format::mxfp8: return -7;
      case Format::fp8_block: return -6;
      case Format::fp8:
      case Format::fp8_tensor: break;
    }
    return 8;
  }

  /// MX blocks of zeros are left out, since producers give them any scale they like.
  NYBBLE_HD int top_exponent(int64_t row) const {
    const WeightShape& shape = weight.shape;
    const bool mx = is_mx(shape.format);
    if (scale_rows(shape) == 0) return 0;
    const uint8_t* codes =
        static_cast<const uint8_t*>(weight.codes) + code_bytes(shape.format, row * shape.cols);
    int top = -1000, bottom = 1000;
    for (int64_t col = 0; col < shape.cols;
         col += has_byte_scales(shape.format) ? block_size(shape.format) : kScaleTile) {
      const float scale = block_scale_at(weight, row, col);
      if (scale == 0 || !is_valid_scale(scale)) continue;
      if (mx &&
          codes_are_zero(shape.format, codes + code_bytes(shape.format, col), code_bytes(shape.format, 32))) {
        continue;
      }
      // An NVFP4 scale stays an E4M3 value when it is lifted to the top exponent, where 1.875 would be NaN.
      const int exponent = ilogbf(shape.format == Format::nvfp4 ? scale * 1.07F : scale);
      top = greater(top, exponent), bottom = lesser(bottom, exponent);
    }
    if (top < bottom) return 0;
    if (top - bottom > kMaxScaleSpread) report->flag(Fault::scale_spread, row, 0);
    if (shape.format != Format::nvfp4)
      raise_to(&report->maximum, top - bottom);  // E4M3 scales suit any kernel.
    return top;
  }
};

/// Second pass: a piece is one row of one atom.
template <Format kFormat>
struct PackAtomsPass {
  Weight weight;
  char* packed;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t column) const {
    const PackedLayout layout(weight.shape);
    char* atom = packed + layout.atom(row / kAtomRows, column);
    char* scales = atom + atom_code_bytes(kFormat);
    const int r = static_cast<int>(row % kAtomRows),
              top = load<RowNote>(packed + layout.notes(), row).top_exponent;
    const int64_t col = column * kAtomCols;
    const int64_t count = row < weight.shape.rows ? lesser<int64_t>(kAtomCols, weight.shape.cols - col) : 0;

    AtomRow<kFormat> part;
    const int64_t source = code_bytes(kFormat, row * weight.shape.cols + col);
    for (int i = 0; i < code_bytes(kFormat, count); ++i) {
      part.codes[i] = load<uint8_t>(weight.codes, source + i);
      if (!is_fp4(kFormat) && is_nan_e4m3(part.codes[i])) report->flag(Fault::nan_code, row, col + i);
    }
    if constexpr (has_byte_scales(kFormat)) {
      for (int k = 0; k < kAtomCols; k += block_size(kFormat)) {
        const float scale = k < count ? checked_scale(row, col + k) : 0;
        store(scales, scale_slot(kFormat, r, k), recode(scale, top, part.codes + code_bytes(kFormat, k)));
      }
    } else if constexpr (kFormat == Format::fp8_block) {
      if (count > 0 && block_scale_at(weight, row, col) == 0) part = {};  // Prefill counts on that.
      if (r < 4) store(scales, r, r == 0 ? ldexpf(checked_scale(row, col), 14 - top) : 0.F);
    }
    part.write_to(atom, r);
  }

 private:
  NYBBLE_HD float checked_scale(int64_t row, int64_t col) const {
    const float scale = block_scale_at(weight, row, col);
    if (!is_valid_scale(scale)) report->flag(Fault::block_scale, row, col);
    return scale;
  }

  /// No byte multiplies by zero, so the codes under a zero scale are cleared.
  NYBBLE_HD static uint8_t recode(float scale, int top, uint8_t* codes) {
    constexpr int kBytes = code_bytes(kFormat, block_size(kFormat));
    if (scale == 0) {
      memset(codes, 0, kBytes);
      return 0;
    }
    if (kFormat == Format::nvfp4) return static_cast<uint8_t>((bits_of(scale) >> 20) - 8 * (97 + top));
    const int exponent = static_cast<int>(bits_of(scale) >> 23) - 127;
    return codes_are_zero(kFormat, codes, kBytes) ? 0 : static_cast<uint8_t>(126 - (top - exponent));
  }
};

/// A piece is one row of one atom. The report's maximum says whether the row scales divide.
template <Format kFormat>
struct UnpackPass {
  const char* packed;
  MutableWeight out;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t column) const {
    const WeightShape& shape = out.shape;
    const PackedLayout layout(shape);
    const char* atom = packed + layout.atom(row / kAtomRows, column);
    const char* scales = atom + atom_code_bytes(kFormat);
    const auto note = load<RowNote>(packed + layout.notes(), row);
    const int r = static_cast<int>(row % kAtomRows);
    const int64_t col = column * kAtomCols, count = lesser<int64_t>(kAtomCols, shape.cols - col);

    AtomRow<kFormat> part;
    part.read_from(atom, r);
    const int64_t target = code_bytes(kFormat, row * shape.cols + col);
    for (int i = 0; i < code_bytes(kFormat, count); ++i) store(out.codes, target + i, part.codes[i]);
    if constexpr (has_byte_scales(kFormat)) {
      for (int k = 0; k < count; k += block_size(kFormat)) {
        const uint32_t byte = load<uint8_t>(scales, scale_slot(kFormat, r, k));
        const uint32_t scale = kFormat == Format::nvfp4
                                   ? encode_e4m3(float_of((byte + 8 * (97 + note.top_exponent)) << 20))
                                   : byte + 1 + note.top_exponent;
        store(out.block_scales, scale_index(shape, row, col + k),
              static_cast<uint8_t>(byte == 0 ? 0 : scale));
      }
    } else if constexpr (kFormat == Format::fp8_block) {
      if (row % kScaleTile == 0 && col % kScaleTile == 0) {
        store(out.block_scales, scale_index(shape, row, col),
              ldexpf(load<float>(scales), note.top_exponent - 14));
      }
    }
    if (column == 0) {
      store(out.row_scales, row, load<float>(packed + layout.row_scales(), row));
      raise_to(&report->maximum, note.divides);
    }
  }
};

}  // namespace nybble
