// From packed words to pairs of 16-bit floats, with shifts and masks alone. An element's bits are dropped
// onto the lowest exponent bits and the top mantissa bits, so its subnormals land on subnormals and the
// result is the element times a power of two:
//
//   bit          15 14 13 12 11 10  9  8  7  6  5  4
//   E2M1, BF16    s  .  .  .  .  .  .  e  e  m  .  .     v 2^-126
//   E2M1, F16     s  .  .  .  e  e  m  .  .  .  .  .     v 2^-14
//   E4M3, BF16    s  .  .  .  .  e  e  e  e  m  m  m     v 2^-120
//   E4M3, F16     s  .  e  e  e  e  m  m  m  .  .  .     v 2^-8
//
// One multiply then removes that power and applies the block scale. The host compiles this too, for tests.
#pragma once

#include "formats/portable.h"
#include "nybble/types.h"

namespace nybble {

/// `y` where `mask` is set, else `x`.
NYBBLE_HD uint32_t pick(uint32_t x, uint32_t y, uint32_t mask) {
#ifdef __CUDA_ARCH__
  uint32_t result;  // Spelled out, or the compiler folds the next mask in and ends with more instructions.
  asm("lop3.b32 %0, %1, %2, %3, 0xD8;" : "=r"(result) : "r"(x), "r"(y), "r"(mask));
  return result;
#else
  return (x & ~mask) | (y & mask);
#endif
}

/// Pair j receives nibbles j and j + 4. Two patterns fit in a half without overlapping, so signs and
/// magnitudes are merged for two pairs at once: 11 operations, of which the 4 left shifts are off the ALU
/// pipe.
template <DType kType>
NYBBLE_HD void widen_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  if constexpr (kType == DType::bf16) {
    constexpr uint32_t kSigns = 0x88008800, kMask = 0x81C081C0;
    const uint32_t a = pick(word << 2, word << 8, kSigns), b = pick(word >> 6, word, kSigns);
    pairs[0] = a << 4 & kMask, pairs[1] = a & kMask, pairs[2] = b << 4 & kMask, pairs[3] = b & kMask;
  } else {
    constexpr uint32_t kSigns = 0x80808080, kMask = 0x8E008E00;
    const uint32_t a = pick(word << 1, word << 4, kSigns), b = pick(word >> 3, word, kSigns);
    pairs[0] = a << 8 & kMask, pairs[1] = b << 8 & kMask, pairs[2] = a & kMask, pairs[3] = b & kMask;
  }
}

/// Byte `j` of the words that hold a row's even and odd k. Sign-extending them first lets one shift place
/// every field.
template <DType kType>
NYBBLE_HD uint32_t widen_e4m3(uint32_t even, uint32_t odd, int j) {
  uint32_t halves;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(halves) : "r"(even), "r"(odd), "r"(0xC480 + 0x1111 * j));
#else
  const auto extend = [](uint32_t byte) { return (byte & 0xFF) | (byte & 0x80 ? 0xFF00 : 0); };
  halves = extend(even >> 8 * j) | extend(odd >> 8 * j) << 16;
#endif
  return kType == DType::bf16 ? halves << 4 & 0x87F087F0 : halves << 7 & 0xBF80BF80;
}

/// Bytes `r` and `r` + 2 of a word of NVFP4 scales, as the multipliers that take widen_e2m1 to unit weights.
template <DType kType>
NYBBLE_HD uint32_t nvfp4_multipliers(uint32_t word, int r) {
  if constexpr (kType == DType::bf16) return pick(0x70007000, r ? word >> 4 : word << 4, 0x0FF00FF0);
  return (r ? word >> 1 : word << 7) & 0x7F807F80;
}

/// The same for MX scales: 2^(127 - d) in BF16.
NYBBLE_HD uint32_t mx_multipliers(uint32_t word, int r) {
  return pick(0x40004000, r ? word >> 1 : word << 7, 0x3F803F80);
}

/// 2^(15 - d) in F16, for d up to 29.
NYBBLE_HD uint32_t mx_f16_multipliers(uint32_t word, int r) { return word << (r ? 2 : 10) & 0x7C007C00; }

}  // namespace nybble
