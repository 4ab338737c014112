// The model that is read is the one that was asked for, and the one that is written computes what it did.
#include "checkpoint/jobs/verify.h"
#include "checkpoint/models/names.h"
#include "folders.h"
#include "samples.h"

namespace nybble::test {
namespace {

class Soundness : public Checkpoints {
 protected:
  static Tensor matrix(const std::string& module, float value = 1, int64_t cols = 32) {
    return stored(module + ".weight", Dense(DType::f32, 4, cols).fill(value));
  }

  fs::path attention() const {
    return save("in",
                {matrix("a.q_proj", 1), matrix("a.k_proj", 2), matrix("a.v_proj", 4), matrix("a.o_proj")});
  }

  RewriteSummary quantize(const Policy& policy, const std::vector<std::string>& ignore = {},
                          const std::string& dialect = "") const {
    return quantize_checkpoint(Checkpoint(at("in")), at("out"), policy, ignore,
                               {.dialect = dialect, .overwrite = true});
  }
};

TEST_F(Soundness, WeightsAreFoundInTheOrderOfTransformers) {
  save("in", {matrix("sharded.a"), matrix("sharded.b")}, "{}", 1);
  EXPECT_TRUE(Checkpoint(at("in")).plain.contains("sharded.a.weight"));
  fs::copy(save("single", {matrix("single")}) / "model.safetensors", at("in"));
  EXPECT_TRUE(Checkpoint(at("in")).plain.contains("single.weight"));
  fs::copy(save("named", {matrix("named")}, R"({"transformers_weights": "named.safetensors"})") /
               "model.safetensors",
           at("in/named.safetensors"));
  fs::copy(at("named/config.json"), at("in"), fs::copy_options::overwrite_existing);
  quantize(Format::fp8);
  EXPECT_EQ(Checkpoint(at("out")).layers.at(0).module, "named");
}

TEST_F(Soundness, HalfAShardedModelIsRefused) {
  const fs::path folder = save("in", {matrix("a"), matrix("b")}, "{}", 1),
                 index = folder / "model.safetensors.index.json";
  EXPECT_TRUE(refuses("every shard", [&] { Checkpoint(folder / "model-00001-of-00002.safetensors"); }));
  fs::remove(index), write_file(index, R"({"weight_map": {"a.weight": "model-00001-of-00002.safetensors"}})");
  EXPECT_TRUE(refuses("found nothing of model-00002-of-00002", [&] { Checkpoint{folder}; }));
  fs::rename(folder / "model-00001-of-00002.safetensors", folder / "first.safetensors");
  fs::remove(index),
      write_file(index,
                 R"({"weight_map": {"a.weight": "first.safetensors", "b.weight": "second.safetensors"}})");
  EXPECT_TRUE(refuses("every shard", [&] { Checkpoint(folder / "first.safetensors"); }));
}

TEST_F(Soundness, NanInAnyTensorIsRefusedAndInfinityIsNot) {
  for (const char* name : {"norm.weight", "fc.bias"}) {
    for (const char* dtype : {"BF16", "F16", "F32"}) {
      save("in", {matrix("fc"), Tensor::of({name, dtype, {4}}, std::vector<float>{1, -INFINITY, NAN, 0})});
      EXPECT_TRUE(refuses(std::string(name) + ": expected numbers, found NaN at element 2", [&] {
        quantize(Format::fp8);
      })) << dtype;
    }
  }
  EXPECT_FALSE(fs::exists(at("out")));
  save("in", {matrix("fc"), Tensor::of({"mask", "BF16", {2}}, std::vector<float>{0, -INFINITY})});
  EXPECT_EQ(quantize(Format::fp8).layers, 1U);
}

TEST_F(Soundness, VerifyComparesPlainTensorsWithTheOriginals) {
  const auto model = [&](const char* name, float head, float norm) {
    save(name, {matrix("fc"), matrix("lm_head", head),
                Tensor::of({"norm.weight", "F32", {2}}, std::vector(2, norm))});
    return Checkpoint(at(name));
  };
  const Checkpoint original = model("original", 1, 1);
  const auto verdict = [&](float head, float norm) {
    model("in", head, norm), quantize(Format::fp8);
    return verify(Checkpoint(at("out")), &original);
  };
  EXPECT_TRUE(verdict(1, 1).faults.empty() && verdict(1, 1).warnings.empty());
  EXPECT_TRUE(mentions(verdict(1.0001F, 1).faults, "lm_head.weight: expected the original's"));
  EXPECT_TRUE(mentions(verdict(1, 0).faults, "norm.weight: expected the original's"));
  EXPECT_TRUE(verdict(1, 2).faults.empty());
  EXPECT_TRUE(mentions(verdict(1, 2).warnings, "smoothing"));
}

TEST_F(Soundness, MergedLayersAgreeOrTheRequestIsRefused) {
  attention();
  const auto rules = [](const char* first) {
    return Policy(Json{{"rules", {Json::parse(first), Json::object()}}}, {Format::nvfp4}, "rules");
  };
  for (const char* dialect : {"", "compressed-tensors", "modelopt"}) {
    EXPECT_TRUE(refuses("a.q_proj is not quantised", [&] { quantize(Format::nvfp4, {"*q_proj"}, dialect); }));
    EXPECT_TRUE(refuses("dialect nybble",
                        [&] { quantize(rules(R"({"modules": "*v_proj", "format": "fp8"})"), {}, dialect); }));
  }
  EXPECT_TRUE(refuses("with fp8 activations",
                      [&] { quantize(rules(R"({"modules": "*v_proj", "activations": "fp8"})")); }));
  EXPECT_FALSE(fs::exists(at("out")));
  EXPECT_EQ(quantize(Format::nvfp4, {"*q_proj"}, "nybble").layers, 3U);
  EXPECT_EQ(quantize(Format::nvfp4, {"*o_proj"}).layers, 3U);

  save("in", {matrix("a.q_proj", 1, 64), matrix("a.k_proj"), matrix("a.v_proj")});  // As in cross-attention.
  EXPECT_EQ(quantize(Format::nvfp4, {"*q_proj"}).layers, 2U);
}

TEST_F(Soundness, UnequalTensorScalesReachAnEngineOnlyRoundedAgain) {
  Rng rng(1);
  std::vector<Layer> layers{random_layer(rng, "a.q_proj", {Format::nvfp4, 4, 32}),
                            random_layer(rng, "a.k_proj", {Format::nvfp4, 4, 32})};
  layers[0].parts[Part::row_scales] = scalar("q", 0.25F),
  layers[1].parts[Part::row_scales] = scalar("k", 0.125F);
  const Checkpoint source = write_layers(at("in"), layers, {.dialect = "nybble"});
  EXPECT_TRUE(refuses("under a tensor scale of", [&] { convert_checkpoint(source, at("out")); }));
  EXPECT_EQ(convert_checkpoint(source, at("out"), {.requantize = true}).requantised.size(), 2U);
  EXPECT_EQ(suspicions(Checkpoint(at("out"))), std::vector<std::string>());
}

TEST_F(Soundness, ActivationsThatNobodyChoseAreNamed) {
  attention();
  EXPECT_TRUE(
      mentions(quantize(Format::fp8_block, {}, "block-fp8").notes, "ask engines for fp8_block activations"));
  EXPECT_TRUE(mentions(quantize(Format::fp8, {}, "modelopt").notes, "ask engines for fp8 activations"));
  EXPECT_EQ(quantize(Format::nvfp4).notes, std::vector<std::string>());
  save("in", {matrix("mlp.experts.0.down_proj")});
  EXPECT_TRUE(
      mentions(quantize(Format::fp8).notes, "ask engines for fp8 activations: mlp.experts.0.down_proj"));
}

TEST(Names, LayersThatSomeFamiliesMergeShareAKey) {
  for (const auto& [first, second] : {std::pair{"a.wq_a", "a.wkv"},
                                      {"a.q_proj", "a.g_proj"},
                                      {"a.fc1", "a.fc3"},
                                      {"a.key_proj", "a.value_proj"}})
    EXPECT_EQ(merge_key(first), merge_key(second)) << first;
  const Family llama = family_of({{"model_type", "llama"}}),
               olmo = family_of({{"model_type", "olmo_hybrid"}});
  EXPECT_NE(merge_key("a.q_proj", &llama), merge_key("a.g_proj", &llama));
  EXPECT_EQ(merge_key("a.q_proj", &olmo), merge_key("a.g_proj", &olmo));
  EXPECT_NE(merge_key("a.q_proj"), merge_key("b.k_proj"));
}

TEST(Names, ControlCharactersAreEscapedAndTextIsNot) {
  EXPECT_EQ(printable("a\x1b[31m\nb\x7f"), R"(a\x1b[31m\x0ab\x7f)");
  EXPECT_EQ(printable("\xc2\x9b \xff \xe2\x80"), R"(\xc2\x9b \xff \xe2\x80)");
  EXPECT_EQ(printable("caf\u00e9 \u6a21\u578b \U0001f600"), "caf\u00e9 \u6a21\u578b \U0001f600");
}

}  // namespace
}  // namespace nybble::test
