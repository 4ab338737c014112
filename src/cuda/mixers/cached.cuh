// Eight channels of a key or a value as the cache holds them, and as a tensor core takes them.
#pragma once

#include "cuda/device/chunks.cuh"

namespace nybble::cuda {

using Eight = Chunks<1, 4>;

template <DType kType, bool kFp8>
struct Cached {
  using Bits = uint4;
  static constexpr DType kOperand = kType;

  NYBBLE_DEVICE static Bits of(const Eight& values, float /*scale*/) { return query(values); }
  NYBBLE_DEVICE static uint4 operand(Bits bits) { return bits; }
  NYBBLE_DEVICE static uint4 query(const Eight& values) { return reinterpret_cast<const uint4&>(values); }
};

/// Codes become F16 by one instruction a pair, so the queries go to F16 too. Hopper's FP8 products would sum
/// too coarsely for a long context. The scales are left to the sums.
template <DType kType>
struct Cached<kType, true> {
  using Bits = uint2;
  static constexpr DType kOperand = DType::f16;

  NYBBLE_DEVICE static Bits of(const Eight& values, float scale) {
    const auto at = [&](int i) { return values.at(kType, 0, i) / scale; };
    return {encode_e4m3x4(at(0), at(1), at(2), at(3)), encode_e4m3x4(at(4), at(5), at(6), at(7))};
  }

  NYBBLE_DEVICE static uint4 operand(Bits bits) {
#if __CUDA_ARCH__ >= 890
    const uint2 low = ptx::e4m3_to_f16(bits.x), high = ptx::e4m3_to_f16(bits.y);
    return {low.x, low.y, high.x, high.y};
#else
    return in_f16([&](int, int i) { return decode_e4m3((i < 4 ? bits.x : bits.y) >> i % 4 * 8 & 0xFF); });
#endif
  }

  NYBBLE_DEVICE static uint4 query(const Eight& values) {
    return in_f16([&](int, int i) { return values.at(kType, 0, i); });
  }

 private:
  template <class Value>
  NYBBLE_DEVICE static uint4 in_f16(Value value) {
    return Cached<kOperand, false>::query(Eight::of(kOperand, value));
  }
};

}  // namespace nybble::cuda
