// compressed-tensors, which llm-compressor writes. NVFP4's tensor scales divide, for the weight and the
// input.
#include <algorithm>

#include "checkpoint/dialects/compressed_transforms.h"
#include "checkpoint/models/names.h"

namespace nybble::dialect {
namespace compressed_tensors {
namespace {

constexpr const char* kName = "compressed-tensors";

/// The `weights` of a config group.
Json arguments_for(Format format) {
  Json json{{"num_bits", is_fp4(format) ? 4 : 8}, {"type", "float"}, {"symmetric", true}, {"dynamic", false}};
  if (has_byte_scales(format)) {
    json["strategy"] = is_mx(format) ? "group" : "tensor_group";
    json["group_size"] = block_size(format);
    json["scale_dtype"] = is_mx(format) ? "torch.uint8" : "torch.float8_e4m3fn";
  } else if (format == Format::fp8_block) {
    json["strategy"] = "block";
    json["block_structure"] = {kScaleTile, kScaleTile};
  } else {
    json["strategy"] = format == Format::fp8 ? "channel" : "tensor";
  }
  return json;
}

Json input_arguments_for(const Layer& layer) {
  if (layer.activations == Activations::automatic) return nullptr;
  const Format format = parse_format(name(layer.activations));
  Json json = arguments_for(format);
  json["dynamic"] = format == Format::nvfp4 ? Json("local") : Json(!layer.has(Part::input_scale));
  if (format == Format::fp8) json["strategy"] = "token";
  if (format == Format::fp8_block)
    json.erase("block_structure"), json.update({{"strategy", "group"}, {"group_size", kScaleTile}});
  return json;
}

/// The inverse of both. Empty for a scheme that is none of ours.
std::optional<Format> format_in(const Json& arguments) {
  const Json &bits = member(arguments, "num_bits"), &group = member(arguments, "group_size"),
             &strategy = member(arguments, "strategy");
  if (member(arguments, "type") != "float" || member(arguments, "symmetric") == false ||
      (bits != 4 && bits != 8))
    return {};
  if (bits == 4) return group == 32 ? Format::mxfp4 : Format::nvfp4;
  if (group == 32) return Format::mxfp8;
  if (strategy == "block" || group == kScaleTile) return Format::fp8_block;
  return strategy == "channel" || strategy == "token" ? Format::fp8 : Format::fp8_tensor;
}

Json fp8_kv_scheme() { return arguments_for(Format::fp8_tensor); }

struct Group {
  Patterns targets;
  Format format;
  const Json* inputs;
};

std::vector<Group> groups_in(const Json& config) {
  const Json& sparsity = member(member(config, "sparsity_config"), "format");
  if (!sparsity.is_null() && sparsity != "dense")
    fail("expected dense weights, found sparsity format {}", brief(sparsity));
  std::vector<Group> groups;
  for (const Json& group : member(config, "config_groups")) {
    const Json &weights = member(group, "weights"), &tile = member(weights, "block_structure");
    if (weights.is_null()) continue;
    const auto format = format_in(weights);
    if (!format || !(tile.is_null() || tile == Json{kScaleTile, kScaleTile})) {
      fail("expected symmetric 4- or 8-bit float weights, in 128 x 128 tiles if any; config.json has {}",
           brief(weights));
    }
    groups.push_back({Patterns(texts_in(group, "targets")), *format, &member(group, "input_activations")});
  }
  return groups;
}

/// Patterns may overlap, so only the groups that agree with the tensors compete.
const Group* group_of(const Layer& layer, const std::vector<Group>& groups) {
  const Group* best = nullptr;
  auto best_match = Patterns::Match::none;
  for (const Group& group : groups) {
    if (group.format != layer.shape.format) continue;
    auto match = group.targets.match(layer.module);
    if (match == Patterns::Match::none && group.targets.mentions(layer.module))
      match = Patterns::Match::by_class;
    if (match > best_match) best = &group, best_match = match;
  }
  return best;
}

bool claims(const Contents& checkpoint) { return quant_method(checkpoint) == kName; }

/// vLLM turns round whatever a Conv1D calls `weight`.
Layout layout_of(std::string_view codes, DenseForm form) {
  return codes == ".weight" && form == DenseForm::weight_transposed ? Layout::transposed : Layout::linear;
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  const Json& config = checkpoint.quantization();
  if (claims(checkpoint)) {
    expect_known_keys(
        config,
        {"quant_method", "config_groups", "format", "ignore", "kv_cache_scheme", "quantization_status",
         "global_compression_ratio", "sparsity_config", "transform_config", "version", "run_compressed",
         "dequantize", "use_optimized_inference"},
        "quantization_config");
  }
  const std::vector<Group> groups = groups_in(config);
  if (const Json& scheme = member(config, "kv_cache_scheme"); scheme.is_object()) {
    const bool usual = format_in(scheme) == Format::fp8_tensor && member(scheme, "strategy") != "attn_head" &&
                       member(scheme, "dynamic") != true;
    checkpoint.settings["kv_cache"] = usual ? Json("FP8") : scheme;
    take_kv_scales(checkpoint);
  }

  std::vector<std::string> modules = stems(checkpoint, ".weight_packed"), contradicted, unknown_inputs;
  std::ranges::copy_if(
      packed_weight_modules(checkpoint), std::back_inserter(modules),
      [&](const std::string& module) { return checkpoint.plain.at(module + ".weight").dtype == "F8_E4M3"; });
  read_each(checkpoint, modules, [&](LayerReader& layer) {
    const std::string codes = layer.suffix_among({".weight_packed", ".weight"});
    layer.take_weight(codes, ".weight_scale", layout_of(codes, checkpoint.family.form_of(layer.module)));
    if (layer.shape.format == Format::nvfp4)
      layer.take_tensor_scale(".weight_global_scale"), layer.row_scales_divide = true;
    if (layer.take(Part::input_scale, ".input_global_scale")) {
      layer.activations = Activations::nvfp4, layer.input_scale_divides = true;
    } else if (layer.take(Part::input_scale, ".input_scale")) {
      layer.activations = Activations::fp8_tensor;
    }
    const Group* group = group_of(layer, groups);
    if (group == nullptr && !groups.empty()) contradicted.push_back(layer.module);
    if (group == nullptr || group->inputs->is_null()) return;
    const auto format = format_in(*group->inputs);
    if (!format) unknown_inputs.push_back(layer.module);
    if (!format || !layer.has(Part::input_scale))
      layer.activations = format ? mode_like(*format) : Activations::automatic;
  });
  read_transforms(checkpoint, member(config, "transform_config"));

  checkpoint.warn("in a format that no config group gives them", contradicted);
  checkpoint.warn("made for activations that nybble lacks, so taken as weight-only", unknown_inputs);
  compare_with_exclusions(checkpoint, texts_in(config, "ignore"),
                          std::ranges::any_of(groups, [](const Group& group) {
                            return group.targets.match("") == Patterns::Match::by_class;
                          }));
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source);
  const Format format = source.shape.format;
  const std::string codes = is_fp4(format) ? ".weight_packed" : ".weight";
  layer.put_codes(codes, layout_of(codes, source.dense_form));
  if (scale_rows(source.shape) > 0) layer.put_block_scales(".weight_scale");
  if (format == Format::fp8) layer.put(Part::row_scales, ".weight_scale", "F32", {source.shape.rows, 1});
  if (format == Format::fp8_tensor) layer.put_scale(Part::row_scales, ".weight_scale", {1});
  if (format == Format::nvfp4)
    layer.put_scale(Part::row_scales, ".weight_global_scale", {1}), layer.row_scales_divide = true;
  if (!has_byte_scales(format))
    layer.parts[format == Format::fp8_block ? Part::block_scales : Part::row_scales].dtype =
        safetensors_name(source.scale_type);

  layer.activations =
      source.activations == Activations::fp8_block_e8m0 ? Activations::fp8_block : source.activations;
  if (layer.is_static(Activations::nvfp4)) {
    layer.put_scale(Part::input_scale, ".input_global_scale", {1}), layer.input_scale_divides = true;
  } else if (layer.is_static(Activations::fp8_tensor)) {
    layer.put_scale(Part::input_scale, ".input_scale", {1});
  } else if (source.activations == Activations::nvfp4) {
    layer.activations = Activations::automatic;  // The dialect has no dynamic tensor scale for NVFP4.
  }
  layer.give_fp8_experts_activations();
  lay_out_transforms(source, layer);
  return layer;
}

std::vector<std::string> marked_as_regexes(std::vector<std::string> regexes) {
  for (std::string& regex : regexes) regex.insert(0, "re:");
  return regexes;
}

/// Loaders match these against their own names for the modules, which may not be the file's.
std::vector<std::string> ignore_list(const Draft& draft) {
  const std::vector<std::string> plain = draft.ignored(), packed = draft.packed(),
                                 roles = marked_as_regexes(regexes_of_roles(plain, packed));
  const Patterns by_role(roles);
  std::vector<std::string> list, linear;
  for (const std::string& module : plain) {
    if (!is_expert(module)) list.push_back(module);
    if (is_expert(module) || (!is_embedding(module) && by_role.match(module) == Patterns::Match::none))
      linear.push_back(module);
  }
  list.insert(list.end(), roles.begin(), roles.end());
  std::ranges::copy(marked_as_regexes(regexes_of(linear, packed)), std::back_inserter(list));
  return list;
}

/// The class `Linear` stands for a group that has every layer which is no expert. vLLM's head is of another.
std::vector<std::string> targets_of(const std::vector<std::string>& group, const Draft& draft) {
  const std::set<std::string> own(group.begin(), group.end());
  std::vector<std::string> others = draft.packed(), named = group, targets;
  std::erase_if(others, [&](const std::string& module) { return own.contains(module); });
  if (std::ranges::all_of(others, is_expert) && (others.empty() || !std::ranges::all_of(group, is_expert))) {
    targets.emplace_back("Linear");
    std::erase_if(named, [](const std::string& module) { return !is_head(module); });
  }
  std::ranges::copy_if(named, std::back_inserter(targets),
                       [](const std::string& module) { return !is_expert(module); });
  std::ranges::copy(marked_as_regexes(regexes_of(named, others)), std::back_inserter(targets));
  return targets;
}

void describe(Draft& draft) {
  std::map<std::tuple<Format, Activations, bool>, Json> kinds;
  for (const Layer& layer : draft.layers) {
    const Format format = layer.shape.format;
    Json& group = kinds[{format, layer.activations, layer.has(Part::input_scale)}];
    if (group.is_null()) {
      group = {{"weights", arguments_for(format)},
               {"input_activations", input_arguments_for(layer)},
               {"output_activations", nullptr},
               {"format", has_byte_scales(format)
                              ? formatted("{}-{}quantized", name(format), is_fp4(format) ? "pack-" : "")
                              : "float-quantized"}};
    }
    group["targets"].push_back(layer.module);
  }
  Json config{{"quant_method", kName},
              {"quantization_status", "compressed"},
              {"config_groups", Json::object()},
              {"format", "dense"},
              {"ignore", ignore_list(draft)}};
  for (auto& [kind, group] : kinds) {
    Json& groups = config["config_groups"];
    config["format"] =
        groups.empty() || config["format"] == group["format"] ? group["format"] : Json("mixed-precision");
    group["targets"] = targets_of(group["targets"], draft);
    groups[formatted("group_{}", groups.size())] = group;
  }
  const Json kv_cache = member(draft.settings, "kv_cache");
  config["kv_cache_scheme"] = kv_cache == "FP8" ? fp8_kv_scheme() : kv_cache.is_object() ? kv_cache : Json();
  if (!config["kv_cache_scheme"].is_null()) put_kv_scales(draft, ".k_scale", ".v_scale", {1});
  if (const Json transforms = describe_transforms(draft); !transforms.is_null())
    config["transform_config"] = transforms;
  draft.config["quantization_config"] = config;
}

}  // namespace
}  // namespace compressed_tensors

const Dialect kCompressedTensors{.name = compressed_tensors::kName,
                                 .formats = {Format::nvfp4, Format::mxfp4, Format::fp8, Format::fp8_tensor,
                                             Format::mxfp8, Format::fp8_block},
                                 .claims = compressed_tensors::claims,
                                 .read = compressed_tensors::read,
                                 .lay_out = compressed_tensors::lay_out,
                                 .describe = compressed_tensors::describe,
                                 .merged_by_engines = true};

}  // namespace nybble::dialect
