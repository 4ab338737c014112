// Reading, writing and rewriting checkpoints, and the command's exit codes.
#include "checkpoint/read/checkpoint.h"

#include <cmath>
#include <fstream>

#include "checkpoint/models/names.h"
#include "checkpoint/models/patterns.h"
#include "cli/cli.h"
#include "folders.h"

namespace nybble::test {
namespace {

std::string with_header(const std::string& header, size_t data_bytes) {
  std::string file = std::string(8, '\0') + header + std::string(data_bytes, '\0');
  store<uint64_t>(file.data(), 0, header.size());
  return file;
}

TEST_F(Checkpoints, ShardsRoundTripAndAreAligned) {
  const std::vector<Tensor> tensors{filled({"a", "U8", {3}}, 1), filled({"b", "F32", {}}, 2),
                                    filled({"c", "I64", {0, 4}}), filled({"d", "BF16", {5, 7}}, 3),
                                    filled({"e", "I64", {9}}, 4)};
  for (const size_t shard_bytes : {size_t{80}, size_t{1000}}) {
    const Checkpoint checkpoint(save("model", tensors, "{}", shard_bytes));
    EXPECT_EQ(checkpoint.shards.size(), shard_bytes == 80 ? 2U : 1U);
    ASSERT_EQ(checkpoint.plain.size(), tensors.size());
    for (const Tensor& tensor : tensors) {
      EXPECT_EQ(checkpoint.plain.at(tensor.name).shape, tensor.shape);
      EXPECT_EQ(bytes_of(checkpoint.plain.at(tensor.name)), bytes_of(tensor));
    }
    EXPECT_EQ(reinterpret_cast<uintptr_t>(checkpoint.plain.at("b").data) % 4, 0U);
  }
}

TEST(Safetensors, MalformedFilesAreRefusedWithTheCause) {
  const std::string a = R"("a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]})";
  const std::pair<std::string, const char*> cases[] = {
      {"", "no header"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {std::string(8, '\x7F') + "{}", "under 100 MB"},
      {with_header("{" + a, 4), "expected JSON"},
      {with_header("{" + a + "}", 3), "truncated"},
      {with_header("{" + a + "}", 5), "expected 4 bytes of data, found 5"},
      {with_header("{" + a + "," + a + "}", 4), "'a' twice"},
      {with_header("{" + a + R"(,"b":{"dtype":"U8","shape":[4],"data_offsets":[2,6]}})", 6), "overlap"},
      {with_header(R"({"a":{"dtype":"U8","shape":[5],"data_offsets":[0,4]}})", 4), "span 5 bytes"},
      {with_header(R"({"a":{"dtype":"U8","shape":[-4],"data_offsets":[0,4]}})", 4), "unsigned integers"},
      {with_header(R"({"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0),
       "2^56"},
      {with_header(R"({"a":{"dtype":"Q4","shape":[4],"data_offsets":[0,4]}})", 4), "found 'Q4'"},
      {"PK\x03\x04 a zip of pickles", "pickled weights are never read"},
      {with_header(R"({"__metadata__":{"a":7}})", 0), "expected 'a' to be a string"},
      {with_header(R"({"a":7})", 0), "a: expected an object"},
      {with_header(R"({"a":)" + std::string(100000, '['), 0), "nested"}};
  for (const auto& bad : cases) EXPECT_TRUE(refuses(bad.second, [&] { parse_safetensors(bad.first); }));
}

TEST_F(Checkpoints, ABadIndexIsRefused) {
  const fs::path model = small_model();
  fs::rename(model / "model.safetensors", model / "shard.safetensors");
  const std::pair<const char*, const char*> cases[] = {
      {R"({"weight_map":{"fc.weight":"../in/model.safetensors"}})", "in its own folder"},
      {R"({"weight_map":{"fc.weight":"gone.safetensors"}})", "gone.safetensors: cannot read"},
      {R"({"weight_map":{"other":"shard.safetensors"}})", "lists other, which no shard holds"},
      {R"({"weight_map":{"fc.weight":"/model.safetensors"}})", "in its own folder"},
      {"version https://git-lfs.github.com/spec/v1",
       "index.json: expected the file's contents, found a Git LFS pointer"},
      {R"({"weight_map":[]})", "expected a 'weight_map'"}};
  for (const auto& [index, message] : cases) {
    std::ofstream(model / "model.safetensors.index.json") << index;
    EXPECT_TRUE(refuses(message, [&] { const Checkpoint checkpoint(model); }));
  }
}

TEST_F(Checkpoints, ShardsWithoutTheirIndexAreRefused) {
  const fs::path model = save("in", {filled({"a", "U8", {8}}), filled({"b", "U8", {8}})}, "{}", 8);
  fs::rename(model / "model.safetensors.index.json",
             model / "diffusion_pytorch_model.safetensors.index.json");
  EXPECT_EQ(Checkpoint(model).plain.size(), 2U);
  fs::remove(model / "diffusion_pytorch_model.safetensors.index.json");
  EXPECT_TRUE(refuses("expected an index of shards", [&] { const Checkpoint checkpoint(model); }));
  fs::remove(model / "model-00002-of-00002.safetensors");
  EXPECT_TRUE(refuses("every shard", [&] { const Checkpoint checkpoint(model); }));
  EXPECT_TRUE(refuses("every shard",
                      [&] { const Checkpoint checkpoint(model / "model-00001-of-00002.safetensors"); }));
}

TEST_F(Checkpoints, QuantisedTensorsAreNeverMisread) {
  const std::string ours = R"({"quantization_config":{"quant_method":"compressed-tensors")";
  const Tensor codes = filled({"fc.weight_packed", "U8", {4, 16}}),
               scales = filled({"fc.weight_scale", "U8", {4, 1}});
  const auto expect_refusal = [&](const char* message, const std::vector<Tensor>& tensors,
                                  const std::string& config) {
    EXPECT_TRUE(refuses(message, [&] { const Checkpoint checkpoint(save("model", tensors, config)); }));
  };
  EXPECT_EQ(Checkpoint(save("model", {codes, scales}, ours + "}}")).layers.at(0).shape.format, Format::mxfp4);
  expect_refusal("does not declare", {codes, scales}, "{}");
  expect_refusal("does not declare", {filled({"fc.weight", "F8_E4M3", {4, 16}})}, "{}");
  expect_refusal("found \"awq\"", {codes}, R"({"quantization_config":{"quant_method":"awq"}})");
  expect_refusal(
      "found 'k_cache'", {codes, scales},
      ours + R"(,"transform_config":{"config_groups":{"r":{"apply":[{"location":"k_cache"}]}}}}})");
  expect_refusal("found fc.r_input.weight", {codes, scales, filled({"fc.r_input.weight", "F32", {32, 32}})},
                 ours + "}}");
  expect_refusal("float weights", {codes, scales},
                 ours + R"(,"config_groups":{"g":{"weights":{"type":"int"}}}}})");
  expect_refusal("expected a tensor fc.weight_scale", {codes}, ours + "}}");
  expect_refusal("shape [4, 1] for mxfp4, found U8 [4, 2]",
                 {codes, filled({"fc.weight_scale", "U8", {4, 2}})}, ours + "}}");
  expect_refusal("found fc.weight_g_idx", {codes, scales, filled({"fc.weight_g_idx", "I32", {32}})},
                 ours + "}}");
}

TEST_F(Checkpoints, PiecesAndShardsGiveTheSameWeightsAsOneCall) {
  Rng rng(1);
  const Dense source = Dense(DType::bf16, 300, 160).randomize(rng);
  const Tensor norm = filled({"norm.weight", "F32", {160}}, 0x3F);
  const Checkpoint plain(save("in", {stored("fc.weight", source), norm}));
  const RewriteOptions small{.shard_bytes = 1000, .piece_elements = 1};
  for (const Format format : kFormats) {
    const std::string label(name(format));
    EXPECT_EQ(quantize_checkpoint(plain, at(label), format, {}, small).layers, 1U);
    const Checkpoint quantised(at(label));
    ASSERT_EQ(quantised.layers.at(0).shape.format, format);
    dequantize_checkpoint(quantised, at(label + "-f32"), DType::f32, small);

    const Checkpoint back(at(label + "-f32"));
    const Dense expected = dequantize_on({}, quantize_on({}, source, format), DType::f32);
    for (int i = 0; i < 300 * 160; ++i) {
      ASSERT_EQ(load<float>(back.plain.at("fc.weight").data, i), expected.at(i / 160, i % 160)) << label;
    }
    EXPECT_EQ(bytes_of(back.plain.at("norm.weight")), bytes_of(norm));
    EXPECT_FALSE(back.config.contains("quantization_config"));
  }
}

TEST_F(Checkpoints, FusedLayersShareATensorScale) {
  const auto layer = [](const char* name, float value) {
    return stored(name, Dense(DType::f32, 2, 16).fill(value));
  };
  const fs::path model = save("in", {layer("a.k_proj.weight", 1), layer("a.o_proj.weight", 2),
                                     layer("a.q_proj.weight", 4), layer("b.k_proj.weight", 8)});
  quantize_checkpoint(Checkpoint(model), at("out"), Format::nvfp4, {});
  const Checkpoint out(at("out"));
  std::vector<float> maxima;
  for (const Layer& one : out.layers) {
    maxima.push_back(2688 / one[Part::row_scales].floats()[0]);
  }
  EXPECT_EQ(maxima, (std::vector<float>{4, 2, 4, 8}));
}

TEST_F(Checkpoints, OnlyLinearLayersAreQuantisedAndTheRestIsReported) {
  const auto layer = [](const std::string& name, int cols = 32) {
    return stored(name + ".weight", Dense(DType::f16, 2, cols).fill(1));
  };
  const Checkpoint model(
      save("in", {layer("model.embed_tokens"), layer("lm_head"), layer("l.0.mlp.gate"), layer("l.0.odd", 40),
                  layer("l.1.mlp.gate_proj"), layer("l.10.mlp.gate_proj")}));
  const RewriteSummary summary = quantize_checkpoint(model, at("out"), Format::nvfp4, {"l.1.*"});
  const std::map<std::string, std::vector<std::string>> kept{
      {"an embedding", {"model.embed_tokens"}},
      {"an output head", {"lm_head"}},
      {"a router", {"l.0.mlp.gate"}},
      {"its width is not a multiple of 16", {"l.0.odd"}},
      {"ignored by request", {"l.1.mlp.gate_proj"}}};
  EXPECT_EQ(summary.kept, kept);
  EXPECT_EQ(Checkpoint(at("out")).layers.at(0).module, "l.10.mlp.gate_proj");
  const Patterns ignored(texts_in(Checkpoint(at("out")).quantization(), "ignore"));
  for (const auto& [reason, modules] : kept) EXPECT_EQ(ignored.match(modules[0]), Patterns::Match::by_name);
  EXPECT_EQ(ignored.match("model.l.1.mlp.gate_proj"), Patterns::Match::by_pattern);
  EXPECT_EQ(ignored.match("l.10.mlp.gate_proj"), Patterns::Match::none);
  EXPECT_TRUE(refuses("matches the pattern 'l.2.*'",
                      [&] { quantize_checkpoint(model, at("x"), Format::fp8, {"l.2.*"}); }));
  EXPECT_TRUE(is_embedding("model.codebook_embeddings.3") && !is_embedding("embedder.layers.3.fc1"));
}

TEST_F(Checkpoints, CompanionFilesAndOddConfigValuesComeAlong) {
  const std::string config = "\xEF\xBB\xBF{\r\n\"limit\": [-Infinity, Infinity], \"name\": \"NaN \\\" NaN\"}";
  const fs::path model = save("in", {stored("fc.weight", Dense(DType::f32, 4, 32).fill(1))}, config);
  write_file(at("blob"), "tokens");
  fs::create_symlink(at("blob"), model / "tokenizer.json");
  fs::create_directory(model / "pooling");
  write_file(model / "pooling/config.json", "{}");
  write_file(model / "modules.json", R"([{"path": ""}, {"path": "pooling"}])");
  write_file(model / "pytorch_model.bin", "old");
  const RewriteSummary summary = quantize_checkpoint(Checkpoint(model), at("out/"), Format::fp8, {});
  EXPECT_EQ(summary.files_left_out, std::vector<std::string>{"pytorch_model.bin"});
  EXPECT_FALSE(fs::is_symlink(at("out/tokenizer.json")));
  EXPECT_EQ(MappedFile(at("out/tokenizer.json")).bytes(), "tokens");
  EXPECT_TRUE(fs::exists(at("out/pooling/config.json")));
  EXPECT_EQ(Checkpoint(at("out")).config["name"], "NaN \" NaN");
  EXPECT_NE(MappedFile(at("out/config.json")).bytes().find("-Infinity,\n    Infinity\n"),
            std::string_view::npos);
}

TEST_F(Checkpoints, SafetensorsThatAreNoShardAreReported) {
  const Dense ones = Dense(DType::f32, 4, 32).fill(1);
  for (const size_t shard_bytes : {size_t{1}, size_t{1} << 20}) {
    const fs::path model =
        save("in", {stored("a.weight", ones), stored("b.weight", ones)}, "{}", shard_bytes);
    write_file(model / "draft.safetensors", "other weights");
    const fs::path out = at("out" + std::to_string(shard_bytes));
    EXPECT_EQ(quantize_checkpoint(Checkpoint(model), out, Format::fp8, {}).files_left_out,
              std::vector<std::string>{"draft.safetensors"});
  }
}

TEST_F(Checkpoints, AFailureNamesTheTensorAndLeavesNothing) {
  Dense values(DType::bf16, 4, 32);
  values.fill(1).set(2, 5, NAN);
  const Checkpoint model(save("in", {stored("fc.weight", values)}));
  for (const Format format : kFormats) {
    EXPECT_TRUE(refuses("fc.weight: expected finite values",
                        [&] { quantize_checkpoint(model, at("out"), format, {}); }));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(at("")), {}), 1);

  const fs::path bad = save(
      "bad", {filled({"fc.weight_packed", "U8", {4, 16}}), filled({"fc.weight_scale", "U8", {4, 1}}, 0xFF)},
      R"({"quantization_config":{"quant_method":"compressed-tensors"}})");
  EXPECT_TRUE(refuses("fc: expected finite, non-negative block scales",
                      [&] { dequantize_checkpoint(Checkpoint(bad), at("out"), DType::f32); }));
}

TEST_F(Checkpoints, TheCommandsExitCodes) {
  const std::string in = small_model(), out = at("out");
  EXPECT_EQ(cli::run_program({"quantize", in, out, "--format", "mxfp4", "--method", "rtn", "--dialect",
                              "compressed-tensors"}),
            0);
  EXPECT_EQ(cli::run_program({"inspect", out + "/model.safetensors"}), 0);
  EXPECT_EQ(cli::run_program({"convert", out, at("back"), "--to", "bf16"}), 0);
  EXPECT_EQ(cli::run_program({"convert", out, at("back"), "--to", "quark", "--overwrite"}), 0);
  EXPECT_EQ(cli::run_program({"verify", at("back"), "--against", in}), 0);
  EXPECT_EQ(cli::run_program({"--help"}), 0);

  EXPECT_EQ(cli::run_program({"quantize", in, in, "--format", "nvfp4"}), 1);
  EXPECT_EQ(cli::run_program({"quantize", out, at("twice"), "--format", "nvfp4"}), 0);
  EXPECT_EQ(cli::run_program({"convert", in, at("again"), "--to", "f32"}), 1);
  EXPECT_EQ(cli::run_program({"convert", out, at("again"), "--to", "block-fp8"}), 1);
  EXPECT_EQ(cli::run_program({"verify", in, "--against", out}), 1);
  EXPECT_EQ(cli::run_program({"inspect", at("nowhere")}), 1);
  EXPECT_EQ(Checkpoint(in).dialect, "plain");

  EXPECT_EQ(cli::run_program({}), 2);
  EXPECT_EQ(cli::run_program({"quantize", in, at("again")}), 2);
  EXPECT_EQ(cli::run_program({"quantize", in, at("again"), "--format", "int4"}), 2);
  EXPECT_EQ(cli::run_program({"convert", out, at("again"), "--to", "gguf"}), 2);
  EXPECT_EQ(cli::run_program({"bench", "--tokens", "0"}), 2);
  EXPECT_EQ(cli::run_program({"generate", in, "Hello"}), 2);
}

}  // namespace
}  // namespace nybble::test
