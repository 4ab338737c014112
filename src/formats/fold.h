// From packed words to the E4M3 operands of FP8 wgmma, with the block scale folded into each element.
// The host compiles this too, for tests.
//
// A row's largest block goes to the top of E4M3's range, and the others lie below it:
//
//   mxfp4   v 2^(6 - d)        exact up to d = 14
//   nvfp4   v s 2^(5 - top)    rounded, since 1.5, 3 and 6 times a scale can have six bits
//   mxfp8   v 2^-d             exact but for what falls below 2^-6
//
// An operand register wants 4 consecutive k, and a word holds other ones. A dot product ignores their order,
// so the activations are stored to match: see fp8_slot(). E4M3 weights are packed in that order too.
#pragma once

#include "formats/packed.h"

namespace nybble {

/// Where channel k lies among a token's E4M3 codes. It stays within its 32, and for an NVFP4 weight within
/// its 16, so that a register has one scale.
NYBBLE_HD constexpr int fp8_slot(int k, bool for_nvfp4) {
  const int j = k / 8 % 4, t = k / 2 % 4, h = k % 2;
  return k / 32 * 32 + 4 * t + (for_nvfp4 ? j / 2 * 16 + 2 * h + j % 2 : 16 * h + j);
}

/// Unit weight = folded weight x this.
NYBBLE_HD constexpr float folded_unit(Format f) {
  return f == Format::nvfp4 ? 0x1p-4F : f == Format::mxfp4 ? 0x1p-5F : f == Format::mxfp8 ? 0x1p7F : 0x1p-8F;
}

/// Byte i of the result is the byte of (high, low) that nibble i of `selector` names, from 0 to 7.
NYBBLE_HD uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i) {
    result |= static_cast<uint32_t>((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 15) & 0xFF)
              << 8 * i;
  }
#endif
  return result;
}

/// The E4M3 codes of the eight E2M1 magnitudes under one scale byte.
struct alignas(8) FoldTable {
  uint32_t low, high;
};

NYBBLE_HD FoldTable fold_table(Format f, uint32_t byte) {
  const float s = float_of(unit_scale_bits(f, byte)) * (1 / folded_unit(f));
  return {encode_e4m3x4(0, 0.5F * s, s, 1.5F * s), encode_e4m3x4(2 * s, 3 * s, 4 * s, 6 * s)};
}

/// A row's two registers of the operand. Only NVFP4 has a second table.
template <Format kFormat>
NYBBLE_HD void fold_e2m1(uint32_t word, FoldTable first, FoldTable second, uint32_t (&out)[2]) {
  constexpr bool kNvfp4 = kFormat == Format::nvfp4;
  const uint32_t magnitudes = word & 0x77777777;
  if constexpr (kNvfp4) {
    out[0] = select_bytes(first.low, first.high, select_bytes(magnitudes, 0, 0x20));
    out[1] = select_bytes(second.low, second.high, select_bytes(magnitudes, 0, 0x31));
  } else {
    out[0] = select_bytes(first.low, first.high, magnitudes);
    out[1] = select_bytes(first.low, first.high, magnitudes >> 16);
  }
  out[0] |= select_bytes(word << 4, word, kNvfp4 ? 0x6240 : 0x5140) & 0x80808080;
  out[1] |= select_bytes(word << 4, word, kNvfp4 ? 0x7351 : 0x7362) & 0x80808080;
}

/// Bytes `r` and `r` + 2 of a word of MX scales as 2^-d in F16, for d up to 14.
NYBBLE_HD uint32_t mx_fold_multipliers(uint32_t word, int r) {
  return ((word << (r ? 2 : 10)) + 0x04000400) & 0x3C003C00;
}

}  // namespace nybble
