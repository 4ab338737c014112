// NVIDIA ModelOpt. Every scale multiplies. Experts are separate layers, or for Llama 4 and gpt-oss a stack
// that is transposed like the model's own, with its scales under `<stack>_weight_scale`.
#include <algorithm>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace modelopt {
namespace {

constexpr const char* kManifest = "hf_quant_config.json";

struct Algorithm {
  std::string_view name;
  Format format;
  Activations activations;
  int group_size;
};

using A = Activations;
constexpr Algorithm kAlgorithms[] = {{"NVFP4", Format::nvfp4, A::nvfp4, 16},
                                     {"W4A16_NVFP4", Format::nvfp4, A::automatic, 16},
                                     {"W4A8_NVFP4_FP8", Format::nvfp4, A::fp8_tensor, 32},
                                     {"NVFP4_AWQ", Format::nvfp4, A::nvfp4, 16},
                                     {"NVFP4_SVD", Format::nvfp4, A::nvfp4, 16},
                                     {"FP8", Format::fp8_tensor, A::fp8_tensor, 0},
                                     {"FP8_PER_CHANNEL_PER_TOKEN", Format::fp8, A::fp8, 0},
                                     {"FP8_PB_WO", Format::fp8_block, A::automatic, 128},
                                     {"MXFP8", Format::mxfp8, A::mxfp8, 32},
                                     {"MXFP4", Format::mxfp4, A::mxfp4, 32},
                                     {"W4A16_MXFP4", Format::mxfp4, A::automatic, 32},
                                     {"W4A8_MXFP4_FP8", Format::mxfp4, A::fp8_tensor, 32},
                                     // These are only read.
                                     {"FP8_PB", Format::fp8_block, A::fp8_block, 128},
                                     {"FP8_BLOCK_SCALES", Format::fp8_block, A::fp8_block, 128},
                                     {"W8A16_FP8", Format::fp8_tensor, A::automatic, 0}};
constexpr std::span kWritten(kAlgorithms, std::size(kAlgorithms) - 3);

const Algorithm& find_algorithm(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  const auto* found = std::ranges::find(kAlgorithms, name, &Algorithm::name);
  if (found == std::end(kAlgorithms))
    fail("expected an NVFP4, MXFP4, MXFP8 or FP8 quant_algo, found '{}'", name);
  return *found;
}

const Algorithm& algorithm_of(const Layer& layer) {
  if (layer.has(Part::residual_down)) return find_algorithm("NVFP4_SVD");
  if (layer.has(Part::channel_scales)) return find_algorithm("NVFP4_AWQ");
  const auto same_format = [&](const Algorithm& a) { return a.format == layer.shape.format; };
  const auto found = std::ranges::find_if(
      kWritten, [&](const Algorithm& a) { return same_format(a) && a.activations == layer.activations; });
  return found != kWritten.end() ? *found : *std::ranges::find_if(kWritten, same_format);
}

bool claims(const Contents& checkpoint) {
  const std::string method = quant_method(checkpoint);
  if (!method.empty()) return method.starts_with("modelopt");
  return checkpoint.has_file(kManifest) || checkpoint.quantization().contains("quant_algo");
}

void read_matrix(LayerReader& layer, TensorMap& tensors) {
  if (const auto found = tensors.find(layer.module + ".weight_scale"); found != tensors.end()) {
    Shape& grid = found->second.shape;
    if (grid.size() == 4 && grid[1] == 1 && grid[3] == 1) grid = {grid[0], grid[2]};
    const Shape& codes = tensors.at(layer.module + ".weight").shape;
    if (found->second.dtype == "F8_E4M3" && codes.size() == 2 && codes[1] % 16 == 0 &&
        grid == Shape{codes[0], codes[1] / 16}) {
      layer.take_codes(Format::nvfp4, ".weight");
      layer.take_block_scales(".weight_scale", Layout::per_32, Shape(grid));
    }
  }
  if (!layer.has(Part::codes))
    layer.take_weight(".weight", layer.suffix_among({".weight_scale", ".weight_scale_inv"}));
  if (layer.shape.format == Format::nvfp4) layer.take_tensor_scale(".weight_scale_2");
  layer.take(Part::input_scale, ".input_scale");
  layer.take(Part::channel_scales, ".pre_quant_scale");
  // Its exporter for language models leaves these under their private names.
  const std::string stem = layer.has_tensor(".svdquant_lora_a") ? "." : ".weight_quantizer._";
  layer.take(Part::residual_down, stem + "svdquant_lora_a");
  layer.take(Part::residual_up, stem + "svdquant_lora_b");
}

void read_stack(LayerReader& layer, const TensorMap& tensors) {
  const auto codes = tensors.find(layer.module);
  const Tensor& scales = tensors.at(layer.module + "_weight_scale");
  if (codes == tensors.end() || codes->second.shape.size() != 3)
    fail("expected a stack of experts beside {}, found none", scales.name);
  const bool fp4 = codes->second.dtype == "U8";
  if (scales.dtype == "U8" && scales.shape.size() == 3 && scales.shape[2] != codes->second.shape[2]) {
    fail("expected blocks along the inputs, found {} with scales {}, whose blocks run along the outputs",
         codes->second.type_and_shape(), scales.type_and_shape());
  }
  const Format format = scales.dtype == "U8" ? (fp4 ? Format::mxfp4 : Format::mxfp8)
                        : fp4                ? Format::nvfp4
                                             : Format::fp8_tensor;
  layer.dense_form = DenseForm::bare_transposed;
  layer.take_codes(format, "", Layout::transposed);
  if (has_byte_scales(format))
    layer.take_block_scales("_weight_scale", Layout::transposed, {scale_cols(layer.shape), layer.shape.rows});
  if (has_tensor_scale(format)) layer.take_tensor_scale(fp4 ? "_weight_scale_2" : "_weight_scale");
  layer.take(Part::input_scale, "_input_scale");
}

/// Mixed precision lists a layer, or for experts one of its parents.
std::string algorithm_name(const Json& config, std::string module) {
  std::string common = text_in(config, "quant_algo");
  if (common != "MIXED_PRECISION") return common;
  const Json& listed = object_in(config, "quantized_layers");
  while (!listed.contains(module) && module.find('.') != std::string::npos) module.resize(module.rfind('.'));
  return text_in(member(listed, module), "quant_algo");
}

void read_with(Contents& checkpoint, const Json& config) {
  if (config.contains("quant_algo")) {
    expect_known_keys(
        config,
        {"quant_method", "quant_algo", "quant_type", "quantized_layers", "config_groups", "group_size",
         "has_zero_point", "pre_quant_scale", "lora_rank", "exclude_modules", "ignore", "producer",
         "kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quantized_layers", "kv_cache_schema_version",
         "kv_cache_deployment_supported"},
        "ModelOpt's settings");
  }
  const std::string common = text_in(config, "quant_algo");
  if (!common.empty() && common != "MIXED_PRECISION") find_algorithm(common);
  take_kv_scales(checkpoint);
  std::string kv_cache = text_in(config, "kv_cache_quant_algo");
  if (const Json& scheme = member(config, "kv_cache_scheme"); kv_cache.empty() && !scheme.is_null()) {
    kv_cache = scheme.is_string()                ? scheme.get<std::string>()
               : member(scheme, "num_bits") == 4 ? "NVFP4"
                                                 : "FP8";
  }
  if (!kv_cache.empty()) checkpoint.settings["kv_cache"] = kv_cache;

  read_each(checkpoint, packed_weight_modules(checkpoint),
            [&](LayerReader& layer) { read_matrix(layer, checkpoint.plain); });
  read_each(checkpoint, stems(checkpoint, "_weight_scale"),
            [&](LayerReader& layer) { read_stack(layer, checkpoint.plain); });
  std::vector<std::string> contradicted;
  for (Layer& layer : checkpoint.layers) {
    const std::string name = algorithm_name(config, layer.module);
    const Algorithm* declared =
        name.empty() ? nullptr : &naming(layer.module, [&]() -> auto& { return find_algorithm(name); });
    if (declared != nullptr && declared->format == layer.shape.format) {
      layer.activations = declared->activations;
      continue;
    }
    if (!common.empty() && layer.experts == 0) contradicted.push_back(layer.module);
    if (layer.has(Part::input_scale))
      layer.activations = layer.shape.format == Format::nvfp4 ? A::nvfp4 : A::fp8_tensor;
  }
  checkpoint.warn("not in the format that quant_algo gives", contradicted);
  compare_with_exclusions(checkpoint,
                          texts_in(config, config.contains("exclude_modules") ? "exclude_modules" : "ignore"),
                          !common.empty() && common != "MIXED_PRECISION");
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  if (!checkpoint.has_file(kManifest)) {
    const Json& config = checkpoint.quantization();
    return read_with(checkpoint, config.contains("quantization") ? config["quantization"] : config);
  }
  const Json manifest = read_json_object(checkpoint.folder / kManifest);
  read_with(checkpoint, manifest.contains("quantization") ? manifest["quantization"] : manifest);
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source, LayerWriter::kMatrices | LayerWriter::kStacks);
  const Format format = source.shape.format;
  const bool stack = source.experts > 0, per_32 = source.scale_layout == Layout::per_32;
  const std::string joint = stack ? "_" : ".", scale = joint + "weight_scale";
  if (stack && !has_tensor_scale(format))
    return layer.refuse("expected nvfp4 or fp8_tensor in a stack of experts, found {}", name(format));
  layer.put_codes(stack ? "" : ".weight", stack ? Layout::transposed : Layout::linear);

  const bool static_fp8 =
      layer.is_static(A::fp8_tensor) &&
      (format == Format::fp8_tensor || format == Format::mxfp4 || (per_32 && !source.has_extras()));
  const bool static_nvfp4 = layer.is_static(A::nvfp4) && format == Format::nvfp4;
  if (static_fp8 || static_nvfp4)
    layer.put_scale(Part::input_scale, joint + "input_scale"), layer.activations = source.activations;
  switch (format) {
    case Format::nvfp4:
      layer.put_block_scales(scale, stack                  ? Layout::transposed
                                    : per_32 && static_fp8 ? Layout::per_32
                                                           : Layout::linear);
      layer.put_scale(Part::row_scales, scale + "_2");
      layer.keep(Part::channel_scales, ".pre_quant_scale");
      if (layer.has(Part::channel_scales)) layer.parts[Part::channel_scales].shape = {source.shape.cols};
      layer.keep(Part::residual_down, ".svdquant_lora_a");
      layer.keep(Part::residual_up, ".svdquant_lora_b");
      break;
    case Format::fp8_tensor:
      // Loaders of "FP8" expect an input scale. Without one, the same weight goes out with a scale per row.
      if (!static_fp8 && !stack) return layer.refuse("expected an input scale for fp8_tensor, found none");
      layer.put_scale(Part::row_scales, scale);
      break;
    case Format::fp8: layer.put(Part::row_scales, scale, "F32", {source.shape.rows}); break;
    case Format::fp8_block:
      layer.expect_multiples(kScaleTile, kScaleTile);
      layer.put(Part::block_scales, scale, "F32", {scale_rows(source.shape), 1, scale_cols(source.shape), 1});
      break;
    case Format::mxfp4:
    case Format::mxfp8:
      layer.put_block_scales(scale);
      if (source.activations == A::mxfp4) layer.activations = A::mxfp4;
  }
  layer.activations = algorithm_of(layer).activations;
  return layer;
}

void describe(Draft& draft) {
  Json layers = Json::object();
  for (const Layer& layer : draft.layers) {
    const Algorithm& algorithm = algorithm_of(layer);
    Json& entry = layers[layer.module] = {{"quant_algo", algorithm.name}};
    if (algorithm.group_size > 0) entry["group_size"] = algorithm.group_size;
    if (layer.has(Part::channel_scales)) entry.update({{"has_zero_point", false}, {"pre_quant_scale", true}});
  }
  const bool mixed = std::ranges::any_of(layers, [&](const Json& entry) { return entry != layers.front(); });
  Json common = mixed            ? Json{{"quant_algo", "MIXED_PRECISION"}, {"quantized_layers", layers}}
                : layers.empty() ? Json{{"quant_algo", nullptr}}
                                 : layers.front();
  const Json producer{{"name", "modelopt"}, {"version", "nybble-" NYBBLE_VERSION}},
      kv_cache = member(draft.settings, "kv_cache");
  const std::vector<std::string> ignored = draft.ignored();

  Json& config = draft.config["quantization_config"] = common;
  config.update({{"quant_method", "modelopt"}, {"producer", producer}, {"ignore", ignored}});
  if (kv_cache == "FP8") config["kv_cache_scheme"] = {{"dynamic", false}, {"num_bits", 8}, {"type", "float"}};
  common.update(
      {{"exclude_modules", ignored}, {"kv_cache_quant_algo", kv_cache.is_string() ? kv_cache : Json()}});
  draft.manifest = {{"producer", producer}, {"quantization", common}};
  if (!kv_cache.is_object()) put_kv_scales(draft, ".k_proj.k_scale", ".v_proj.v_scale", {});
}

}  // namespace
}  // namespace modelopt

const Dialect kModelOpt{.name = "modelopt",
                        .formats = {Format::nvfp4, Format::mxfp4, Format::fp8, Format::fp8_tensor,
                                    Format::mxfp8, Format::fp8_block},
                        .claims = modelopt::claims,
                        .read = modelopt::read,
                        .lay_out = modelopt::lay_out,
                        .describe = modelopt::describe,
                        .manifest = modelopt::kManifest,
                        .merged_by_engines = true,
                        .stacks = Stacks::transposed};

}  // namespace nybble::dialect
