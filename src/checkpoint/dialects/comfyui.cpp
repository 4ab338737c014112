// ComfyUI's single files. The tensors have ModelOpt's names, but the high nibble comes first, scales are
// swizzled and rows are padded; only the metadata tells the two apart.
#include <bit>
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

/// The header and a layer's own mark may each hold part of its settings.
void merge_marks(Json& own, const Json& header) {
  if (!header.is_object()) fail("expected an object, found {}", brief(header));
  for (const auto& item : header.items()) {
    if (own.contains(item.key()) && own[item.key()] != item.value()) {
      fail("expected the {} of its comfy_quant, {}, found {}", item.key(), brief(own[item.key()]),
           brief(item.value()));
    }
    own[item.key()] = item.value();
  }
}

/// ConvRot's "regular" Hadamard matrix: a Kronecker power of the 4 x 4 one that has -1 on its antidiagonal.
class ConvRot {
 public:
  void give(Layer& layer, int64_t size) {
    if (size < 4 || size > kLargest || !std::has_single_bit(static_cast<uint64_t>(size)) ||
        std::countr_zero(static_cast<uint64_t>(size)) % 2 != 0)
      fail("expected a convrot_groupsize that is a power of 4 up to {}, found {}", kLargest, size);
    Tensor& matrix = matrices_[size];
    if (matrix.data == nullptr) {
      std::vector<float> signs(size * size);
      for (uint64_t at = 0; at < signs.size(); ++at) {
        const uint64_t differs =
            at / size ^ at % size;  // Base-4 digits on the antidiagonal differ in both bits.
        signs[at] = std::popcount(differs & differs >> 1 & 0x5555) % 2 == 0 ? 1 : -1;
      }
      matrix = Tensor::of({formatted("convrot_{}", size), "F32", {size, size}}, signs);
    }
    layer.input_blocks.size = size, layer.parts[Part::input_matrix] = matrix;
  }

 private:
  static constexpr int64_t kLargest = 1024;

  std::map<int64_t, Tensor> matrices_;
};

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
        naming(item.key(), [&] {
          merge_marks(layers[prefixed ? "model.diffusion_model." + item.key() : item.key()],
                      item.value().is_string() ? Json{{"format", item.value()}} : item.value());
        });
      }
    });
  }
  return layers;
}

Format format_of(const Json& declared, const LayerReader& layer, const TensorMap& tensors) {
  const std::string format = text_in(declared, "format");
  if (format == "nvfp4" || format == "mxfp8") return parse_format(format);
  if (format == "float8_e4m3fn" || format == "float8_e5m2" || format == "fp8") return Format::fp8_tensor;
  if (format == "int8_tensorwise") {
    const auto scales = tensors.find(layer.module + ".weight_scale");
    return scales != tensors.end() && scales->second.elements() > 1 ? Format::fp8 : Format::fp8_tensor;
  }
  if (!format.empty())
    fail("expected nvfp4, mxfp8, float8_e4m3fn, float8_e5m2 or int8_tensorwise, found format '{}'", format);
  const auto scale = tensors.find(layer.module + ".weight_scale");
  return layer.has_tensor(".weight_scale_2")                     ? Format::nvfp4
         : scale != tensors.end() && !scale->second.float_type() ? Format::mxfp8
                                                                 : Format::fp8_tensor;
}

void read_layer(LayerReader& layer, const Json& declared, const TensorMap& tensors, ConvRot& rotations) {
  expect_known_keys(
      declared,
      {"format", "full_precision_matrix_mult", "num_experts", "rows", "convrot", "convrot_groupsize"},
      "its mark");
  if (flag_in(declared, "convrot")) rotations.give(layer, count_in(declared, "convrot_groupsize", 256));
  const Format format = format_of(declared, layer, tensors);
  layer.int8 = member(declared, "format") == "int8_tensorwise";
  layer.e5m2 = layer.has_tensor(".weight") && tensors.at(layer.module + ".weight").dtype == "F8_E5M2";
  layer.take_codes(format, ".weight", format == Format::nvfp4 ? Layout::high_nibble_first : Layout::linear);
  if (has_byte_scales(format)) {
    layer.take_block_scales(".weight_scale", Layout::swizzled,
                            {round_up(layer.shape.rows, 128), round_up(scale_cols(layer.shape), 4)});
  }
  if (format == Format::nvfp4) layer.take_tensor_scale(".weight_scale_2");
  if (format == Format::fp8) layer.require(Part::row_scales, ".weight_scale");
  // Image models are also cast to FP8 with neither marks nor scales.
  const std::string scale = layer.suffix_among({".weight_scale", ".scale_weight"});
  if (format == Format::fp8_tensor && (layer.has_tensor(scale) || !declared.is_null()))
    layer.take_tensor_scale(scale);
  layer.take(Part::channel_scales, ".pre_quant_scale");

  // The file has no place for the rows before padding, but a bias gives them away, and we note them.
  const bool has_bias = layer.experts == 0 && layer.take(Part::bias, ".bias");
  const int64_t rows = count_in(declared, "rows", has_bias ? layer[Part::bias].elements() : layer.shape.rows);
  if (rows < layer.shape.rows && padded_rows(format, rows) == layer.shape.rows) layer.shape.rows = rows;

  const bool has_scale =
      layer.take(Part::input_scale, ".input_scale") || layer.take(Part::input_scale, ".scale_input");
  if (flag_in(declared, "full_precision_matrix_mult") || layer.int8 ||
      (format == Format::fp8_tensor && !layer.has(Part::row_scales)))
    return;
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
  ConvRot rotations;
  read_each(checkpoint, modules, [&](LayerReader& layer) {
    read_layer(layer, member(declared, layer.module), checkpoint.plain, rotations);
  });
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
                       .one_file = true,
                       .stacks = Stacks::as_given};

}  // namespace nybble::dialect
