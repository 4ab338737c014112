// The packed layout, which every CPU and GPU kernel reads. It is never written to disk.
//
//   buffer = atoms [strips][columns] | factors F32 [rows] | row scales F32 [rows] | row notes [rows]
//
// An atom is 16 rows x 64 k; a strip is the atoms of 16 rows, contiguous along k. Rows and k are padded with
// zero codes to whole atoms. An atom holds one plane of 512 code bytes (FP8: two), then its scales.
//
// A plane is 32 lanes x 4 words, in the order that a warp needs for the A operand of mma.m16n8k16, so that a
// lane (g = lane / 4, t = lane % 4) loads 16 contiguous bytes and activations keep their natural order.
// Word w belongs to row g + 8 (w % 2); element_k() says where in that row each of its elements lies.
//
// fp8_block has the same words in another order, which wgmma can read as its B operand: [row / 8][plane][w /
// 2] of "core matrices", each 8 rows g of 4 words t. ldmatrix gives a lane the words that it has in other
// formats.
//
// Kernels do not compute with the true weight but with a "unit" weight, its multiple by a constant of the
// row, chosen so that it is exact in 16 bits and cheap to make. The row's factor undoes that in F32.
//
//   format     unit weight                    scale in the atom
//   nvfp4      v s 2^(1 - top)                byte 8 (e + 30 - top) + f, where s = 2^e (1 + f / 8)
//   mxfp4      v 2^(1 - d)                    byte 126 - d; d = top - the block's exponent
//   mxfp8      v 2^(7 - d)                    the same
//   fp8        v 2^-8                         none
//   fp8_block  v 2^-8 s 2^(14 - top)          F32 s 2^(14 - top)
//
// `top` is the exponent of the row's largest block scale s (NVFP4: one more if its f is 7). Scale byte 0
// marks a block whose codes are all zero. Byte scales are stored per g, in the order [16-block within the
// half (NVFP4 only)][32-k half][row g, row g + 8].
#pragma once

#include "formats/format.h"

namespace nybble {

constexpr int kAtomRows = 16;
constexpr int kAtomCols = 64;
constexpr int kPlaneBytes = 512;
constexpr int kCoreBytes = 128;
constexpr int kMaxScaleSpread = 125;  // Keeps 126 - d positive.

NYBBLE_HD constexpr int planes(Format f) { return is_fp4(f) ? 1 : 2; }
NYBBLE_HD constexpr int word_elements(Format f) { return is_fp4(f) ? 8 : 4; }
NYBBLE_HD constexpr int atom_code_bytes(Format f) { return planes(f) * kPlaneBytes; }

NYBBLE_HD constexpr int atom_scale_bytes(Format f) {
  if (has_byte_scales(f)) return kAtomRows * kAtomCols / block_size(f);
  return f == Format::fp8_block ? 16 : 0;  // One F32, padded to the granule of a copy.
}

/// No format, but a row-major weight in the input's 16-bit type. Hopper's decode kernel takes one as if it
/// were packed, because its copy engine can cut atoms out of it.
constexpr Format kPlain{0xFF};  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)

NYBBLE_HD constexpr int atom_bytes(Format f) {
  return f == kPlain ? 2 * kAtomRows * kAtomCols : atom_code_bytes(f) + atom_scale_bytes(f);
}

/// The byte in an atom at which word `w` of lane (g, t) starts.
NYBBLE_HD constexpr int word_offset(Format f, int plane, int g, int t, int w) {
  if (f == Format::fp8_block) return (4 * (w % 2) + 2 * plane + w / 2) * kCoreBytes + 16 * g + 4 * t;
  return plane * kPlaneBytes + (4 * g + t) * 16 + 4 * w;
}

/// The k, within the atom, of element `e` (a nibble or a byte, from the low end) of that word.
NYBBLE_HD constexpr int element_k(Format f, int plane, int t, int w, int e) {
  if (is_fp4(f)) return 32 * (w / 2) + 8 * (e % 4) + 2 * t + e / 4;
  return 32 * plane + 8 * e + 2 * t + w / 2;
}

/// The index, among an atom's scale bytes, of the one that covers (row, k).
NYBBLE_HD constexpr int scale_slot(Format f, int row, int k) {
  const int in_word = k / 32 * 2 + row / 8;
  return f == Format::nvfp4 ? row % 8 * 8 + k / 16 % 2 * 4 + in_word : row % 8 * 4 + in_word;
}

/// The F32 bits of the multiplier that a scale byte stands for. It applies to an E2M1 value as it is, and to
/// an E4M3 value times 2^-8. `Bits` is uint32_t or a vector of them.
template <class Bits>
NYBBLE_HD Bits unit_scale_bits(Format f, Bits byte) {
  if (f == Format::nvfp4) return (byte << 20) + (98U << 23);
  return (byte << 23) + ((f == Format::mxfp4 ? 2U : 16U) << 23);
}

/// What unpack() needs beside the row scale; no kernel reads it.
struct RowNote {
  int16_t top_exponent;
  int16_t divides;
};

struct PackedLayout {
  Format format;
  int64_t strips, columns;

  NYBBLE_HD explicit PackedLayout(const WeightShape& shape)
      : format(shape.format),
        strips(ceil_div(shape.rows, kAtomRows)),
        columns(ceil_div(shape.cols, kAtomCols)) {}

  NYBBLE_HD int64_t rows() const { return strips * kAtomRows; }
  NYBBLE_HD int64_t atom(int64_t strip, int64_t column) const {
    return (strip * columns + column) * atom_bytes(format);
  }
  NYBBLE_HD int64_t factors() const { return atom(strips, 0); }
  NYBBLE_HD int64_t row_scales() const { return factors() + rows() * 4; }
  NYBBLE_HD int64_t notes() const { return row_scales() + rows() * 4; }
  NYBBLE_HD int64_t bytes() const { return notes() + rows() * int64_t{sizeof(RowNote)}; }
};

NYBBLE_HD const float* row_factors(const PackedWeight& w) {
  return reinterpret_cast<const float*>(static_cast<const char*>(w.data) + PackedLayout(w.shape).factors());
}

}  // namespace nybble
