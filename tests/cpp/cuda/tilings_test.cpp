// Every plan that a GPU kernel may be given, whatever the planner may come to prefer.
#include <set>

#include "../support/products.h"
#include "cuda/linear/launch.h"

namespace nybble::test {
namespace {

class Decode : public Linear {};

INSTANTIATE_TEST_SUITE_P(Kernel, Decode, testing::Values(Kernel::decode_sm80, Kernel::decode_sm90),
                         kernel_name);

/// Pretending to have 2 SMs makes a small weight wrap the ring
/// and span tiles.
TEST_P(Decode, EveryTiling) {
  Rng rng(11);
  cuda::Gpu gpu = cuda::gpu(0);
  gpu.sms = 2;
  int tilings = 0;
  for (const auto& [format, rows, tokens] : {std::tuple{Format::nvfp4, 140, 16},
                                             {Format::mxfp4, 490, 3},
                                             {Format::nvfp4, 250, 8},
                                             {Format::mxfp8, 70, 9}}) {
    const HostWeight weight = HostWeight({format, rows, 4192}).randomize(rng);
    const OwnedPacked packed = pack_on(device(), weight);
    const Dense x = Dense(DType::bf16, tokens, 4192).randomize(rng),
                bias = Dense(DType::f32, 1, rows).randomize(rng);
    const ReferenceProduct expected = reference_linear(weight.view(), x.view(), bias.view());
    for (const auto& plan :
         cuda::decode_candidates({weight.shape, tokens, GetParam() == Kernel::decode_sm90}, gpu)) {
      ++tilings;
      ASSERT_TRUE(
          matches(run(packed.weight, x, &bias,
                      [&](const auto& args) { cuda::decode_linear(std::array{Product{args}}, plan); }),
                  expected))
          << name(format) << ", split " << plan.split << ", " << plan.step_columns << " columns, "
          << plan.tile_strips << " strips";
    }
  }
  EXPECT_GE(tilings, 12);
}

TEST_P(Decode, OctetsOfSwiGluHaveTheBitsOfPairs) {
  Rng rng(14);
  cuda::Gpu gpu = cuda::gpu(0);
  gpu.sms = 2;
  const WeightShape shape{Format::nvfp4, 200, 1088};
  const OwnedPacked gate = pack_on(device(), HostWeight(shape).randomize(rng)),
                    up = pack_on(device(), HostWeight(shape).randomize(rng));
  const Dense bias = Dense(DType::f32, 1, shape.rows).randomize(rng);
  const Buffer scales = upload(Dense(DType::f32, 2, 16).randomize(rng, 0.01F).bytes, device());
  for (const int tokens : {3, 6, 8, 9, 13, 16}) {
    const Dense x = Dense(tokens % 2 == 0 ? DType::bf16 : DType::f16, tokens, shape.cols).randomize(rng);
    const auto result = [&](cuda::DecodePlan plan, bool by_octets) {
      plan.finishes_octets = by_octets;
      return run(gate.weight, x, &bias, [&](const LinearArgs& args) {
        std::array parts{Product{args}, Product{args}};
        parts[1].weight = up.weight, parts[1].bias = {};
        parts[0].token_scales = reinterpret_cast<const float*>(scales.data());
        parts[1].token_scales = parts[0].token_scales + 16;
        cuda::decode_linear(parts, plan, {.gelu = tokens > 8, .is_alone = true});
      });
    };
    const bool hopper = GetParam() == Kernel::decode_sm90;
    const auto plans = cuda::decode_candidates({shape, tokens, hopper, {}, Epilogue::swiglu}, gpu);
    EXPECT_GE(plans.size(), 3);
    for (const auto& plan : plans)
      ASSERT_EQ(result(plan, true).bytes, result(plan, false).bytes) << tokens << " " << plan.tile_strips;
  }
}

class HeldInput : public Linear {};

INSTANTIATE_TEST_SUITE_P(Kernel, HeldInput, testing::Values(Kernel::decode_sm90), kernel_name);

/// The second CTA of a pair begins in the middle of a block of 128.
TEST_P(HeldInput, EveryTiling) {
  Rng rng(12);
  cuda::Gpu gpu = cuda::gpu(0);
  gpu.sms = 2;
  std::set<int> splits;
  for (const auto& [format, mode, rows, tokens] : {std::tuple{Format::nvfp4, Activations::nvfp4, 140, 4},
                                                   {Format::mxfp4, Activations::fp8, 490, 1},
                                                   {Format::fp8_block, Activations::fp8_block, 70, 3}}) {
    const HostWeight weight = HostWeight({format, rows, 4192}).randomize(rng);
    const OwnedPacked packed = pack_on(device(), weight);
    const Dense x = Dense(DType::bf16, tokens, 4192).randomize(rng);
    const ReferenceProduct expected = reference_linear(weight.view(), rounded(x, {mode}).view(), {});
    for (const auto& plan : cuda::decode_candidates(
             {.shape = weight.shape, .tokens = tokens, .hopper = true, .holds_x = true}, gpu)) {
      splits.insert(plan.split);
      const Launcher holding = [&](LinearArgs args) {
        args.activations = {mode};
        cuda::decode_linear(std::array{Product{args}}, plan);
      };
      ASSERT_TRUE(matches(run(packed.weight, x, nullptr, holding), expected))
          << name(format) << ", split " << plan.split << ", " << plan.step_columns << " columns";
    }
  }
  EXPECT_EQ(splits, std::set({1, 2}));
}

class Prefill : public Linear {};

INSTANTIATE_TEST_SUITE_P(Kernel, Prefill, testing::Values(Kernel::prefill_sm90), kernel_name);

/// With 5 SMs, a small weight has whole and shared tiles. One
/// workspace serves all the calls, as it comes from the last.
TEST_P(Prefill, EveryTiling) {
  Rng rng(15);
  cuda::Gpu gpu = cuda::gpu(0);
  gpu.sms = 5;
  Buffer workspace(4 << 20, device());
  workspace.fill(0xFF);
  std::set<int> shared_tilings;
  for (const auto& [format, dtype, rows, tokens] : {std::tuple{Format::nvfp4, DType::bf16, 392, 270},
                                                    {Format::mxfp8, DType::f16, 60, 17},
                                                    {Format::fp8_block, DType::bf16, 300, 40}}) {
    const HostWeight weight = HostWeight({format, rows, 1312}).randomize(rng);
    const OwnedPacked packed = pack_on(device(), weight);
    const Dense x = Dense(dtype, tokens, 1312).randomize(rng),
                bias = Dense(DType::f32, 1, rows).randomize(rng);
    const ReferenceProduct expected = reference_linear(weight.view(), x.view(), bias.view());
    for (const auto& plan : cuda::prefill_candidates({weight.shape, tokens}, gpu)) {
      ASSERT_LE(plan.workspace_bytes, workspace.size());
      if (plan.share > 0) shared_tilings.insert(plan.tiling);
      ASSERT_TRUE(matches(run(packed.weight, x, &bias,
                              [&](const auto& args) {
                                cuda::prefill_linear(std::array{Product{args}}, plan, workspace.data());
                              }),
                          expected))
          << name(format) << ", tiling " << plan.tiling << ", " << plan.workers << " CTAs, shares of "
          << plan.share;
    }
  }
  EXPECT_EQ(std::ssize(shared_tilings),
            std::ranges::count(cuda::kTilings, cuda::Loop::wide, &cuda::Tiling::loop));
}

TEST_P(Prefill, TooSmallAWorkspaceIsAnErrorAndNoOtherKernel) {
  Rng rng(16);
  const HostWeight weight = HostWeight({Format::nvfp4, 256, 8192}).randomize(rng);
  run(pack_on(device(), weight).weight, Dense(DType::bf16, 40, 8192).randomize(rng), nullptr,
      [](LinearArgs args) {
        args.kernel = Kernel::automatic;
        EXPECT_TRUE(refuses("prefill_sm90 expects a workspace", [&] { linear(args); }));
      });
}

/// It is the only test of Blackwell's product itself.
class NativeProduct : public Linear {};

INSTANTIATE_TEST_SUITE_P(Kernel, NativeProduct, testing::Values(Kernel::native_cublaslt), kernel_name);

TEST_P(NativeProduct, IsThatOfTheRoundedOperands) {
  Rng rng(17);
  for (const Format format : {Format::nvfp4, Format::mxfp8}) {
    const HostWeight weight = HostWeight({format, 264, 544}).randomize(rng);
    const Dense x = Dense(DType::bf16, 200, 544).randomize(rng);  // A whole tile of scales and part of one.
    const ActivationOptions options{mode_like(format)};
    EXPECT_TRUE(matches(run(pack_on(device(), weight).weight, x, nullptr, beforehand(options)),
                        reference_linear(weight.view(), rounded(x, options).view(), {}), 0x1p-10))
        << name(format);
  }
}

class Portable : public Linear {};

INSTANTIATE_TEST_SUITE_P(Kernel, Portable, testing::Values(Kernel::prefill_sm80), kernel_name);

TEST_P(Portable, EveryWidthWholeAndInSlices) {
  Rng rng(19);
  Buffer workspace(4 << 20, device());
  workspace.fill(0xFF);
  for (const Format format : kFormats) {
    const int rows = static_cast<int>(uniform(rng, 129, 256));
    const HostWeight weight = HostWeight({format, rows, 672}).randomize(rng);
    const OwnedPacked packed = pack_on(device(), weight);
    for (const DType dtype : dtypes()) {
      const Dense x = Dense(dtype, 141, 672).randomize(rng), bias = Dense(dtype, 1, rows).randomize(rng);
      const ReferenceProduct expected = reference_linear(weight.view(), x.view(), bias.view());
      for (const int width : cuda::kMmaWidths) {
        for (const int slices : {1, 4, 11}) {
          const cuda::MmaPlan plan{width, 2, ceil_div(141, width), slices, ceil_div(11, slices)};
          const Launcher planned = [&](const auto& args) {
            cuda::mma_linear({args}, plan, workspace.data());
          };
          ASSERT_TRUE(matches(run(packed.weight, x, &bias, planned), expected))
              << name(format) << " " << width << " " << slices;
        }
      }
    }
  }
}

}  // namespace
}  // namespace nybble::test
