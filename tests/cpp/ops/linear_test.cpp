// Every kernel, element by element, against the FP64 product of the dequantised operands.
#include <omp.h>

#include <cmath>
#include <future>
#include <set>

#include "../support/products.h"

namespace nybble::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Kernel, Linear,
                         testing::Values(Kernel::cpu_portable, Kernel::cpu_avx2, Kernel::cpu_avx512,
                                         Kernel::cpu_amx, Kernel::cpu_neon, Kernel::decode_sm80,
                                         Kernel::decode_sm90, Kernel::expand_cublaslt, Kernel::prefill_sm90,
                                         Kernel::prefill_sm80),
                         kernel_name);

TEST_P(Linear, RandomShapes) {
  Rng rng(1);
  for (const Format format : kFormats) {
    for (const DType dtype : dtypes()) {
      for (const int64_t tokens :
           {int64_t{1}, uniform(rng, 2, 4), uniform(rng, 5, 8), uniform(rng, 9, 16), uniform(rng, 17, 70)}) {
        const int64_t rows = uniform(rng, 1, 400),
                      cols = uniform(rng, 1, 1500 / block_size(format)) * block_size(format);
        const Dense bias = Dense(static_cast<DType>(rng() % 3), 1, rows).randomize(rng);
        ASSERT_TRUE(is_right(HostWeight({format, rows, cols}).randomize(rng),
                             Dense(dtype, tokens, cols).randomize(rng), rng() % 3 != 0 ? &bias : nullptr));
      }
    }
  }
}

TEST_P(Linear, AwkwardShapes) {
  Rng rng(2);
  for (const Format format : {Format::nvfp4, Format::fp8_block}) {
    for (const int64_t rows : {1, 24, 80, 160, 4304}) {
      for (const int64_t cols : {16, 48, 2880}) {
        const HostWeight weight = HostWeight({format, rows, cols}).randomize(rng);
        for (const int64_t tokens : {0, 1, 13}) {
          ASSERT_TRUE(is_right(weight, Dense(DType::bf16, tokens, cols).randomize(rng)));
        }
      }
    }
  }
}

TEST_P(Linear, ManyPiecesOfRowsAndOfTokens) {
  Rng rng(3);
  const int64_t tokens = !device().is_cuda() ? 550 : GetParam() >= Kernel::expand_cublaslt ? 4200 : 40;
  ASSERT_TRUE(is_right(HostWeight({Format::mxfp4, 8300, 32}).randomize(rng),
                       Dense(DType::f16, tokens, 32).randomize(rng)));
  ASSERT_TRUE(is_right(HostWeight({Format::nvfp4, 50021, 80}).randomize(rng),
                       Dense(DType::bf16, 9, 80).randomize(rng)));
}

TEST_P(Linear, StridedAndMisalignedInput) {
  Rng rng(4);
  const HostWeight weight = HostWeight({Format::nvfp4, 40, 1104}).randomize(rng);
  for (const int64_t tokens : {1, 3, 20}) {
    for (const auto& [gap, offset] : {std::pair{8, 0}, {3, 0}, {0, 1}, {4, 4}}) {
      ASSERT_TRUE(is_right(weight, Dense(DType::bf16, tokens, 1104, gap, offset).randomize(rng)));
    }
  }
}

/// With x the identity, y is the weight itself. Row r has scale byte r and every code.
TEST_P(Linear, EveryNvfp4CodeUnderEveryScaleIsExact) {
  HostWeight weight({Format::nvfp4, 0x7F, 64});
  for (int i = 0; i < 0x7F * 32; ++i) weight.codes[i] = static_cast<uint8_t>((i + i / 32) % 8 * 0x22 + 0x10);
  for (int i = 0; i < 0x7F * 4; ++i) {
    weight.block_scales[i] = static_cast<uint8_t>((i / 4 + i % 4 * 31) % 0x7F);
  }
  for (const DType dtype : dtypes()) {
    const Dense x = identity(dtype, 64), y = run(pack_on(device(), weight).weight, x);
    Dense one_token(dtype, 1, 64);
    one_token.fill(0).set(0, 37, 1);
    const Dense y37 = run(pack_on(device(), weight).weight, one_token);
    for (int row = 0; row < 0x7F; ++row) {
      for (int k = 0; k < 64; ++k) {
        ASSERT_EQ(y.at(k, row), reference_weight(weight.view(), row, k)) << row << " " << k;
      }
      ASSERT_EQ(y37.at(0, row), y.at(37, row));
    }
  }
}

TEST_P(Linear, EveryE4m3CodeIsExact) {
  for (const Format format : {Format::fp8, Format::mxfp8, Format::fp8_block}) {
    HostWeight weight({format, 254, 64});
    for (int i = 0; i < 254 * 64; ++i) {
      const int index = (i / 64 + i % 64) % 254;
      weight.codes[i] = static_cast<uint8_t>(index + index / 127);
    }
    for (const DType dtype : dtypes()) {
      const Dense y = run(pack_on(device(), weight).weight, identity(dtype, 64));
      for (int i = 0; i < 254 * 64; ++i) ASSERT_EQ(y.at(i % 64, i / 64), decode_e4m3(weight.codes[i])) << i;
    }
  }
}

/// The large block meets zeros, so the result rests on the small one alone.
TEST_P(Linear, BlocksFarBelowTheRowsLargestStillCount) {
  Rng rng(5);
  for (const Format format : {Format::mxfp4, Format::mxfp8, Format::fp8_block}) {
    for (const int spread : {16, 17, 40, 100}) {
      HostWeight weight = HostWeight({format, 16, 256}).randomize(rng);
      for (int64_t i = 0; i < scale_rows(weight.shape) * scale_cols(weight.shape); ++i) {
        const int exponent = i % scale_cols(weight.shape) == 0 ? spread : 0;
        is_mx(format) ? store(weight.block_scales.data(), i, static_cast<uint8_t>(127 + exponent))
                      : store(weight.block_scales.data(), i, 1.3F * pow2(exponent));
      }
      for (const DType dtype : dtypes()) {
        Dense x = Dense(dtype, 6, 256).randomize(rng);
        for (int i = 0; i < 6 * 128; ++i) x.set(i / 128, i % 128, 0);
        const bool rescales = name(GetParam()).starts_with("prefill") && format == Format::fp8_block;
        if (rescales ? spread > 40
                     : device().is_cuda() && GetParam() >= Kernel::expand_cublaslt && dtype == DType::f16 &&
                           spread > 16) {
          EXPECT_TRUE(refuses(rescales ? "within 2^40" : "within 2^16", [&] { is_right(weight, x); }));
        } else {
          EXPECT_TRUE(is_right(weight, x)) << spread;
        }
      }
    }
  }
}

TEST_P(Linear, TilesWithAScaleOfZero) {
  Rng rng(14);
  HostWeight weight = HostWeight({Format::fp8_block, 200, 640}).randomize(rng);
  for (const int tile : {0, 3, 6, 7, 9}) store(weight.block_scales.data(), tile, 0.F);
  for (const DType dtype : dtypes()) EXPECT_TRUE(is_right(weight, Dense(dtype, 20, 640).randomize(rng)));
}

TEST_P(Linear, SumsFarBeyondF16UnderATinyTensorScale) {
  HostWeight weight({Format::nvfp4, 16, 4096});
  weight.codes.assign(weight.codes.size(), 0x77),
      weight.block_scales.assign(weight.block_scales.size(), 0x7E);
  weight.row_scales.assign(16, 1e-9F);
  for (const int64_t tokens : {1, 16}) {
    EXPECT_TRUE(is_right(weight, Dense(DType::f16, tokens, 4096).fill(30000)));
  }
}

TEST_P(Linear, FusedPartsKeepTheirOwnTensorScales) {
  Rng rng(6);
  const Dense x = Dense(DType::bf16, 7, 256).randomize(rng);
  HostWeight fused({Format::nvfp4, 256 + 48 + 48, 256});
  fused.codes.clear(), fused.block_scales.clear(), fused.row_scales.clear();
  std::vector<HostWeight> parts;
  for (const auto& [rows, scale] : {std::pair{256, 1.F}, {48, 2.14F}, {48, 0.3F}}) {
    HostWeight& part = parts.emplace_back(WeightShape{Format::nvfp4, rows, 256}).randomize(rng);
    part.divide = false, part.row_scales.assign(rows, scale);
    fused.codes.insert(fused.codes.end(), part.codes.begin(), part.codes.end());
    fused.block_scales.insert(fused.block_scales.end(), part.block_scales.begin(), part.block_scales.end());
    fused.row_scales.insert(fused.row_scales.end(), rows, scale);
  }
  Dense y = run(pack_on(device(), fused).weight, x);
  for (const HostWeight& part : parts) {
    y.cols = part.shape.rows;
    EXPECT_TRUE(matches(y, reference_linear(part.view(), x.view(), {})));
    y.offset += part.shape.rows;
  }
}

TEST_P(Linear, ZeroWeightsGiveTheBias) {
  Rng rng(7);
  Dense bias(DType::bf16, 1, 200);
  for (int row = 0; row < 200; ++row) bias.set(0, row, static_cast<float>(row));
  for (const Format format : kFormats) {
    const OwnedPacked packed = pack_on(device(), HostWeight({format, 200, 96}));
    for (const int64_t tokens : {1, 2, 5, 8, 9, 16, 17, 65}) {
      const Dense y = run(packed.weight, Dense(DType::bf16, tokens, 96).randomize(rng), &bias);
      for (int64_t i = 0; i < tokens * 200; ++i) ASSERT_EQ(y.at(i / 200, i % 200), i % 200);
    }
  }
}

TEST_P(Linear, NanTokensLeaveTheOthersUnchanged) {
  Rng rng(8);
  for (const Format format : kFormats) {
    const OwnedPacked packed = pack_on(device(), HostWeight({format, 50, 160}).randomize(rng));
    Dense x = Dense(DType::f16, 8, 160).randomize(rng);
    const Dense clean = run(packed.weight, x);
    for (int i = 0; i < 5 * 160; ++i) x.set(3 + i / 160, i % 160, NAN);
    const Dense y = run(packed.weight, x);
    for (int i = 0; i < 3 * 50; ++i) ASSERT_EQ(y.at(i / 50, i % 50), clean.at(i / 50, i % 50));
    EXPECT_TRUE(std::isnan(y.at(3, 0)));
  }
}

TEST_P(Linear, RepeatsGiveTheSameBitsOnAnyNumberOfThreads) {
  Rng rng(9);
  const OwnedPacked packed = pack_on(device(), HostWeight({Format::nvfp4, 500, 4096}).randomize(rng));
  const int threads = omp_get_max_threads();
  for (const int64_t tokens : {1, 16}) {
    const Dense x = Dense(DType::bf16, tokens, 4096).randomize(rng), first = run(packed.weight, x);
    for (int repeat = 1; repeat <= 5; ++repeat) {
      omp_set_num_threads(repeat);
      EXPECT_EQ(run(packed.weight, x).bytes, first.bytes);
    }
  }
  omp_set_num_threads(threads);
}

/// Launches overlap on Hopper. Here each reads what the last wrote, and overwrites what the last read.
TEST_P(Linear, DependentCallsSeeEachOthersResults) {
  Rng rng(10);
  const int64_t size = device().is_cuda() ? 2304 : 256;
  HostWeight weight = HostWeight({Format::nvfp4, size, size}).randomize(rng);
  weight.divide = false, weight.row_scales.assign(size, 0.2F / std::sqrt(static_cast<float>(size)));
  const OwnedPacked packed = pack_on(device(), weight);
  const Dense x = Dense(DType::bf16, 11, size).randomize(rng);
  const auto chain = [&](Activations mode, bool wait) {
    const Buffer memory[2] = {upload(x.bytes, device()), upload(x.bytes, device())};
    LinearArgs args{packed.weight, x.view(), x.view_of(memory[0].data()), {}, device(), GetParam()};
    args.activations = {mode};
    const Buffer workspace(plan_linear(args).workspace_bytes, device());
    const Buffer codes(quantized_input_bytes(args.x, Activations::fp8, device()), device());
    for (int i = 0; i < 24; ++i) {
      args.x = x.view_of(memory[i % 2].data()), args.y = x.view_of(memory[1 - i % 2].data());
      if (quantizes(args)) args.quantized = quantize_input(args.x, args.activations, codes.data(), device());
      linear(args, workspace.span());
      if (wait) download(memory[0]);
    }
    return download(memory[0]);
  };
  for (const Activations mode : {Activations::automatic, Activations::fp8}) {
    Dense y = x;
    y.bytes = chain(mode, true);
    EXPECT_TRUE(std::isnormal(y.at(10, 7))) << name(mode);
    EXPECT_EQ(chain(mode, false), y.bytes) << name(mode);
  }
}

/// The rules themselves are compared with their runtimes in test_activations.py.
TEST_P(Linear, QuantisedActivationsAreMultipliedExactly) {
  Rng rng(13);
  const HostWeight weight = HostWeight({Format::nvfp4, 70, 416}).randomize(rng);
  const OwnedPacked packed = pack_on(device(), weight);
  const Dense bias = Dense(DType::f32, 1, 70).randomize(rng);
  for (int mode = 1; mode <= static_cast<int>(Activations::w8a8); ++mode) {
    for (const DType dtype : dtypes()) {
      ActivationOptions options{static_cast<Activations>(mode), 0, 2};
      if (has_tensor_scale(options.mode) && dtype == DType::f16) options.scale = 0.013F;
      const Launcher quantising = [&](LinearArgs args) { args.activations = options, launch(args); };
      const Dense few = Dense(dtype, 2, 416).randomize(rng),
                  x = Dense(dtype, 21, 416, 3, 1).randomize(rng, 3);
      EXPECT_EQ(run(packed.weight, few, &bias, quantising).bytes, run(packed.weight, few, &bias).bytes);

      const HostWeight exact = options.mode == Activations::w8a8 ? in_e4m3(weight) : weight;
      const Dense y = run(packed.weight, x, &bias, quantising);
      EXPECT_TRUE(matches(y, reference_linear(exact.view(), rounded(x, options).view(), bias.view())))
          << name(options.mode);
      EXPECT_EQ(run(packed.weight, x, &bias, beforehand(options)).bytes, y.bytes) << name(options.mode);
    }
  }
}

/// Hopper's decode kernel rounds a small input itself, and a larger one has a launch that does only that.
TEST_P(Linear, SoAreThoseOfADecodeStep) {
  Rng rng(23);
  for (const auto& [cols, tokens] :
       {std::pair{40, 1}, {2568, 2}, {4352, 3}, {1216, 7}, {9728, 1}, {16384, 1}, {4104, 13}, {17024, 16}}) {
    const HostWeight weight =
        HostWeight({cols % 32 == 0 ? Format::mxfp4 : Format::fp8, 20, cols}).randomize(rng);
    const OwnedPacked packed = pack_on(device(), weight);
    for (int mode = 1; mode < static_cast<int>(Activations::w8a8); ++mode) {
      ActivationOptions options{static_cast<Activations>(mode)};
      if (has_tensor_scale(options.mode) && tokens % 2 == 0) options.scale = 0.013F;
      const Launcher quantising = [&](LinearArgs args) { args.activations = options, launch(args); };
      Dense x = Dense(dtypes()[rng() % 2], tokens, cols, 8).randomize(rng, 3);
      x.set(0, 5, 0), x.set(tokens - 1, cols - 1, 40);
      const Dense y = run(packed.weight, x, nullptr, quantising);
      const ReferenceProduct expected = reference_linear(weight.view(), rounded(x, options).view(), {});
      EXPECT_TRUE(matches(y, expected)) << name(options.mode) << ", " << tokens << " x " << cols;
      EXPECT_TRUE(matches(run(packed.weight, x, nullptr, beforehand(options)), expected))
          << name(options.mode) << " beforehand, " << tokens << " x " << cols;

      x.set(0, 5, mode % 2 == 0 ? NAN : INFINITY);
      const Dense spoilt = run(packed.weight, x, nullptr, quantising);
      EXPECT_FALSE(std::isfinite(spoilt.at(0, 0))) << name(options.mode);
      for (int token = 1; token < tokens; ++token) EXPECT_EQ(spoilt.at(token, 0), y.at(token, 0));
    }
  }
}

/// All sums are at their largest in the last case, where 16 bits would be too few for anything more.
TEST_P(Linear, Int8ActivationsAreMultipliedExactlyOnTheCpu) {
  Rng rng(19);
  const ActivationOptions options{Activations::int8};
  const Launcher quantising = [&](LinearArgs args) { args.activations = options, launch(args); };
  if (device().is_cuda()) {
    EXPECT_TRUE(refuses("int8 expect the CPU", [&] {
      quantising({.weight = {{Format::mxfp4, 1, 32}},
                  .x = {nullptr, DType::bf16, 1, 32},
                  .y = {nullptr, DType::bf16, 1, 1},
                  .device = device()});
    }));
    return;
  }
  const auto check = [&](const HostWeight& weight, const Dense& x) {
    const Dense y = run(pack_on(device(), weight).weight, x, nullptr, quantising);
    EXPECT_TRUE(matches(y, reference_linear(weight.view(), rounded(x, options).view(), {})))
        << name(weight.shape.format) << ", " << x.rows << " tokens of " << name(x.dtype);
  };
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::mxfp8}) {
    for (const int64_t tokens : {1, 4, 29}) {
      HostWeight weight = HostWeight({format, 70, 608}).randomize(rng);
      for (const DType dtype : dtypes()) check(weight, Dense(dtype, tokens, 608, 3, 1).randomize(rng, 3));
      if (!is_fp4(format)) continue;
      for (const uint8_t sixes : {0x77, 0xFF}) {
        std::ranges::fill(weight.codes, sixes);
        for (const float value : {127.F, -127.F}) check(weight, Dense(DType::f32, tokens, 608).fill(value));
      }
    }
  }
}

/// The sample of rows has the last one, and that of tokens leaves out the zeros.
TEST_P(Linear, TheLiveCheckTellsRightFromWrongFromUnchecked) {
  Rng rng(18);
  const OwnedPacked packed = pack_on(device(), HostWeight({Format::nvfp4, 1000, 160}).randomize(rng));
  const OwnedPacked other = pack_on(device(), HostWeight({Format::nvfp4, 1000, 160}).randomize(rng));
  const Dense bias = Dense(DType::f16, 1, 1000).randomize(rng);
  const auto check = [&](const Dense& x, Activations mode, const PackedWeight& against) {
    std::optional<LinearError> error;
    run(packed.weight, x, &bias, [&](LinearArgs args) {
      args.activations.mode = mode, launch(args);
      args.weight = against, error = check_linear(args);
    });
    return error;
  };
  const LinearError none{NAN, NAN};
  Dense x = Dense(DType::bf16, 40, 160, 8).fill(0);
  EXPECT_FALSE(check(x, Activations::automatic, other.weight).has_value());
  for (int k = 0; k < 160; ++k) x.set(17, k, static_cast<float>(uniform(rng, -99, 99)));
  x.set(3, 0, NAN);
  const LinearError exact = check(x, Activations::automatic, packed.weight).value_or(none);
  EXPECT_TRUE(exact.kernel > 0 && exact.kernel < 0x1p-8 && exact.total == exact.kernel);
  const LinearError lossy = check(x, Activations::w8a8, packed.weight).value_or(none);
  EXPECT_TRUE(lossy.kernel < 0x1p-8 && lossy.total > 0.02 && lossy.total < 0.05)
      << lossy.kernel << " " << lossy.total;
  EXPECT_GT(check(x, Activations::automatic, other.weight).value_or(none).kernel, 0.5);
}

TEST_P(Linear, ABatchInvariantTokenGetsTheSameBitsInAnyBatch) {
  Rng rng(17);
  const Launcher invariant = [](LinearArgs args) { args.batch_invariant = true, launch(args); };
  // Decode only repeats its launch for each 16 tokens, and racecheck is slow over long chains of them.
  const bool repeats = GetParam() == Kernel::decode_sm80 || GetParam() == Kernel::decode_sm90;
  const int64_t most = repeats ? 100 : 2048;
  for (const Format format : {Format::nvfp4, Format::mxfp8, Format::fp8_block}) {
    const OwnedPacked packed = pack_on(device(), HostWeight({format, 264, 1504}).randomize(rng));
    Dense x = Dense(dtypes().back(), most, 1504).randomize(rng);
    if (GetParam() == Kernel::expand_cublaslt) {
      EXPECT_TRUE(refuses("cannot be batch-invariant", [&] { run(packed.weight, x, nullptr, invariant); }));
      return;
    }
    const Dense all = run(packed.weight, x, nullptr, invariant);
    for (const int64_t tokens : {1, 16, 64, repeats ? 21 : 300}) {
      x.offset = (most - tokens) * x.stride, x.rows = tokens;
      const Dense y = run(packed.weight, x, nullptr, invariant);
      for (int i = 0; i < tokens * 264; ++i)
        ASSERT_EQ(y.at(i / 264, i % 264), all.at(most - tokens + i / 264, i % 264))
            << name(format) << " " << tokens;
    }
  }
}

class CpuLinear : public Linear {};

INSTANTIATE_TEST_SUITE_P(Kernel, CpuLinear,
                         testing::Values(Kernel::cpu_portable, Kernel::cpu_avx2, Kernel::cpu_avx512,
                                         Kernel::cpu_amx, Kernel::cpu_neon),
                         kernel_name);

TEST_P(CpuLinear, EachOfAFewTokensGetsTheBitsThatItWouldAlone) {
  Rng rng(18);
  for (const Format format : kFormats) {
    for (const Activations mode : {Activations::automatic, Activations::int8}) {
      const Launcher in_mode = [&](LinearArgs args) { args.activations = {mode}, launch(args); };
      const OwnedPacked packed = pack_on(device(), HostWeight({format, 40, 608}).randomize(rng));
      Dense x = Dense(DType::f32, kFewCpuTokens, 608).randomize(rng);
      const Dense all = run(packed.weight, x, nullptr, in_mode);
      for (int64_t first = 1; first < kFewCpuTokens; ++first) {
        x.offset = first * x.stride, x.rows = kFewCpuTokens - first;
        const Dense y = run(packed.weight, x, nullptr, in_mode);
        for (int i = 0; i < x.rows * 40; ++i)
          ASSERT_EQ(y.at(i / 40, i % 40), all.at(first + i / 40, i % 40)) << name(format) << " " << first;
      }
    }
  }
}

TEST_P(Linear, RunsFromANewThread) {
  Rng rng(12);
  const OwnedPacked packed = pack_on(device(), HostWeight({Format::nvfp4, 64, 256}).randomize(rng));
  const Dense x = Dense(DType::bf16, 2, 256).randomize(rng);
  const Dense y = run(packed.weight, x, nullptr, [](const LinearArgs& args) {
    const Buffer workspace(plan_linear(args).workspace_bytes, args.device);
    std::async(std::launch::async, [&] { linear(args, workspace.span()); }).get();
  });
  EXPECT_EQ(y.bytes, run(packed.weight, x).bytes);
}

TEST(LinearArguments, MistakesAreNamed) {
  const OwnedPacked packed = pack_on(Device::cpu(), HostWeight({Format::nvfp4, 8, 32}));
  Dense x(DType::bf16, 2, 32), y(DType::bf16, 2, 8);
  const auto call_with = [&](const std::function<void(LinearArgs&)>& change) {
    LinearArgs args{packed.weight, x.view(), y.view_of(y.bytes.data())};
    change(args);
    return [args] { linear(args); };
  };
  EXPECT_TRUE(refuses("input of shape [2, 32], found [2, 16]", call_with([](auto& a) { a.x.cols = 16; })));
  EXPECT_TRUE(refuses("output of shape [2, 8], found [3, 8]", call_with([](auto& a) { a.y.rows = 3; })));
  EXPECT_TRUE(refuses("bias of shape [1, 8], found [2, 32]", call_with([](auto& a) { a.bias = a.x; })));
  EXPECT_TRUE(refuses("stride of 32 or more, found 0", call_with([](auto& a) { a.x.stride = 0; })));
  EXPECT_TRUE(refuses("bf16; found f16", call_with([](auto& a) { a.y.dtype = DType::f16; })));
  EXPECT_TRUE(refuses("packed weight, found a null", call_with([](auto& a) { a.weight.data = nullptr; })));
  EXPECT_TRUE(refuses("expects a GPU", call_with([](auto& a) { a.kernel = Kernel::decode_sm80; })));
  EXPECT_TRUE(refuses("GPU", call_with([](auto& a) { a.device = Device::cuda(99); })));
  EXPECT_TRUE(
      refuses("found 2 for mxfp8", call_with([](auto& a) { a.activations = {Activations::mxfp8, 2}; })));
  EXPECT_TRUE(refuses("a scale over the whole input", call_with([](auto& a) {
                        a.activations = {Activations::nvfp4}, a.batch_invariant = true;
                      })));
  EXPECT_TRUE(refuses("found fp8, for which fp8 is as fast", call_with([](auto& a) {
                        a.weight.shape.format = Format::fp8, a.activations = {Activations::w8a8};
                      })));
  EXPECT_TRUE(refuses("as fp8 with scale 0, found bf16 [2, 32] as mxfp8", call_with([](auto& a) {
                        a.activations = {Activations::fp8},
                        a.quantized = {Activations::mxfp8, 0, DType::bf16, 2, 32};
                      })));
  EXPECT_TRUE(refuses("found bf16 [3, 32] as fp8", call_with([](auto& a) {
                        a.activations = {Activations::fp8},
                        a.quantized = {Activations::fp8, 0, DType::bf16, 3, 32};
                      })));
  EXPECT_TRUE(refuses("found auto", [&] { quantized_input_bytes(x.view(), Activations::automatic); }));
  EXPECT_TRUE(refuses("expects a workspace of", call_with([](auto&) {})));
}

}  // namespace
}  // namespace nybble::test
