// The loops on 128-bit generic vectors, which compile for any processor.
#include "cpu/loops.h"

namespace nybble::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4, kTileTokens = 2;
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));

  static Words widen_bytes(const char* bytes) {
    return Words{load<uint8_t>(bytes, 0), load<uint8_t>(bytes, 1), load<uint8_t>(bytes, 2),
                 load<uint8_t>(bytes, 3)};
  }

  static Floats repeat4(const float* values) { return load<Floats>(values); }

  static void e2m1(Words words, Floats (&out)[8]) {
    NYBBLE_UNROLL
    for (int e = 0; e < 8; ++e) out[e] = minifloat<4, 1, 1>(words << (28 - 4 * e));
  }

  static void e4m3(Words words, Floats (&out)[4]) {
    NYBBLE_UNROLL
    for (int e = 0; e < 4; ++e) out[e] = minifloat<8, 3, 7 + 8>(words << (24 - 8 * e));
  }

  /// minifloat_value() on the top kBits of each word, with its sign.
  template <int kBits, int kMantissa, int kBias>
  static Floats minifloat(Words top) {
    const Words code = (top & ~kSignBit) >> (32 - kBits);
    const auto normal = reinterpret_cast<Floats>((code << (23 - kMantissa)) + ((127 - kBias) << 23));
    const Floats subnormal = 2 * normal - pow2(1 - kBias);
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(subnormal < normal ? subnormal : normal) |
                                    (top & kSignBit));
  }
};

}  // namespace

Kernels portable_kernels(Format format) { return kernels_for<Portable>(format); }

}  // namespace nybble::cpu
