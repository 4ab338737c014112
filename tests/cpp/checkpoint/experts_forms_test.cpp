// Splitting stacks of experts and joining separate ones.
#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/views.h"
#include "folders.h"

namespace nybble::test {
namespace {

using ExpertForms = Checkpoints;

constexpr int64_t kExperts = 3, kHidden = 160, kInner = 256;

/// Read in the smallest pieces.
std::vector<float> all_values(const Layer& layer) {
  std::vector<float> all;
  for (const Piece& piece : pieces_of(layer, 1))
    std::ranges::copy(read_dense(layer, piece), std::back_inserter(all));
  return all;
}

Tensor random_tensor(Rng& rng, const std::string& name, const Shape& shape) {
  TensorSpec spec{name, "F32", shape};
  return Tensor::of(spec, stored("", Dense(DType::f32, 1, spec.elements()).randomize(rng)).floats());
}

std::vector<Layer> split_all(const std::vector<Layer>& layers, TensorMap& plain, const Family& family) {
  std::vector<Layer> separate;
  for (const Layer& layer : layers)
    std::ranges::move(split_experts(layer, plain, family), std::back_inserter(separate));
  std::ranges::sort(separate, {}, &Layer::module);
  return separate;
}

TEST_F(ExpertForms, PlainStacksSplitIntoTheRowsThatTheClassMeans) {
  Rng rng(1);
  for (const char* type : {"gemma4", "llama4", "gpt_oss"}) {
    const Family family = family_of({{"model_type", type}});
    const bool turned = is_transposed(family.stacks.value());
    const auto shape = [&](int64_t rows, int64_t cols) {
      return turned ? Shape{kExperts, cols, rows} : Shape{kExperts, rows, cols};
    };
    const Tensor both = random_tensor(rng, "m.experts.gate_up_proj", shape(2 * kInner, kHidden));
    TensorMap plain{
        {both.name, both},
        {"m.experts.down_proj", random_tensor(rng, "m.experts.down_proj", shape(kHidden, kInner))}};
    const std::vector<Layer> layers = split_all({plain_layer(plain, both, family).value()}, plain, family);
    ASSERT_EQ(layers.size(), 2 * kExperts);
    const Layer& up = layers.back();
    ASSERT_EQ(up.module, "m.experts.2.up_proj");
    const std::vector<float> found = all_values(up), stack = both.floats();
    for (int64_t i = 0; i < kInner * kHidden; ++i) {
      const int64_t row = family.interleaved ? 2 * (i / kHidden) + 1 : kInner + i / kHidden,
                    col = i % kHidden;
      ASSERT_EQ(found[i],
                stack[2 * 2 * kInner * kHidden + (turned ? col * 2 * kInner + row : row * kHidden + col)])
          << type;
    }
  }
}

TEST_F(ExpertForms, JoiningAndSplittingLoseNothingInAnyFormat) {
  Rng rng(2);
  std::vector<Tensor> tensors;
  for (int expert = 0; expert < kExperts; ++expert) {
    for (const std::string name : {"gate_proj", "up_proj", "down_proj"}) {
      const Shape shape = name == "down_proj" ? Shape{kHidden, kInner} : Shape{kInner, kHidden};
      const std::string module = fmt::format("m.experts.{}.{}", expert, name);
      tensors.push_back(random_tensor(rng, module + ".weight", shape));
      tensors.push_back(random_tensor(rng, module + ".bias", {shape[0]}));
    }
  }
  const Checkpoint plain(save("in", tensors));
  for (const Format format : kFormats) {
    quantize_checkpoint(plain, at("out"), format, {}, {.dialect = "nybble", .overwrite = true});
    const Checkpoint packed(at("out"));
    for (const char* type : {"gemma4", "gpt_oss"}) {
      SCOPED_TRACE(fmt::format("{} in {}", type, name(format)));
      const Family family = family_of({{"model_type", type}});
      std::vector<Layer> layers = packed.layers;
      TensorMap biases;
      join_experts(layers, biases, family, Joining::stacks, [](const Layer&) { return true; });
      const bool shares_tiles = family.interleaved && format == Format::fp8_block;
      ASSERT_EQ(std::pair(layers.size(), biases.size()),
                shares_tiles ? std::pair(9UL, 0UL) : std::pair(2UL, 2UL));
      layers = split_all(layers, biases, family);
      for (size_t i = 0; i < layers.size(); ++i) {
        ASSERT_EQ(layers[i].module, packed.layers[i].module);
        EXPECT_EQ(layers[i].shape.format, format);
        EXPECT_EQ(all_values(layers[i]), all_values(packed.layers[i]));
        EXPECT_EQ(layers[i][Part::bias].floats(), packed.layers[i][Part::bias].floats());
      }
    }
  }
}

TEST_F(ExpertForms, ABlockWithALayerMissingIsNotWrittenForAClassThatReadsStacks) {
  Rng rng(3);
  const auto weight = [&](const char* module) {
    return random_tensor(rng, fmt::format("m.experts.{}.weight", module), {32, 32});
  };
  const Checkpoint plain(save("in", {weight("0.up_proj"), weight("0.down_proj"), weight("1.down_proj")},
                              R"({"model_type": "gemma4"})"));
  quantize_checkpoint(plain, at("out"), Format::nvfp4, {});
  EXPECT_TRUE(refuses("m.experts: expected every layer of each expert",
                      [&] { dequantize_checkpoint(Checkpoint(at("out")), at("back"), DType::bf16); }));
}

}  // namespace
}  // namespace nybble::test
