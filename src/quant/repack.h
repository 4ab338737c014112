// Copies of a packed weight for kernels that cannot read it as it is. They live in one call's workspace.
// A piece is one row of one atom.
#pragma once

#include "formats/fold.h"
#include "formats/input.h"
#include "quant/pack.h"

namespace nybble {

/// NVFP4 to `fp8`, rounded as the FP8 kernel rounds it in registers. It gives `w8a8` the same meaning
/// anywhere.
struct FoldWeightPass {
  PackedWeight weight;
  char* out;

  NYBBLE_HD void operator()(int64_t row, int64_t column) const {
    const PackedLayout from(weight.shape), to({Format::fp8, weight.shape.rows, weight.shape.cols});
    const char* atom = static_cast<const char*>(weight.data) + from.atom(row / kAtomRows, column);
    const int r = static_cast<int>(row % kAtomRows);
    AtomRow<Format::nvfp4> nibbles;
    AtomRow<Format::fp8> bytes;
    nibbles.read_from(atom, r);
    for (int block = 0; block < kAtomCols; block += 16) {
      const auto byte = load<uint8_t>(atom + kPlaneBytes, scale_slot(Format::nvfp4, r, block));
      const FoldTable table = fold_table(Format::nvfp4, byte);
      for (int k = block; k < block + 16; ++k) {
        const uint32_t code = nibbles.codes[k / 2] >> k % 2 * 4;
        bytes.codes[k] =
            static_cast<uint8_t>(select_bytes(table.low, table.high, code & 7) | (code & 8) << 4);
      }
    }
    bytes.write_to(out + to.atom(row / kAtomRows, column), r);
    constexpr float kRatio = folded_unit(Format::nvfp4) / folded_unit(Format::fp8);
    if (column > 0) return;
    store(out + to.factors(), row, row_factors(weight)[row] * kRatio);
    store(out + to.row_scales(), row, row_factors(weight)[row] * folded_unit(Format::nvfp4));
    store(out + to.notes(), row, RowNote{});
  }
};

/// Unit weight = native weight x this.
NYBBLE_HD constexpr float native_unit(Format f) { return f == Format::nvfp4 ? 0x1p-7F : 0x1p7F; }

/// Rows of an NVFP4 or MXFP8 weight as cuBLASLt takes them: like the native form of formats/input.h, and
/// exact. It runs over whole tiles of scales and padded channels, and writes zeros outside the weight.
template <Format kFormat>
struct NativeWeightPass {
  PackedWeight weight;
  int64_t first_row;
  std::byte *codes, *scales;

  NYBBLE_HD void operator()(int64_t row, int64_t column) const {
    const PackedLayout layout(weight.shape);
    const int64_t cols = padded_channels(weight.shape.cols), col = column * kAtomCols;
    const bool inside = first_row + row < layout.rows() && column < layout.columns;
    const char* atom = static_cast<const char*>(weight.data) +
                       (inside ? layout.atom((first_row + row) / kAtomRows, column) : 0);
    const int r = static_cast<int>(row % kAtomRows);
    AtomRow<kFormat> part;
    if (inside) part.read_from(atom, r);
    auto* words = reinterpret_cast<uint64_t*>(codes + code_bytes(kFormat, row * cols + col));
    constexpr int kWords = code_bytes(kFormat, kAtomCols) / 8;
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = load<uint64_t>(part.codes, i);
    for (int k = 0; k < kAtomCols; k += block_size(kFormat)) {
      const uint32_t byte =
          inside ? load<uint8_t>(atom + atom_code_bytes(kFormat), scale_slot(kFormat, r, k)) : 0;
      const uint32_t scale =
          kFormat == Format::mxfp8 ? byte + 1 : encode_e4m3(float_of(unit_scale_bits(kFormat, byte)) * 128);
      store(scales, native_scale_index(row, (col + k) / block_size(kFormat), cols / block_size(kFormat)),
            static_cast<uint8_t>(byte == 0 ? 0 : scale));
    }
  }
};

}  // namespace nybble
