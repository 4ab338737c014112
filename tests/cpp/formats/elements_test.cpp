// Every code of every codec, against the formats' definitions written out in FP64.
#include <cmath>

#include "../support/support.h"
#include "formats/packed.h"
#include "formats/widen.h"

namespace nybble::test {
namespace {

double by_definition(uint32_t code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const auto exponent = static_cast<int>(code >> mantissa_bits & ((1U << exponent_bits) - 1));
  const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  return (code >> (exponent_bits + mantissa_bits) & 1) != 0 ? -magnitude : magnitude;
}

struct Codec {
  const char* name;
  int exponent_bits, mantissa_bits;
  uint32_t largest;  // The code of the largest finite value.
  float (*decode)(uint32_t);
  uint32_t (*encode)(float);

  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
};

class Codecs : public testing::TestWithParam<Codec> {};

INSTANTIATE_TEST_SUITE_P(All, Codecs,
                         testing::Values(Codec{"e2m1", 2, 1, 7, decode_e2m1, encode_e2m1},
                                         Codec{"e4m3", 4, 3, 0x7E, decode_e4m3, encode_e4m3},
                                         Codec{"f16", 5, 10, 0x7BFF, decode_f16,
                                               [](float v) -> uint32_t { return encode_f16(v); }},
                                         Codec{"bf16", 8, 7, 0x7F7F, decode_bf16,
                                               [](float v) -> uint32_t { return encode_bf16(v); }}),
                         [](const auto& info) { return info.param.name; });

TEST_P(Codecs, EveryCodeDecodesAndEncodesBack) {
  const Codec& codec = GetParam();
  for (uint32_t magnitude = 0; magnitude <= codec.largest; ++magnitude) {
    for (const uint32_t code : {magnitude, magnitude | codec.sign()}) {
      const float value = codec.decode(code);
      ASSERT_EQ(value, by_definition(code, codec.exponent_bits, codec.mantissa_bits)) << code;
      ASSERT_EQ(std::signbit(value), code >= codec.sign()) << code;
      if (magnitude == 0) continue;
      ASSERT_EQ(codec.encode(value), code);
    }
  }
  EXPECT_EQ(codec.encode(0), 0U);
}

TEST_P(Codecs, EveryMidpointGoesToTheEvenCode) {
  const Codec& codec = GetParam();
  for (uint32_t code = 0; code < codec.largest; ++code) {
    const float low = codec.decode(code), high = codec.decode(code + 1), middle = low + (high - low) / 2;
    ASSERT_EQ(codec.encode(middle), code + code % 2) << middle;
    ASSERT_EQ(codec.encode(-middle), (code + code % 2) | codec.sign()) << middle;
    ASSERT_EQ(codec.encode(std::nextafter(middle, low)), code) << middle;
    ASSERT_EQ(codec.encode(std::nextafter(middle, high)), code + 1) << middle;
  }
}

TEST(Elements, SmallTypesSaturateAndWideOnesOverflow) {
  for (const float large : {465.F, 896.F, 1e30F, INFINITY}) {
    EXPECT_EQ(encode_e2m1(-large), 15U);
    EXPECT_EQ(encode_e4m3(large), 0x7EU);
  }
  EXPECT_EQ(encode_f16(65519.F), 0x7BFF);
  EXPECT_EQ(encode_f16(65520.F), 0x7C00);
  EXPECT_EQ(encode_f16(-1e30F), 0xFC00);
  EXPECT_EQ(encode_bf16(3.4e38F), 0x7F80);
}

TEST(Elements, SpecialCodesStaySpecial) {
  EXPECT_TRUE(std::isnan(decode_e4m3(0x7F)) && std::isnan(decode_e4m3(0xFF)) &&
              std::isnan(decode_e8m0(0xFF)));
  EXPECT_EQ(decode_f16(0xFC00), -INFINITY);
  EXPECT_EQ(decode_bf16(0x7F80), INFINITY);
  for (uint32_t code = 0x7C01; code < 0x8000; ++code) ASSERT_TRUE(std::isnan(decode_f16(code))) << code;
  for (uint32_t code = 0x7F81; code < 0x8000; ++code) ASSERT_TRUE(std::isnan(decode_bf16(code))) << code;
  for (const uint32_t nan : {0x7F800001U, 0x7FC00000U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(decode_f16(encode_f16(float_of(nan)))));
    EXPECT_TRUE(std::isnan(decode_bf16(encode_bf16(float_of(nan)))));
  }
}

TEST(Elements, EveryE8m0ScaleIsTheSmallestThatCovers) {
  for (uint32_t byte = 0; byte < 255; ++byte) {
    ASSERT_EQ(decode_e8m0(byte), std::ldexp(1.0, static_cast<int>(byte) - 127));
    for (const float element_max : {kE2m1Max, kE4m3Max}) {
      const float limit = element_max * decode_e8m0(byte);
      if (std::isinf(limit)) continue;
      ASSERT_EQ(encode_e8m0_covering(limit, element_max), byte);
      ASSERT_EQ(encode_e8m0_covering(std::nextafter(limit, INFINITY), element_max), byte + 1);
    }
  }
  EXPECT_EQ(encode_e8m0_covering(0, kE4m3Max), 0U);
}

TEST(Rounding, EqualsDecodingWhatWasEncoded) {
  for (uint32_t code = 0; code < 0x10000; ++code) {
    const float value = decode_f16(code);
    if (std::isnan(value)) continue;
    ASSERT_EQ(round_to_e2m1(value), decode_e2m1(encode_e2m1(value)));
    ASSERT_EQ(round_to_e4m3(value), decode_e4m3(encode_e4m3(value)));
  }
}

double half_of(DType dtype, uint32_t pair, int half) {
  const uint32_t code = pair >> 16 * half & 0xFFFF;
  return dtype == DType::bf16 ? decode_bf16(code) : decode_f16(code);
}

/// Every code in every position of a word, among random neighbours, times every scale.
template <DType kType>
void check_widening(int e2m1_exponent, int e4m3_exponent) {
  Rng rng(1);
  const auto word_with = [&](uint32_t value, int bits, int position) {
    return pick(static_cast<uint32_t>(rng()), value << bits * position,
                ((1U << bits) - 1) << bits * position);
  };
  for (uint32_t i = 0; i < 16 * 8 * 126; ++i) {
    const uint32_t code = i % 16, scale = i / 128 + 1;
    const int e = static_cast<int>(i / 16 % 8), slot = e % 4;
    uint32_t pairs[4];
    widen_e2m1<kType>(word_with(code, 4, e), pairs);
    const double wide = half_of(kType, pairs[e % 4], e / 4);
    ASSERT_EQ(wide, std::ldexp(double{decode_e2m1(code)}, e2m1_exponent));

    const uint32_t byte = (bits_of(decode_e4m3(scale)) >> 20) - 8 * 105;
    const double unit =
        wide * half_of(kType, nvfp4_multipliers<kType>(word_with(byte, 8, slot), slot % 2), slot / 2);
    ASSERT_EQ(unit, double{decode_e2m1(code)} * decode_e4m3(scale) / 128);
    ASSERT_EQ(unit, decode_e2m1(code) * float_of(unit_scale_bits(Format::nvfp4, byte)));
    const auto narrow = static_cast<float>(unit);
    ASSERT_EQ(unit, half_of(kType, kType == DType::bf16 ? encode_bf16(narrow) : encode_f16(narrow), 0));
    ASSERT_EQ(half_of(DType::bf16, mx_multipliers(word_with(scale, 8, slot), slot % 2), slot / 2),
              std::ldexp(1.0, static_cast<int>(scale) + 1));
  }
  for (uint32_t i = 0; i < 256 * 4; ++i) {
    const uint32_t code = i / 4;
    const auto e = static_cast<int>(i % 4);
    if (is_nan_e4m3(code)) continue;
    const uint32_t pair = widen_e4m3<kType>(word_with(code, 8, e), word_with(code ^ 0x80, 8, e), e);
    ASSERT_EQ(half_of(kType, pair, 0), std::ldexp(double{decode_e4m3(code)}, e4m3_exponent));
    ASSERT_EQ(half_of(kType, pair, 1), -half_of(kType, pair, 0));
  }
}

TEST(Widening, IsExactInBf16) { check_widening<DType::bf16>(-126, -120); }
TEST(Widening, IsExactInF16) { check_widening<DType::f16>(-14, -8); }

}  // namespace
}  // namespace nybble::test
