#include "checkpoint/read/merged.h"

#include <algorithm>
#include "support/fail.h"

namespace nybble {
namespace {

std::string scheme_of(const Layer& layer) {
  std::string scheme(name(layer.shape.format));
  if (layer.activations != Activations::automatic)
    scheme += formatted(" with {} activations", name(layer.activations));
  if (layer.shape.format != Format::nvfp4 || !layer.has(Part::row_scales)) return scheme;
  const Tensor& scales = layer[Part::row_scales];
  return scales.data == nullptr ? scheme
                                : formatted("{} under a tensor scale of {}", scheme, scales.floats()[0]);
}

}  // namespace

std::vector<MergeConflict> merge_conflicts(const std::vector<Layer>& layers, const TensorMap& plain,
                                           const Family& family) {
  // Layers of different widths, as in cross-attention, cannot be merged.
  std::map<std::pair<std::string, int64_t>, std::pair<std::string, std::string>> firsts;
  std::map<std::string, std::string> found;
  const auto compare = [&](const std::string& module, int64_t cols, const std::string& scheme) {
    const std::string key = merge_key(module, &family);
    const auto& [first, its_scheme] = firsts.try_emplace({key, cols}, module, scheme).first->second;
    if (scheme != its_scheme)
      found.try_emplace(key, formatted("{} is {}, and {} is {}", first, its_scheme, module, scheme));
  };
  for (const Layer& layer : layers) compare(layer.module, layer.shape.cols, scheme_of(layer));
  for (const auto& [name, tensor] : plain) {
    if (name.ends_with(".weight") && tensor.shape.size() == 2)
      compare(name.substr(0, name.rfind('.')), tensor.shape[1], "not quantised");
  }
  std::vector<MergeConflict> conflicts;
  for (const auto& [key, description] : found) conflicts.push_back({key, description});
  return conflicts;
}

void refuse_merge_conflicts(const std::vector<Layer>& layers, const TensorMap& plain, const Family& family,
                            const std::vector<std::string>& allowed) {
  std::vector<MergeConflict> conflicts = merge_conflicts(layers, plain, family);
  std::erase_if(conflicts,
                [&](const MergeConflict& one) { return std::ranges::binary_search(allowed, one.key); });
  if (conflicts.empty()) return;
  fail(
      "expected one scheme and one tensor scale for layers that engines fuse, found that {}. Quantise them "
      "alike, or ask for the "
      "dialect nybble, which holds them as they are. `convert --requantize` rounds them again under one "
      "scale",
      conflicts[0].description);
}

}  // namespace nybble
