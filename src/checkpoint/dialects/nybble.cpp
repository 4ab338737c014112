// Our own dialect, which holds any Layer: tensors in the portable form, and a manifest that says everything.
// docs/dialects.md specifies it. What version 1 means may never change.
#include <algorithm>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace own {
namespace {

constexpr const char* kManifest = "nybble.json";
constexpr int64_t kVersion = 1;
constexpr int kParts = static_cast<int>(Part::output_permutation) + 1;
constexpr std::string_view kDenseForms[] = {"weight", "bare", "bare_transposed"};

/// A key that we do not know could be one that changes the result.
void expect_only(const Json& object, std::initializer_list<std::string_view> keys) {
  if (!object.is_object()) fail("expected an object, found {}", brief(object));
  for (const auto& item : object.items()) {
    if (std::ranges::count(keys, item.key()) == 0)
      fail("expected only keys that format version {} has, found '{}'", kVersion, item.key());
  }
}

BlockTransform transform_in(const Json& entry, const char* key) {
  const Json& json = object_in(entry, key);
  expect_only(json, {"size", "transposed", "unnormalised"});
  return {count_in(json, "size"), flag_in(json, "transposed"), flag_in(json, "unnormalised")};
}

Layer read_layer(const std::string& module, const Json& entry, const TensorMap& tensors) {
  expect_only(entry, {"format", "rows", "cols", "experts", "e5m2", "scales_per_32", "row_scales_divide",
                      "input_scale_divides", "activations", "exact_tokens", "input_blocks", "output_blocks",
                      "dense_form", "tensors"});
  const std::string activations = text_in(entry, "activations"), form = text_in(entry, "dense_form");
  const auto* dense_form = std::ranges::find(kDenseForms, form.empty() ? "weight" : form);
  if (dense_form == std::end(kDenseForms))
    fail("expected a dense_form out of {}, found '{}'", fmt::join(kDenseForms, ", "), form);
  const Activations mode = activations.empty() ? Activations::automatic : parse_activations(activations);
  if (mode != as_stored(mode))
    fail("expected activations {}, found {}, which is chosen at run time", name(as_stored(mode)), name(mode));
  Layer layer{
      .module = module,
      .shape = {parse_format(text_in(entry, "format")), count_in(entry, "rows"), count_in(entry, "cols")},
      .experts = count_in(entry, "experts"),
      .e5m2 = flag_in(entry, "e5m2"),
      .row_scales_divide = flag_in(entry, "row_scales_divide"),
      .input_scale_divides = flag_in(entry, "input_scale_divides"),
      .activations = mode,
      .exact_tokens = count_in(entry, "exact_tokens"),
      .input_blocks = transform_in(entry, "input_blocks"),
      .output_blocks = transform_in(entry, "output_blocks"),
      .dense_form = static_cast<DenseForm>(dense_form - kDenseForms),
      .scale_layout = flag_in(entry, "scales_per_32") ? Layout::per_32 : Layout::linear};
  if (layer.scale_layout == Layout::per_32 && layer.shape.format != Format::nvfp4)
    fail("expected scales_per_32 with nvfp4 only");
  const Json& names = object_in(entry, "tensors");
  for (int i = 0; i < kParts; ++i) {
    const std::string tensor = text_in(names, std::string(name(static_cast<Part>(i))));
    if (tensor.empty()) continue;
    if (!tensors.contains(tensor)) fail("expected a tensor {}, found none", tensor);
    layer.parts[static_cast<Part>(i)] = tensors.at(tensor);
  }
  if (layer.parts.size() != names.size())
    fail("expected only parts that format version {} has, found {}", kVersion, brief(names));
  return layer;
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source, LayerWriter::kMatrices | LayerWriter::kStacks | LayerWriter::kE5m2);
  const Format format = source.shape.format;
  layer.row_scales_divide = source.row_scales_divide, layer.input_scale_divides = source.input_scale_divides;
  layer.activations = source.activations, layer.exact_tokens = source.exact_tokens;
  layer.input_blocks = source.input_blocks, layer.output_blocks = source.output_blocks;
  layer.put_codes(".weight_codes");
  if (scale_rows(source.shape) > 0)
    layer.put_block_scales(".weight_block_scales",
                           source.scale_layout == Layout::per_32 ? Layout::per_32 : Layout::linear);

  const char* row_scales = source.row_scales_divide ? ".weight_row_divisors" : ".weight_row_scales";
  if (format == Format::fp8 ||
      (source.has(Part::row_scales) && source[Part::row_scales].elements() > source.matrices())) {
    layer.put(Part::row_scales, row_scales, "F32", {source.shape.rows});
  } else if (has_tensor_scale(format) || source.has(Part::row_scales)) {
    layer.put_scale(Part::row_scales, row_scales);
  }
  for (const auto& [part, tensor] : source.parts) {
    if (part >= Part::input_scale) layer.keep(part, formatted(".{}", name(part)));
  }
  return layer;
}

/// check_layer() keeps reads within the tensors; this also holds them to the shapes that we write.
void expect_our_shapes(const Layer& layer) {
  check_layer(layer);
  const Layer expected = lay_out(layer);
  for (const auto& [part, tensor] : expected.parts) {
    if (part > Part::row_scales) break;
    if (!layer.has(part)) fail("expected its {}, found none", name(part));
    if (layer[part].type_and_shape() != tensor.type_and_shape() && part != Part::row_scales) {
      fail("expected {} in {}, found {}", tensor.type_and_shape(), layer[part].name,
           layer[part].type_and_shape());
    }
  }
}

bool claims(const Contents& checkpoint) {
  return checkpoint.has_file(kManifest) || member(checkpoint.quantization(), "manifest") == kManifest;
}

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  with_json(checkpoint, kManifest, [&](const Json& manifest) {
    if (member(manifest, "format") != "nybble" || member(manifest, "version") != kVersion) {
      fail(
          "expected format \"nybble\" at version {}, found {} at version {}; a later version needs a later "
          "nybble",
          kVersion, brief(member(manifest, "format")), brief(member(manifest, "version")));
    }
    expect_only(manifest, {"format", "version", "files", "layers", "settings"});
    checkpoint.checksums = parse_checksums(object_in(manifest, "files"), checkpoint.folder);
    if (checkpoint.checksums.empty()) fail("expected the sums of its files, found none");
    checkpoint.settings = object_in(manifest, "settings");
    for (const auto& item : object_in(manifest, "layers").items()) {
      naming(item.key(), [&] {
        expect_our_shapes(
            checkpoint.layers.emplace_back(read_layer(item.key(), item.value(), checkpoint.plain)));
      });
    }
  });
  for (const Layer& layer : checkpoint.layers) {
    for (const auto& [part, tensor] : layer.parts) checkpoint.plain.erase(tensor.name);
  }
}

void describe(Draft& draft) {
  Json layers = Json::object();
  std::map<std::pair<Part, const char*>, std::string> shared;
  for (Layer& layer : draft.layers) {
    Json& entry = layers[layer.module] = {
        {"format", name(layer.shape.format)}, {"rows", layer.shape.rows}, {"cols", layer.shape.cols}};
    const auto note = [&](const char* key, bool wanted, const Json& value = true) {
      if (wanted) entry[key] = value;
    };
    note("experts", layer.experts > 0, layer.experts);
    note("e5m2", layer.e5m2);
    note("scales_per_32", layer.scale_layout == Layout::per_32);
    note("row_scales_divide", layer.row_scales_divide);
    note("input_scale_divides", layer.input_scale_divides);
    note("activations", layer.activations != Activations::automatic, name(layer.activations));
    note("exact_tokens", layer.exact_tokens > 0, layer.exact_tokens);
    note("dense_form", layer.experts > 0 && layer.dense_form != DenseForm::weight,
         layer.experts > 0 ? kDenseForms[static_cast<int>(layer.dense_form)] : "");
    for (const auto& [key, blocks] :
         {std::pair{"input_blocks", layer.input_blocks}, {"output_blocks", layer.output_blocks}}) {
      note(key, blocks.size > 0,
           {{"size", blocks.size}, {"transposed", blocks.transposed}, {"unnormalised", blocks.unnormalised}});
    }
    for (auto& [part, tensor] : layer.parts) {
      if (part >= Part::input_matrix)
        tensor.name = shared.try_emplace({part, tensor.data}, tensor.name).first->second;
      entry["tensors"][name(part)] = tensor.name;
    }
  }
  draft.manifest = {{"format", "nybble"},
                    {"version", kVersion},
                    {"layers", layers},
                    {"settings", std::exchange(draft.settings, Json::object())}};
  // With no quant_method, stock Transformers refuses the model. Given one it does not know, it would load
  // random weights.
  draft.config["quantization_config"] = {{"manifest", kManifest}};
}

}  // namespace
}  // namespace own

const Dialect kNybble{.name = "nybble",
                      .formats = {Format::nvfp4, Format::mxfp4, Format::fp8, Format::fp8_tensor,
                                  Format::mxfp8, Format::fp8_block},
                      .claims = own::claims,
                      .read = own::read,
                      .lay_out = own::lay_out,
                      .describe = own::describe,
                      .manifest = own::kManifest,
                      .checksums_key = "files",
                      .stacks = Stacks::as_given};

}  // namespace nybble::dialect
