// The FP8 of DeepSeek, Qwen and Transformers: a scale for each tile of 128 x 128, which multiplies although
// it is called weight_scale_inv. Files with one scale a tensor, or MXFP8's, go by the same quant_method.
#include <algorithm>
#include <cmath>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace block_fp8 {
namespace {

bool claims(const Contents& checkpoint) {
  return quant_method(checkpoint) == "fp8" || quant_method(checkpoint) == "mxfp8";
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  const Json& config = checkpoint.quantization();
  const Json& tile = member(config, "weight_block_size");
  if (!tile.is_null() && tile != Json{kScaleTile, kScaleTile} && tile != Json{1, 32}) {
    fail("expected a weight_block_size of [128, 128] or [1, 32], found {}", brief(tile));
  }
  read_each(checkpoint, packed_weight_modules(checkpoint), [&](LayerReader& layer) {
    layer.take_weight(".weight", layer.has_tensor(".weight_scale") ? ".weight_scale" : ".weight_scale_inv");
    const Format format = layer.shape.format;
    if (is_fp4(format))
      fail("expected F8_E4M3 codes, found U8; --from (in Python, dialect=) names another dialect");
    const bool is_static =
        layer.take(Part::input_scale, ".input_scale") || layer.take(Part::input_scale, ".activation_scale");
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
