// Quantising, packing and their inverses, on the CPU and on the GPU.
#include <cmath>

#include "../support/support.h"
#include "quant/reference.h"

namespace nybble::test {
namespace {

class Weights : public OnEitherDevice {};

INSTANTIATE_TEST_SUITE_P(On, Weights, testing::Bool(), device_name);

WeightShape random_shape(Rng& rng, Format format) {
  return {format, uniform(rng, 1, 270), uniform(rng, 1, 400 / block_size(format)) * block_size(format)};
}

/// Magnitudes that vary widely between blocks, with zero blocks among them.
Dense rough_source(Rng& rng, const WeightShape& shape, DType dtype) {
  Dense source(dtype, shape.rows, shape.cols, uniform(rng, 0, 3), uniform(rng, 0, 1));
  source.randomize(rng);
  for (int64_t row = 0; row < shape.rows; ++row) {
    float gain = 1;
    for (int64_t col = 0; col < shape.cols; ++col) {
      if (col % 32 == 0) gain = rng() % 8 == 0 ? 0 : pow2(static_cast<int>(uniform(rng, -22, 4)));
      source.set(row, col, source.at(row, col) * gain);
    }
  }
  return source;
}

TEST_P(Weights, EveryElementIsTheNearestUnderItsScale) {
  Rng rng(1);
  for (const Format format : kFormats) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      const Dense source = rough_source(rng, random_shape(rng, format), dtype);
      const HostWeight weight = quantize_on(device(), source, format);
      const Dense back = dequantize_on(device(), weight, DType::f32);
      for (int64_t i = 0; i < source.rows * source.cols; ++i) {
        const int64_t row = i / source.cols, col = i % source.cols;
        const double value = source.at(row, col), stored = reference_weight(weight.view(), row, col);
        const double scale = weight.row_scales[row];
        const double step = block_scale_at(weight.view(), row, col) * (weight.divide ? 1 / scale : scale);
        // Half the gap between the codes around the value. Only NVFP4, whose scales round to nearest, may
        // clip.
        const double element = std::abs(value) / step;
        const double binade = std::exp2(std::floor(std::log2(element)));
        const double allowed = is_fp4(format) ? std::max(binade, 1.0) / 4 : std::max(binade, 1.0 / 64) / 16;
        const double clipped = format == Format::nvfp4 ? std::clamp(element - 6, 0.0, 3.0) : 0;
        ASSERT_LE(std::abs(stored - value), std::max(allowed, clipped) * step * (1 + 1e-5))
            << name(format) << " " << i;
        ASSERT_NEAR(back.at(row, col), stored, std::abs(stored) * 2e-7);
      }
    }
  }
}

TEST_P(Weights, TheSearchFindsEachBlocksBestScale) {
  Rng rng(9);
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const int block = block_size(format);
    const Dense source = rough_source(rng, {format, 37, 320}, DType::bf16);
    const HostWeight plain = quantize_on(device(), source, format),
                     searched = quantize_on(device(), source, format, {.search = true});
    EXPECT_TRUE(searched == quantize_on(Device::cpu(), source, format, {.search = true}));
    double found_total = 0, best_total = 0;
    for (int64_t at = 0; at < source.rows * source.cols; at += block) {
      const int64_t row = at / source.cols, first = at % source.cols;
      const auto cost = [&](auto rounded) {
        double squares = 0;
        for (int64_t col = first; col < first + block; ++col)
          squares += std::pow(rounded(col) - source.at(row, col), 2);
        return squares;
      };
      const double found = cost([&](int64_t col) { return reference_weight(searched.view(), row, col); }),
                   nearest = cost([&](int64_t col) { return reference_weight(plain.view(), row, col); });
      ASSERT_LE(found, nearest * (1 + 1e-5));
      double best = nearest;
      for (uint32_t scale = 1; scale < (format == Format::nvfp4 ? 0x7F : 0xF0); ++scale) {
        const float step =
            format == Format::nvfp4 ? decode_e4m3(scale) / plain.row_scales[row] : decode_e8m0(scale);
        best = std::min(best, cost([&](int64_t col) {
                          return double{round_to_e2m1(source.at(row, col) / step)} * step;
                        }));
      }
      if (nearest > 0) found_total += found / nearest, best_total += best / nearest;
    }
    EXPECT_LT(found_total, 1.01 * best_total) << name(format);
  }
}

TEST_P(Weights, PackingRoundTrips) {
  Rng rng(2);
  for (const Format format : kFormats) {
    for (int round = 0; round < 4; ++round) {
      const HostWeight weight = HostWeight(random_shape(rng, format)).randomize(rng);
      EXPECT_TRUE(unpack_on(device(), pack_on(device(), weight).weight) == weight) << name(format);
    }
    const HostWeight rough =
        quantize_on(device(), rough_source(rng, random_shape(rng, format), DType::f32), format);
    const HostWeight back = unpack_on(device(), pack_on(device(), rough).weight);
    EXPECT_EQ(dequantize_on(device(), back, DType::f32).bytes,
              dequantize_on(device(), rough, DType::f32).bytes);
  }
}

TEST_P(Weights, AnAllZeroWeightGetsUsableScales) {
  for (const Format format : kFormats) {
    const HostWeight weight = quantize_on(device(), Dense(DType::bf16, 3, 64).fill(0), format);
    EXPECT_EQ(weight.row_scales, std::vector<float>(3, 1));
    EXPECT_EQ(dequantize_on(device(), weight, DType::f32).at(2, 63), 0);
    EXPECT_EQ(pack_on(device(), weight).weight.scale_spread, 0);
  }
}

TEST_P(Weights, TinyAndHugeTensorsSurvive) {
  for (const Format format : kFormats) {
    for (const float value : {3e-36F, 1e38F}) {
      const HostWeight weight = quantize_on(device(), Dense(DType::f32, 1, 32).fill(value), format);
      EXPECT_NEAR(dequantize_on(device(), weight, DType::f32).at(0, 5) / value, 1, 0.17) << name(format);
    }
  }
}

TEST_P(Weights, ABlockScaleSaturatesAt448) {
  Dense source(DType::f32, 1, 32);
  source.fill(1).set(0, 3, 2);  // Against a tensor_max of 1, this block wants 896.
  const HostWeight weight = quantize_on(device(), source, Format::nvfp4, {.tensor_max = 1});
  EXPECT_EQ(weight.block_scales, (Bytes{0x7E, 0x7E}));
  EXPECT_FLOAT_EQ(dequantize_on(device(), weight, DType::f32).at(0, 3), 1);
}

TEST_P(Weights, MxScalesNeverClip) {
  const std::pair<float, int> cases[] = {{500, 128}, {448, 127}, {450, 128}, {255, 127},
                                         {256, 127}, {258, 127}, {510, 128}, {512, 128},
                                         {516, 128}, {224, 126}, {225, 127}};
  for (const auto& [maximum, byte] : cases) {
    Dense source(DType::bf16, 1, 32);
    source.fill(1).set(0, 17, -maximum);
    const HostWeight weight = quantize_on(device(), source, Format::mxfp8);
    EXPECT_EQ(weight.block_scales[0], byte) << maximum;
    EXPECT_NEAR(dequantize_on(device(), weight, DType::f32).at(0, 17), -maximum, maximum / 16);
  }
}

TEST_P(Weights, NanAndInfInTheSourceAreRefused) {
  for (const Format format : kFormats) {
    for (const float bad : {NAN, -INFINITY}) {
      Dense source(DType::f16, 40, 96);
      source.fill(1).set(33, 70, bad);
      source.set(39, 0, bad);
      EXPECT_TRUE(refuses("at [33, 70]", [&] { quantize_on(device(), source, format); })) << name(format);
    }
  }
}

TEST_P(Weights, BadCodesAndScalesAreRefused) {
  const auto expect_refusal = [](std::string_view text, const HostWeight& weight) {
    EXPECT_TRUE(refuses(text, [&] { pack_on(device(), weight); })) << name(weight.shape.format);
    EXPECT_TRUE(refuses(text, [&] { dequantize_on(device(), weight, DType::f32); }))
        << name(weight.shape.format);
  };
  const std::pair<Format, uint8_t> bad_scales[] = {
      {Format::nvfp4, 0x7F}, {Format::nvfp4, 0xB8}, {Format::mxfp4, 0xFF}, {Format::mxfp8, 0xFF}};
  for (const auto& [format, byte] : bad_scales) {
    HostWeight weight({format, 20, 64});
    weight.block_scales[scale_index(weight.shape, 17, 32)] = byte;
    expect_refusal("negative one at [17, 32]", weight);
  }
  HostWeight tiles({Format::fp8_block, 130, 130});
  store(tiles.block_scales.data(), 3, INFINITY);
  expect_refusal("at [128, 128]", tiles);

  HostWeight fp8({Format::fp8, 2, 5});
  fp8.codes[8] = 0xFF;
  expect_refusal("NaN at [1, 3]", fp8);
  for (const float bad : {NAN, -1.F, 0.F}) {
    HostWeight weight({Format::nvfp4, 2, 16});
    weight.divide = true, weight.row_scales[1] = bad;
    expect_refusal("in row 1", weight);
  }
}

TEST_P(Weights, ValuesOutOfRangeAreRefused) {
  HostWeight weight({Format::mxfp4, 1, 64});
  weight.codes.assign(32, 0x77), weight.block_scales = {20, 150};
  EXPECT_TRUE(refuses("within 2^125", [&] { pack_on(device(), weight); }));
  EXPECT_TRUE(refuses("at [0, 32] is too large", [&] { dequantize_on(device(), weight, DType::f16); }));
}

TEST(WeightShapes, PartialBlocksAndEmptyWeightsAreRefused) {
  EXPECT_TRUE(refuses("multiple of 16 columns, found 40", [] { weight_sizes({Format::nvfp4, 4, 40}); }));
  EXPECT_TRUE(refuses("multiple of 32 columns, found 48", [] { weight_sizes({Format::mxfp8, 4, 48}); }));
  EXPECT_TRUE(refuses("found 0 x 32", [] { weight_sizes({Format::fp8, 0, 32}); }));
  EXPECT_TRUE(refuses("found 'int4'", [] { parse_format("int4"); }));
}

TEST(BothDevices, WriteTheSameBytes) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  Rng rng(3);
  for (const Format format : kFormats) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      const Dense source = rough_source(rng, random_shape(rng, format), dtype);
      const HostWeight weight = quantize_on(Device::cpu(), source, format);
      EXPECT_TRUE(quantize_on(Device::cuda(), source, format) == weight) << name(format);
      EXPECT_EQ(download(pack_on(Device::cuda(), weight).buffer),
                download(pack_on(Device::cpu(), weight).buffer));
      EXPECT_EQ(dequantize_on(Device::cuda(), weight, dtype).bytes,
                dequantize_on(Device::cpu(), weight, dtype).bytes);
    }
  }
}

}  // namespace
}  // namespace nybble::test
