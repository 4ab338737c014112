// Conversions and arithmetic on a pair of 16-bit floats in one register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/device/ptx.cuh"
#include "nybble/types.h"

namespace nybble::cuda {

template <DType kType>
struct Pair {
  using Native = std::conditional_t<kType == DType::bf16, __nv_bfloat162, __half2>;

  NYBBLE_DEVICE static uint32_t from(float2 values) {
    if constexpr (kType == DType::bf16) {
      return bits(__float22bfloat162_rn(values));
    } else {
      return bits(__float22half2_rn(values));
    }
  }

  NYBBLE_DEVICE static float2 to_floats(uint32_t pair) {
    return {float(native(pair).x), float(native(pair).y)};
  }

  /// Both halves of `pair` times one half of `multipliers`; the broadcast is free. Subnormals are kept.
  NYBBLE_DEVICE static uint32_t times(uint32_t pair, uint32_t multipliers, int half) {
    const auto multiplier = half ? native(multipliers).y : native(multipliers).x;
    return bits(__hmul2(native(pair), Native(multiplier, multiplier)));
  }

  /// These two give what F32 arithmetic gives once it is rounded, and are never fused with each other.
  NYBBLE_DEVICE static uint32_t sum(uint32_t a, uint32_t b) { return bits(__hadd2_rn(native(a), native(b))); }
  NYBBLE_DEVICE static uint32_t product(uint32_t a, uint32_t b) {
    return bits(__hmul2_rn(native(a), native(b)));
  }

  /// The greater magnitudes, or NaN.
  NYBBLE_DEVICE static uint32_t largest(uint32_t a, uint32_t b) {
    return bits(__hmax2_nan(__habs2(native(a)), __habs2(native(b))));
  }

  /// The greater of `tops` and the magnitudes of `pair`, in which NaN and Inf count for nothing.
  NYBBLE_DEVICE static uint32_t finite_max(uint32_t tops, uint32_t pair) {
    return bits(__hmax2(native(tops), __habs2(__hfma2(native(pair), native(0), native(pair)))));
  }

 private:
  NYBBLE_DEVICE static Native native(uint32_t pair) { return reinterpret_cast<const Native&>(pair); }
  NYBBLE_DEVICE static uint32_t bits(const Native& pair) { return reinterpret_cast<const uint32_t&>(pair); }
};

}  // namespace nybble::cuda
