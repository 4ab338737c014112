#include "checkpoint/read/checkpoint.h"

#include <algorithm>
#include <set>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/layers/names.h"
#include "formats/format.h"

namespace nybble {
namespace {

/// The file of this name, or else the only one that ends like it. Empty if there is none.
fs::path preferred_or_only(const fs::path& folder, const char* preferred, std::string_view ending) {
  if (is_present(folder / preferred)) return preferred;
  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(ending) && !name.starts_with(".")) found.push_back(name);
  }
  std::ranges::sort(found);
  if (found.size() > 1) {
    fail("{}: expected an index of shards or one {} file, found {}", folder.string(), ending, some_of(found));
  }
  return found.empty() ? "" : found[0];
}

bool is_one_of_several_shards(const fs::path& name) {
  return matches("*-[0-9][0-9][0-9][0-9][0-9]-of-*.safetensors", name) && !matches("*-of-00001.*", name);
}

void add_shard(Checkpoint& checkpoint, const fs::path& name) {
  const fs::path file = checkpoint.folder / name;
  const std::string_view bytes = checkpoint.shards.try_emplace(name, file).first->second.bytes();
  naming(file.string(), [&] {
    Safetensors parsed = parse_safetensors(bytes);
    checkpoint.metadata.merge(parsed.metadata);
    for (const Tensor& tensor : parsed.tensors) {
      if (!checkpoint.plain.emplace(tensor.name, tensor).second)
        fail("{}: expected it in one shard, found it in two", tensor.name);
    }
  });
}

void add_indexed_shards(Checkpoint& checkpoint) {
  const std::string index = checkpoint.folder / checkpoint.index;
  const Json json = read_json_object(index);
  const Json& weight_map = member(json, "weight_map");
  if (!weight_map.is_object() || weight_map.empty() || !std::ranges::all_of(weight_map, &Json::is_string)) {
    fail("{}: expected a 'weight_map' from tensor names to file names", index);
  }
  std::set<std::string> shards;
  for (const Json& shard : weight_map) shards.insert(shard.get<std::string>());
  for (const std::string& shard : shards) {
    if (shard.empty() || shard == ".." || shard.find_first_of({"/\0", 2}) != std::string::npos) {
      fail("{}: expected shards in its own folder, found '{}'", index, shard);
    }
    add_shard(checkpoint, shard);
  }
  for (const auto& item : weight_map.items()) {
    if (!checkpoint.plain.contains(item.key())) fail("{}: lists {}, which no shard holds", index, item.key());
  }
}

void add_shards(Checkpoint& checkpoint) {
  const fs::path& path = checkpoint.path;
  if (!fs::is_directory(path)) {
    if (is_one_of_several_shards(path.filename()))
      checkpoint.warnings.emplace_back("this is one shard of several; give its folder to read them all");
    return add_shard(checkpoint, path.filename());
  }
  if (checkpoint.has_file("model.safetensors.index.json") || !checkpoint.has_file("model.safetensors")) {
    checkpoint.index = preferred_or_only(path, "model.safetensors.index.json", ".safetensors.index.json");
  }
  if (!checkpoint.index.empty()) return add_indexed_shards(checkpoint);
  const fs::path name = preferred_or_only(path, "model.safetensors", ".safetensors");
  if (name.empty())
    fail("{}: expected a .safetensors file, found none (pickled weights are never read)", path.string());
  if (is_one_of_several_shards(name))
    fail("{}: expected every shard and their index, found only {}", path.string(), name.string());
  add_shard(checkpoint, name);
}

const Dialect* detect(const Checkpoint& checkpoint) {
  std::vector<std::string_view> claims;
  for (const Dialect* dialect : dialects()) {
    if (dialect->claims(checkpoint)) claims.push_back(dialect->name);
  }
  if (claims.size() > 1) {
    fail(
        "expected the marks of one dialect, found those of {}; --from (in Python, dialect=) says which it is",
        fmt::join(claims, " and "));
  }
  if (claims.size() == 1) return &find_dialect(claims[0]);
  if (checkpoint.quantization().is_null()) return nullptr;
  fail("expected a quant_method that nybble reads in config.json, found {}",
       brief(member(checkpoint.quantization(), "quant_method")));
}

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

/// Passing such a tensor on as if it were plain would give a model that loads, and is wrong.
bool looks_quantised(const Tensor& tensor) {
  if (tensor.dtype.starts_with("F8") || tensor.dtype.starts_with("F6") || tensor.dtype == "F4") return true;
  if (ends_with_any(tensor.name, {"weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale",
                                  ".pre_quant_scale", "svdquant_lora_a"})) {
    return true;
  }
  const bool integer = tensor.dtype.starts_with("U") || tensor.dtype.starts_with("I");
  return integer &&
         ends_with_any(tensor.name, {"weight", "weight_packed", "weight_codes", "qdata", "blocks", "_proj"});
}

void refuse_leftovers(const Checkpoint& checkpoint) {
  const TensorMap& plain = checkpoint.plain;
  std::set<std::string_view> modules;
  for (const Layer& layer : checkpoint.layers) {
    if (!modules.insert(layer.module).second || plain.contains(layer.dense_spec({}).name))
      fail("{}: expected one weight, found two", layer.module);
    if (const Tensor* other = stray_tensor(plain, layer.module, layer.experts > 0 ? "bias" : "")) {
      fail("{}: expected only the tensors that {} defines, found {}", layer.module, checkpoint.dialect,
           other->name);
    }
  }
  for (const auto& [name, tensor] : plain) {
    if (!looks_quantised(tensor)) continue;
    fail(
        "{} ({}) is part of a quantised weight, in a layout that the checkpoint does not declare or nybble "
        "does not read; "
        "--from (in Python, dialect=) names the dialect, which settles the order of nibbles and scales",
        name, tensor.type_and_shape());
  }
}

void read_layers(Checkpoint& checkpoint, const ReadOptions& options) {
  if (!options.nibbles.empty() && options.nibbles != "low" && options.nibbles != "high") {
    fail("expected nibbles to be 'low' or 'high', found '{}'", options.nibbles);
  }
  const Dialect* dialect = options.dialect.empty()      ? detect(checkpoint)
                           : options.dialect == "plain" ? nullptr
                                                        : &find_dialect(options.dialect);
  if (dialect != nullptr) {
    checkpoint.dialect = dialect->name;
    dialect->read(checkpoint, options);
  }
  std::ranges::sort(checkpoint.layers, {}, &Layer::module);
  for (Layer& layer : checkpoint.layers) {
    if (!options.nibbles.empty() && is_fp4(layer.shape.format) && layer.code_layout != Layout::transposed) {
      layer.code_layout = options.nibbles == "high" ? Layout::high_nibble_first : Layout::linear;
    } else if (options.nibbles == "high" && is_fp4(layer.shape.format)) {
      fail("{}: expected the low nibble first in a transposed stack", layer.module);
    }
    naming(layer.module, [&] { check_layer(layer); });
  }
  refuse_leftovers(checkpoint);
}

std::vector<Checksum> shard_sums(const Checkpoint& checkpoint) {
  std::vector<Checksum> sums;
  std::ranges::copy_if(checkpoint.checksums, std::back_inserter(sums), [&](const Checksum& sum) {
    return checkpoint.shards.contains(sum.file.lexically_relative(checkpoint.folder));
  });
  return sums;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& source, const ReadOptions& options) : path(source) {
  if (!is_present(path)) fail("{}: expected a folder or a safetensors file, found nothing", path.string());
  folder = fs::is_directory(path) ? path : path.has_parent_path() ? path.parent_path() : ".";
  add_shards(*this);
  if (has_file("config.json")) config = read_json_object(folder / "config.json");
  naming(path.string(), [&] { read_layers(*this, options); });
  const std::vector<Checksum> sums = shard_sums(*this);
  if (!checksums.empty() && sums.size() < shards.size()) {
    fail("{}: expected a checksum for each of {} shards in the manifest, found {}", path.string(),
         shards.size(), sums.size());
  }
  std::ranges::for_each(sums, check_size);
}

const Json& Checkpoint::quantization() const {
  const Json& top = member(config, "quantization_config");
  return top.is_null() ? member(member(config, "text_config"), "quantization_config") : top;
}

void Checkpoint::warn(std::string_view what, const std::vector<std::string>& modules) {
  if (!modules.empty()) warnings.push_back(formatted("{}: {}", what, some_of(modules)));
}

void Checkpoint::check_shard_sums() const {
  if (const auto failures = failed_checksums(shard_sums(*this)); !failures.empty()) throw Error(failures[0]);
}

void Checkpoint::release_pages() const {
  for (const auto& [name, file] : shards) file.release_pages();
}

const Tensor* stray_tensor(const TensorMap& tensors, const std::string& module, std::string_view allowed) {
  const std::string prefix = module + ".";
  for (auto at = tensors.lower_bound(prefix); at != tensors.end() && at->first.starts_with(prefix); ++at) {
    const std::string_view leaf = std::string_view(at->first).substr(prefix.size());
    const size_t dot = leaf.find('.');
    const bool submodule = dot != std::string_view::npos &&
                           !ends_with_any(leaf.substr(0, dot), {"_input", "_output", "_quantizer"});
    if (submodule || leaf == allowed ||
        ends_with_any(leaf, {"k_scale", "v_scale", "k_bias", "v_bias", "output_scale"}))
      continue;
    return &at->second;
  }
  return nullptr;
}

}  // namespace nybble
