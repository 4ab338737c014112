// The loops on 128-bit generic vectors, which compile for any processor.
#include "cpu/isa/loops.h"

namespace nybble::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4, kTileTokens = 2;
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Bytes = uint8_t __attribute__((vector_size(16)));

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

  static Words look_up(const ByteTable& table, Words words) {
    auto bytes = reinterpret_cast<Bytes>(words);
    for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
    return reinterpret_cast<Words>(bytes);
  }

  static Words negate(Words bytes) { return reinterpret_cast<Words>(-reinterpret_cast<Bytes>(bytes)); }

  static Words mac(Words sums, Words u, Words s) {
    using Unsigned = uint16_t __attribute__((vector_size(16)));
    const auto left = reinterpret_cast<Unsigned>(u), right = reinterpret_cast<Unsigned>(s);
    const auto top_byte = [](Unsigned v) {
      return reinterpret_cast<Unsigned>(reinterpret_cast<Shorts>(v) >> 8);
    };
    return reinterpret_cast<Words>(reinterpret_cast<Unsigned>(sums) + (left & 0xFF) * top_byte(right << 8) +
                                   (left >> 8) * top_byte(right));
  }

  static Floats total(Words sums) {
    using Ints = int32_t __attribute__((vector_size(16)));
    return __builtin_convertvector(
        (reinterpret_cast<Ints>(sums << 16) >> 16) + (reinterpret_cast<Ints>(sums) >> 16), Floats);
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

Loops portable_loops(const Operands& operands) { return loops_for<Portable>(operands); }

}  // namespace nybble::cpu
