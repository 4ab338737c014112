#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/compressed_tensors.h"
#include "support/fail.h"

namespace nybble {
namespace {

constexpr const char* kIndex = "model.safetensors.index.json";

fs::path only_safetensors_in(const fs::path& folder) {
  if (fs::exists(fs::symlink_status(folder / "model.safetensors"))) return folder / "model.safetensors";
  std::vector<fs::path> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") found.push_back(entry.path());
  }
  if (found.size() != 1) {
    fail("{}: expected {} or one .safetensors file, found {} such files (pickled weights are never read)",
         folder.string(), kIndex, found.size());
  }
  return found[0];
}

/// Passing such a tensor on as if it were plain would give a model that loads, and is wrong.
bool looks_quantised(const Tensor& tensor) {
  if (tensor.dtype.starts_with("F8") || tensor.dtype.starts_with("F6") || tensor.dtype == "F4") return true;
  const auto ends = [&](std::string_view suffix) { return tensor.name.ends_with(suffix); };
  if (ends("weight_scale") || ends("weight_scale_inv") || ends("weight_global_scale")) return true;
  const bool integer = tensor.dtype.starts_with("U") || tensor.dtype.starts_with("I");
  return integer &&
         (ends("weight") || ends("weight_packed") || ends("weight_codes") || ends("qdata") || ends("blocks"));
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) : path_(path) {
  if (!fs::exists(path)) fail("{}: expected a folder or a safetensors file, found nothing", path.string());
  const bool is_folder = fs::is_directory(path);
  if (is_folder && fs::exists(path / kIndex)) {
    add_shards(path / kIndex);
  } else {
    add_file(is_folder ? only_safetensors_in(path) : path);
  }
  const fs::path config_file = (is_folder ? path : path.parent_path()) / "config.json";
  const bool has_config = fs::exists(fs::symlink_status(config_file));
  config_ = std::make_shared<Json>(has_config ? read_json_object(config_file) : Json::object());
  naming(path.string(), [&] { find_layers(); });
}

bool Checkpoint::is_made_of(const fs::path& file_name) const {
  return file_name == "config.json" || file_name == kIndex || files_.contains(file_name);
}

void Checkpoint::add_file(const fs::path& file) {
  const std::string_view bytes = files_.try_emplace(file.filename(), file).first->second.bytes();
  naming(file.string(), [&] {
    for (const Tensor& tensor : parse_safetensors(bytes)) {
      if (!plain_.emplace(tensor.name, tensor).second) {
        fail("{}: expected it in one shard, found it in two", tensor.name);
      }
    }
  });
}

void Checkpoint::add_shards(const fs::path& index_file) {
  const Json weight_map = read_json_object(index_file).value("weight_map", Json());
  if (!weight_map.is_object() || !std::ranges::all_of(weight_map, &Json::is_string)) {
    fail("{}: expected a 'weight_map' from tensor names to file names", index_file.string());
  }
  std::set<std::string> shards;
  for (const Json& shard : weight_map) shards.insert(shard.get<std::string>());
  for (const std::string& shard : shards) {
    if (fs::path(shard).has_parent_path()) {
      fail("{}: expected shards in its own folder, found '{}'", index_file.string(), shard);
    }
    add_file(index_file.parent_path() / shard);
  }
  for (const auto& item : weight_map.items()) {
    if (!plain_.contains(item.key())) {
      fail("{}: lists {}, which no shard holds", index_file.string(), item.key());
    }
  }
}

void Checkpoint::find_layers() {
  const Json quantization = config_->value("quantization_config", Json());
  if (!quantization.is_null()) {
    const Json method = quantization.is_object() ? quantization.value("quant_method", Json()) : Json();
    if (method != compressed_tensors::kName) {
      fail("expected quant_method '{}' in config.json, found {}", compressed_tensors::kName, method.dump());
    }
    dialect_ = compressed_tensors::kName;
    layers_ = compressed_tensors::take_layers(quantization, plain_);
  }
  for (const auto& [name, tensor] : plain_) {
    if (!looks_quantised(tensor)) continue;
    fail(
        "{} ({}) is part of a quantised weight, in a layout that config.json does not declare or nybble does "
        "not read",
        name, tensor.type_and_shape());
  }
}

}  // namespace nybble
