#include "checkpoint/compressed_tensors.h"

#include <nlohmann/json.hpp>

#include "formats/format.h"
#include "support/fail.h"

namespace nybble::compressed_tensors {
namespace {

Json member(const Json& object, const char* key) {
  return object.is_object() ? object.value(key, Json()) : Json();
}

void check_config(const Json& config) {
  if (!member(config, "transform_config").empty()) {
    fail("config.json has a transform_config; nybble does not apply input transforms");
  }
  const Json sparsity = member(member(config, "sparsity_config"), "format");
  if (!sparsity.is_null() && sparsity != "dense") {
    fail("expected dense weights, found sparsity format {}", sparsity.dump());
  }
  for (const Json& group : member(config, "config_groups")) {
    const Json weights = member(group, "weights"), bits = member(weights, "num_bits");
    if (weights.is_null()) continue;
    const Json tile = member(weights, "block_structure");
    if (member(weights, "type") != "float" || (bits != 4 && bits != 8) ||
        member(weights, "symmetric") == false || !(tile.is_null() || tile == Json{kScaleTile, kScaleTile})) {
      fail("expected symmetric 4- or 8-bit float weights, in 128 x 128 tiles if any; config.json has {}",
           weights.dump());
    }
  }
}

std::optional<Tensor> take(TensorMap& tensors, const std::string& name) {
  auto node = tensors.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

Tensor require(TensorMap& tensors, const std::string& name) {
  if (auto tensor = take(tensors, name)) return *tensor;
  fail("expected a tensor {}, found none", name);
}

Format format_of(const Tensor& codes, const Tensor& scale) {
  const bool exponents = scale.dtype == "U8" || scale.dtype == "F8_E8M0";
  if (codes.dtype == "U8" && (exponents || scale.dtype == "F8_E4M3")) {
    return exponents ? Format::mxfp4 : Format::nvfp4;
  }
  if (codes.dtype == "F8_E4M3" && exponents) return Format::mxfp8;
  if (codes.dtype != "F8_E4M3" || !scale.float_type()) {
    fail("expected U8 or F8_E4M3 codes with scales to match, found {} and {}", codes.type_and_shape(),
         scale.type_and_shape());
  }
  if (scale.shape.size() < 2 && scale.elements() == 1) return Format::fp8_tensor;
  return scale.shape == Shape{codes.shape[0], 1} ? Format::fp8 : Format::fp8_block;
}

Layer take_layer(const std::string& module, const std::string& codes_name, TensorMap& tensors) {
  Layer layer{module, {}, require(tensors, codes_name)};
  const Tensor scale = require(tensors, module + ".weight_scale");
  if (layer.codes.shape.size() != 2) {
    fail("expected a matrix of codes, found {}", layer.codes.type_and_shape());
  }
  const Format format = format_of(layer.codes, scale);
  layer.shape = {format, layer.codes.shape[0], layer.codes.shape[1] * (is_fp4(format) ? 2 : 1)};
  const bool has_blocks = weight_sizes(layer.shape).block_scales > 0;
  const Shape grid{scale_rows(layer.shape), scale_cols(layer.shape)};
  if (has_blocks && scale.shape != grid) {
    fail("expected weight_scale of shape {} for {}, found {}", grid, name(format), scale.type_and_shape());
  }
  (has_blocks ? layer.block_scales : layer.row_scales) = scale;
  if (format == Format::nvfp4) {
    const Tensor divisor = require(tensors, module + ".weight_global_scale");
    if (divisor.elements() != 1 || !divisor.float_type()) {
      fail("expected one float in weight_global_scale, found {}", divisor.type_and_shape());
    }
    layer.row_scales = divisor, layer.row_scales_divide = true;
  }
  layer.input_scale =
      take(tensors, module + (format == Format::nvfp4 ? ".input_global_scale" : ".input_scale"));

  // Zero points, column orders and rotations would all change the result.
  for (auto other = tensors.lower_bound(module + ".");
       other != tensors.end() && other->first.starts_with(module + "."); ++other) {
    if (other->first != module + ".bias") fail("expected no other tensor but a bias, found {}", other->first);
  }
  return layer;
}

}  // namespace

std::vector<Layer> take_layers(const Json& quantization_config, TensorMap& tensors) {
  check_config(quantization_config);
  std::vector<std::string> codes;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(".weight_packed") || (name.ends_with(".weight") && tensor.dtype == "F8_E4M3")) {
      codes.push_back(name);
    }
  }
  std::vector<Layer> layers;
  for (const std::string& name : codes) {
    const std::string module = name.substr(0, name.rfind('.'));
    layers.push_back(naming(module, [&] { return take_layer(module, name, tensors); }));
  }
  return layers;
}

std::vector<TensorSpec> specs(const std::string& module, const WeightShape& shape) {
  const Format format = shape.format;
  const TensorSpec codes = is_fp4(format)
                               ? TensorSpec{module + ".weight_packed", "U8", {shape.rows, shape.cols / 2}}
                               : TensorSpec{module + ".weight", "F8_E4M3", {shape.rows, shape.cols}};
  const std::string scale = module + ".weight_scale";
  const Shape grid{scale_rows(shape), scale_cols(shape)};
  switch (format) {
    case Format::nvfp4:
      return {codes, {scale, "F8_E4M3", grid}, {module + ".weight_global_scale", "F32", {1}}};
    case Format::fp8: return {codes, {scale, "F32", {shape.rows, 1}}};
    case Format::fp8_tensor: return {codes, {scale, "F32", {1}}};
    default: return {codes, {scale, is_mx(format) ? "U8" : "F32", grid}};
  }
}

void append(SafetensorsWriter& writer, const std::string& module, const Weight& rows, bool first) {
  const std::vector<TensorSpec> tensors = specs(module, rows.shape);
  const WeightSizes sizes = weight_sizes(rows.shape);
  writer.append(tensors[0].name, rows.codes, sizes.codes);
  if (sizes.block_scales > 0) writer.append(tensors[1].name, rows.block_scales, sizes.block_scales);
  if (rows.shape.format == Format::fp8) writer.append(tensors[1].name, rows.row_scales, sizes.row_scales);
  if (first && has_tensor_scale(rows.shape.format)) {
    writer.append(tensors.back().name, rows.row_scales, sizeof(float));
  }
}

Json quantization_config(Format format, const std::vector<std::string>& ignored) {
  Json weights{
      {"num_bits", is_fp4(format) ? 4 : 8}, {"type", "float"}, {"symmetric", true}, {"dynamic", false}};
  std::string layout = "float-quantized";
  if (has_byte_scales(format)) {
    layout = fmt::format("{}-{}quantized", name(format), is_fp4(format) ? "pack-" : "");
    weights["strategy"] = is_mx(format) ? "group" : "tensor_group";
    weights["group_size"] = block_size(format);
    weights["scale_dtype"] = is_mx(format) ? "torch.uint8" : "torch.float8_e4m3fn";
  } else if (format == Format::fp8_block) {
    weights["strategy"] = "block";
    weights["block_structure"] = {kScaleTile, kScaleTile};
  } else {
    weights["strategy"] = format == Format::fp8 ? "channel" : "tensor";
  }
  const Json group{{"targets", Json::array({"Linear"})},
                   {"weights", weights},
                   {"input_activations", nullptr},
                   {"output_activations", nullptr},
                   {"format", layout}};
  return {{"quant_method", kName},
          {"format", layout},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", ignored},
          {"kv_cache_scheme", nullptr}};
}

}  // namespace nybble::compressed_tensors
