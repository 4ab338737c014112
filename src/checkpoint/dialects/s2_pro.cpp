// S2-Pro: its MXFP8 artifact, and its NVFP4 modules with their corrections.
//
// A module's Hadamard size and small-M threshold are no tensors, and no manifest that holds them is
// published. Ours puts them under "modules", with a format string that S2-Pro's MXFP8 loader will not mistake
// for its own.
#include <algorithm>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace s2_pro {
namespace {

constexpr const char* kManifest = "quantization.json";
constexpr const char *kMxfp8 = "fish-s2-pro-project-local-mxfp8", *kWithNvfp4 = "fish-s2-pro-nybble-nvfp4";
constexpr const char *kHadamard = "input_hadamard_block_size", *kThreshold = "w4a16_max_m";
constexpr int64_t kEveryBatch = INT32_MAX;  // The threshold of a layer that never rounds its activations.

constexpr std::tuple<Part, const char*, const char*> kCorrections[] = {
    {Part::low_rank_down, ".correction_down", "BF16"},
    {Part::low_rank_up, ".correction_up", "BF16"},
    {Part::sparse_weight, ".sparse_correction_weight", "BF16"},
    {Part::sparse_indices, ".sparse_correction_indices", "I64"}};

/// From a name in the BF16 release to the model's own.
std::string short_name(const std::string& name) {
  constexpr std::string_view kSlow = "text_model.model.", kFast = "audio_decoder.";
  if (name.starts_with(kSlow)) return name.substr(kSlow.size());
  if (!name.starts_with(kFast)) return name;
  const std::string rest = name.substr(kFast.size());
  return rest.starts_with("codebook_embeddings") ? rest : "fast_" + rest;
}

bool mentions_hadamard(const Json& json) {  // NOLINT(misc-no-recursion): the parser bounds the depth.
  if (!json.is_structured()) return false;
  for (const auto& item : json.items()) {
    const bool is_set = !item.value().empty() && item.value() != 0 && item.value() != false;
    if ((item.key().find("hadamard") != std::string::npos && is_set) || mentions_hadamard(item.value()))
      return true;
  }
  return false;
}

bool claims(const Contents& checkpoint) {
  if (stems(checkpoint, ".weight_fp8").empty() && stems(checkpoint, ".qdata").empty()) return false;
  if (member(checkpoint.config, "model_type") == "fish_qwen3_omni" &&
      !checkpoint.config.contains("mage_vl_quantization"))
    return true;
  bool claimed = false;
  if (checkpoint.has_file(kManifest))
    with_json(checkpoint, kManifest,
              [&](const Json& json) { claimed = text_in(json, "format").starts_with("fish-s2-pro"); });
  return claimed;
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  Json modules = Json::object();
  if (checkpoint.has_file(kManifest)) {
    with_json(checkpoint, kManifest, [&](Json manifest) {
      checkpoint.checksums = parse_checksums(object_in(manifest, "checksums"), checkpoint.folder);
      modules = object_in(manifest, "modules");
      manifest.erase("modules"), manifest.erase("checksums");
      if (mentions_hadamard(manifest))
        fail("expected Hadamard sizes as modules.<module>.{}, found them in another form", kHadamard);
    });
  }
  read_each(checkpoint, stems(checkpoint, ".weight_fp8"), [](LayerReader& layer) {
    layer.take_codes(Format::mxfp8, ".weight_fp8");
    layer.take_block_scales(".weight_scale_storage", Layout::k_major,
                            {layer.shape.cols / 128, layer.shape.rows});
    layer.activations = Activations::mxfp8;
  });
  std::vector<std::string> undescribed;
  read_each(checkpoint, stems(checkpoint, ".qdata"), [&](LayerReader& layer) {
    take_qdata_nvfp4(layer);
    for (const auto& [part, suffix, dtype] : kCorrections) layer.take(part, suffix);
    const Json& entry = member(modules, layer.module);
    if (!entry.contains(kHadamard)) undescribed.push_back(layer.module);
    layer.input_blocks.size = count_in(entry, kHadamard), layer.exact_tokens = count_in(entry, kThreshold);
    if (layer.exact_tokens == kEveryBatch) layer.activations = Activations::automatic, layer.exact_tokens = 0;
    modules.erase(layer.module);
  });
  if (mentions_hadamard(modules))
    fail("{}: expected Hadamard sizes for NVFP4 modules only, found {}", kManifest, brief(modules));
  checkpoint.warn(
      formatted("read with no Hadamard transform, since {} gives no {} for them", kManifest, kHadamard),
      undescribed);
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source);
  if (source.shape.format == Format::mxfp8) {
    layer.expect_multiples(128, 128);
    layer.put_codes(".weight_fp8");
    layer.put(Part::block_scales, ".weight_scale_storage", "I32",
              {source.shape.cols / 128, source.shape.rows});
    layer.scale_layout = Layout::k_major, layer.activations = Activations::mxfp8;
  } else {
    put_qdata_nvfp4(layer);
    for (const auto& [part, suffix, dtype] : kCorrections) layer.keep(part, suffix, dtype);
    layer.input_blocks.size = source.input_blocks.size, layer.exact_tokens = source.exact_tokens;
    if (source.activations == Activations::automatic && source.exact_tokens == 0)
      layer.activations = Activations::automatic;
  }
  return layer;
}

void describe(Draft& draft) {
  Json modules;
  bool slow_stack = std::ranges::none_of(
      draft.ignored(), [](const std::string& module) { return module.starts_with("layers."); });
  for (const Layer& layer : draft.layers) {
    slow_stack &= layer.module.starts_with("layers.") && layer.shape.format == Format::mxfp8;
    if (layer.shape.format != Format::nvfp4) continue;
    const int64_t threshold = layer.activations == Activations::automatic ? kEveryBatch : layer.exact_tokens;
    modules[layer.module] = {{kHadamard, layer.input_blocks.size}, {kThreshold, threshold}};
  }
  draft.manifest = {{"format", modules.is_null() ? kMxfp8 : kWithNvfp4},
                    {"policy", slow_stack ? "slow_transformer" : "custom"}};
  if (!modules.is_null()) draft.manifest["modules"] = modules;
  if (!slow_stack)
    draft.notes.emplace_back(
        "S2-Pro's own loader expects MXFP8 on just the linears under `layers.`, and will not take this "
        "artifact");
}

}  // namespace
}  // namespace s2_pro

const Dialect kS2Pro{.name = "s2-pro",
                     .formats = {Format::mxfp8, Format::nvfp4},
                     .claims = s2_pro::claims,
                     .read = s2_pro::read,
                     .lay_out = s2_pro::lay_out,
                     .describe = s2_pro::describe,
                     .manifest = s2_pro::kManifest,
                     .checksums_key = "checksums",
                     .rename = s2_pro::short_name};

}  // namespace nybble::dialect
