#include "checkpoint/read/checkpoint.h"

#include <algorithm>
#include <set>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/files/scratch.h"
#include "checkpoint/models/names.h"
#include "formats/format.h"

namespace nybble {
namespace {

constexpr const char *kSingleFile = "model.safetensors", *kIndex = "model.safetensors.index.json";
constexpr const char *kDiffusersFile = "diffusion_pytorch_model.safetensors",
                     *kDiffusersIndex = "diffusion_pytorch_model.safetensors.index.json";
constexpr std::string_view kIndexEnding = ".safetensors.index.json";

std::vector<std::string> files_ending(const fs::path& folder, std::string_view ending) {
  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(ending) && !name.starts_with(".")) found.push_back(name);
  }
  std::ranges::sort(found);
  return found;
}

bool is_file_name(const fs::path& name) { return stays_inside(name) && !name.has_parent_path(); }

bool is_one_of_several_shards(const fs::path& name) {
  return matches("*-[0-9][0-9][0-9][0-9][0-9]-of-*.safetensors", name) &&
         !matches("*-00001-of-00001.*", name);
}

/// The file or index that a folder's weights are read from. As far as Transformers knows the names, this is
/// its order.
fs::path entry_file(const Checkpoint& checkpoint) {
  const fs::path& folder = checkpoint.folder;
  if (std::string named = text_in(checkpoint.config, "transformers_weights"); !named.empty()) {
    if (!is_file_name(named))
      fail("{}: expected transformers_weights in its own folder, found '{}'", folder.string(), named);
    return named;
  }
  for (const char* name : {kSingleFile, kIndex, kDiffusersIndex, kDiffusersFile}) {
    if (checkpoint.has_file(name)) return name;
  }
  for (const std::string_view ending : {kIndexEnding, std::string_view(".safetensors")}) {
    const std::vector<std::string> found = files_ending(folder, ending);
    if (found.size() > 1)
      fail("{}: expected an index of shards or one {} file, found {}", folder.string(), ending,
           some_of(found));
    if (found.size() == 1) return found[0];
  }
  if (checkpoint.has_file(kPipelineIndex))
    fail("{}: expected one model, found a pipeline: name the folder of a component, such as transformer",
         folder.string());
  fail("{}: expected a .safetensors file, found none (pickled weights are never read)", folder.string());
}

Json json_if_any(const fs::path& file) {
  return fs::is_regular_file(file) ? Json::parse(MappedFile(file).bytes(), nullptr, false) : Json();
}

std::set<fs::path> listed_shards(const fs::path& index) {
  std::set<fs::path> shards;
  const Json json = json_if_any(index);
  for (const Json& shard : member(json, "weight_map")) {
    const std::string name = shard.is_string() ? shard.get<std::string>() : "";
    if (is_file_name(name) && name.ends_with(".safetensors")) shards.insert(name);
  }
  return shards;
}

/// Half a model would be written with the config of a whole one. A series may skip numbers, as some published
/// ones do.
void refuse_missing_shards(const Checkpoint& checkpoint) {
  const std::string first = checkpoint.shards.begin()->first;
  if (checkpoint.index.empty()) {
    const auto lists_it = [&](const std::string& index) {
      const std::set<fs::path> shards = listed_shards(checkpoint.folder / index);
      return shards.size() > 1 && shards.contains(first);
    };
    if (is_one_of_several_shards(first) ||
        std::ranges::any_of(files_ending(checkpoint.folder, kIndexEnding), lists_it))
      fail("{}: expected a folder with every shard and their index, found only {}", checkpoint.path.string(),
           first);
  }
  if (!is_one_of_several_shards(first)) return;
  const size_t of = first.rfind("-of-");
  for (const std::string& name : files_ending(checkpoint.folder, first.substr(of))) {
    if (name.size() == first.size() && name.starts_with(first.substr(0, of - 5)) &&
        !checkpoint.shards.contains(name))
      fail("{}: expected it to list every shard, found nothing of {}",
           (checkpoint.folder / checkpoint.index).string(), name);
  }
}

/// Of a tensor that several shards hold, the copy counts that `weight_map` names.
void add_shard(Checkpoint& checkpoint, const fs::path& name, const Json& weight_map = {}) {
  const fs::path file = checkpoint.folder / name;
  const std::string_view bytes = checkpoint.shards.try_emplace(name, file).first->second.bytes();
  naming(file.string(), [&] {
    Safetensors parsed = parse_safetensors(bytes);
    checkpoint.metadata.merge(parsed.metadata);
    for (const Tensor& tensor : parsed.tensors) {
      const auto [place, is_new] = checkpoint.plain.emplace(tensor.name, tensor);
      if (is_new) continue;
      const Json& listed = member(weight_map, tensor.name);
      if (!listed.is_string()) fail("{}: expected it in one shard, found it in two", tensor.name);
      if (listed == name.string()) place->second = tensor;
      checkpoint.overlaid[tensor.name] = listed.get<std::string>();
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
    if (!is_file_name(shard)) {
      fail("{}: expected shards in its own folder, found '{}'", index, shard);
    }
    add_shard(checkpoint, shard, weight_map);
  }
  std::vector<std::string> overlaid;
  for (const auto& [name, shard] : checkpoint.overlaid) {
    const std::string_view bytes = checkpoint.shards.at(shard).bytes();
    const char* data = checkpoint.plain.at(name).data;
    if (std::less()(data, bytes.begin()) || std::greater()(data, bytes.end()))
      fail("{}: expected {} in {}, found it only in other shards", index, name, shard.string());
    overlaid.push_back(name);
  }
  checkpoint.warn("in several shards, so read from the one that the index names", overlaid);
  for (const auto& item : weight_map.items()) {
    if (!checkpoint.plain.contains(item.key())) fail("{}: lists {}, which no shard holds", index, item.key());
  }
}

void add_shards(Checkpoint& checkpoint) {
  const fs::path entry =
      fs::is_directory(checkpoint.path) ? entry_file(checkpoint) : checkpoint.path.filename();
  if (entry.native().ends_with(kIndexEnding)) checkpoint.index = entry;
  checkpoint.index.empty() ? add_shard(checkpoint, entry) : add_indexed_shards(checkpoint);
  refuse_missing_shards(checkpoint);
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

/// Passing such a tensor on as if it were plain would give a model that loads, and is wrong.
bool looks_quantised(const Tensor& tensor) {
  if (tensor.dtype.starts_with("F8") || tensor.dtype.starts_with("F6") || tensor.dtype == "F4") return true;
  if (ends_with_any(tensor.name, {"weight_scale", "weight_scale_2", "_scale_inv", "weight_global_scale",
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
        "--from (in Python, dialect=) names the dialect, which settles the order of nibbles and scales{}",
        name, tensor.type_and_shape(),
        tensor.dtype.starts_with("F8") ? ". FP8 with no scales is comfyui" : "");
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
    if (layer.experts == 0) layer.dense_form = checkpoint.family.form_of(layer.module);
    naming(layer.module, [&] { check_layer(layer); });
  }
  refuse_leftovers(checkpoint);
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& source, const ReadOptions& options) : Contents{source} {
  folder = fs::is_directory(path) ? path : path.has_parent_path() ? path.parent_path() : ".";
  settle(folder);
  if (!is_present(path)) fail("{}: expected a folder or a safetensors file, found nothing", path.string());
  if (has_file("config.json")) config = read_json_object(folder / "config.json");
  family = family_of(config);
  add_shards(*this);
  naming(path.string(), [&] { read_layers(*this, options); });
  const std::vector<Checksum> sums = shard_sums();
  if (!checksums.empty() && sums.size() < shards.size()) {
    fail("{}: expected a checksum for each of {} shards in the manifest, found {}", path.string(),
         shards.size(), sums.size());
  }
  std::ranges::for_each(sums, check_size);
}

std::set<fs::path> weight_files_in(const fs::path& folder) {
  std::set<fs::path> entries{kSingleFile, kIndex, kDiffusersFile, kDiffusersIndex}, files;
  const Json config = json_if_any(folder / "config.json");
  if (const Json& named = member(config, "transformers_weights"); named.is_string())
    entries.insert(named.get<std::string>());
  const std::vector<std::string> indices = files_ending(folder, kIndexEnding);
  if (indices.size() == 1 && !is_present(folder / kSingleFile)) entries.insert(indices[0]);
  for (const fs::path& entry : entries) {
    if (!is_file_name(entry) || !ends_with_any(entry.native(), {".safetensors", kIndexEnding})) continue;
    files.insert(entry);
    if (entry.native().ends_with(kIndexEnding)) files.merge(listed_shards(folder / entry));
  }
  for (const std::string& name : files_ending(folder, ".safetensors")) {
    const std::string shard = "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9]*";
    if (matches_any({shard, "diffusion_pytorch_" + shard}, name)) files.insert(name);
  }
  std::erase_if(files, [&](const fs::path& name) {
    return !is_present(folder / name) || fs::is_directory(folder / name);
  });
  return files;
}

}  // namespace nybble
