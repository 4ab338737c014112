// FP8 tensor cores: the kernel against the FP64 product of what it multiplies.
#include <set>

#include "../support/products.h"
#include "cuda/linear/launch.h"
#include "cuda/plan/kernels.h"
#include "ops/staged_operands.h"

namespace nybble::test {
namespace {

class Fp8 : public Linear {
 protected:
  /// Products are cut off at 2^-13 of a running sum. With random signs that stays well within this.
  static constexpr double kSumError = 0x1p-9;

  static Activations plainest_mode(Format format) {
    return format == Format::nvfp4 ? Activations::w8a8 : Activations::fp8;
  }

  static Launcher with(const ActivationOptions& options) {
    return [=](LinearArgs args) { args.activations = options, launch(args); };
  }

  static ReferenceProduct product(const HostWeight& weight, const Dense& x, const ActivationOptions& options,
                                  const Matrix& bias = {}) {
    Dense in_f32(DType::f32, x.rows, x.cols);  // Here, `fp8_block` does not round element x scale.
    for (int64_t i = 0; i < x.rows * x.cols; ++i)
      in_f32.set(i / x.cols, i % x.cols, x.at(i / x.cols, i % x.cols));
    const Dense values = rounded(options.mode == Activations::fp8_block ? in_f32 : x, options);
    return reference_linear((options.mode == Activations::w8a8 ? in_e4m3(weight) : weight).view(),
                            values.view(), bias);
  }

  /// Runs each plan that the chooser may come to prefer, on a GPU of 5 SMs, and adds up the tilings that
  /// shared a tile.
  static void for_each_plan(const HostWeight& weight, const Dense& x, const Dense& bias,
                            const ActivationOptions& options, std::set<int>& shared_tilings,
                            const std::function<testing::AssertionResult(const Dense&)>& check) {
    cuda::Gpu gpu = cuda::gpu(0);
    gpu.sms = 5;
    Buffer workspace(8 << 20, device());
    workspace.fill(0xFF);
    const OwnedPacked packed = pack_on(device(), weight);
    const cuda::PrefillProblem problem =
        cuda::prefill_problem({.weight = packed.weight, .x = x.view(), .activations = options}, GetParam());
    for (const auto& plan : prefill_candidates(problem, gpu)) {
      if (plan.share > 0) shared_tilings.insert(plan.tiling);
      const Dense y = run(packed.weight, x, &bias, [&](LinearArgs args) {
        args.activations = options;
        const StagedOperands staged(args, cuda::row_of(GetParam()));
        ASSERT_LE(staged.bytes() + plan.workspace_bytes, workspace.size());
        cuda::prefill_linear(std::array{staged.prepare(args, workspace.data())}, plan,
                             workspace.data() + staged.bytes());
      });
      ASSERT_TRUE(check(y)) << name(weight.shape.format) << ", " << name(options.mode) << ", tiling "
                            << plan.tiling << ", shares of " << plan.share;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Kernel, Fp8, testing::Values(Kernel::prefill_fp8), kernel_name);

TEST_P(Fp8, EveryPairOnRandomShapes) {
  Rng rng(3);
  using enum Activations;
  for (const Format format : kFormats) {
    for (const Activations mode : {fp8, fp8_tensor, fp8_block, fp8_block_e8m0, mxfp8, w8a8}) {
      if ((format == Format::nvfp4) != (mode == w8a8)) continue;
      for (const DType dtype : dtypes()) {
        const int64_t rows = uniform(rng, 1, 300),
                      cols = uniform(rng, 1, 1500 / block_size(format)) * block_size(format);
        const HostWeight weight = HostWeight({format, rows, cols}).randomize(rng);
        const OwnedPacked packed = pack_on(device(), weight);
        const Dense x = Dense(dtype, uniform(rng, 1, 70), cols, rng() % 2 * 3, rng() % 2).randomize(rng);
        const Dense bias = Dense(dtype, 1, rows).randomize(rng),
                    y = run(packed.weight, x, &bias, with({mode}));
        ASSERT_TRUE(matches(y, product(weight, x, {mode}, bias.view()), kSumError))
            << name(format) << " " << name(mode) << " " << rows << " x " << cols;
        ASSERT_EQ(run(packed.weight, x, &bias, beforehand({mode})).bytes, y.bytes);
      }
    }
  }
}

TEST_P(Fp8, EveryTiling) {
  Rng rng(4);
  std::set<int> shared_tilings;
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::mxfp8, Format::fp8, Format::fp8_block}) {
    const HostWeight weight = HostWeight({format, 200, 2336}).randomize(rng);
    const Dense x = Dense(DType::bf16, 330, 2336).randomize(rng),
                bias = Dense(DType::f32, 1, 200).randomize(rng);
    for (const Activations mode : {plainest_mode(format), Activations::fp8_block}) {
      if (format == Format::nvfp4 && mode != Activations::w8a8) continue;
      const ReferenceProduct expected = product(weight, x, {mode}, bias.view());
      for_each_plan(weight, x, bias, {mode}, shared_tilings,
                    [&](const Dense& y) { return matches(y, expected, kSumError); });
    }
  }
  EXPECT_EQ(
      std::ssize(shared_tilings),
      std::ssize(cuda::kTilings) - std::ranges::count(cuda::kTilings, cuda::Loop::wide, &cuda::Tiling::loop));
}

/// Left to the tensor core, these sums of 49,000 would stop growing at 2^14. The bias takes the total off, so
/// that the result shows the error. Every third row is zero, and must stay so beside its neighbour's total.
TEST_P(Fp8, LongSumsKeepCounting) {
  Rng rng(5);
  constexpr int kRows = 48, kCols = 1 << 15;
  HostWeight weight({Format::fp8, kRows, kCols});
  Dense bias = Dense(DType::f32, 1, kRows).fill(0);
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < kCols && row % 3 != 0; ++k) {
      const auto value = static_cast<float>(rng() % 4);
      weight.codes[row * kCols + k] = encode_e4m3(value), bias.set(0, row, bias.at(0, row) - value);
    }
  }
  std::set<int> tilings;
  for_each_plan(weight, Dense(DType::bf16, 3, kCols).fill(1), bias, {Activations::fp8_tensor, 1}, tilings,
                [](const Dense& y) {
                  for (int i = 0; i < 3 * kRows; ++i) {
                    if (!(std::abs(y.at(i / kRows, i % kRows)) <= (i % 3 == 0 ? 0.F : 8.F)))
                      return testing::AssertionFailure()
                             << y.at(i / kRows, i % kRows) << " in row " << i % kRows;
                  }
                  return testing::AssertionSuccess();
                });
}

/// The worst case of the tensor core's sums, since every cut goes the same way.
TEST_P(Fp8, SumsOfPositiveTermsFallShortByLessThanTwoPerCent) {
  Rng rng(6);
  Dense x = Dense(DType::f16, 32, 8192).randomize(rng);
  for (int i = 0; i < 32 * 8192; ++i) x.set(i / 8192, i % 8192, std::abs(x.at(i / 8192, i % 8192)) / 8);
  const HostWeight weight = quantize_on(Device::cpu(), x, Format::fp8);
  EXPECT_TRUE(matches(run(pack_on(device(), weight).weight, x, nullptr, with({Activations::fp8})),
                      product(weight, x, {Activations::fp8}), 0.02));
}

/// With x the identity, y is the folded weight. Its first block is the largest, and the others lie lower and
/// lower.
TEST_P(Fp8, BlocksFarBelowTheRowsLargest) {
  Rng rng(7);
  for (const auto& [format, widest] : {std::pair{Format::mxfp4, 14}, {Format::mxfp8, 10}}) {
    HostWeight weight = HostWeight({format, 40, 512}).randomize(rng);
    weight.divide = false, weight.row_scales.assign(40, 1);
    for (int i = 0; i < 40 * 16; ++i)
      weight.block_scales[i] = static_cast<uint8_t>(130 - std::min(i % 16, widest));
    const Launcher unscaled = with({Activations::fp8_tensor, 1});
    const Dense x = identity(DType::bf16, 512),
                y = run(pack_on(device(), weight).weight, x, nullptr, unscaled);
    for (int i = 0; i < 40 * 512; ++i) {
      const auto stored = static_cast<float>(reference_weight(weight.view(), i / 512, i % 512));
      ASSERT_EQ(y.at(i % 512, i / 512),
                format == Format::mxfp4 ? stored : decode_e4m3(encode_e4m3(stored / 8)) * 8)
          << i;
    }
    weight.block_scales[15] -= 1;
    EXPECT_TRUE(
        refuses("for E4M3, found 2^", [&] { run(pack_on(device(), weight).weight, x, nullptr, unscaled); }));
  }
}

TEST_P(Fp8, ATokenDependsOnNoOther) {
  Rng rng(8);
  for (const Format format : {Format::nvfp4, Format::mxfp8, Format::fp8_block}) {
    const Launcher invariant = [&](LinearArgs args) {
      args.batch_invariant = true, with({plainest_mode(format)})(args);
    };
    const OwnedPacked packed = pack_on(device(), HostWeight({format, 264, 3008}).randomize(rng));
    Dense x = Dense(DType::bf16, 2048, 3008).randomize(rng);
    const Dense all = run(packed.weight, x, nullptr, invariant);
    for (const int64_t tokens : {2, 16, 64, 300}) {
      Dense few = x;
      few.offset = (2048 - tokens) * x.stride, few.rows = tokens;
      few.set(0, 5, tokens % 32 == 0 ? NAN : INFINITY);
      const Dense y = run(packed.weight, few, nullptr, invariant);
      EXPECT_TRUE(std::isnan(y.at(0, 9)));
      for (int i = 264; i < tokens * 264; ++i)
        ASSERT_EQ(y.at(i / 264, i % 264), all.at(2048 - tokens + i / 264, i % 264))
            << name(format) << " " << tokens;
    }
  }
}

}  // namespace
}  // namespace nybble::test
