// The FP8 of DeepSeek, Qwen and Transformers: a scale for each tile of 128 x 128, which multiplies although
// it is called weight_scale_inv. Files with other scales, and with MXFP4 experts, go by the same
// quant_method.
#include <algorithm>
#include <cmath>

#include "checkpoint/dialects/common.h"
#include "checkpoint/layers/experts.h"

namespace nybble::dialect {
namespace block_fp8 {
namespace {

constexpr int64_t kSmallTile = 32;

bool claims(const Contents& checkpoint) {
  const std::string method = quant_method(checkpoint);
  return method == "fp8" || method == "mxfp8" || method == "fbgemm_fp8" || method == "deepseek_v4_fp8";
}

/// MiMo says so in its quantization_config, and DeepSeek-V4 beside it, or not at all.
bool has_mxfp4_experts(const Contents& checkpoint) {
  const Json &config = checkpoint.quantization(), &beside = member(checkpoint.config, "expert_dtype");
  const Json& stored = member(config, config.contains("store_dtype") ? "store_dtype" : "expert_dtype");
  if (!stored.is_null() && stored != "mxfp4" && stored != "fp4" && stored != "fp8")
    fail("expected experts that are stored as fp8 or mxfp4, found {}", brief(stored));
  return stored == "mxfp4" || stored == "fp4" || beside == "fp4" ||
         (beside.is_null() && member(checkpoint.config, "model_type") == "deepseek_v4");
}

/// With powers of two for scales, tiles of 32 x 32 are MXFP8 in which each scale serves 32 rows.
void take_small_tiles(LayerReader& layer, const std::string& suffix, Tensor& scales) {
  if (scales.float_type()) {
    std::string exponents;
    for (const float scale : scales.floats()) {
      exponents += static_cast<char>(bits_of(scale) >> 23);
      if (!std::isnormal(scale) || scale != decode_e8m0(static_cast<uint8_t>(exponents.back())))
        fail("expected powers of two for tiles of 32 x 32 in {}, found {}", scales.name, scale);
    }
    scales = Tensor::of({scales.name, "U8", scales.shape}, exponents);
  }
  layer.take_codes(Format::mxfp8, ".weight");
  layer.take_block_scales(suffix, Layout::per_32_rows,
                          {ceil_div(layer.shape.rows, kSmallTile), scale_cols(layer.shape)});
}

/// Its scales lie the same way round as its codes.
void take_stack(LayerReader& layer, DenseForm form, const std::string& suffix, Tensor& scales) {
  layer.dense_form = form;
  const bool is_one_each = scales.shape.size() == 1 || scales.shape == Shape{scales.elements(), 1, 1};
  layer.take_codes(is_one_each ? Format::fp8_tensor : Format::fp8_block,
                   form == DenseForm::weight ? ".weight" : "",
                   is_transposed(form) ? Layout::transposed : Layout::linear);
  if (is_one_each) return layer.take_tensor_scale(suffix);
  const int64_t rows = scale_rows(layer.shape), cols = scale_cols(layer.shape);
  if (is_transposed(form)) {
    const Shape expected{layer.experts, cols, rows};
    if (scales.shape != expected)
      fail("expected block scales of shape {}, found {} in {}", expected, scales.type_and_shape(),
           scales.name);
    const std::vector<float> stored = scales.floats();
    std::vector<float> turned(stored.size());
    for (int64_t i = 0; i < std::ssize(turned); ++i)
      turned[i] = stored[(i / (rows * cols) * cols + i % cols) * rows + i / cols % rows];
    scales = Tensor::of({scales.name, "F32", {layer.experts, rows, cols}}, turned);
  }
  layer.take_block_scales(suffix, Layout::linear, {rows, cols});
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  const Json& config = checkpoint.quantization();
  if (claims(checkpoint)) {
    expect_known_keys(
        config,
        {"quant_method", "fmt", "scale_fmt", "activation_scheme", "activation_scale_ub", "weight_block_size",
         "modules_to_not_convert", "modules_to_convert", "ignored_layers", "store_dtype", "expert_dtype",
         "kv_cache_scheme", "weight_per_tensor", "act_per_tensor", "dequantize"},
        "quantization_config");
  }
  const Json& tile = member(config, "weight_block_size");
  const bool has_small_tiles = tile == Json{kSmallTile, kSmallTile},
             has_mxfp4 = has_mxfp4_experts(checkpoint);
  if (!tile.is_null() && tile != Json{kScaleTile, kScaleTile} && tile != Json{1, 32} && !has_small_tiles)
    fail("expected a weight_block_size of [128, 128], [32, 32] or [1, 32], found {}", brief(tile));
  take_kv_scales(checkpoint);

  TensorMap& tensors = checkpoint.plain;
  std::vector<std::string> modules = packed_weight_modules(checkpoint);
  std::map<std::string, DenseForm>
      stacks;  // Found first, since a stack's shape shows only beside its partner's.
  for (const auto& [name, tensor] : tensors) {
    const auto form = tensor.dtype == "F8_E4M3" ? stack_form(tensors, tensor) : std::nullopt;
    if (form) stacks[form == DenseForm::weight ? parent_of(name) : modules.emplace_back(name)] = *form;
  }
  read_each(checkpoint, modules, [&](LayerReader& layer) {
    const std::string suffix =
        layer.suffix_among({".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv"});
    if (!layer.has_tensor(suffix)) layer.require(Part::block_scales, suffix);
    Tensor& scales = tensors.at(layer.module + suffix);
    if (const auto stack = stacks.find(layer.module); stack != stacks.end()) {
      take_stack(layer, stack->second, suffix, scales);
    } else if (Tensor& codes = tensors.at(layer.module + ".weight");
               codes.dtype == "U8" || codes.dtype == "I8") {
      if (!has_mxfp4 || !is_expert(layer.module))
        fail("expected F8_E4M3 codes, found {}; --from (in Python, dialect=) names another dialect",
             codes.dtype);
      codes.dtype = "U8";
      layer.take_codes(Format::mxfp4, ".weight");
      layer.take_block_scales(suffix, Layout::linear, {layer.shape.rows, scale_cols(layer.shape)});
      return;
    } else if (has_small_tiles) {
      take_small_tiles(layer, suffix, scales);
    } else {
      layer.take_weight(".weight", suffix);
    }
    const Format format = layer.shape.format;
    const bool is_static = layer.take(
        Part::input_scale, layer.suffix_among({".input_scale", ".activation_scale", "_activation_scale"}));
    const bool e8m0 = format == Format::fp8_block && member(config, "scale_fmt") == "ue8m0";
    layer.activations = is_static ? Activations::fp8_tensor
                        : e8m0    ? Activations::fp8_block_e8m0
                                  : mode_like(format);
  });
  std::vector<std::string> excluded = texts_in(config, "modules_to_not_convert");
  std::ranges::copy(texts_in(config, "ignored_layers"), std::back_inserter(excluded));
  compare_with_exclusions(checkpoint, excluded, !config.is_null());
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source);
  layer.put_codes(".weight");
  layer.put_block_scales(".weight_scale_inv");
  const bool e8m0 = source.activations == Activations::fp8_block_e8m0;
  layer.activations = e8m0 ? source.activations : Activations::fp8_block;
  if (e8m0 && source.has(Part::block_scales) && source[Part::block_scales].dtype == "F8_E8M0")
    layer.parts[Part::block_scales].dtype = "F8_E8M0";
  return layer;
}

void describe(Draft& draft) {
  Json& config = draft.config["quantization_config"] = {{"quant_method", "fp8"},
                                                        {"fmt", "e4m3"},
                                                        {"activation_scheme", "dynamic"},
                                                        {"weight_block_size", {kScaleTile, kScaleTile}},
                                                        {"modules_to_not_convert", draft.ignored()}};
  const bool e8m0 = std::ranges::all_of(
      draft.layers, [](const Layer& layer) { return layer.activations == Activations::fp8_block_e8m0; });
  if (e8m0) config["scale_fmt"] = "ue8m0";
  if (member(draft.settings, "kv_cache") == "FP8") put_kv_scales(draft, ".k_scale", ".v_scale", {});
  if (member(draft.config, "model_type") == "deepseek_v4") draft.config["expert_dtype"] = "fp8";
  for (Layer& layer : draft.layers)
    layer.activations = e8m0 ? Activations::fp8_block_e8m0 : Activations::fp8_block;
}

}  // namespace
}  // namespace block_fp8

const Dialect kBlockFp8{.name = "block-fp8",
                        .formats = {Format::fp8_block},
                        .claims = block_fp8::claims,
                        .read = block_fp8::read,
                        .lay_out = block_fp8::lay_out,
                        .describe = block_fp8::describe,
                        .merged_by_engines = true};

}  // namespace nybble::dialect
