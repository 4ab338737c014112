#include "samples.h"

#include <algorithm>
#include <numeric>

#include "formats/format.h"

namespace nybble::test {
namespace {

using Rng = std::mt19937_64;

Tensor random_floats(Rng& rng, const TensorSpec& spec, float low = -1, float high = 1) {
  std::vector<float> values(spec.elements());
  for (float& value : values) value = std::uniform_real_distribution(low, high)(rng);
  return Tensor::of(spec, values);
}

Tensor random_bytes(Rng& rng, const TensorSpec& spec, int low, int high, int sign = 0) {
  std::string bytes(spec.bytes(), 0);
  for (char& byte : bytes) byte = static_cast<char>((low + rng() % (high - low + 1)) | (rng() & sign));
  return Tensor::of(spec, bytes);
}

Tensor permutations(Rng& rng, const TensorSpec& spec, int64_t group) {
  std::vector<int64_t> values(spec.elements());
  for (auto first = values.begin(); first != values.end(); first += group) {
    std::iota(first, first + group, 0);
    std::shuffle(first, first + group, rng);
  }
  return Tensor::of(spec, values);
}

}  // namespace

Layer random_layer(Rng& rng, const std::string& module, const WeightShape& shape, int64_t experts) {
  Layer layer{module, shape, experts};
  const auto [format, rows, cols] = shape;
  const int64_t count = layer.matrices();
  const Shape grid{count, scale_rows(shape), scale_cols(shape)};
  layer.parts[Part::codes] = random_bytes(rng, {"codes", "U8", {count, rows, code_bytes(format, cols)}}, 0,
                                          is_fp4(format) ? 0x7F : 0x7B, 0x80);
  if (format == Format::nvfp4)
    layer.parts[Part::block_scales] = random_bytes(rng, {"scales", "U8", grid}, 0x28, 0x47);
  if (is_mx(format)) layer.parts[Part::block_scales] = random_bytes(rng, {"scales", "U8", grid}, 115, 124);
  if (format == Format::fp8_block)
    layer.parts[Part::block_scales] = random_floats(rng, {"scales", "F32", grid}, 0.01F, 0.02F);
  if (format == Format::fp8 || has_tensor_scale(format)) {
    layer.parts[Part::row_scales] =
        random_floats(rng, {"scale", "F32", {format == Format::fp8 ? rows : count}}, 0.01F, 0.02F);
  }
  return layer;
}

std::vector<Sample> samples(uint64_t seed) {
  Rng rng(seed);
  const auto some = [&](int64_t multiple, int most) {
    return multiple * static_cast<int64_t>(1 + rng() % most);
  };
  const int64_t rows = some(128, 2), cols = some(128, 2), odd_rows = 128 + some(2, 40) - 1;
  const auto floats = [&](Layer& layer, Part part, const char* dtype, const Shape& shape, float low = -1) {
    layer.parts[part] = random_floats(rng, {std::string(name(part)), dtype, shape}, low);
  };
  std::vector<Sample> all;
  const auto add = [&](
                       const char* name, std::set<std::string_view> dialects, const WeightShape& shape,
                       const std::function<void(Layer&)>& finish = [](Layer&) {}, int64_t experts = 0) {
    dialects.insert("nybble");
    Sample& sample = all.emplace_back(Sample{name, std::move(dialects)});
    for (const char* module : {"layers.1.down_proj", "layers.10.down_proj"})
      finish(sample.layers.emplace_back(random_layer(rng, module, shape, experts)));
  };
  const std::string_view ct = "compressed-tensors";
  const WeightShape nvfp4{Format::nvfp4, rows, cols}, mxfp4{Format::mxfp4, rows, cols};

  add("nvfp4", {ct, "modelopt", "comfyui", "mage-vl", "s2-pro"}, nvfp4,
      [&](Layer& l) { floats(l, Part::bias, "BF16", {rows}); });
  add("nvfp4-ragged", {ct, "modelopt", "comfyui"}, {Format::nvfp4, odd_rows, some(32, 4) - 16},
      [](Layer& l) { l.row_scales_divide = true; });
  add("nvfp4-static", {ct, "modelopt", "comfyui"}, nvfp4,
      [&](Layer& l) { floats(l, Part::input_scale, "F32", {}, 0.1F), l.activations = Activations::nvfp4; });
  add("nvfp4-row-scales", {}, nvfp4, [&](Layer& l) { floats(l, Part::row_scales, "F32", {rows}, 0.1F); });
  add("mxfp4", {ct, "modelopt", "comfyui", "mage-vl", "s2-pro", "quark", "paroquant"}, mxfp4);
  add("mxfp8", {ct, "modelopt", "comfyui", "s2-pro"}, {Format::mxfp8, rows, cols});
  add("mxfp8-ragged", {ct, "modelopt", "comfyui"}, {Format::mxfp8, odd_rows, some(64, 2) + 32});
  add("fp8", {ct, "modelopt", "quark"}, {Format::fp8, odd_rows, some(1, 200)});
  add("fp8-tensor", {ct, "modelopt", "comfyui", "mage-vl", "quark", "block-fp8"},
      {Format::fp8_tensor, odd_rows, some(1, 200)});
  add("fp8-static", {ct, "modelopt", "comfyui", "quark"}, {Format::fp8_tensor, rows, cols}, [&](Layer& l) {
    floats(l, Part::input_scale, "F32", {}, 0.1F), l.activations = Activations::fp8_tensor;
  });
  add("fp8-block", {ct, "modelopt", "block-fp8"}, {Format::fp8_block, 256, 256});
  add("fp8-block-e8m0", {ct, "modelopt", "block-fp8", "comfyui", "s2-pro"}, {Format::fp8_block, 256, 256},
      [&](Layer& l) {
        l.parts[Part::block_scales] = random_bytes(rng, {"scales", "F8_E8M0", {2, 2}}, 110, 120);
        l.activations = Activations::fp8_block_e8m0;
      });
  add("e5m2", {"comfyui"}, {Format::fp8_tensor, rows, 40}, [](Layer& l) { l.e5m2 = true; });
  add(
      "mxfp4-stack", {"modelopt", "comfyui", "gpt-oss"}, {Format::mxfp4, odd_rows, some(32, 3)},
      [](Layer&) {}, 3);
  add("nvfp4-stack", {"modelopt", "comfyui"}, {Format::nvfp4, odd_rows, some(16, 5)}, [](Layer&) {}, 3);
  add("fp8-stack", {"modelopt", "comfyui"}, {Format::fp8_tensor, odd_rows, some(1, 50)}, [](Layer&) {}, 2);
  add("awq", {"modelopt", "comfyui"}, nvfp4,
      [&](Layer& l) { floats(l, Part::channel_scales, "BF16", {cols}, 0.5F); });
  add("svd", {"modelopt"}, nvfp4, [&](Layer& l) {
    floats(l, Part::channel_scales, "BF16", {cols}, 0.5F);
    floats(l, Part::residual_down, "BF16", {4, cols}), floats(l, Part::residual_up, "BF16", {rows, 4});
  });
  add("rotated", {"paroquant"}, mxfp4, [&](Layer& l) {
    const int64_t count = some(1, 8);
    l.parts[Part::rotation_pairs] = permutations(rng, {"pairs", "I16", {count, cols}}, kRotationGroup);
    floats(l, Part::rotation_angles, "F16", {count, cols / 2}),
        floats(l, Part::channel_scales, "F16", {cols}, 0.5F);
  });
  add("hadamard", {ct, "s2-pro"}, nvfp4, [](Layer& l) { l.input_blocks.size = 32; });
  add("corrected", {"s2-pro"}, nvfp4, [&](Layer& l) {
    l.input_blocks.size = 64, l.exact_tokens = 4;
    floats(l, Part::low_rank_down, "BF16", {3, cols}), floats(l, Part::low_rank_up, "BF16", {rows, 3});
    floats(l, Part::sparse_weight, "BF16", {rows, 2});
    l.parts[Part::sparse_indices] = Tensor::of({"indices", "I64", {2}}, std::vector<int64_t>{5, cols - 1});
  });
  const Tensor matrix = random_floats(rng, {"matrix", "F32", {16, 16}}),
               order = permutations(rng, {"order", "I64", {16}}, 16);
  add("stored-transforms", {ct}, mxfp4, [&](Layer& l) {
    l.input_blocks = {16, false}, l.output_blocks = {16, true};
    l.parts.insert(
        {{Part::input_matrix, matrix}, {Part::input_permutation, order}, {Part::output_matrix, matrix}});
  });
  return all;
}

Checkpoint write_layers(const fs::path& folder, const std::vector<Layer>& layers,
                        const RewriteOptions& options) {
  const fs::path plain = fs::path(folder) += "-plain";
  fs::create_directories(plain);
  const Tensor norm = Tensor::of({"norm.weight", "F32", {2}}, std::vector{1.F, 2.F});
  SafetensorsWriter writer(plain, {{norm}}, SIZE_MAX, {{"licence", "kept"}});
  writer.write(norm.name, 0, norm.data, norm.bytes());
  writer.finish();
  write_file(plain / "config.json", R"({"model_type": "sample"})");
  Checkpoint source(plain);
  source.layers = layers;
  convert_checkpoint(source, folder, {}, options);
  fs::remove_all(plain);
  return Checkpoint(folder);
}

}  // namespace nybble::test
