// ComfyUI's single files. The tensors have ModelOpt's names, but the high nibble comes first, scales are
// swizzled and rows are padded; only the metadata tells the two apart.
#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace comfyui {
namespace {

constexpr const char* kMetadata = "_quantization_metadata";
constexpr const char* kLegacyMarker = "scaled_fp8";

int64_t padded_rows(Format format, int64_t rows) { return round_up(rows, block_size(format)); }

bool claims(const Contents& checkpoint) {
  return checkpoint.metadata.contains(kMetadata) || !stems(checkpoint, ".comfy_quant").empty() ||
         !stems(checkpoint, kLegacyMarker).empty();
}

/// Each layer's {format, ...}, from wherever the file has it. Removes those marks.
Json take_declarations(Contents& checkpoint) {
  Json layers = Json::object();
  for (const std::string& prefix : stems(checkpoint, kLegacyMarker)) {
    const bool weight_only = checkpoint.plain.extract(prefix + kLegacyMarker).mapped().elements() == 2;
    for (const std::string& module : stems(checkpoint, ".scale_weight")) {
      if (module.starts_with(prefix)) layers[module] = {{"full_precision_matrix_mult", weight_only}};
    }
  }
  for (const std::string& module : stems(checkpoint, ".comfy_quant")) {
    const Tensor mark = checkpoint.plain.extract(module + ".comfy_quant").mapped();
    layers[module] = naming(
        mark.name, [&] { return parse_json_object({mark.data, std::min<size_t>(mark.bytes(), 1 << 20)}); });
  }
  if (const auto node = checkpoint.metadata.extract(kMetadata)) {
    naming(kMetadata, [&] {
      const Json metadata = parse_json_object(node.mapped());
      const std::string version = text_in(metadata, "format_version");
      if (!version.empty() && !version.starts_with("1."))
        fail("expected format_version 1.0, found '{}'", version);
      for (const auto& item : object_in(metadata, "layers").items()) {
        // Files with several models in them name the diffusion model's layers without its prefix.
        const bool prefixed = !checkpoint.plain.contains(item.key() + ".weight") &&
                              checkpoint.plain.contains("model.diffusion_model." + item.key() + ".weight");
        layers[prefixed ? "model.diffusion_model." + item.key() : item.key()] =
            item.value().is_string() ? Json{{"format", item.value()}} : item.value();
      }
    });
  }
  return layers;
}

Format format_of(const Json& declared, const LayerReader& layer, const TensorMap& tensors) {
  const std::string format = text_in(declared, "format");
  if (format == "nvfp4" || format == "mxfp8") return parse_format(format);
  if (format == "float8_e4m3fn" || format == "float8_e5m2" || format == "fp8") return Format::fp8_tensor;
  if (!format.empty()) fail("expected nvfp4, mxfp8, float8_e4m3fn or float8_e5m2, found format '{}'", format);
  const auto scale = tensors.find(layer.module + ".weight_scale");
  return layer.has_tensor(".weight_scale_2")                     ? Format::nvfp4
         : scale != tensors.end() && !scale->second.float_type() ? Format::mxfp8
                                                                 : Format::fp8_tensor;
}

void read_layer(LayerReader& layer, const Json& declared, const TensorMap& tensors) {
  const Format format = format_of(declared, layer, tensors);
  layer.e5m2 = layer.has_tensor(".weight") && tensors.at(layer.module + ".weight").dtype == "F8_E5M2";
  layer.take_codes(format, ".weight", format == Format::nvfp4 ? Layout::high_nibble_first : Layout::linear);
  if (has_byte_scales(format)) {
    layer.take_block_scales(".weight_scale", Layout::swizzled,
                            {round_up(layer.shape.rows, 128), round_up(scale_cols(layer.shape), 4)});
  }
  if (format == Format::nvfp4) layer.take_tensor_scale(".weight_scale_2");
  if (format == Format::fp8_tensor)
    layer.take_tensor_scale(layer.has_tensor(".scale_weight") ? ".scale_weight" : ".weight_scale");
  layer.take(Part::channel_scales, ".pre_quant_scale");

  // The file has no place for the rows before padding, but a bias gives them away, and we note them.
  const bool has_bias = layer.experts == 0 && layer.take(Part::bias, ".bias");
  const int64_t rows = count_in(declared, "rows", has_bias ? layer[Part::bias].elements() : layer.shape.rows);
  if (rows < layer.shape.rows && padded_rows(format, rows) == layer.shape.rows) layer.shape.rows = rows;

  const bool has_scale =
      layer.take(Part::input_scale, ".input_scale") || layer.take(Part::input_scale, ".scale_input");
  if (flag_in(declared, "full_precision_matrix_mult")) return;
  layer.activations = mode_like(format);
  if (format == Format::fp8_tensor && !has_scale)
    layer.parts[Part::input_scale] = Tensor::of({"", "F32", {}}, std::vector{1.F});
}

void read(Contents& checkpoint, const ReadOptions& options) {
  const bool from_modelopt = checkpoint.metadata.contains("quantization_config") &&
                             checkpoint.metadata["quantization_config"].find("modelopt") != std::string::npos;
  const Json declared = take_declarations(checkpoint);
  std::vector<std::string> modules;
  for (const auto& item : declared.items()) modules.push_back(item.key());
  if (modules.empty()) modules = packed_weight_modules(checkpoint);
  for (const std::string& module : modules) {
    if (!from_modelopt || !options.nibbles.empty() || !checkpoint.plain.contains(module + ".weight_scale_2"))
      continue;
    fail(
        "{}: ModelOpt wrote this ComfyUI file, and nothing in it states the order of nibbles; pass --nibbles "
        "low or high "
        "(in Python, nibbles=) if its scales are swizzled, and --from modelopt if they are not",
        module);
  }
  read_each(checkpoint, modules,
            [&](LayerReader& layer) { read_layer(layer, member(declared, layer.module), checkpoint.plain); });
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source, LayerWriter::kMatrices | LayerWriter::kStacks | LayerWriter::kE5m2);
  const Format format = source.shape.format;
  layer.put_codes(".weight", format == Format::nvfp4 ? Layout::high_nibble_first : Layout::linear);
  layer.parts[Part::codes].shape.end()[-2] = padded_rows(format, source.shape.rows);
  if (has_byte_scales(format)) layer.put_block_scales(".weight_scale", Layout::swizzled);
  if (has_tensor_scale(format))
    layer.put_scale(Part::row_scales, format == Format::nvfp4 ? ".weight_scale_2" : ".weight_scale");
  if (format == Format::nvfp4) layer.keep(Part::channel_scales, ".pre_quant_scale");
  if (layer.has(Part::channel_scales)) layer.parts[Part::channel_scales].shape = {source.shape.cols};

  const Activations own = mode_like(format);
  const bool weight_only = source.activations == Activations::automatic;
  if (has_tensor_scale(format) && (layer.is_static(own) || (weight_only && source.has(Part::input_scale))))
    layer.put_scale(Part::input_scale, ".input_scale");
  // ComfyUI takes a missing FP8 scale for 1, which is not what a dynamic one means.
  if (source.activations == own && (format != Format::fp8_tensor || layer.has(Part::input_scale)))
    layer.activations = own;
  return layer;
}

void describe(Draft& draft) {
  Json layers = Json::object();
  for (const Layer& layer : draft.layers) {
    const Format format = layer.shape.format;
    Json& entry = layers[layer.module] = {{"format", has_byte_scales(format) ? name(format)
                                                     : layer.e5m2            ? "float8_e5m2"
                                                                             : "float8_e4m3fn"}};
    if (layer.activations == Activations::automatic) entry["full_precision_matrix_mult"] = true;
    if (layer.experts > 0) entry["num_experts"] = layer.experts;
    if (padded_rows(format, layer.shape.rows) != layer.shape.rows) entry["rows"] = layer.shape.rows;
  }
  draft.metadata[kMetadata] = Json{{"format_version", "1.0"}, {"layers", layers}}.dump();
}

}  // namespace
}  // namespace comfyui

const Dialect kComfyUi{.name = "comfyui",
                       .formats = {Format::nvfp4, Format::fp8_tensor, Format::mxfp8},
                       .claims = comfyui::claims,
                       .read = comfyui::read,
                       .lay_out = comfyui::lay_out,
                       .describe = comfyui::describe,
                       .one_file = true};

}  // namespace nybble::dialect
