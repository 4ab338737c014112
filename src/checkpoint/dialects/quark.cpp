// AMD Quark: MXFP4, and the FP8 layers that its mixed checkpoints have.
#include "checkpoint/dialects/common.h"
#include "checkpoint/models/names.h"

namespace nybble::dialect {
namespace quark {
namespace {

Json tensor_config(Format format, bool is_input, bool dynamic) {
  Json json{{"is_dynamic", dynamic},
            {"round_method", "half_even"},
            {"scale_type", "float"},
            {"is_scale_quant", false}};
  if (format == Format::mxfp4) {
    json.update({{"dtype", "fp4"},
                 {"qscheme", "per_group"},
                 {"group_size", 32},
                 {"ch_axis", -1},
                 {"symmetric", nullptr},
                 {"scale_format", "e8m0"},
                 {"scale_calculation_mode", "even"},
                 {"observer_cls", "PerBlockMXObserver"}});
  } else {
    const bool each = format == Format::fp8;
    json.update({{"dtype", "fp8_e4m3"},
                 {"qscheme", each ? "per_channel" : "per_tensor"},
                 {"group_size", nullptr},
                 {"ch_axis", each ? Json(is_input ? 1 : 0) : Json()},
                 {"symmetric", true},
                 {"scale_format", nullptr},
                 {"scale_calculation_mode", nullptr},
                 {"observer_cls", each ? "PerChannelMinMaxObserver" : "PerTensorMinMaxObserver"}});
  }
  return json;
}

/// The inverse. Empty for null.
std::optional<Format> format_in(const Json& tensor) {
  if (tensor.is_null()) return {};
  const Json &dtype = member(tensor, "dtype"), &scheme = member(tensor, "qscheme");
  if (dtype == "fp4" && member(tensor, "group_size") == 32 && member(tensor, "scale_format") == "e8m0")
    return Format::mxfp4;
  if (dtype == "fp8_e4m3" && (scheme == "per_tensor" || scheme == "per_channel"))
    return scheme == "per_tensor" ? Format::fp8_tensor : Format::fp8;
  const bool in_tiles = scheme == "per_block" && member(tensor, "block_size") == Json{kScaleTile, kScaleTile};
  if (dtype == "fp8_e4m3" &&
      (in_tiles || (scheme == "per_group" && member(tensor, "group_size") == kScaleTile)))
    return Format::fp8_block;
  fail(
      "expected fp4 in groups of 32 with e8m0 scales, or fp8_e4m3 per tensor, channel or 128 x 128 block; "
      "config.json has {}",
      brief(tensor));
}

const Json& config_of(const Json& config, const std::string& module) {
  const Json& overrides = object_in(config, "layer_quant_config");
  if (overrides.contains(module)) return overrides[module];
  for (const auto& item : overrides.items()) {
    if (matches(item.key(), module)) return item.value();
  }
  const Json& by_type = member(member(config, "layer_type_quant_config"), "Linear");
  return by_type.is_null() ? member(config, "global_quant_config") : by_type;
}

bool claims(const Contents& checkpoint) { return quant_method(checkpoint) == "quark"; }

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  const Json& config = checkpoint.quantization();
  if (claims(checkpoint)) {
    expect_known_keys(
        config,
        {"quant_method", "quant_mode", "quant_flow", "version", "export", "exclude", "algo_config",
         "global_quant_config", "layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config",
         "kv_cache_post_rope", "softmax_quant_spec", "shared_scale_groups", "pack_method",
         "sync_moe_expert_input_amax", "keep_prequantized_layers"},
        "quantization_config");
  }
  take_kv_scales(checkpoint);
  const std::string stored = text_in(member(config, "export"), "weight_format");
  if (!stored.empty() && stored != "real_quantized")
    fail("expected weight_format real_quantized, found '{}'", stored);
  for (const Json& algorithm : member(config, "algo_config")) {
    for (const char* online : {"online_r1_rotation", "r3", "r4"}) {
      if (member(algorithm, online) == true)
        fail("expected no rotation that runs at inference, found {} in algo_config", online);
    }
  }
  std::vector<std::string> contradicted;
  read_each(checkpoint, packed_weight_modules(checkpoint), [&](LayerReader& layer) {
    const Json& declared = config_of(config, layer.module);
    const auto format = format_in(member(declared, "weight")),
               inputs = format_in(member(declared, "input_tensors"));
    layer.take_weight(".weight", layer.suffix_among({".weight_scale", ".weight_scale_inv"}));
    if (layer.shape.format == Format::nvfp4)
      fail("expected U8 exponents as the scales of fp4, found F8_E4M3");
    layer.take(Part::input_scale, ".input_scale");
    if (inputs) layer.activations = mode_like(*inputs);
    if (!declared.is_null() && format != layer.shape.format) contradicted.push_back(layer.module);
  });
  checkpoint.warn("not in the format that the config gives", contradicted);
  compare_with_exclusions(checkpoint, texts_in(config, "exclude"), !config.is_null());
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source);
  const Format format = source.shape.format;
  layer.put_codes(".weight");
  if (format == Format::mxfp4) layer.put_block_scales(".weight_scale");
  if (format == Format::fp8) layer.put(Part::row_scales, ".weight_scale", "F32", {source.shape.rows});
  if (format == Format::fp8_tensor) layer.put_scale(Part::row_scales, ".weight_scale");
  for (const Activations mode : {Activations::mxfp4, Activations::fp8, Activations::fp8_tensor}) {
    if (source.activations == mode) layer.activations = mode;
  }
  if (layer.is_static(Activations::fp8_tensor)) layer.put_scale(Part::input_scale, ".input_scale");
  layer.give_fp8_experts_activations();
  // In this dialect vLLM has no weight-only FP8 for other layers either.
  if (!is_fp4(format) && layer.activations == Activations::automatic) layer.activations = mode_like(format);
  return layer;
}

void describe(Draft& draft) {
  Json common, overrides = Json::object();
  for (const Layer& layer : draft.layers) {
    const Json inputs =
        layer.activations == Activations::automatic
            ? Json()
            : tensor_config(parse_format(name(layer.activations)), true, !layer.has(Part::input_scale));
    const Json own{{"weight", tensor_config(layer.shape.format, false, false)},
                   {"input_tensors", inputs},
                   {"output_tensors", nullptr},
                   {"bias", nullptr},
                   {"target_device", nullptr}};
    if (common.is_null()) common = own;
    if (own == common) continue;
    // vLLM asks for a block's experts by their owner's name.
    if (is_expert(layer.module)) overrides[name_for_policy(layer.module)] = own;
    overrides[is_expert(layer.module) ? name_for_policy(layer.module) + ".*" : layer.module] = own;
  }
  // The cache's scales are those of the outputs of k and v.
  Json cached = Json::object(), group = Json::array();
  if (member(draft.settings, "kv_cache") == "FP8" && draft.settings.contains("kv_scales") &&
      overrides.empty()) {
    for (const char* pattern : {"*k_proj", "*v_proj"}) {
      (cached[pattern] = common)["output_tensors"] = tensor_config(Format::fp8_tensor, false, false);
      group.push_back(pattern);
    }
    overrides = cached;
    put_kv_scales(draft, ".k_proj.output_scale", ".v_proj.output_scale", {});
  }
  const Json exported{{"weight_format", "real_quantized"},
                      {"pack_method", "reorder"},
                      {"kv_cache_group", group},
                      {"min_kv_scale", 0.0},
                      {"weight_merge_groups", nullptr}};
  draft.config["quantization_config"] = {{"quant_method", "quark"},
                                         {"quant_mode", "eager_mode"},
                                         {"global_quant_config", common},
                                         {"layer_quant_config", overrides},
                                         {"layer_type_quant_config", Json::object()},
                                         {"kv_cache_quant_config", cached},
                                         {"algo_config", nullptr},
                                         {"softmax_quant_spec", nullptr},
                                         {"exclude", draft.ignored()},
                                         {"export", exported}};
}

}  // namespace
}  // namespace quark

const Dialect kQuark{.name = "quark",
                     .formats = {Format::mxfp4, Format::fp8, Format::fp8_tensor},
                     .claims = quark::claims,
                     .read = quark::read,
                     .lay_out = quark::lay_out,
                     .describe = quark::describe,
                     .merged_by_engines = true};

}  // namespace nybble::dialect
