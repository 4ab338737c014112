// Element codecs. Encoders round to nearest, ties to even. They have no branches that a compiler cannot turn
// into selects, so loops over them vectorise.
//
//   E2M1  sign, then an index into 0 0.5 1 1.5 2 3 4 6. No NaN or Inf; code 8 is -0.
//   E4M3  sign, 4 exponent bits (bias 7), 3 mantissa bits. Largest 448, least step 2^-9; 7F and FF are NaN.
//   E8M0  2^(byte - 127). No sign and no zero; FF is NaN.
#pragma once

#include "formats/portable.h"
#include "nybble/types.h"

namespace nybble {

constexpr float kE2m1Max = 6;
constexpr float kE4m3Max = 448;
constexpr uint32_t kSignBit = 0x80000000;
constexpr uint32_t kInfBits = 0x7F800000;
constexpr uint32_t kNanBits = 0x7FC00000;

NYBBLE_HD uint32_t magnitude_bits(float value) { return bits_of(value) & ~kSignBit; }

/// Drops the low `shift` bits, rounding to nearest even. A carry runs into the exponent, as it should.
NYBBLE_HD uint32_t round_off(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

/// The magnitude of a small float with kMantissa bits and subnormals. No step makes an F32 subnormal, which
/// some CPUs compute slowly and others flush.
template <int kMantissa, int kBias>
NYBBLE_HD float minifloat_value(uint32_t code) {
  const float normal = float_of((code << (23 - kMantissa)) + ((127 - kBias) << 23));
  return lesser(normal, 2 * normal - pow2(1 - kBias));
}

/// The inverse, for a magnitude within range. Adding `magic` makes the FPU round a subnormal for us.
template <int kMantissa, int kBias>
NYBBLE_HD uint32_t minifloat_code(float magnitude) {
  const float magic = pow2(24 - kBias - kMantissa);
  const uint32_t subnormal = bits_of(magnitude + magic) - bits_of(magic);
  const uint32_t normal = round_off(bits_of(magnitude), 23 - kMantissa) - ((127 - kBias) << kMantissa);
  return magnitude < pow2(1 - kBias) ? subnormal : normal;
}

NYBBLE_HD float decode_e2m1(uint32_t code) {
  return float_of(bits_of(minifloat_value<1, 1>(code & 7)) | (code & 8) << 28);
}

/// Saturates at 6. The value must not be NaN.
NYBBLE_HD uint32_t encode_e2m1(float value) {
  return minifloat_code<1, 1>(lesser(float_of(magnitude_bits(value)), kE2m1Max)) | (value < 0 ? 8 : 0);
}

/// Decoding what was encoded, in fewer steps: a sum with `magic` has the element's step as its last bit.
template <int kMantissa, int kBias>
NYBBLE_HD float round_to_minifloat(float value, float largest) {
#ifdef __CUDA_ARCH__  // Comparisons and bit operations run at half the rate of an FMA.
  const float magnitude = fminf(fabsf(value), largest), lift = pow2(23 - kMantissa);
  const float binade = float_of(bits_of(fmaxf(magnitude, pow2(1 - kBias))) & kInfBits);
  return copysignf(fmaf(binade, -lift, fmaf(binade, lift, magnitude)), value);
#else
  const uint32_t magnitude = lesser(magnitude_bits(value), bits_of(largest));
  const float magic =
      float_of((greater(magnitude, bits_of(pow2(1 - kBias))) & kInfBits) + ((23 - kMantissa) << 23));
  return float_of(bits_of(float_of(magnitude) + magic - magic) | (bits_of(value) & kSignBit));
#endif
}

NYBBLE_HD float round_to_e2m1(float value) { return round_to_minifloat<1, 1>(value, kE2m1Max); }
NYBBLE_HD float round_to_e4m3(float value) { return round_to_minifloat<3, 7>(value, kE4m3Max); }

NYBBLE_HD bool is_nan_e4m3(uint32_t code) { return (code & 0x7F) == 0x7F; }

NYBBLE_HD float decode_e4m3(uint32_t code) {
  const uint32_t magnitude = is_nan_e4m3(code) ? kNanBits : bits_of(minifloat_value<3, 7>(code & 0x7F));
  return float_of(magnitude | (code & 0x80) << 24);
}

/// Saturates at 448. The value must not be NaN.
NYBBLE_HD uint32_t encode_e4m3(float value) {
  return minifloat_code<3, 7>(lesser(float_of(magnitude_bits(value)), kE4m3Max)) |
         (bits_of(value) >> 24 & 0x80);
}

/// Four codes, from the low byte. Saturates at 448, and keeps NaN.
NYBBLE_HD uint32_t encode_e4m3x4(float a, float b, float c, float d) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint32_t codes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "mov.b32 %0, {l, h};}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
#else
  const auto code = [](float value) { return magnitude_bits(value) > kInfBits ? 0x7F : encode_e4m3(value); };
  return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
#endif
}

NYBBLE_HD float decode_e8m0(uint32_t byte) {
  return float_of(byte == 0      ? 0x00400000
                  : byte == 0xFF ? kNanBits
                                 : byte << 23);  // 2^-127 is subnormal in F32.
}

/// The smallest scale under which `block_max` does not exceed `element_max`. Comparing bit patterns rounds
/// nothing: the exponent of the quotient goes up by one exactly when the mantissa is the larger.
NYBBLE_HD uint32_t encode_e8m0_covering(float block_max, float element_max) {
  const auto difference = static_cast<int32_t>(bits_of(block_max) - bits_of(element_max));
  return static_cast<uint32_t>(greater(((difference + 0x7FFFFF) >> 23) + 127, 0));
}

NYBBLE_HD float decode_bf16(uint32_t code) { return float_of(code << 16); }

NYBBLE_HD uint16_t encode_bf16(float value) {
  return static_cast<uint16_t>(magnitude_bits(value) > kInfBits ? 0x7FC0 : round_off(bits_of(value), 16));
}

NYBBLE_HD float decode_f16(uint32_t code) {
  const uint32_t low = code & 0x7FFF;
  const uint32_t magnitude = low >= 0x7C00 ? kInfBits | low << 13 : bits_of(minifloat_value<10, 15>(low));
  return float_of(magnitude | (code & 0x8000) << 16);
}

NYBBLE_HD uint16_t encode_f16(float value) {
  const uint32_t magnitude = magnitude_bits(value);
  const uint32_t code = minifloat_code<10, 15>(lesser(float_of(magnitude), 65536.F));  // 2^16 encodes as Inf.
  return static_cast<uint16_t>((magnitude > kInfBits ? 0x7E00 : code) | (bits_of(value) >> 16 & 0x8000));
}

/// Two values of a 16-bit type, the first in the low half.
NYBBLE_HD uint32_t encode_pair(DType dtype, float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t bf16, f16;
  asm("cvt.rn.bf16x2.f32 %0, %3, %2; cvt.rn.f16x2.f32 %1, %3, %2;"
      : "=r"(bf16), "=r"(f16)
      : "f"(low), "f"(high));
  return dtype == DType::f16 ? f16 : bf16;
#else
  return dtype == DType::f16 ? encode_f16(low) | uint32_t{encode_f16(high)} << 16
                             : encode_bf16(low) | uint32_t{encode_bf16(high)} << 16;
#endif
}

/// Half 0 of such a pair is the low one.
NYBBLE_HD float decode_half(DType dtype, uint32_t pair, int half) {
  if (dtype == DType::bf16) return float_of(half == 0 ? pair << 16 : pair & 0xFFFF0000);
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair >> 16 * half)));
  return value;
#else
  return decode_f16(pair >> 16 * half & 0xFFFF);
#endif
}

NYBBLE_HD float round_to(DType dtype, float value) {
  if (dtype == DType::bf16) return float_of(encode_pair(dtype, 0, value));
  return dtype == DType::f16 ? decode_half(dtype, encode_pair(dtype, value, 0), 0) : value;
}

NYBBLE_HD constexpr int size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

/// Converts `count` elements of a dense matrix to F32, starting at (row, col).
NYBBLE_HD void read_floats(const Matrix& matrix, int64_t row, int64_t col, int64_t count, float* out) {
  const int64_t at = row * matrix.stride + col;
  const void* data = matrix.data;
  if (matrix.dtype == DType::bf16) {
    for (int64_t i = 0; i < count; ++i) out[i] = decode_bf16(load<uint16_t>(data, at + i));
  } else if (matrix.dtype == DType::f16) {
    for (int64_t i = 0; i < count; ++i) out[i] = decode_f16(load<uint16_t>(data, at + i));
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = load<float>(data, at + i);
  }
}

/// One element, which must be aligned. A caller that knows the matrix's type may pass it, which spares the
/// branch.
NYBBLE_HD float float_at(const Matrix& matrix, int64_t row, int64_t col, DType dtype) {
  const int64_t at = row * matrix.stride + col;
  if (dtype == DType::f32) return static_cast<const float*>(matrix.data)[at];
  return decode_half(dtype, static_cast<const uint16_t*>(matrix.data)[at], 0);
}

NYBBLE_HD float float_at(const Matrix& matrix, int64_t row, int64_t col) {
  return float_at(matrix, row, col, matrix.dtype);
}

NYBBLE_HD void write_floats(const MutableMatrix& matrix, int64_t row, int64_t col, int64_t count,
                            const float* values) {
  const int64_t at = row * matrix.stride + col;
  void* data = matrix.data;
  if (matrix.dtype == DType::bf16) {
    for (int64_t i = 0; i < count; ++i) store(data, at + i, encode_bf16(values[i]));
  } else if (matrix.dtype == DType::f16) {
    for (int64_t i = 0; i < count; ++i) store(data, at + i, encode_f16(values[i]));
  } else {
    for (int64_t i = 0; i < count; ++i) store(data, at + i, values[i]);
  }
}

}  // namespace nybble
