// Conversions between dialects, and the ways in which checkpoints mislead their readers.
#include <fstream>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/jobs/verify.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/models/patterns.h"
#include "folders.h"
#include "samples.h"

namespace nybble::test {
namespace {

using Dialects = Checkpoints;

std::vector<float> values_of(const Layer& layer) {
  std::vector<float> all;
  for (const Piece& piece : pieces_of(layer, INT32_MAX))
    std::ranges::copy(read_dense(layer, piece), std::back_inserter(all));
  return all;
}

/// Codes and block scales bit for bit. Values may move by the rounding of one reciprocal for each conversion.
testing::AssertionResult same_weight(const Layer& found, const Layer& expected) {
  if (found.elements() != expected.elements()) return testing::AssertionFailure() << "another shape";
  for (const Piece& piece : pieces_of(expected, 1)) {
    const OwnedWeight a = read_piece(found, piece), b = read_piece(expected, piece);
    const WeightSizes sizes = weight_sizes(b.view.shape);
    if (std::memcmp(a.view.codes, b.view.codes, sizes.codes) != 0)
      return testing::AssertionFailure() << "other codes";
    if (found.shape.format == expected.shape.format && sizes.block_scales > 0 &&
        std::memcmp(a.view.block_scales, b.view.block_scales, sizes.block_scales) != 0) {
      return testing::AssertionFailure() << "other block scales";
    }
  }
  Difference difference;
  difference.add(difference_of(values_of(found), values_of(expected)));
  if (difference.relative_error() > 0x1p-22)
    return testing::AssertionFailure() << "an error of " << difference.relative_error();
  if (std::abs(found.usable_input_scale() - expected.usable_input_scale()) >
      expected.usable_input_scale() * 0x1p-22) {
    return testing::AssertionFailure() << "another input scale";
  }
  const auto bias = [](const Layer& layer) {
    return layer.has(Part::bias) ? layer[Part::bias].floats() : std::vector<float>();
  };
  return bias(found) == bias(expected) ? testing::AssertionSuccess()
                                       : testing::AssertionFailure() << "another bias";
}

Checkpoint converted(const Checkpoint& source, const fs::path& to, std::string_view dialect,
                     const Conversion& conversion = {}) {
  convert_checkpoint(
      source, to, conversion,
      {.dialect = std::string(dialect), .overwrite = true, .shard_bytes = 20000, .piece_elements = 1});
  return Checkpoint(to);
}

Sample sample(std::string_view name) {
  const std::vector<Sample> all = samples(1);
  return *std::ranges::find(all, name, &Sample::name);
}

TEST_F(Dialects, TheReadersLayersComputeTheirDenseWeights) {
  Rng rng(3);
  for (const Sample& one : samples(1)) {
    const Checkpoint files = write_layers(at(one.name), one.layers);
    const CheckpointReader reader(at(one.name));
    ASSERT_EQ(reader.layers().size(), files.layers.size());
    for (const Layer& layer : files.layers) {
      SCOPED_TRACE(one.name + ", " + layer.module);
      const auto load = [&](int64_t expert) { return reader.load(layer.module, DType::f32, {}, expert); };
      if (!layer.why_unsupported().empty()) {
        EXPECT_TRUE(refuses(layer.why_unsupported(), [&] { load(0); }));
        continue;
      }
      EXPECT_TRUE(refuses("expected an expert from 0", [&] { load(layer.matrices()); }));
      const LoadedLayer loaded = load(layer.matrices() - 1);
      EXPECT_EQ(loaded.checkpoint_activations.mode, layer.activations);

      // A token of zeros draws out the bias.
      const auto [format, rows, cols] = layer.shape;
      Dense x = Dense(DType::f32, 2, cols).randomize(rng), y(DType::f32, 2, rows);
      for (int64_t k = 0; k < cols; ++k) x.set(1, k, 0);
      const FusedArgs args{{&loaded.projection, 1}, x.view(), y.view_of(y.bytes.data())};
      fused_linear(args, Buffer(workspace_bytes(args), {}).span());
      const std::vector<float> dense = read_dense(layer, {layer.matrices() - 1, 0, rows});
      std::vector<float> found(rows), expected(rows), bias(rows);
      for (int64_t row = 0; row < rows; ++row) {
        bias[row] = y.at(1, row), found[row] = y.at(0, row), expected[row] = bias[row];
        for (int64_t k = 0; k < cols; ++k) expected[row] += dense[row * cols + k] * x.at(0, k);
      }
      Difference difference;
      difference.add(difference_of(found, expected));
      EXPECT_LT(difference.relative_error(), 1e-5);
      if (layer.has(Part::bias) && layer.output_blocks.size == 0) {
        EXPECT_EQ(bias, layer[Part::bias].floats());
      }
    }
    const auto& [name, tensor] = *files.plain.begin();
    EXPECT_EQ(reader.plain(name), tensor.floats());
    EXPECT_TRUE(refuses("found 'absent'", [&] { reader.load("absent", DType::f32); }));
    EXPECT_TRUE(refuses("found 'absent'", [&] { reader.plain("absent"); }));
  }
}

TEST_F(Dialects, EveryPairRoundTrips) {
  for (const uint64_t seed : {1, 2}) {
    for (const Sample& one : samples(seed)) {
      const Checkpoint source = write_layers(at(one.name + std::to_string(seed)), one.layers);
      for (const Dialect* first : dialects()) {
        SCOPED_TRACE(fmt::format("{}, seed {}, in {}", one.name, seed, first->name));
        if (!one.dialects.contains(first->name)) {
          EXPECT_TRUE(refuses("layers.1.down_proj: " + std::string(first->name) + " cannot hold it",
                              [&] { converted(source, at("a"), first->name); }));
          continue;
        }
        const Checkpoint there = converted(source, at("a"), first->name);
        ASSERT_EQ(there.dialect, first->name);
        EXPECT_EQ(there.warnings, std::vector<std::string>());
        for (const std::string_view second : one.dialects) {
          const Checkpoint further = converted(there, at("b"), second),
                           back = converted(further, at("c"), first->name);
          for (const Checkpoint* step : {&there, &further, &back}) {
            ASSERT_EQ(step->layers.size(), 2U);
            for (int i = 0; i < 2; ++i)
              ASSERT_TRUE(same_weight(step->layers[i], one.layers[i])) << "by way of " << second;
            ASSERT_EQ(step->plain.size(), 1U);
          }
          EXPECT_EQ(back.metadata.at("licence"), "kept");
          EXPECT_EQ(back.config["model_type"], "sample");
        }
      }
    }
  }
}

TEST_F(Dialects, OurOwnLosesNothingOfAnyOther) {
  for (const Sample& one : samples(3)) {
    const Checkpoint source = write_layers(at(one.name), one.layers);
    for (const std::string_view dialect : one.dialects) {
      const Checkpoint there = converted(source, at("a"), dialect),
                       back = converted(converted(there, at("b"), "nybble"), at("c"), dialect);
      EXPECT_EQ(back.config, there.config) << one.name << " in " << dialect;
      for (const auto& [name, file] : there.shards)
        EXPECT_TRUE(file.bytes() == back.shards.at(name).bytes()) << one.name << " in " << dialect;
    }
  }
}

TEST_F(Dialects, AnythingGoesAnywhereOnRequestAndTheErrorIsReported) {
  for (const Sample& one : samples(4)) {
    const Checkpoint source = write_layers(at(one.name), one.layers);
    for (const Dialect* dialect : dialects()) {
      SCOPED_TRACE(fmt::format("{} in {}", one.name, dialect->name));
      const RewriteSummary summary =
          convert_checkpoint(source, at("out"), {.requantize = true},
                             {.dialect = std::string(dialect->name), .overwrite = true, .piece_elements = 1});
      const Checkpoint out(at("out"));
      if (one.dialects.contains(dialect->name)) {
        EXPECT_TRUE(summary.requantised.empty());
      } else {
        EXPECT_TRUE(!summary.requantised.empty() || mentions(summary.notes, "input scales are dropped"));
      }
      const Verdict verdict = verify(source, &out);
      ASSERT_EQ(verdict.faults, std::vector<std::string>());
      const double reported = summary.requantised.empty() ? 0 : summary.requantised[0].relative_error;
      EXPECT_NEAR(verdict.layers.at(0).relative_error, reported, 1e-6 + reported / 5);
      EXPECT_LT(reported, 0.2);
    }
  }
}

TEST_F(Dialects, ARefusalNamesTheTensor) {
  const auto refusal = [&](const char* name, const char* dialect, const char* text) {
    return refuses(text, [&] { converted(write_layers(at(name), sample(name).layers), at("out"), dialect); });
  };
  EXPECT_TRUE(refusal("nvfp4-static", "mage-vl", "no place for layers.1.down_proj.input_scale"));
  EXPECT_TRUE(refusal("rotated", "quark", "no place for layers.1.down_proj.channel_scales"));
  EXPECT_TRUE(refusal("nvfp4-ragged", "s2-pro", "expected multiples of 128 x 64"));
  EXPECT_FALSE(fs::exists(at("out")));
}

/// Steps from 2^-9 to 2^8 are all that E4M3 has.
TEST_F(Dialects, Mxfp4BecomesNvfp4JustWhereThatIsExact) {
  Rng rng(5);
  for (const int spread : {17, 18, 60}) {
    Layer layer = random_layer(rng, "fc", {Format::mxfp4, 1, 96});
    layer.parts[Part::codes] =
        Tensor::of({"codes", "U8", {48}}, std::string(32, '\x27') + std::string(16, '\x80'));
    layer.parts[Part::block_scales] =
        Tensor::of({"scales", "U8", {3}}, std::string{120, static_cast<char>(120 - spread), 0});
    const Checkpoint source = write_layers(at(std::to_string(spread)), {layer});
    const Conversion exact{Format::nvfp4}, lossy{Format::nvfp4, true};
    if (spread == 17) {
      EXPECT_EQ(values_of(converted(source, at("out"), "modelopt", exact).layers[0]), values_of(layer));
      continue;
    }
    EXPECT_TRUE(refuses("are not exact in nvfp4", [&] { converted(source, at("out"), "modelopt", exact); }));
    const RewriteSummary summary = convert_checkpoint(source, at("out"), lossy, {.overwrite = true});
    const std::vector<float> before = values_of(layer), after = values_of(Checkpoint(at("out")).layers[0]);
    EXPECT_TRUE(std::equal(before.begin(), before.begin() + 32, after.begin()));
    EXPECT_EQ(summary.requantised.at(0).relative_error > 0, spread == 60);  // Halves of 6 and 1 are codes.
  }
}

TEST_F(Dialects, FusedMxfp4LayersGetOneNvfp4TensorScale) {
  Rng rng(6);
  std::vector<Layer> layers{random_layer(rng, "a.q_proj", {Format::mxfp4, 4, 32}),
                            random_layer(rng, "a.k_proj", {Format::mxfp4, 4, 32})};
  layers[0].parts[Part::block_scales] = filled({"scales", "U8", {4}}, 120);
  layers[1].parts[Part::block_scales] = filled({"scales", "U8", {4}}, 116);
  const Checkpoint out = converted(write_layers(at("in"), layers), at("out"), "modelopt", {Format::nvfp4});
  EXPECT_EQ(out.layers[0][Part::row_scales].floats(), out.layers[1][Part::row_scales].floats());
  EXPECT_EQ(suspicions(out), std::vector<std::string>());
}

constexpr const char* kModelOpt =
    R"({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}})";

/// Each row is 0.5, 6, 0.5, 6, ... or, with the high nibble first, 6, 0.5, ...; times 2 and the tensor scale.
std::vector<Tensor> nvfp4_tensors(const std::string& codes, const std::string& tensor_scale, float value) {
  return {filled({"fc." + codes, "U8", {128, 32}}, 0x71),
          filled({"fc.weight_scale", "F8_E4M3", {128, 4}}, 0x40), scalar("fc." + tensor_scale, value)};
}

TEST_F(Dialects, DividingAndMultiplyingScalesGiveTheSameMagnitudes) {
  const Checkpoint multiplying(save("a", nvfp4_tensors("weight", "weight_scale_2", 0.125F), kModelOpt));
  const char* config = R"({"quantization_config": {"quant_method": "compressed-tensors"}})";
  const Checkpoint dividing(save("b", nvfp4_tensors("weight_packed", "weight_global_scale", 8), config));
  EXPECT_EQ(values_of(multiplying.layers[0])[1], 1.5F);
  EXPECT_EQ(values_of(dividing.layers[0]), values_of(multiplying.layers[0]));
  EXPECT_EQ(converted(dividing, at("c"), "modelopt").layers[0][Part::row_scales].floats()[0], 0.125F);

  const Verdict inverted =
      verify(Checkpoint(save("d", nvfp4_tensors("weight", "weight_scale_2", 8), kModelOpt)), &dividing);
  EXPECT_DOUBLE_EQ(inverted.layers[0].cosine, 1);
  EXPECT_DOUBLE_EQ(inverted.layers[0].relative_error, 63);
  EXPECT_TRUE(mentions(inverted.warnings, "may be inverted: fc"));
}

TEST_F(Dialects, TheOrderOfNibblesIsNeverGuessed) {
  const std::vector<Tensor> tensors = nvfp4_tensors("weight", "weight_scale_2", 1);
  const auto first = [](const fs::path& path, const ReadOptions& options) {
    return values_of(Checkpoint(path, options).layers.at(0))[0];
  };
  const fs::path bare = save("bare", tensors);
  EXPECT_TRUE(refuses("--from", [&] { first(bare, {}); }));
  EXPECT_EQ(first(bare, {"modelopt"}), 1);
  EXPECT_EQ(first(bare, {"comfyui"}), 12);

  Metadata metadata{
      {"_quantization_metadata", R"({"format_version": "1.0", "layers": {"fc": {"format": "nvfp4"}}})"}};
  EXPECT_EQ(first(save("comfy", tensors, "{}", 1 << 30, metadata), {}), 12);
  EXPECT_TRUE(refuses("modelopt and comfyui; --from",
                      [&] { first(save("both", tensors, kModelOpt, 1 << 30, metadata), {}); }));
  metadata["quantization_config"] = R"({"producer": {"name": "modelopt"}})";
  const fs::path exported = save("exported", tensors, "{}", 1 << 30, metadata);
  EXPECT_TRUE(refuses("--nibbles low or high", [&] { first(exported, {}); }));
  EXPECT_EQ(first(exported, {.nibbles = "low"}), 1);
}

TEST(Patterns, AModuleMayBeSpelledManyWays) {
  const std::string module = "model.layers.1.self_attn.k_proj", tenth = "model.layers.10.self_attn.k_proj";
  for (const char* entry :
       {"model.layers.1.self_attn.k_proj", "model.layers.1.self_attn.qkv_proj", "model.layers.1.*",
        R"(re:.*layers\.1\.)", "language_model.model.layers.1.self_attn.k_proj",
        "model.language_model.layers.1", "layers.1", R"(re:(?!.*\d{2}).*proj$)"}) {
    EXPECT_TRUE(Patterns({entry}).mentions(module)) << entry;
    EXPECT_FALSE(Patterns({entry}).mentions(tenth)) << entry;
  }
  EXPECT_TRUE(Patterns({"a.gate_proj", "a.up_proj"}).mentions("a.gate_up_proj"));
  EXPECT_FALSE(Patterns({"re:layers"}).mentions(module));  // Anchored at the start.
  EXPECT_FALSE(Patterns({"re:(a*)*b"}).mentions(std::string(200, 'a')));
  EXPECT_EQ(Patterns({"re:(", "re:((a?){200}){200}", "re:" + std::string(100000, '(')}).unreadable().size(),
            3U);
}

TEST_F(Dialects, TheTensorsDecideWhatIsPackedAndDisagreementIsAWarning) {
  std::vector<Tensor> tensors{stored("model.layers.1.q_proj.weight", Dense(DType::bf16, 4, 32).fill(1)),
                              filled({"model.layers.10.q_proj.weight", "F8_E4M3", {4, 32}}),
                              scalar("model.layers.10.q_proj.weight_scale", 1)};
  const std::pair<const char*, const char*> configs[] = {
      {R"("quant_method": "modelopt", "quant_algo": "FP8")", "ignore"},
      {R"("quant_method": "fp8")", "modules_to_not_convert"},
      {R"("quant_method": "quark")", "exclude"},
      {R"("quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}}})",
       "ignore"}};
  for (const auto& config : configs) {
    const auto warnings = [&](const char* entry) {
      const Checkpoint checkpoint(save("in", tensors,
                                       fmt::format(R"({{"quantization_config": {{{}, "{}": ["{}"]}}}})",
                                                   config.first, config.second, entry)));
      EXPECT_EQ(checkpoint.layers.size(), 1U);
      return checkpoint.warnings;
    };
    EXPECT_EQ(warnings("model.layers.1"), std::vector<std::string>()) << config.first;
    EXPECT_EQ(warnings("model.layers.1.qkv_proj"), std::vector<std::string>());
    EXPECT_TRUE(
        mentions(warnings("*.q_proj"), "packed, although the config excludes them: model.layers.10.q_proj"));
    EXPECT_TRUE(mentions(warnings("lm_head"), "does not exclude them: model.layers.1.q_proj"));
  }
}

TEST_F(Dialects, OverlappingGroupsAreResolvedForEachTensor) {
  std::vector<Tensor> tensors = nvfp4_tensors("weight_packed", "weight_global_scale", 8);
  tensors.push_back(filled({"attn.weight", "F8_E4M3", {4, 32}}, 0x38));
  tensors.push_back(Tensor::of({"attn.weight_scale", "BF16", {4, 1}}, std::vector{1.F, 2.F, 3.F, 4.F}));
  const Checkpoint mixed(
      save("in", tensors, R"({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {
      "a": {"targets": ["re:.*"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}},
      "b": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
            "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": true}}}}})"));
  for (const Checkpoint& checkpoint :
       {mixed, converted(mixed, at("a"), "modelopt"), converted(mixed, at("b"), "compressed-tensors")}) {
    const Layer &attention = checkpoint.layers.at(0), &mlp = checkpoint.layers.at(1);
    EXPECT_EQ(std::tuple(attention.shape.format, attention.activations, values_of(attention).back()),
              std::tuple(Format::fp8, Activations::fp8, 4.F));
    EXPECT_EQ(std::tuple(mlp.shape.format, mlp.activations, values_of(mlp).back()),
              std::tuple(Format::nvfp4, Activations::automatic, 1.5F));
    EXPECT_EQ(checkpoint.warnings, std::vector<std::string>());
  }
}

TEST_F(Dialects, KvCacheScalesTravelOrAreRefused) {
  std::vector<Tensor> tensors = nvfp4_tensors("weight", "weight_scale_2", 0.5F);
  tensors.push_back(scalar("attn.k_proj.k_scale", 0.3F));
  const Checkpoint source(save(
      "in", tensors, R"({"quantization_config": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}})"));
  const Checkpoint there = converted(source, at("a"), "compressed-tensors");
  EXPECT_TRUE(parse_safetensors(there.shards.begin()->second.bytes()).tensors.at(0).name == "attn.k_scale");
  EXPECT_EQ(converted(converted(there, at("b"), "nybble"), at("c"), "modelopt").settings, source.settings);
  EXPECT_EQ(source.settings["kv_scales"]["attn.k"], 0.3F);
  EXPECT_TRUE(refuses("attn.k_scale: comfyui has no place", [&] { converted(source, at("d"), "comfyui"); }));
}

TEST_F(Dialects, LegacyAndTensorMarkedComfyFiles) {
  const Tensor codes = filled({"m.fc.weight", "F8_E4M3", {2, 8}}, 0x40);
  const Checkpoint legacy(
      save("a", {codes, scalar("m.fc.scale_weight", 3), filled({"m.scaled_fp8", "F8_E4M3", {2}})}));
  EXPECT_EQ(std::pair(values_of(legacy.layers.at(0))[0], legacy.layers[0].activations),
            std::pair(6.F, Activations::automatic));

  const auto marked = [&](const std::string& json) {
    return Checkpoint(save("b", {codes, scalar("m.fc.weight_scale", 3),
                                 Tensor::of({"m.fc.comfy_quant", "U8", {std::ssize(json)}}, json)}));
  };
  EXPECT_EQ(marked(R"({"format": "float8_e4m3fn"})").layers.at(0).usable_input_scale(), 1);
  EXPECT_TRUE(refuses("expected a matrix of I8 codes", [&] { marked(R"({"format": "int8_tensorwise"})"); }));
  EXPECT_TRUE(refuses("found format 'int4'", [&] { marked(R"({"format": "int4"})"); }));
  EXPECT_TRUE(refuses(R"(found "shuffled")", [&] { marked(R"({"format": "fp8", "shuffled": 2})"); }));
}

TEST_F(Dialects, BadValuesAndBadSumsAreFaultsAndDoNotConvert) {
  std::vector<Tensor> tensors = nvfp4_tensors("weight", "weight_scale_2", 0.5F);
  tensors[1] = filled(tensors[1], 0x7F);
  tensors.push_back(scalar("norm.weight", NAN)), tensors.push_back(scalar("fc.input_scale", 1e-42F));
  const Checkpoint bad(save("bad", tensors, kModelOpt));
  EXPECT_TRUE(mentions(verify(bad).faults, "fc: expected finite, non-negative block scales"));
  EXPECT_TRUE(mentions(verify(bad).faults, "norm.weight: expected numbers"));
  EXPECT_TRUE(mentions(suspicions(bad), "an input scale that is zero, subnormal or not finite: fc"));
  EXPECT_TRUE(refuses("fc: expected finite", [&] { converted(bad, at("out"), "comfyui"); }));

  for (const char* dialect : {"nybble", "s2-pro"}) {
    EXPECT_EQ(verify(write_layers(at(dialect), sample("mxfp8").layers, {.dialect = dialect})).faults.size(),
              0U);
    std::fstream(at(dialect) / "model.safetensors").seekp(-1, std::ios::end).put(1);
    EXPECT_TRUE(mentions(verify(Checkpoint(at(dialect))).faults,
                         "model.safetensors: expected the manifest's SHA-256"));
    EXPECT_TRUE(refuses("SHA-256", [&] { converted(Checkpoint(at(dialect)), at("out"), "nybble"); }));
  }
}

TEST_F(Dialects, AManifestThatWeDoNotUnderstandIsRefused) {
  const auto with_change = [&](const char* dialect, const char* pointer, const Json& value) {
    return [=, this] {
      write_layers(at("in"), sample("nvfp4").layers, {.dialect = dialect, .overwrite = true});
      const fs::path file = at("in") / find_dialect(dialect).manifest;
      Json manifest = read_json_object(file);
      manifest[Json::json_pointer(pointer)] = value;
      std::ofstream(file) << manifest;
      const Checkpoint checkpoint(at("in"));
    };
  };
  EXPECT_TRUE(refuses("a later version needs a later nybble", with_change("nybble", "/version", 2)));
  EXPECT_TRUE(refuses("found 'clip'", with_change("nybble", "/layers/layers.1.down_proj/clip", 2)));
  EXPECT_TRUE(
      refuses("layers.1.down_proj: expected", with_change("nybble", "/layers/layers.1.down_proj/cols", 64)));
  EXPECT_TRUE(refuses("in its own folder", with_change("s2-pro", "/checksums/..~1x", 2)));
  EXPECT_TRUE(
      refuses("the manifest's 7 bytes", with_change("s2-pro", "/checksums/model.safetensors/bytes", 7)));
  EXPECT_TRUE(refuses("Hadamard sizes as", with_change("s2-pro", "/options/hadamard_block", 16)));
}

}  // namespace
}  // namespace nybble::test
