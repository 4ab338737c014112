// Reading the packed atoms into vectors, over a `Simd` that supplies:
//
//   kLanes, kTileTokens     the vector width, and how many tokens' sums fit in the registers
//   Floats, Words           vectors of kLanes floats and of kLanes uint32_t
//   widen_bytes(p)          kLanes bytes, zero-extended
//   repeat4(p)              four floats, repeated over the vector
#pragma once

#include "cpu/kernels.h"

namespace nybble::cpu {

template <class Simd, Format kFormat>
struct Atoms {
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;

  static constexpr int kLanes = Simd::kLanes, kScaleBytes = atom_scale_bytes(kFormat);
  static constexpr int kPanelRows = greater(kAtomRows, 2 * kLanes);
  static constexpr int kPanelVectors = kPanelRows / kLanes;

  using Scales = float[kAtomRows * kAtomCols / 16];

  /// An atom's scales as multipliers, indexed by scale_slot(); an F32 scale goes to [0].
  NYBBLE_HD static void decode_scales(const char* atom, Scales& scales) {
    const char* stored = atom + atom_code_bytes(kFormat);
    if constexpr (has_byte_scales(kFormat)) {
      NYBBLE_UNROLL
      for (int i = 0; i < kScaleBytes; i += kLanes) {
        store(scales + i, 0, unit_scale_bits(kFormat, Simd::widen_bytes(stored + i)));
      }
    } else {
      scales[0] = kFormat == Format::fp8_block ? load<float>(stored) : 1;
    }
  }

  /// The scales of each 16 k, with rows first_row .. first_row + kLanes in the lanes.
  NYBBLE_HD static void scales_by_row(const char* atom, int first_row, Floats (&by_16)[4]) {
    alignas(64) Scales scales;
    decode_scales(atom, scales);
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      Floats gathered = {};
      NYBBLE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        gathered[lane] =
            scales[has_byte_scales(kFormat) ? scale_slot(kFormat, row_of(first_row, lane), 16 * i) : 0];
      }
      by_16[i] = gathered;
    }
  }

  /// Word `w`, which is 0 or 2, of the same rows.
  NYBBLE_HD static Words words_by_row(const char* atom, int first_row, int plane, int t, int w) {
    Words words = {};
    NYBBLE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = row_of(first_row, lane);
      words[lane] = load<uint32_t>(atom + word_offset(plane, row & 7, t, w + (row >> 3)));
    }
    return words;
  }

 private:
  /// first_row + lane, spelled so that the compiler sees the low bits as constants.
  NYBBLE_HD static int row_of(int first_row, int lane) { return (first_row & (kAtomRows - kLanes)) | lane; }
};

}  // namespace nybble::cpu
