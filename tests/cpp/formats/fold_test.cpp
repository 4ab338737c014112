// The operands of FP8 tensor cores, on the host.
#include "formats/fold.h"

#include "../support/support.h"
#include "formats/widen.h"

namespace nybble::test {
namespace {

template <Format kFormat>
void check_folded_word(Rng& rng, uint32_t first, uint32_t second, bool exact) {
  const auto word = static_cast<uint32_t>(rng());
  uint32_t out[2];
  fold_e2m1<kFormat>(word, fold_table(kFormat, first), fold_table(kFormat, second), out);
  for (int t = 0; t < 4; ++t) {
    for (int e = 0; e < 8; ++e) {
      const int k = element_k(kFormat, 0, t, 0, e), slot = fp8_slot(k, kFormat == Format::nvfp4);
      ASSERT_EQ(slot / 4 % 4, t);  // The operand's register slot / 16 holds slots 4 t to 4 t + 3.
      const float value = decode_e2m1(word >> 4 * e & 15) *
                          float_of(unit_scale_bits(kFormat, k < 16 ? first : second)) / folded_unit(kFormat);
      ASSERT_EQ(decode_e4m3(out[slot / 16] >> slot % 4 * 8 & 0xFF),
                exact ? value : decode_e4m3(encode_e4m3(value)));
      ASSERT_LE(std::abs(value), kE4m3Max);
    }
  }
}

TEST(Folding, Mxfp4IsExactToASpreadOf14AndNvfp4RoundsToNearest) {
  Rng rng(1);
  for (int round = 0; round < 5000; ++round) {
    check_folded_word<Format::mxfp4>(rng, 126 - round % 15, 126 - round % 15, true);
    check_folded_word<Format::nvfp4>(rng, uniform(rng, 104, 247), uniform(rng, 104, 247), false);
  }
  EXPECT_EQ(fold_table(Format::mxfp4, 126 - 15).low >> 8 & 0xFF, 0U);  // There, 0.5 is lost.
}

TEST(Folding, E4m3IsPackedInTheOperandsOrder) {
  for (int i = 0; i < 32; ++i) {
    const int t = i / 4 % 4, e = i % 4;
    EXPECT_EQ(fp8_slot(element_k(Format::mxfp8, 0, t, i / 16 * 2, e), false), i);
  }
  Rng rng(2);
  for (int i = 0; i < 15 * 400; ++i) {
    const int d = i % 15, slot = i / 15 % 4;
    uint32_t word = 0;
    for (int byte = 0; byte < 4; ++byte)
      word |= (byte == slot ? 126 - d : rng() % 2 * uniform(rng, 112, 126)) << 8 * byte;
    ASSERT_EQ(decode_f16(mx_fold_multipliers(word, slot % 2) >> slot / 2 * 16 & 0xFFFF), pow2(-d));
  }
}

}  // namespace
}  // namespace nybble::test
