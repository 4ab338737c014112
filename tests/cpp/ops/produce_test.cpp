// Producers, transforms, and the quantiser behind them.
#include <numbers>

#include "../support/steps.h"

namespace nybble::test {
namespace {

using enum ProducerKind;

struct Formula {
  ProducerKind kind;
  NormStyle style = NormStyle::llama;
  bool has_other = true;
};

constexpr Formula kFormulas[] = {{none, {}, false},
                                 {add},
                                 {rms_norm, NormStyle::llama, false},
                                 {rms_norm},
                                 {rms_norm, NormStyle::torch},
                                 {rms_norm, NormStyle::gemma},
                                 {silu_product},
                                 {gelu_product},
                                 {sigmoid_gate},
                                 {gated_norm}};

Row expected_row(const Formula& formula, DType dtype, Row x, const Row& other, const Row& weight) {
  const auto t = [&](double value) -> double { return round_to(dtype, static_cast<float>(value)); };
  const bool gemma = formula.style == NormStyle::gemma;
  for (size_t k = 0; k < x.size() && formula.kind == rms_norm && formula.has_other; ++k) {
    x[k] = gemma ? x[k] + other[k] : t(x[k] + other[k]);
  }
  Row y = x;
  for (size_t first = 0; first < x.size(); first += weight.size()) {
    const Row unit = normalised(Row(&x[first], &x[first] + weight.size()), Row(weight.size(), 1), 0.25);
    for (size_t i = 0, k = first; i < weight.size(); ++i, ++k) {
      switch (formula.kind) {
        case none: break;
        case add: y[k] = x[k] + other[k]; break;
        case rms_norm:
          y[k] = (formula.style == NormStyle::llama ? t(unit[i]) : unit[i]) * (weight[i] + (gemma ? 1 : 0));
          break;
        case silu_product: y[k] = t(silu(x[k])) * other[k]; break;
        case gelu_product:
          y[k] = t(x[k] /
                   (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (x[k] + 0.044715 * std::pow(x[k], 3))))) *
                 other[k];
          break;
        case sigmoid_gate: y[k] = x[k] * t(1 / (1 + std::exp(-other[k]))); break;
        case gated_norm: y[k] = unit[i] * weight[i] * silu(other[k]); break;
      }
      y[k] = t(y[k]);
    }
  }
  return y;
}

class Produce : public Steps {
 protected:
  /// A call with random operands, whose rows are `gap` elements apart.
  ProduceArgs call(const Formula& formula, DType dtype, int64_t tokens, int64_t cols, int64_t gap = 0) {
    const auto input = [&] { return put(Dense(dtype, tokens, cols, gap).randomize(rng_, 2)); };
    ProduceArgs args{.x = input(),
                     .producer = {formula.kind},
                     .y = put(Dense(dtype, tokens, cols, gap)),
                     .device = device()};
    if (formula.has_other) args.producer.other = input();
    if (formula.kind == rms_norm || formula.kind == gated_norm) {
      args.producer.norm = {put(norm_weight(dtype, formula.kind == rms_norm ? cols : 128)), 0.25F,
                            formula.style};
    }
    if (formula.kind == rms_norm && formula.has_other)
      args.producer.sum = put(Dense(dtype, tokens, cols, gap));
    return args;
  }

  Dense run(const ProduceArgs& args) {
    produce(args, workspace_for(args));
    return get(args.y);
  }

  /// A rounding in the wrong place changes a tenth of the elements or more; F32 arithmetic changes very few.
  static void expect_formula(const Formula& formula, const ProduceArgs& args, const Dense& y) {
    const auto& [kind, other, norm, sum] = args.producer;
    const Rows x = rows_of(get(args.x)), others = formula.has_other ? rows_of(get(other)) : x,
               found = rows_of(y);
    const Row weight = norm.weight.data != nullptr ? row_of(get(norm.weight), 0) : Row(y.cols);
    Rows expected, sums;
    int64_t different = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      expected.push_back(expected_row(formula, y.dtype, x[i], others[i], weight));
      sums.push_back(expected_row({add}, y.dtype, x[i], others[i], weight));
      for (int64_t k = 0; k < y.cols; ++k) different += found[i][k] != expected[i][k];
    }
    EXPECT_TRUE(is_near(found, expected, 4 * step_of(y.dtype), 1e-6));
    EXPECT_TRUE(y.dtype == DType::f32 || different <= 2 + y.rows * y.cols / 100) << different;
    EXPECT_TRUE(sum.data == nullptr || rows_of(get(sum)) == sums);
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Produce, testing::Bool(), device_name);

/// A transform that changes nothing takes a GPU through its other kernel.
TEST_P(Produce, EveryFormulaRoundsWhereItsModelDoes) {
  for (const DType dtype : dtypes()) {
    for (const Formula& formula : kFormulas) {
      for (const auto& [tokens, cols, gap] :
           {std::array{1, 2816, 0}, {19, 384, 8}, {3, 333, 2}, {2, 200, 0}}) {
        if (formula.kind == gated_norm && cols % 128 != 0) continue;
        SCOPED_TRACE(testing::Message() << name(dtype) << " " << &formula - kFormulas << " " << cols);
        for (const HostTransform& transform : {HostTransform{}, HostTransform{cols}}) {
          ProduceArgs args = call(formula, dtype, tokens, cols, gap);
          args.transform = put(transform);
          expect_formula(formula, args, run(args));
        }
      }
    }
  }
}

TEST_P(Produce, TheWidestTokens) {
  for (const int cols : {32768, 33024}) {
    const ProduceArgs args = call({rms_norm}, DType::bf16, 2, cols);
    expect_formula({rms_norm}, args, run(args));
  }
}

/// So wide that a CTA takes several of a step's tokens, and has warps to spare.
TEST_P(Produce, AFullStepWithATransform) {
  ProduceArgs args = call({rms_norm}, DType::bf16, 16, 91 * 128);
  args.transform = put(HostTransform{args.x.cols});
  expect_formula({rms_norm}, args, run(args));
}

/// Another order of a norm's sum would change about one F16 result in 10,000.
TEST_P(Produce, BatchInvariantTokensKeepTheirBits) {
  constexpr int kTokens = 96, kCols = 2816, kFew = 12;
  ProduceArgs args = call({rms_norm, NormStyle::llama, false}, DType::f16, kTokens, kCols);
  args.transform = put(HostTransform::random(rng_, kCols, true, 0, false, 2));
  args.batch_invariant = true;
  const Rows together = rows_of(run(args));
  args.x.rows = args.y.rows = kFew;
  for (auto first = together.begin(); first != together.end(); first += kFew) {
    EXPECT_TRUE(rows_of(run(args)) == Rows(first, first + kFew));
    args.x.data = static_cast<const uint16_t*>(args.x.data) + kFew * args.x.stride;
  }
}

TEST_P(Produce, EveryTransformIsOneRoundingFromItsDefinition) {
  struct Case {
    int cols, block;
    bool dense;
    int layers;
  };
  std::vector<Case> cases{{77, 0, false, 0},  {192, 64, false, 0},  {48, 16, false, 0},
                          {6, 2, false, 0},   {256, 128, false, 8}, {1024, 512, false, 1},
                          {288, 96, true, 0}, {384, 384, true, 2},  {160, 16, true, 0},
                          {2816, 0, false, 8}};
  for (int layers = 1; layers < 8; ++layers) cases.push_back({256, 0, false, layers});
  for (const auto& [cols, block, dense, layers] : cases) {
    for (const int tokens : {1, 21}) {
      const DType dtype = dtypes()[rng_() % dtypes().size()];
      const HostTransform transform =
          HostTransform::random(rng_, cols, rng_() % 3 != 0, block, dense, layers);
      ProduceArgs args = call({silu_product}, dtype, tokens, cols);
      Rows expected = rows_of(run(args));
      for (Row& row : expected) row = transform(row);
      args.transform = put(transform);
      EXPECT_TRUE(is_near(rows_of(run(args)), expected, step_of(dtype), 2e-5))
          << cols << " " << block << " " << layers << " " << tokens;
    }
  }
}

/// 2816 channels take a cluster, and 20,736 are too many for one.
TEST_P(Produce, QuantisesAsASeparateCallWould) {
  using enum Activations;
  for (const auto& [tokens, cols, layers] : {std::array{3, 416, 0},
                                             {70, 2560, 0},
                                             {2, 333, 0},
                                             {5, 384, 2},
                                             {19, 384, 2},
                                             {3, 2816, 1},
                                             {17, 2816, 1},
                                             {1, 20736, 1}}) {
    const Transform transform =
        layers > 0 ? put(HostTransform::random(rng_, cols, true, 0, false, layers)) : Transform{};
    for (const ActivationOptions options : {ActivationOptions{fp8},
                                            {w8a8},
                                            {fp8_block},
                                            {mxfp8},
                                            {mxfp4},
                                            {nvfp4},
                                            {nvfp4, 0.004F},
                                            {fp8_tensor}}) {
      ProduceArgs args = call(kFormulas[rng_() % 8], dtypes()[rng_() % 2], tokens, cols);
      args.transform = transform, args.activations = options;
      const size_t bytes = quantized_input_bytes(args.x, options.mode, device());
      const auto filled_by = [&](const std::function<void(void*)>& work) {
        Buffer buffer(bytes, device());
        buffer.fill(0);
        work(buffer.data());
        return download(buffer);
      };
      const Bytes fused = filled_by([&](void* out) { args.quantized = out, run(args); });
      const Bytes apart =
          filled_by([&](void* out) { std::ignore = quantize_input(args.y, options, out, device()); });
      args.y = {};
      const Bytes alone =
          filled_by([&](void* out) { args.quantized = out, produce(args, workspace_for(args)); });
      EXPECT_TRUE(fused == apart && alone == apart) << name(options.mode) << " " << tokens << " x " << cols;
    }
  }
}

/// More batches than CTAs, and NaN beside real tokens.
TEST_P(Produce, ATokenDoesNotDependOnTheOthers) {
  constexpr int kTokens = 1100, kCols = 2560;
  Dense x = random(DType::bf16, kTokens, kCols);
  for (int token = 1; token < kTokens; token += 2) x.set(token, token, NAN);
  ProduceArgs args = call({rms_norm, NormStyle::llama, false}, DType::bf16, 17, kCols);
  args.transform = put(HostTransform::random(rng_, kCols, true, 0, false, 1));
  const MutableMatrix input = put(x);
  args.x.data = static_cast<uint16_t*>(input.data) + int64_t{kTokens - 17} * kCols;
  const Dense tail = run(args);
  args.x = input, args.y = put(Dense(DType::bf16, kTokens, kCols));
  const Dense all = run(args);
  for (int i = 1; i < 17; i += 2) EXPECT_EQ(row_of(all, kTokens - 17 + i), row_of(tail, i));
  for (int token = 0; token < kTokens; ++token)
    ASSERT_EQ(std::isnan(rms(row_of(all, token))), token % 2 == 1);
}

TEST_P(Produce, RefusesWithTheReason) {
  const ProduceArgs good = call({rms_norm}, DType::bf16, 2, 256);
  const auto refuses_change = [&](const char* text, const std::function<void(ProduceArgs&)>& change) {
    ProduceArgs args = good;
    change(args);
    return refuses(text, [&] { produce(args); });
  };
  EXPECT_TRUE(refuses_change("overlaps", [](auto& a) { a.y = a.producer.sum; }));
  EXPECT_TRUE(refuses_change("overlaps", [](auto& a) { a.producer.other = a.producer.sum; }));
  EXPECT_TRUE(refuses_change("found f16", [](auto& a) { a.producer.norm.weight.dtype = DType::f16; }));
  EXPECT_TRUE(refuses_change("found more", [](auto& a) { a.producer.kind = silu_product; }));
  EXPECT_TRUE(
      refuses_change("of 256 channels, found 128", [&](auto& a) { a.transform = put(HostTransform{128}); }));
  EXPECT_TRUE(refuses_change("over the whole input", [](auto& a) {
    a.activations = {Activations::nvfp4}, a.batch_invariant = true;
  }));
  EXPECT_TRUE(refuses_change("expected a workspace", [](auto& a) {
    a.activations = {Activations::fp8_tensor}, a.quantized = std::exchange(a.y, {}).data;
  }));

  HostTransform transform = HostTransform::random(rng_, 256, true, 0, false, 2);
  transform.pairs[300] = transform.pairs[301];
  EXPECT_TRUE(refuses("at element 301", [&] { put(transform); }));
  EXPECT_TRUE(refuses("a power of two, found 96", [&] { put(HostTransform{192, 96}); }));
  EXPECT_TRUE(refuses("finite channel scales", [&] { put(HostTransform{1, 0, {INFINITY}}); }));
}

}  // namespace
}  // namespace nybble::test
