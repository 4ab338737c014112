// The loops on Arm's NEON, with its dot products.
#include <arm_neon.h>

#include "cpu/isa/loops.h"

namespace nybble::cpu {
namespace {

struct Neon {
  static constexpr int kLanes = 4, kTileTokens = 12;
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));

  static Words widen_bytes(const char* bytes) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(bytes)))));
  }

  static Floats repeat4(const float* values) { return vld1q_f32(values); }

  /// Two byte look-ups give the halves of each value in BF16, and transposing pairs of bytes joins them.
  NYBBLE_HD static void e2m1(Words words, Floats (&out)[8]) {
    const uint8x16_t high_bytes = vcombine_u8(vcreate_u8(0x404040403F3F3F00), vcreate_u8(0xC0C0C0C0BFBFBF80));
    const uint8x16_t low_bytes = vreinterpretq_u8_u64(vdupq_n_u64(0xC0804000C0800000));
    NYBBLE_UNROLL
    for (int nibble = 0; nibble < 2; ++nibble) {
      const uint8x16_t codes = vreinterpretq_u8_u32(words >> 4 * nibble & 0x0F0F0F0F);
      const uint8x16_t low = vqtbl1q_u8(low_bytes, codes), high = vqtbl1q_u8(high_bytes, codes);
      const Words even = vreinterpretq_u32_u8(vtrn1q_u8(low, high));
      const Words odd = vreinterpretq_u32_u8(vtrn2q_u8(low, high));
      out[nibble] = vreinterpretq_f32_u32(even << 16);
      out[nibble + 2] = vreinterpretq_f32_u32(odd << 16);
      out[nibble + 4] = vreinterpretq_f32_u32(even & 0xFFFF0000);
      out[nibble + 6] = vreinterpretq_f32_u32(odd & 0xFFFF0000);
    }
  }

  /// Through F16; see formats/widen.h.
  NYBBLE_HD static void e4m3(Words words, Floats (&out)[4]) {
    const uint8x16_t by_byte = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const int8x16_t bytes = vqtbl1q_s8(vreinterpretq_s8_u32(words), by_byte);
    NYBBLE_UNROLL
    for (int e = 0; e < 4; e += 2) {
      const int16x8_t shifted = vshll_n_s8(e == 0 ? vget_low_s8(bytes) : vget_high_s8(bytes), 7);
      const float16x8_t halves = vreinterpretq_f16_u32(vreinterpretq_u32_s16(shifted) & 0xBF80BF80);
      out[e] = vcvt_f32_f16(vget_low_f16(halves)), out[e + 1] = vcvt_high_f32_f16(halves);
    }
  }

  static constexpr bool kHasSignedMac = true;

  NYBBLE_HD static Words look_up(const ByteTable& table, Words words) {
    return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(words)));
  }

  NYBBLE_HD static Words negate(Words bytes) {
    return vreinterpretq_u32_s8(vnegq_s8(vreinterpretq_s8_u32(bytes)));
  }

  NYBBLE_HD static Words mac(Words sums, Words u, Words s) {
    return vreinterpretq_u32_s32(
        vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(u), vreinterpretq_s8_u32(s)));
  }

  NYBBLE_HD static Floats total(Words sums) { return vcvtq_f32_s32(vreinterpretq_s32_u32(sums)); }
};

}  // namespace

Loops neon_loops(const Operands& operands) { return loops_for<Neon>(operands); }

}  // namespace nybble::cpu
