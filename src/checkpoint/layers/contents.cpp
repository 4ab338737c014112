#include "checkpoint/layers/contents.h"

#include <algorithm>

#include "checkpoint/models/names.h"
#include "support/fail.h"

namespace nybble {

std::vector<Checksum> Contents::shard_sums() const {
  std::vector<Checksum> sums;
  std::ranges::copy_if(checksums, std::back_inserter(sums), [&](const Checksum& sum) {
    return shards.contains(sum.file.lexically_relative(folder));
  });
  return sums;
}

const Json& Contents::quantization() const {
  const Json& top = member(config, "quantization_config");
  return top.is_null() ? member(member(config, "text_config"), "quantization_config") : top;
}

void Contents::warn(std::string_view what, const std::vector<std::string>& modules) {
  if (!modules.empty()) warnings.push_back(formatted("{}: {}", what, some_of(modules)));
}

void Contents::check_shard_sums() const {
  if (const auto failures = failed_checksums(shard_sums()); !failures.empty()) throw Error(failures[0]);
}

void Contents::check_plain_values() const {
  size_t unreleased = 0;
  for (const auto& [name, tensor] : plain) {
    tensor.check_no_nan();
    unreleased += tensor.bytes();
    if (unreleased > 1 << 26) release_pages(), unreleased = 0;
  }
  for (const Layer& layer : layers) {
    if (layer.has(Part::bias)) layer[Part::bias].check_no_nan();
  }
  release_pages();
}

void Contents::release_pages() const {
  for (const auto& [name, file] : shards) file.release_pages();
}

bool is_of_the_cache(std::string_view name) {
  return ends_with_any(name, {"k_scale", "v_scale", "k_bias", "v_bias", "output_scale"});
}

const Tensor* stray_tensor(const TensorMap& tensors, const std::string& module, std::string_view allowed) {
  const std::string prefix = module + ".";
  for (auto at = tensors.lower_bound(prefix); at != tensors.end() && at->first.starts_with(prefix); ++at) {
    const std::string_view leaf = std::string_view(at->first).substr(prefix.size());
    const size_t dot = leaf.find('.');
    const bool submodule = dot != std::string_view::npos &&
                           !ends_with_any(leaf.substr(0, dot), {"_input", "_output", "_quantizer"});
    if (submodule || leaf == allowed || is_of_the_cache(leaf)) continue;
    return &at->second;
  }
  return nullptr;
}

}  // namespace nybble
