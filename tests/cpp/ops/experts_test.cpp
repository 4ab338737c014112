// The experts operation on every kernel, against FP64 experts that round where linear() does.
#include <map>

#include "../support/products.h"
#include "backend/grouped.h"

namespace nybble::test {
namespace {

using Ids = std::vector<int64_t>;

struct HostStack {
  std::vector<HostWeight> weights;
  Dense bias;

  /// Every expert has another tensor scale.
  HostStack(Rng& rng, const WeightShape& shape, int experts, float gain)
      : bias(Dense(static_cast<DType>(rng() % 3), experts, shape.rows, 3).randomize(rng, 0.5F)) {
    for (int e = 0; e < experts; ++e) {
      const float deviation =
          gain * static_cast<float>(2 + e % 3) / 3 / std::sqrt(static_cast<float>(shape.cols));
      const Dense source = Dense(DType::f32, shape.rows, shape.cols).randomize(rng, deviation);
      weights.push_back(quantize_on(Device::cpu(), source, shape.format));
    }
  }
};

/// Its experts differ in gate's and up's scales.
struct Layer {
  int experts;
  HostStack gate, up, down;
  bool has_bias = true, has_gate = true;
  Gating gating{};
  ActivationOptions activations{};
  std::vector<float> input_scales{};
  int64_t first_expert = 0;
  bool batch_invariant = false;

  Layer(Rng& rng, Format format, int count, int64_t hidden, int64_t inner)
      : experts(count),
        gate(rng, {format, inner, hidden}, count, 2.14F),
        up(rng, {format, inner, hidden}, count, 0.7F),
        down(rng, {format, hidden, inner}, count, 1) {}
};

struct Batch {
  Dense x, weights;
  Ids ids;

  /// Token t makes the choices ids[t top_k] on.
  Batch(Rng& rng, DType dtype, int64_t hidden, int64_t top_k, Ids choices, bool aligned = true)
      : x(Dense(dtype, std::ssize(choices) / top_k, hidden, aligned ? -hidden & 7 : 3, aligned ? 0 : 1)
              .randomize(rng)),
        weights(Dense(static_cast<DType>(rng() % 3), x.rows, top_k, 1).randomize(rng)),
        ids(std::move(choices)) {}
};

/// A token may name an expert twice.
Ids random_ids(Rng& rng, int64_t pairs, int64_t low, int64_t high) {
  Ids ids(pairs);
  for (int64_t& id : ids) id = uniform(rng, low, high);
  return ids;
}

double gated(const Gating& gating, DType dtype, double gate, double up) {
  const double g = std::min<double>(gate, gating.limit),
               u = std::clamp<double>(up, -gating.limit, gating.limit);
  if (gating.function == GateFunction::relu2) return std::pow(std::max(g, 0.0), 2);
  const double share = gating.function == GateFunction::silu ? 1 / (1 + std::exp(-gating.alpha * g))
                       : gating.function == GateFunction::gelu
                           ? (1 + std::erf(g / std::sqrt(2))) / 2
                           : (1 + std::tanh(std::sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) / 2;
  return round_to(dtype, static_cast<float>(g * share)) * (u + gating.shift);
}

Dense projected(const Layer& layer, const HostStack& stack, int expert, const Dense& x,
                ActivationOptions options) {
  if (!layer.input_scales.empty()) {
    const float scale = layer.input_scales[(&stack == &layer.down ? layer.experts : 0) + expert];
    options.scale = std::isnormal(scale) && scale > 0 ? scale : 0;
  }
  const HostWeight& stored = stack.weights[expert];
  const HostWeight weight = options.mode == Activations::w8a8 ? in_e4m3(stored) : stored;
  const ReferenceProduct product = reference_linear(weight.view(), rounded(x, options).view(), {});
  Dense y(x.dtype, x.rows, weight.shape.rows);
  for (int64_t i = 0; i < y.rows * y.cols; ++i) {
    const double bias = layer.has_bias ? stack.bias.at(expert, i % y.cols) : 0;
    y.set(i / y.cols, i % y.cols, static_cast<float>(product.values[i] + bias));
  }
  return y;
}

std::vector<double> reference(const Layer& layer, const Batch& batch, const ActivationOptions& options) {
  const int64_t top_k = batch.weights.cols, hidden = batch.x.cols;
  std::map<int64_t, Ids> pairs_of;
  for (int64_t pair = 0; pair < std::ssize(batch.ids); ++pair)
    pairs_of[batch.ids[pair] - layer.first_expert].push_back(pair);
  std::vector<double> y(batch.x.rows * hidden);
  for (int expert = 0; expert < layer.experts; ++expert) {
    const Ids& pairs = pairs_of[expert];
    if (pairs.empty()) continue;
    Dense x(batch.x.dtype, std::ssize(pairs), hidden);
    for (int64_t i = 0; i < x.rows * hidden; ++i)
      x.set(i / hidden, i % hidden, batch.x.at(pairs[i / hidden] / top_k, i % hidden));
    Dense inner = projected(layer, layer.gate, expert, x, options);
    const Dense up = projected(layer, layer.up, expert, x, options);
    for (int64_t i = 0; i < up.rows * up.cols; ++i) {
      const int64_t row = i / up.cols, col = i % up.cols;
      inner.set(row, col,
                static_cast<float>(layer.has_gate
                                       ? gated(layer.gating, x.dtype, inner.at(row, col), up.at(row, col))
                                       : gated(layer.gating, x.dtype, up.at(row, col), 1)));
    }
    const Dense out = projected(layer, layer.down, expert, inner, options);
    for (int64_t i = 0; i < x.rows * hidden; ++i) {
      const int64_t pair = pairs[i / hidden];
      y[pair / top_k * hidden + i % hidden] +=
          double{out.at(i / hidden, i % hidden)} * batch.weights.at(pair / top_k, pair % top_k);
    }
  }
  return y;
}

template <class Found>
double distance(const std::vector<double>& expected, const Found& found) {
  double squares = 0;
  for (int64_t i = 0; i < std::ssize(expected); ++i) squares += std::pow(found(i) - expected[i], 2);
  return std::sqrt(squares);
}

struct DeviceStack {
  Buffer packed, bias;
  ExpertStack view;

  DeviceStack(const HostStack& stack, bool has_bias, const Device& device)
      : packed(stack.weights.size() * weight_sizes(stack.weights[0].shape).packed, device),
        bias(upload(stack.bias.bytes, device)),
        view{{stack.weights[0].shape, packed.data()}, has_bias ? stack.bias.view_of(bias.data()) : Matrix{}} {
    Bytes bytes(packed.size());
    for (size_t e = 0; e < stack.weights.size(); ++e) {
      const int spread =
          pack(stack.weights[e].view(), &bytes[e * bytes.size() / stack.weights.size()]).scale_spread;
      view.weight.scale_spread = std::max(view.weight.scale_spread, spread);
    }
    packed.copy_from(bytes.data());
  }
};

class Experts : public Linear {
 protected:
  using Edit = std::function<void(ExpertsArgs&)>;

  /// The FP8 kernel takes only quantised input.
  static bool is_fp8_kernel() { return GetParam() == Kernel::prefill_fp8; }

  /// The workspace starts misaligned and full of NaN, and so do the gaps around y, which must stay so.
  static Dense run(const Layer& layer, const Batch& batch, const Edit& edit = [](ExpertsArgs&) {}) {
    const DeviceStack gate(layer.gate, layer.has_bias, device()), up(layer.up, layer.has_bias, device()),
        down(layer.down, layer.has_bias, device());
    const int64_t gap = batch.x.offset == 0 ? 8 : 5;
    Dense y(batch.x.dtype, batch.x.rows, batch.x.cols, gap, gap);
    const bool wide = batch.x.rows % 2 == 1;
    const Buffer ids = wide ? upload(batch.ids, device())
                            : upload(std::vector<int32_t>(batch.ids.begin(), batch.ids.end()), device());
    const Buffer x = upload(batch.x.bytes, device()), weights = upload(batch.weights.bytes, device()),
                 scales = upload(layer.input_scales, device()), out = upload(y.bytes, device());
    ExpertsArgs args{layer.experts,
                     layer.has_gate ? gate.view : ExpertStack{},
                     up.view,
                     down.view,
                     layer.gating,
                     batch.x.view_of(x.data()),
                     {ids.data(), wide ? 8 : 4, batch.weights.view_of(weights.data()), layer.first_expert},
                     y.view_of(out.data()),
                     device(),
                     GetParam(),
                     layer.activations,
                     layer.input_scales.empty() ? nullptr : reinterpret_cast<const float*>(scales.data()),
                     layer.batch_invariant};
    edit(args);
    Buffer workspace(workspace_bytes(args) + 1, device());
    workspace.fill(0xFF);
    run_experts(args, workspace.span().subspan(1));
    y.bytes = download(out);
    EXPECT_EQ(Dense(y).fill(0).bytes, Dense(y.dtype, y.rows, y.cols, gap, gap).fill(0).bytes)
        << "wrote outside y";
    return y;
  }

  /// An element may be off by a rounding of its own and of its terms, which are about as large as the token's
  /// largest element.
  static testing::AssertionResult is_right(
      const Layer& layer, const Batch& batch, const Edit& edit = [](ExpertsArgs&) {}) {
    const Dense y = run(layer, batch, edit);
    const std::vector<double> expected = reference(layer, batch, {});
    const double step = y.dtype == DType::bf16 ? 0x1p-7 : y.dtype == DType::f16 ? 0x1p-10 : 0x1p-18;
    for (int64_t token = 0; token < y.rows; ++token) {
      const std::span row(&expected[token * y.cols], y.cols);
      const double allowed = 2 * step * std::max(std::ranges::max(row), -std::ranges::min(row));
      for (int64_t col = 0; col < y.cols; ++col) {
        if (std::abs(y.at(token, col) - row[col]) <= allowed) continue;
        return testing::AssertionFailure()
               << "token " << token << ", channel " << col << ": expected " << row[col] << ", found "
               << y.at(token, col) << " (" << name(layer.gate.weights[0].shape.format) << ", " << y.rows
               << " tokens of " << name(y.dtype) << ")";
      }
    }
    return testing::AssertionSuccess();
  }

  /// A last bit of one product can move the next one's input by a whole step of the mode. So this asks only
  /// that the result be much nearer to the mode's than the unquantised one is.
  static testing::AssertionResult follows_mode(const Layer& layer, const Batch& batch) {
    const Dense y = run(layer, batch);
    const std::vector<double> expected = reference(layer, batch, layer.activations),
                              exact = reference(layer, batch, {});
    const double error = distance(expected, [&](int64_t i) { return y.at(i / y.cols, i % y.cols); });
    const double loss = distance(expected, [&](int64_t i) { return exact[i]; });
    if (error < loss / (is_fp8_kernel() ? 2.5 : 5)) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << name(layer.gate.weights[0].shape.format) << " x " << name(layer.activations.mode) << " in "
           << name(y.dtype) << " is " << error << " off, and the mode costs " << loss;
  }
};

class ExactExperts : public Experts {};

const auto kName = [](const auto& info) { return std::string(name(info.param)); };
INSTANTIATE_TEST_SUITE_P(Kernel, ExactExperts,
                         testing::Values(Kernel::cpu_avx2, Kernel::decode_sm80, Kernel::decode_sm90,
                                         Kernel::prefill_sm80, Kernel::prefill_sm90),
                         kName);
INSTANTIATE_TEST_SUITE_P(Kernel, Experts,
                         testing::Values(Kernel::cpu_avx2, Kernel::decode_sm80, Kernel::decode_sm90,
                                         Kernel::prefill_sm80, Kernel::prefill_sm90, Kernel::prefill_fp8),
                         kName);

TEST_P(ExactExperts, RandomShapesInEveryFormat) {
  Rng rng(1);
  for (const Format format : kFormats) {
    for (const DType dtype : dtypes()) {
      const auto width = [&] {
        return uniform(rng, 32 / block_size(format), 400 / block_size(format)) * block_size(format);
      };
      const int64_t hidden = width(), top_k = uniform(rng, 1, 10);
      Layer layer(rng, format, static_cast<int>(uniform(rng, 1, 9)), hidden, width());
      layer.has_bias = rng() % 2 == 0;
      for (const int64_t tokens : {int64_t{1}, uniform(rng, 2, 14)}) {
        EXPECT_TRUE(is_right(layer, {rng, dtype, hidden, top_k,
                                     random_ids(rng, tokens * top_k, 0, layer.experts - 1), rng() % 2 == 0}));
      }
    }
  }
}

TEST_P(ExactExperts, EveryGating) {
  Rng rng(2);
  Layer layer(rng, Format::nvfp4, 3, 48, 80);
  const Batch batch(rng, DType::f16, 48, 2, random_ids(rng, 20, 0, 2));
  using enum GateFunction;
  for (const Gating gating : {Gating{silu}, {gelu}, {gelu_tanh}, {silu, 1.702F, 1.5F, 1}, {silu, 1, 0.75F}}) {
    layer.gating = gating;
    EXPECT_TRUE(is_right(layer, batch)) << static_cast<int>(gating.function) << ", limit " << gating.limit;
  }
}

/// Of these, 320 x 192 suits Hopper's kernel for one token.
TEST_P(ExactExperts, WithoutAGate) {
  Rng rng(12);
  for (const auto& [format, hidden, inner] :
       {std::tuple{Format::nvfp4, 320, 192}, {Format::mxfp4, 96, 160}, {Format::fp8, 2688, 1856}}) {
    if (hidden > 320 && !device().is_cuda()) continue;
    Layer layer(rng, format, 5, hidden, inner);
    layer.has_gate = false;
    for (const GateFunction function : {GateFunction::relu2, GateFunction::gelu}) {
      layer.gating = {function};
      for (const auto& [tokens, top_k] : {std::pair{1, 1}, {1, 6}, {9, 3}, {hidden > 320 ? 2 : 90, 2}}) {
        const DType dtype = top_k == 3 ? DType::f16 : DType::bf16;
        EXPECT_TRUE(is_right(layer, {rng, dtype, hidden, top_k,
                                     random_ids(rng, int64_t{tokens} * top_k, top_k == 1 ? 0 : -1, 4)}));
      }
    }
  }
}

TEST_P(Experts, WithoutAGateEachProductTakesItsOwnInputScales) {
  Rng rng(13);
  Layer layer(rng, Format::fp8_tensor, 3, 160, 288);
  layer.has_gate = false, layer.gating = {GateFunction::relu2}, layer.activations = {Activations::fp8_tensor};
  layer.input_scales = {0.002F, 0.01F, 0.02F, 0.05F, 0.001F, 0.03F};
  EXPECT_TRUE(follows_mode(layer, {rng, DType::bf16, 160, 2, random_ids(rng, 60, 0, 2)}));
}

/// Each width of a tile or a group at both its ends, experts of several groups, and empty ones between. That
/// is also more pairs than one decode launch takes.
Ids uneven_ids(Rng& rng) {
  Ids ids;
  int expert = 0;
  for (const int count :
       {0, 1, 1, 8, 9, 16, 17, 24, 25, 32, 33, 64, 65, 96, 97, 0, 128, 129, 144, 145, 160, 161, 345, 0})
    ids.insert(ids.end(), count, expert++);
  std::ranges::shuffle(ids, rng);
  return ids;
}

TEST_P(ExactExperts, GroupsOfEverySize) {
  Rng rng(3);
  for (const Format format : {Format::mxfp4, Format::fp8_block}) {
    EXPECT_TRUE(is_right({rng, format, 24, 288, 32}, {rng, DType::bf16, 288, 4, uneven_ids(rng)}));
  }
}

TEST_P(ExactExperts, OneHotExpertAmongMany) {
  Rng rng(4);
  const Layer layer(rng, Format::nvfp4, 700, 16, 16);
  Ids ids = random_ids(rng, 2400, 0, 699);
  for (size_t i = 0; i < ids.size(); i += 2) ids[i] = 698;
  EXPECT_TRUE(is_right(layer, {rng, DType::bf16, 16, 2, ids}));
}

/// A CTA has several tall tiles, and the ring goes round. With 17 tokens, some groups have a second octet.
TEST_P(ExactExperts, LargeExperts) {
  Rng rng(5);
  const int64_t hidden = device().is_cuda() ? 2880 : 288;
  const Layer layer(rng, Format::nvfp4, 6, hidden, 1104);
  for (const int64_t tokens : {1, 7})
    EXPECT_TRUE(is_right(layer, {rng, DType::bf16, hidden, 4, random_ids(rng, 4 * tokens, 0, 5)}));
  EXPECT_TRUE(is_right(layer, {rng, DType::bf16, hidden, 3, random_ids(rng, 51, 0, 5)}));
}

/// Hopper has a kernel for it, if the widths are multiples of 64.
TEST_P(ExactExperts, ASingleToken) {
  Rng rng(11);
  for (const Format format : kFormats) {
    const Layer layer(rng, format, 5, 320, 192);
    for (const int top_k : {1, 3, 8}) {
      const DType dtype = top_k == 3 ? DType::f16 : DType::bf16;
      EXPECT_TRUE(is_right(layer, {rng, dtype, 320, top_k, random_ids(rng, top_k, top_k == 1 ? 0 : -2, 4)}));
    }
    EXPECT_TRUE(is_right(layer, {rng, DType::bf16, 320, 2, {-1, 5}}));
  }
  if (!device().is_cuda()) return;
  const Layer wide(rng, Format::mxfp4, 3, 4416, 1472);
  for (const int top_k : {2, 8})
    EXPECT_TRUE(is_right(wide, {rng, DType::bf16, 4416, top_k, random_ids(rng, top_k, 0, 2)}));
}

TEST_P(ExactExperts, SkippedIdsAddNothingWhateverTheirWeight) {
  Rng rng(6);
  Layer layer(rng, Format::mxfp8, 4, 64, 32);
  layer.first_expert = 4;
  Batch batch(rng, DType::bf16, 64, 3, random_ids(rng, 63, -1, 12));
  batch.ids[0] = -1, batch.ids[1] = 8, batch.ids[2] = (int64_t{1} << 32) + 5;
  for (int64_t pair = 0; pair < 63; ++pair) {
    if (batch.ids[pair] < 4 || batch.ids[pair] >= 8) batch.weights.set(pair / 3, pair % 3, NAN);
  }
  EXPECT_TRUE(is_right(layer, batch));
  EXPECT_TRUE(is_right(layer, {rng, DType::bf16, 64, 3, Ids(6, -1)}));
  EXPECT_TRUE(is_right(layer, {rng, DType::bf16, 64, 3, {}}));
}

TEST_P(ExactExperts, ANanSpoilsOnlyItsOwnToken) {
  Rng rng(7);
  Layer layer(rng, Format::nvfp4, 2, 48, 80);
  layer.gating = {GateFunction::silu, 1.702F, 7, 1};
  Batch batch(rng, DType::bf16, 48, 2, random_ids(rng, 10, 0, 1));
  Dense expected = run(layer, batch);
  batch.x.set(3, 47, NAN);
  const Dense found = run(layer, batch);
  for (int64_t i = 0; i < found.rows * 48; ++i) {
    ASSERT_TRUE(i / 48 == 3 ? std::isnan(found.at(3, i % 48))
                            : found.at(i / 48, i % 48) == expected.at(i / 48, i % 48))
        << i;
  }
}

TEST_P(Experts, EveryModeOfActivations) {
  using enum Activations;
  Rng rng(8);
  for (const auto& [format, mode] : {std::pair{Format::nvfp4, nvfp4},
                                     {Format::nvfp4, w8a8},
                                     {Format::mxfp4, mxfp4},
                                     {Format::mxfp4, fp8},
                                     {Format::mxfp8, mxfp8},
                                     {Format::fp8_tensor, fp8_tensor},
                                     {Format::fp8_block, fp8_block},
                                     {Format::fp8, fp8_block_e8m0}}) {
    Layer layer(rng, format, 3, 160, 288);
    layer.activations = {mode};
    const Batch batch(rng, dtypes()[rng() % 2], 160, 2, random_ids(rng, 60, -1, 2), rng() % 2 == 0);
    if (is_fp8_kernel() ? is_fp4(mode) || mode == fp8_block : mode == w8a8 && device().is_cuda()) {
      EXPECT_TRUE(refuses(name(GetParam()), [&] { run(layer, batch); }));
      continue;
    }
    EXPECT_TRUE(follows_mode(layer, batch));
    layer.activations.exact_tokens = batch.x.rows;
    if (!is_fp8_kernel()) {
      EXPECT_TRUE(is_right(layer, batch));
    }
  }
}

/// Hopper's kernel for one token rounds its inputs itself.
TEST_P(ExactExperts, FewTokensInEveryMode) {
  using enum Activations;
  Rng rng(14);
  for (const Activations mode : {nvfp4, mxfp4, fp8, fp8_tensor, mxfp8, fp8_block}) {
    Layer layer(rng, Format::mxfp4, 4, 320, 192);
    layer.activations = {mode};
    for (const auto& [tokens, top_k] : {std::pair{1, 3}, {1, 8}, {5, 8}, {1, 1}}) {
      if (has_tensor_scale(mode) && top_k == 8)
        layer.input_scales = {0.003F, 0, 0.02F, NAN, 0.01F, 0.002F, 0, 0.05F};
      std::vector ids = random_ids(rng, tokens * top_k, -1, 3);
      ids[0] = 2;
      EXPECT_TRUE(follows_mode(layer, {rng, dtypes()[rng() % 2], 320, top_k, ids}))
          << tokens << " x " << top_k;
    }
  }
}

TEST_P(Experts, AnUnusableInputScaleIsFittedToItsExpertsTokens) {
  Rng rng(9);
  Layer layer(rng, Format::mxfp4, 5, 64, 96);
  layer.activations = {Activations::fp8_tensor};
  layer.input_scales = {0.003F, 0, 1e-42F, NAN, 0.02F, -1, 0.002F, 0, INFINITY, 0.05F};
  EXPECT_TRUE(follows_mode(layer, {rng, DType::bf16, 64, 2, random_ids(rng, 80, 0, 5)}));
  layer.input_scales = {}, layer.activations.scale = 0.004F;
  EXPECT_TRUE(follows_mode(layer, {rng, DType::bf16, 64, 2, random_ids(rng, 80, 0, 5)}));
}

TEST_P(Experts, ATokenHasTheSameBitsOnEveryRunAndIfAskedInAnyBatch) {
  Rng rng(10);
  Layer layer(rng, Format::mxfp4, 24, 1088, 32);
  layer.activations = {Activations::fp8}, layer.batch_invariant = true;
  const Batch batch(rng, DType::bf16, 1088, 4, uneven_ids(rng));
  const Dense y = run(layer, batch);
  EXPECT_EQ(run(layer, batch).bytes, y.bytes);
  Batch few = batch;
  few.x.rows = few.weights.rows = 3, few.ids.resize(12);
  const Dense alone = run(layer, few);
  for (int64_t i = 0; i < alone.rows * y.cols; ++i)
    ASSERT_EQ(alone.at(i / y.cols, i % y.cols), y.at(i / y.cols, i % y.cols)) << i;
}

TEST_P(Experts, QuantisedGroupsOfEverySize) {
  Rng rng(11);
  for (const Format format : {Format::mxfp4, Format::mxfp8}) {
    Layer layer(rng, format, 24, 288, 32);
    layer.activations = {Activations::fp8};
    EXPECT_TRUE(follows_mode(layer, {rng, DType::f16, 288, 4, uneven_ids(rng)}));
  }
}

TEST_P(ExactExperts, BadArgumentsAreNamed) {
  Rng rng(12);
  const Layer layer(rng, Format::nvfp4, 2, 32, 48);
  const Batch batch(rng, DType::bf16, 32, 2, {0, 1});
  const auto refused = [&](std::string_view text, const Edit& edit) {
    return refuses(text, [&] { run(layer, batch, edit); });
  };
  EXPECT_TRUE(refused("1 to 4096 experts, found 0", [](ExpertsArgs& a) { a.experts = 0; }));
  EXPECT_TRUE(refused("down: expected experts of 32 x 48", [](ExpertsArgs& a) { a.down = a.up; }));
  EXPECT_TRUE(refused("up: expected the bias of shape [2, 48]", [](ExpertsArgs& a) { a.up.bias.rows = 1; }));
  EXPECT_TRUE(refused("in one format", [](ExpertsArgs& a) { a.up.weight.shape.format = Format::fp8; }));
  EXPECT_TRUE(
      refused("the routing weights of shape [1, 2]", [](ExpertsArgs& a) { a.routing.weights.rows = 2; }));
  EXPECT_TRUE(refused("ids of 4 or 8 bytes", [](ExpertsArgs& a) { a.routing.id_bytes = 2; }));
  EXPECT_TRUE(refused("a positive limit", [](ExpertsArgs& a) { a.gating.limit = 0; }));
  EXPECT_TRUE(refused("the output in the input's type", [](ExpertsArgs& a) { a.y.dtype = DType::f16; }));
  EXPECT_TRUE(refused("can be batch-invariant", [](ExpertsArgs& a) {
    a.activations = {Activations::nvfp4}, a.batch_invariant = true;
  }));
}

}  // namespace
}  // namespace nybble::test
