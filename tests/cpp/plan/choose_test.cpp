// The choice of kernels, on described machines.
#include "cuda/plan/kernels.h"

#include "../support/support.h"
#include "cpu/kernels.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/expand.h"
#include "cuda/plan/experts.h"
#include "cuda/plan/groups.h"
#include "cuda/plan/mma.h"
#include "formats/packed.h"

namespace nybble::test {
namespace {

cuda::Gpu h100() { return {"H100", 90, 132, 232448}; }
cuda::Gpu rtx4090() { return {"RTX 4090", 89, 128, 101376}; }
cuda::Gpu b200() { return {"B200", 100, 148, 232448}; }

LinearArgs call(int64_t tokens, DType dtype = DType::bf16, int spread = 0) {
  return {{{Format::mxfp4, 4096, 4096}, nullptr, spread},
          {nullptr, dtype, tokens, 4096},
          {nullptr, dtype, tokens, 4096}};
}

TEST(Choose, AttentionKeepsItsCtasAndHasAMailboxForEverySender) {
  AttentionJob job{{.heads = 32, .kv_heads = 8, .head_dim = 128}};
  for (const int tokens : {1, 2, 5, 8, 9, 16, 64}) {
    job.tokens.rows = tokens, job.window = 2048;
    const cuda::AttentionPlan even = cuda::plan_attention(job, false, h100());
    EXPECT_EQ(even.spare_slots, 0);
    EXPECT_EQ(even.mailbox_bytes, size_t{cuda::kMailboxBytes} * (even.splits > 1 ? even.ctas : 0));
    job.window = 32768;
    const cuda::AttentionPlan uneven = cuda::plan_attention(job, false, h100());
    EXPECT_EQ(uneven.spare_slots > 0, tokens > 1);
    EXPECT_EQ(cuda::plan_attention(job, true, h100()).spare_slots, 0);
    if (tokens == 1) continue;
    EXPECT_EQ(1 + uneven.spare_slots / tokens, even.splits) << "for equal lengths";
    EXPECT_EQ(uneven.mailbox_bytes, size_t{cuda::kMailboxBytes} * (uneven.ctas - 8 * tokens));
  }
}

TEST(Choose, ByTokensAndArchitecture) {
  EXPECT_EQ(cuda::choose_kernel(call(1), h100()), Kernel::decode_sm90);
  EXPECT_EQ(cuda::choose_kernel(call(16), rtx4090()), Kernel::decode_sm80);
  EXPECT_EQ(cuda::choose_kernel(call(17), h100()), Kernel::prefill_sm90);
  EXPECT_EQ(cuda::choose_kernel(call(17), rtx4090()), Kernel::prefill_sm80);
  EXPECT_EQ(cuda::choose_kernel(call(512), b200()), Kernel::prefill_sm80);
  EXPECT_EQ(cuda::choose_kernel(call(4096), rtx4090()), Kernel::expand_cublaslt);
  cuda::Gpu without_blas = rtx4090();
  without_blas.has_blas = [] { return false; };
  EXPECT_EQ(cuda::choose_kernel(call(4096), without_blas), Kernel::prefill_sm80);
#ifdef __x86_64__
  EXPECT_EQ(cpu::choose_kernel(Kernel::automatic, {true, true, true}).id, Kernel::cpu_amx);
  EXPECT_EQ(cpu::choose_kernel(Kernel::automatic, {true, true}).id, Kernel::cpu_avx512);
  EXPECT_EQ(cpu::choose_kernel(Kernel::automatic, {true, false}).id, Kernel::cpu_avx2);
#elif defined(__aarch64__)
  EXPECT_EQ(cpu::choose_kernel(Kernel::automatic, {.neon = true}).id, Kernel::cpu_neon);
#endif
  EXPECT_EQ(cpu::choose_kernel(Kernel::automatic, {}).id, Kernel::cpu_portable);
}

TEST(Choose, NeverExpandsWhatF16CannotHold) {
  EXPECT_EQ(cuda::choose_kernel(call(512, DType::f16, 30), h100()), Kernel::decode_sm90);
  EXPECT_EQ(cuda::choose_kernel(call(512, DType::bf16, 30), h100()), Kernel::prefill_sm90);
}

Kernel kernel_for(Format format, Activations mode, int64_t tokens, const cuda::Gpu& gpu, int spread = 0) {
  LinearArgs args = call(tokens, DType::bf16, spread);
  args.weight.shape.format = format, args.activations = {mode, 0, 4};
  return cuda::choose_kernel(args, gpu);
}

TEST(Choose, NarrowTensorCoresOnlyForWhatAsksForThem) {
  using enum Kernel;
  EXPECT_EQ(kernel_for(Format::mxfp4, Activations::fp8, 17, h100()), prefill_fp8);
  EXPECT_EQ(kernel_for(Format::mxfp4, Activations::fp8, 16, h100()), decode_sm90);
  EXPECT_EQ(kernel_for(Format::fp8, Activations::automatic, 512, h100()), prefill_sm90);
  EXPECT_EQ(kernel_for(Format::mxfp4, Activations::mxfp4, 512, h100()), prefill_sm90);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::fp8, 512, h100()), prefill_sm90);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::w8a8, 5, h100()), prefill_fp8);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::w8a8, 4, h100()), decode_sm90);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::nvfp4, 512, b200()), prefill_sm80);
  EXPECT_EQ(kernel_for(Format::mxfp8, Activations::mxfp8, 512, b200()), prefill_sm80);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::nvfp4, 8, b200()), decode_sm80);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::mxfp8, 512, b200()), prefill_sm80);
  EXPECT_EQ(kernel_for(Format::nvfp4, Activations::nvfp4, 512, rtx4090()), prefill_sm80);
}

TEST(Choose, BlackwellsProductOnlyByName) {
  LinearArgs args = call(512);
  args.kernel = Kernel::native_cublaslt, args.weight.shape.format = Format::nvfp4;
  EXPECT_TRUE(refuses("both operands in nvfp4", [&] { cuda::choose_kernel(args, b200()); }));
  args.activations.mode = Activations::nvfp4;
  EXPECT_EQ(cuda::choose_kernel(args, b200()), Kernel::native_cublaslt);
  EXPECT_TRUE(refuses("sm_100 or later", [&] { cuda::choose_kernel(args, h100()); }));
}

TEST(Choose, TheWidestSpreadIsTheLeastOfAllKernelsThatCanRun) {
  LinearArgs args = call(512);
  EXPECT_EQ(cuda::widest_spread(args, h100()), kMaxScaleSpread);
  EXPECT_EQ(cuda::widest_spread(call(512, DType::f16), h100()), 16);
  args.activations.mode = Activations::fp8;
  EXPECT_EQ(cuda::widest_spread(args, h100()), 14);
  args.weight.scale_spread = 15;
  EXPECT_EQ(cuda::widest_spread(args, h100()), kMaxScaleSpread);
}

TEST(Choose, AnUnknownFormatRunsAsNoOther) {
  const auto unknown = static_cast<Format>(6);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
  EXPECT_TRUE(refuses("expected a Format", [&] { with_format(unknown, [](auto) {}); }));
  EXPECT_TRUE(refuses("expected a format", [&] { weight_sizes({unknown, 16, 64}); }));
}

TEST(Choose, ScalesTooFarApartForE4m3TakeTheExactPathAndSaySo) {
  for (const auto& [format, widest] : {std::pair{Format::mxfp4, 14}, {Format::mxfp8, 10}}) {
    testing::internal::CaptureStderr();
    EXPECT_EQ(kernel_for(format, Activations::fp8, 64, h100(), widest), Kernel::prefill_fp8);
    EXPECT_EQ(kernel_for(format, Activations::fp8, 64, h100(), widest + 1), Kernel::prefill_sm90);
    EXPECT_NE(testing::internal::GetCapturedStderr().find("found 2^" + std::to_string(widest + 1)),
              std::string::npos);
  }
}

TEST(Choose, RefusesWithTheReason) {
  LinearArgs args = call(1);
  args.kernel = Kernel::decode_sm90;
  EXPECT_TRUE(refuses("found RTX 4090 (sm_89)", [&] { cuda::choose_kernel(args, rtx4090()); }));
#ifdef __x86_64__
  EXPECT_TRUE(refuses("this CPU lacks", [&] { cpu::choose_kernel(Kernel::cpu_avx512, {true, false}); }));
#elif defined(__aarch64__)
  EXPECT_TRUE(refuses("this CPU lacks", [&] { cpu::choose_kernel(Kernel::cpu_neon, {}); }));
#endif
  EXPECT_TRUE(refuses("found f32", [&] { cuda::choose_kernel(call(1, DType::f32), h100()); }));
}

WeightShape any_shape(Rng& rng) {
  const auto size = [&] { return uniform(rng, 1, int64_t{1} << uniform(rng, 1, 18)); };
  return {kFormats[rng() % std::size(kFormats)], size(), 32 * size()};
}

TEST(Choose, EveryDecodePlanMeetsTheKernelsAssumptions) {
  Rng rng(1);
  for (int round = 0; round < 20000; ++round) {
    const cuda::Gpu gpu = round % 2 == 0 ? h100() : rtx4090();
    cuda::DecodeProblem problem{any_shape(rng), static_cast<int>(uniform(rng, 1, 16)), round % 4 == 0};
    problem.leaves_room = round % 8 == 0;
    const PackedLayout layout(problem.shape);
    const cuda::DecodePlan plan = plan_decode(problem, gpu);
    ASSERT_EQ(plan.clusters * plan.split,
              problem.hopper ? gpu.sms : std::min<int64_t>(gpu.sms, layout.strips));
    ASSERT_LE(plan.split, problem.hopper ? layout.columns : 1);
    ASSERT_TRUE(plan.split == 1 || int64_t{plan.tile_strips} * plan.clusters >= layout.strips);
    ASSERT_LE(plan.tile_strips * plan.step_columns, cuda::kDecodeSlots * cuda::kDecodeWarps);
    ASSERT_GE(plan.stages, 2);
    ASSERT_GE(plan.x_offset, plan.tile_strips * plan.step_columns * atom_bytes(layout.format));
    ASSERT_LE(plan.x_offset + problem.tokens * plan.x_pitch + 16, plan.stage_bytes);
    ASSERT_LE(plan.ring_offset + plan.stages * plan.stage_bytes,
              std::min(plan.shared_bytes, gpu.shared_limit));
  }
}

TEST(Choose, AHeldInputLeavesARingAndTheOrderOfTheSums) {
  Rng rng(4);
  for (int round = 0; round < 5000; ++round) {
    const bool gated = round % 2 == 0;
    cuda::DecodeProblem problem{any_shape(rng),
                                static_cast<int>(uniform(rng, 1, 4)),
                                true,
                                {},
                                gated ? Epilogue::swiglu : Epilogue::none};
    problem.shape.cols = 32 * uniform(rng, 1, cuda::kMaxHeldValues / problem.tokens / 128 * 4);
    const cuda::DecodePlan loaded = plan_decode(problem, h100());
    problem.holds_x = true;
    const cuda::DecodePlan plan = plan_decode(problem, h100());
    ASSERT_EQ(std::pair(plan.split, plan.step_columns), std::pair(loaded.split, loaded.step_columns));
    ASSERT_GE(plan.x_pitch, 2 * padded_channels(problem.shape.cols) / plan.split);
    ASSERT_LE(plan.x_offset + problem.tokens * plan.x_pitch + 16, plan.ring_offset);
    ASSERT_GE(plan.stages, 2);
    ASSERT_LE(plan.ring_offset + plan.stages * plan.stage_bytes, plan.shared_bytes);

    cuda::ExpertsProblem experts{call(1), 64, static_cast<int>(uniform(rng, 1, 8)), gated, !gated};
    experts.call.weight.shape = problem.shape, experts.call.activations = {Activations::fp8};
    if (!takes_token_kernel(experts, h100())) continue;
    const cuda::DecodePlan token = plan_token_experts(experts, h100());
    ASSERT_GE(token.stages, 3);
    ASSERT_LE(token.x_offset + (gated ? 1 : experts.top_k) * token.x_pitch + 16, token.ring_offset);
  }
}

/// A step of one token leaves room and its draft may not, but both must give the same bits.
TEST(Choose, RoomForATransformLeavesTheOrderOfTheSums) {
  Rng rng(5);
  for (int round = 0; round < 5000; ++round) {
    const bool gated = round % 2 == 0;
    cuda::DecodeProblem problem{any_shape(rng),
                                static_cast<int>(uniform(rng, 1, 3)),
                                true,
                                {},
                                gated ? Epilogue::swiglu : Epilogue::none,
                                gated};
    const cuda::DecodePlan whole = plan_decode(problem, h100());
    problem.leaves_room = true;
    const cuda::DecodePlan plan = plan_decode(problem, h100());
    ASSERT_EQ(std::pair(plan.split, plan.step_columns), std::pair(whole.split, whole.step_columns));
    ASSERT_EQ(plan.shared_bytes, whole.shared_bytes - cuda::kBytesBesideDecodes);
  }
}

TEST(Choose, DecodeLeavesRoomOnlyForATransformThatWillUseIt) {
  const int table = 0;
  const Transform rotations{&table, 4096, 0, false, 8}, hadamard{&table, 4096, 32},
      wide_hadamard{&table, 4096, 512}, dense{&table, 4096, 32, true}, too_deep{&table, 4096, 0, false, 16};
  int rooms = 0;
  for (const Transform& transform : {rotations, hadamard, wide_hadamard, dense, too_deep}) {
    for (const Activations mode : {Activations::automatic, Activations::fp8}) {
      LinearArgs args = call(1);
      args.activations.mode = mode;
      std::byte rounded{};
      Prologue job{.x = args.x, .targets = {{transform}}, .count = 1, .has_room = true};
      if (quantizes(args)) job.targets[0].quantizer.out = &rounded;
      const bool leaves_room = cuda::row_of(Kernel::decode_sm90).can_leave_room(args, transform);
      EXPECT_EQ(leaves_room, cuda::plan_groups(job, h100()).is_beside_decodes);
      rooms += leaves_room;
    }
  }
  EXPECT_EQ(rooms, 2);
}

TEST(Choose, EveryPrefillPlanMeetsTheKernelsAssumptions) {
  Rng rng(3);
  for (int round = 0; round < 2000; ++round) {
    const cuda::PrefillProblem problem{any_shape(rng), uniform(rng, 1, int64_t{1} << uniform(rng, 1, 16)),
                                       static_cast<cuda::Loop>(round % 3)};
    const cuda::MmaPlan portable = plan_mma(problem, rtx4090());
    ASSERT_EQ(portable.slices, ceil_div(PackedLayout(problem.shape).columns, portable.slice_columns));
    ASSERT_LE(cuda::kMmaStages * cuda::mma_stage_bytes(problem.shape.format, portable.width),
              rtx4090().shared_limit);
    ASSERT_LE(portable.workspace_bytes, size_t{17} << 20);
    for (const cuda::PrefillPlan& plan : prefill_candidates(problem, h100())) {
      const cuda::Tiling& tiling = cuda::kTilings[plan.tiling];
      const int ring_bytes = plan.stages * tiling.stage_bytes(problem.shape.format);
      ASSERT_GE(plan.stages, 2);
      ASSERT_LE(tiling.ring_offset(problem.shape.format) + ring_bytes, plan.shared_bytes);
      ASSERT_GE(plan.stages * tiling.stage_parts(problem.shape.format),
                4 * tiling.groups);  // Another CTA's sums land there.
      ASSERT_LE(plan.workers, h100().sms * tiling.per_sm);
      ASSERT_LE(int64_t{plan.row_tiles * plan.token_tiles - plan.whole_tiles} * plan.span,
                int64_t{plan.workers} * plan.share);
      ASSERT_TRUE(plan.span == plan.steps || plan.span == round_up(plan.steps, plan.share));
      ASSERT_TRUE(plan.share == 0 || plan.steps <= 31 * plan.share);
      ASSERT_LE(plan.workspace_bytes, size_t{17} << 20);
    }
  }
}

TEST(Choose, ExpertsByTheirMeanNumberOfPairs) {
  const auto kernel = [](int64_t tokens, int64_t experts, const cuda::Gpu& gpu, Activations mode = {}) {
    cuda::ExpertsProblem problem{call(tokens), experts, 4, true};
    problem.call.activations.mode = mode;
    return choose_experts_kernel(problem, gpu);
  };
  EXPECT_EQ(kernel(64, 128, h100()), Kernel::decode_sm90);
  EXPECT_EQ(kernel(8, 4, rtx4090()), Kernel::decode_sm80);
  EXPECT_EQ(kernel(64, 32, h100()), Kernel::decode_sm90);
  EXPECT_EQ(kernel(64, 8, h100()), Kernel::prefill_sm90);
  EXPECT_EQ(kernel(4096, 4096, h100()), Kernel::prefill_sm90);
  EXPECT_EQ(kernel(4096, 128, h100(), Activations::fp8), Kernel::prefill_fp8);
  EXPECT_EQ(kernel(4096, 128, b200(), Activations::fp8), Kernel::prefill_sm80);
}

TEST(Choose, EveryPlanForExpertsMeetsTheKernelsAssumptions) {
  Rng rng(3);
  for (int round = 0; round < 20000; ++round) {
    const cuda::Gpu gpu = round % 2 == 0 ? h100() : rtx4090();
    const auto top_k = static_cast<int>(uniform(rng, 1, 16));
    cuda::ExpertsProblem problem{call(uniform(rng, 1, cuda::kMaxDecodePairs / top_k)),
                                 uniform(rng, 1, kMostExperts), top_k, rng() % 2 == 0};
    problem.call.weight.shape = any_shape(rng);
    const cuda::DecodePlan plan = plan_decode_experts(problem, round % 4 == 0, gpu);
    ASSERT_TRUE(plan.tile_strips > 0 && (!problem.gated || plan.tile_strips % 2 == 0));
    ASSERT_LE(plan.tile_strips * plan.step_columns, cuda::kDecodeSlots * cuda::kDecodeWarps);
    ASSERT_GE(plan.stages, 2);
    ASSERT_GE(plan.x_offset,
              plan.tile_strips * plan.step_columns * atom_bytes(problem.call.weight.shape.format));
    ASSERT_EQ(plan.clusters, plan.hopper ? 2 * gpu.sms : gpu.sms);
    ASSERT_LE(plan.x_offset + (plan.x_pitch << plan.group_shift) + 16, plan.stage_bytes);
    ASSERT_LE(plan.ring_offset + plan.stages * plan.stage_bytes,
              std::min(plan.shared_bytes, gpu.shared_limit));
  }
}

TEST(Choose, TheExpansionsWorkspaceIsBounded) {
  Rng rng(2);
  for (int round = 0; round < 5000; ++round) {
    WeightShape shape = any_shape(rng);
    shape.cols = std::min<int64_t>(shape.cols, 1 << 20);
    const cuda::ExpandPlan plan = cuda::plan_expand(shape, uniform(rng, 1, 1 << 20));
    ASSERT_LE(plan.workspace_bytes(), size_t{136} << 20);
    ASSERT_TRUE(plan.piece_rows > 0 && plan.piece_rows % kAtomRows == 0 && plan.piece_tokens > 0);
  }
}

}  // namespace
}  // namespace nybble::test
