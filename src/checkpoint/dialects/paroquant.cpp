// ParoQuant-MXFP4: Quark's tensors, behind channel scales and layers of pairwise rotations. Every layer has
// both, so one that needs neither gets the identity, and is read back without it.
#include <algorithm>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace paroquant {
namespace {

constexpr const char* kMethod = "paroquant_mxfp4";

bool is_all(const Tensor& tensor, float value) {
  return std::ranges::all_of(tensor.floats(), [&](float found) { return found == value; });
}

bool claims(const Contents& checkpoint) { return quant_method(checkpoint) == kMethod; }

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  const Json& config = checkpoint.quantization();
  if (count_in(config, "bits", 4) != 4 || count_in(config, "group_size", kRotationGroup) != kRotationGroup) {
    fail("expected 4 bits and a group_size of {}, found {}", kRotationGroup, brief(config));
  }
  std::vector<std::string> contradicted;
  read_each(checkpoint, stems(checkpoint, ".theta"), [&](LayerReader& layer) {
    layer.take_weight(".weight", ".weight_scale");
    if (layer.shape.format != Format::mxfp4) fail("expected mxfp4, found {}", name(layer.shape.format));
    layer.require(Part::rotation_pairs, ".pairs");
    layer.require(Part::rotation_angles, ".theta");
    layer.require(Part::channel_scales, ".channel_scales");
    layer.activations = Activations::fp8;
    check_layer(layer);
    if (config.contains("krot") && config["krot"] != layer[Part::rotation_pairs].shape[0])
      contradicted.push_back(layer.module);
    if (is_all(layer[Part::rotation_angles], 0))
      layer.parts.erase(Part::rotation_pairs), layer.parts.erase(Part::rotation_angles);
    if (is_all(layer[Part::channel_scales], 1)) layer.parts.erase(Part::channel_scales);
  });
  checkpoint.warn("not with as many rotations as krot gives", contradicted);
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source);
  layer.expect_multiples(1, kRotationGroup);
  layer.put_codes(".weight");
  layer.put_block_scales(".weight_scale");
  layer.keep(Part::rotation_pairs, ".pairs", "I16");
  layer.keep(Part::rotation_angles, ".theta", "F16");
  if (source.has(Part::channel_scales))
    layer.put(Part::channel_scales, ".channel_scales", "F16", {1, source.shape.cols});
  layer.activations = Activations::fp8;
  return layer;
}

/// Pads the layer's rotations to `count` with ones that turn nothing.
void complete(Layer& layer, int64_t count) {
  const int64_t cols = layer.shape.cols;
  const bool rotated = layer.has(Part::rotation_pairs);
  std::vector<int64_t> pairs = rotated ? layer[Part::rotation_pairs].integers() : std::vector<int64_t>();
  std::vector<float> angles = rotated ? layer[Part::rotation_angles].floats() : std::vector<float>();
  while (std::ssize(pairs) < count * cols) pairs.push_back(std::ssize(pairs) % kRotationGroup);
  angles.resize(count * cols / 2);
  layer.parts[Part::rotation_pairs] = Tensor::of({layer.module + ".pairs", "I16", {count, cols}}, pairs);
  layer.parts[Part::rotation_angles] =
      Tensor::of({layer.module + ".theta", "F16", {count, cols / 2}}, angles);
}

void describe(Draft& draft) {
  const auto rotations = [](const Layer& layer) {
    return layer.has(Part::rotation_pairs) ? layer[Part::rotation_pairs].shape[0] : 0;
  };
  int64_t count = 1;
  for (const Layer& layer : draft.layers) count = std::max(count, rotations(layer));
  for (Layer& layer : draft.layers) {
    if (rotations(layer) < count) complete(layer, count);
    if (layer.has(Part::channel_scales)) continue;
    layer.parts[Part::channel_scales] = Tensor::of(
        {layer.module + ".channel_scales", "F16", {1, layer.shape.cols}}, std::vector(layer.shape.cols, 1.F));
  }
  draft.config["quantization_config"] = {{"quant_method", kMethod},
                                         {"bits", 4},
                                         {"group_size", kRotationGroup},
                                         {"krot", count},
                                         {"mxfp4_block", 32}};
}

}  // namespace
}  // namespace paroquant

const Dialect kParoQuant{.name = "paroquant",
                         .formats = {Format::mxfp4},
                         .claims = paroquant::claims,
                         .read = paroquant::read,
                         .lay_out = paroquant::lay_out,
                         .describe = paroquant::describe};

}  // namespace nybble::dialect
