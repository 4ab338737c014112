// Layers of several parts, with everything that can stand around their products.
#include "../support/steps.h"

namespace nybble::test {
namespace {

enum class Ending : uint8_t { plain, swiglu, residual, residual_in_place };

class Fused : public Steps {
 protected:
  /// Against FP64 products of the inputs that separate calls prepare.
  testing::AssertionResult is_right(const std::vector<KnownProjection>& known, DType dtype, int64_t tokens,
                                    Ending ending = Ending::plain, bool normalises = false) {
    const int64_t cols = std::ssize(known[0].weight[0]);
    std::vector<Projection> parts;
    FusedArgs args{
        .x = put(random(dtype, tokens, cols)), .device = device(), .swiglu = ending == Ending::swiglu};
    if (normalises) args.producer = {ProducerKind::rms_norm, {}, {put(norm_weight(dtype, cols))}};
    const auto prepared = [&](const Transform& transform) {
      const MutableMatrix y = put(Dense(dtype, tokens, cols));
      produce({args.x, args.producer, transform, y, {}, nullptr, device()});
      return get(y);
    };
    const Rows plain = rows_of(prepared({}));
    Rows expected(tokens);
    double step = step_of(dtype);
    for (const KnownProjection& part : known) {
      const ActivationOptions& options = parts.emplace_back(part.projection).activations;
      const Rows input = rows_of(rounded(prepared(part.projection.transform),
                                         tokens > options.exact_tokens ? options : ActivationOptions{}));
      for (int64_t i = 0; i < tokens; ++i)
        std::ranges::copy(part.finish(plain[i], input[i]), std::back_inserter(expected[i]));
      if (options.mode != Activations::automatic) step = 0x1p-8;
    }
    const int64_t rows = std::ssize(expected[0]) / (args.swiglu ? 2 : 1);
    const Dense residual = Dense(dtype, tokens, rows, 8).randomize(rng_);
    args.parts = parts,
    args.y = put(ending == Ending::residual_in_place ? residual : Dense(dtype, tokens, rows, 8));
    if (ending >= Ending::residual) args.residual = ending == Ending::residual ? put(residual) : args.y;
    for (int64_t i = 0; i < tokens; ++i) {
      for (int64_t n = 0; n < rows && args.swiglu; ++n)
        expected[i][n] = silu(expected[i][n]) * expected[i][rows + n];
      expected[i].resize(rows);
      if (ending >= Ending::residual) expected[i] = plus(expected[i], row_of(residual, i));
    }
    fused_linear(args, workspace_for(args));
    return is_near(rows_of(get(args.y)), expected, 8 * step, 8 * step)
           << " (" << name(dtype) << ", " << tokens << " tokens)";
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Fused, testing::Bool(), device_name);

TEST_P(Fused, EveryFormatWithEveryEnding) {
  for (const Format format : kFormats) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      const auto part = [&](int64_t rows) { return projection(format, dtype, rows, 288, rng_() % 2 == 0); };
      const std::vector three{part(256), part(48), part(41)}, two{part(200), part(200)}, one{part(150)};
      for (const int64_t tokens : {uniform(rng_, 1, 8), uniform(rng_, 9, 16), uniform(rng_, 17, 40)}) {
        SCOPED_TRACE(name(format));
        EXPECT_TRUE(is_right(three, dtype, tokens, rng_() % 2 == 0 ? Ending::plain : Ending::residual,
                             rng_() % 2 == 0));
        EXPECT_TRUE(is_right(two, dtype, tokens, Ending::swiglu, rng_() % 2 == 0));
        EXPECT_TRUE(
            is_right(one, dtype, tokens, rng_() % 2 == 0 ? Ending::residual : Ending::residual_in_place));
      }
    }
  }
}

/// Several tiles in a CTA; then so few rows that k is split.
TEST_P(Fused, TallAndWideLayers) {
  const auto part = [&](int64_t rows, int64_t cols) {
    return projection(Format::nvfp4, DType::bf16, rows, cols, true);
  };
  const std::vector tall{part(36000, 32), part(36000, 32)},
      wide{part(304, 4096), part(64, 4096), part(64, 4096)};
  for (const int tokens : {2, 11}) {
    EXPECT_TRUE(is_right(tall, DType::bf16, tokens, Ending::swiglu));
    EXPECT_TRUE(is_right({tall[0]}, DType::bf16, tokens, Ending::residual));
    EXPECT_TRUE(is_right({wide[0]}, DType::bf16, tokens, Ending::residual));
  }
  for (const int tokens : {2, 11, 70}) EXPECT_TRUE(is_right(wide, DType::bf16, tokens));
}

/// On Hopper the decode kernel takes them. Rows that end inside a strip, many tiles, and a split k.
TEST_P(Fused, DenseLayersWithEveryEnding) {
  for (const DType dtype : dtypes()) {
    const auto part = [&](int64_t rows, int64_t cols) {
      return projection({}, dtype, rows, cols, rng_() % 2 == 0);
    };
    const std::vector three{part(300, 2880), part(8, 2880), part(33, 2880)},
        tall{part(20001, 64), part(20001, 64)};
    for (const int tokens : {1, 11}) {
      EXPECT_TRUE(is_right(three, dtype, tokens, Ending::plain, true));
      EXPECT_TRUE(is_right({three[0]}, dtype, tokens, Ending::residual));
      EXPECT_TRUE(is_right(tall, dtype, tokens, Ending::swiglu));
    }
  }
}

TEST_P(Fused, PartsWithTheirOwnRotationsAndModes) {
  using enum Activations;
  for (const auto& [format, mode] : {std::pair{Format::mxfp4, automatic},
                                     {Format::mxfp4, fp8},
                                     {Format::nvfp4, nvfp4},
                                     {Format::nvfp4, w8a8},
                                     {Format::fp8_block, fp8_block},
                                     {Format::mxfp8, mxfp8}}) {
    std::vector<KnownProjection> parts;
    for (const int rows : {144, 144, 72})
      rotate(parts.emplace_back(projection(format, DType::bf16, rows, 256, true, mode)));
    for (const int tokens : {1, 13, 37}) {
      SCOPED_TRACE(name(mode));
      EXPECT_TRUE(is_right(parts, DType::bf16, tokens, Ending::plain, true));
      EXPECT_TRUE(is_right({parts[0], parts[1]}, DType::bf16, tokens, Ending::swiglu, true));
    }
  }
}

/// On Hopper, the transforms of up to three tokens run in smaller CTAs. With more, a warp takes several
/// tokens.
TEST_P(Fused, RotationsOfAStepWithoutAProducer) {
  for (const auto& [dtype, cols] : {std::pair{DType::bf16, 384}, {DType::bf16, 6272}, {DType::f16, 2688}}) {
    std::vector<KnownProjection> parts;
    for (int i = 0; i < 3; ++i) rotate(parts.emplace_back(projection(Format::mxfp4, dtype, 16, cols, true)));
    for (const int tokens : {1, 3, 16}) {
      EXPECT_TRUE(is_right(parts, dtype, tokens)) << tokens << " x " << cols;
      EXPECT_TRUE(is_right({parts[0], parts[1]}, dtype, tokens, Ending::swiglu)) << tokens << " x " << cols;
    }
  }
}

TEST_P(Fused, QuantisedInputsWithEveryEnding) {
  using enum Activations;
  for (const Activations mode : {nvfp4, fp8, mxfp8}) {
    const auto part = [&](int64_t rows) {
      return projection(Format::mxfp4, DType::bf16, rows, 1536, true, mode);
    };
    std::vector three{part(64), part(48), part(41)}, two{part(72), part(72)};
    for (const int tokens : {1, 6, 16}) {
      SCOPED_TRACE(name(mode));
      if (mode == nvfp4 && tokens > 1) two[1].projection.activations.scale = 0.004F;
      EXPECT_TRUE(is_right(three, DType::bf16, tokens));
      EXPECT_TRUE(is_right(two, DType::bf16, tokens, Ending::swiglu));
      EXPECT_TRUE(is_right({two[0]}, DType::bf16, tokens, Ending::residual, tokens == 6));
    }
  }
}

/// A GPU then gives the norm a launch of its own. The correction needs its result too.
TEST_P(Fused, ManyTokensForSeveralRotations) {
  std::vector parts(2, projection(Format::mxfp4, DType::bf16, 16, 128, true));
  rotate(parts[0]), rotate(parts[1]);
  EXPECT_TRUE(is_right(parts, DType::bf16, 1027, Ending::plain, true));
  correct(parts[1], DType::bf16, 8);
  EXPECT_TRUE(is_right(parts, DType::bf16, 1027, Ending::plain, true));
}

TEST_P(Fused, EqualNeighboursShareACopyOfTheInput) {
  KnownProjection a = projection(Format::mxfp4, DType::bf16, 64, 256, false), b = a;
  rotate(a), rotate(b);
  const auto bytes = [&](const KnownProjection& second) {
    const Projection parts[] = {a.projection, second.projection};
    return workspace_bytes(
        {parts, put(random(DType::bf16, 4, 256)), put(Dense(DType::bf16, 4, 128)), device()});
  };
  EXPECT_EQ(bytes(b) - bytes(a), size_t{4} * 256 * 2);
  EXPECT_TRUE(is_right({a, a, b}, DType::bf16, 4));
}

TEST_P(Fused, PartsThatCannotShareALaunch) {
  for (const DType dtype : dtypes()) {
    KnownProjection corrected = projection(Format::nvfp4, dtype, 96, 256, true, Activations::nvfp4);
    KnownProjection turned = projection(Format::fp8, dtype, 96, 256, true),
                    dense = projection({}, dtype, 96, 256, true);
    corrected.projection.activations.exact_tokens = 4;
    rotate(corrected), correct(corrected, dtype, 7), correct(turned, dtype, 16), rotate(dense);
    turned.output_transform = HostTransform::random(rng_, 96, false, 32, false, 0);
    turned.projection.output_transform = put(turned.output_transform);
    for (const int tokens : {1, 5, 20}) {
      EXPECT_TRUE(is_right({corrected, turned, dense}, dtype, tokens, Ending::residual, true));
      EXPECT_TRUE(is_right({corrected, corrected}, dtype, tokens, Ending::swiglu));
      EXPECT_TRUE(is_right({dense, turned}, dtype, tokens, Ending::swiglu));
    }
  }
}

TEST_P(Fused, RefusesWithTheReason) {
  Projection parts[] = {projection(Format::fp8, DType::bf16, 32, 64, false).projection,
                        projection(Format::fp8, DType::bf16, 48, 64, false).projection};
  FusedArgs args{parts, put(random(DType::bf16, 2, 64)), put(Dense(DType::bf16, 2, 80)), device()};
  const auto call = [&] { fused_linear(args, workspace_for(args)); };
  args.swiglu = true;
  EXPECT_TRUE(refuses("two parts of equal height", call));
  args.swiglu = false, args.y.cols = 79;
  EXPECT_TRUE(refuses("the output of shape [2, 80]", call));
  args.y.cols = 80, parts[1].down = put(random(DType::bf16, 4, 64));
  EXPECT_TRUE(refuses("second matrix of shape [48, 4]", call));
  args.parts = {};
  EXPECT_TRUE(refuses("1 to 3 parts", call));
}

}  // namespace
}  // namespace nybble::test
