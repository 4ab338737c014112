#include "checkpoint/jobs/output.h"

#include <algorithm>
#include <future>
#include <set>

#include "checkpoint/layers/names.h"

namespace nybble {
namespace {

fs::path apart_from(const Checkpoint& source, const fs::path& destination) {
  const auto inside = [&](const auto& shard) { return is_within(source.folder / shard.first, destination); };
  if (is_within(source.folder, destination) || std::ranges::any_of(source.shards, inside)) {
    fail("{}: expected a folder to write to that does not hold the source, {}", destination.string(),
         source.path.string());
  }
  return destination;
}

/// Files that would contradict the new checkpoint: other copies of the weights, and other dialects'
/// manifests.
bool is_stale(const Checkpoint& source, const fs::path& relative) {
  static const std::set<fs::path> kOtherWeights{".bin",  ".ckpt",      ".gguf", ".h5", ".msgpack",
                                                ".onnx", ".onnx_data", ".ot",   ".pt", ".pth"};
  const std::string name = relative.string();
  if (name == "codec.pth" ||
      std::ranges::count(source.checksums, source.folder / relative, &Checksum::file) > 0)
    return false;
  return kOtherWeights.contains(relative.extension()) || name.ends_with(".bin.index.json") ||
         (!relative.has_parent_path() && name.find(".safetensors") != std::string::npos) ||
         std::ranges::any_of(dialects(),
                             [&](const Dialect* d) { return d->manifest != nullptr && name == d->manifest; });
}

/// Tokenizers, generation settings, model code and the like. Returns the files that it leaves out.
std::vector<std::string> copy_companions(const Checkpoint& source, const fs::path& to,
                                         const fs::path& destination) {
  const char* manifest = source.dialect == "plain" ? nullptr : find_dialect(source.dialect).manifest;
  std::vector<std::string> left_out;
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(source.folder), end; entry != end; ++entry) {
    const fs::path relative = entry->path().lexically_relative(source.folder);
    const bool rewritten = relative == "config.json" || relative == source.index ||
                           source.shards.contains(relative) || (manifest != nullptr && relative == manifest);
    if (relative.filename().string().starts_with(".") || fs::equivalent(*entry, destination, ignored)) {
      entry.disable_recursion_pending();
    } else if (rewritten || (entry->is_directory() && !entry->is_symlink())) {
      continue;
    } else if (is_stale(source, relative) || !entry->is_regular_file() || is_present(to / relative)) {
      left_out.push_back(relative);
    } else {
      fs::create_directories((to / relative).parent_path());
      write_file(to / relative, MappedFile(entry->path()).bytes());
    }
  }
  std::ranges::sort(left_out);
  return left_out;
}

/// Tensors that stay in one shard: those that have their data, and perhaps some that a Maker writes.
struct Group {
  std::vector<const Tensor*> tensors;
  const Maker* maker = nullptr;
  size_t source_bytes = 0;
};

}  // namespace

Output::Output(const Checkpoint& source, const fs::path& destination, const Dialect* dialect,
               const RewriteOptions& options)
    : source_(source),
      dialect_(dialect),
      options_(options),
      destination_(destination),
      folder_(apart_from(source, destination), options.overwrite),
      draft_{.config = source.config, .settings = source.settings, .metadata = source.metadata} {
  if (!source.checksums.empty()) options.progress("checking sums", 0, 1);
  source.check_shard_sums();
  for (const char* key : {"quantization_config", "compression_config", "mage_vl_quantization"})
    draft_.config.erase(key);
  if (member(draft_.config, "text_config").is_object())
    draft_.config["text_config"].erase("quantization_config");
  for (const char* key : {"_quantization_metadata", "quantization_config", "quantization_format"})
    draft_.metadata.erase(key);
}

std::string Output::renamed(const std::string& name) const {
  return dialect_ != nullptr && dialect_->rename != nullptr ? dialect_->rename(name) : name;
}

void Output::add(Tensor tensor) {
  tensor.name = renamed(tensor.name);
  draft_.plain.push_back(std::move(tensor));
}

void Output::add(const Layer& layer, Maker maker) {
  makers_.emplace(layer[Part::codes].name, std::move(maker));
  draft_.layers.push_back(layer);
}

void Output::add(const TensorSpec& dense, Maker maker) {
  makers_.emplace(dense.name, std::move(maker));
  draft_.plain.push_back({dense});
}

void Output::describe(bool may_drop) {
  if (dialect_ != nullptr) dialect_->describe(draft_);
  const Json& scales = member(draft_.settings, "kv_scales");
  if (scales.is_object() && !scales.empty() && !may_drop) {
    fail("{}_scale: {} has no place for this KV cache's scales; --requantize drops them",
         scales.begin().key(), dialect_->name);
  }
  if (!scales.empty() || draft_.settings.contains("kv_cache"))
    draft_.notes.emplace_back("the KV cache is no longer marked as quantised");
}

RewriteSummary Output::write(RewriteSummary summary) {
  std::multimap<std::string, Group> groups;
  std::map<std::string, const char*> seen;  // Layers may share a tensor.
  const auto add_to = [&](Group& group, const Tensor& tensor) {
    const auto [earlier, is_new] = seen.emplace(tensor.name, tensor.data);
    if (!is_new && tensor.data != nullptr && earlier->second == tensor.data) return;
    group.tensors.push_back(&tensor);
    summary.written_bytes += tensor.bytes();
    const auto maker = makers_.find(tensor.name);
    if (maker != makers_.end()) group.maker = &maker->second;
    group.source_bytes += maker != makers_.end()   ? maker->second.source_bytes
                          : tensor.data != nullptr ? tensor.bytes()
                                                   : 0;
  };
  for (const Tensor& tensor : draft_.plain) add_to(groups.emplace(tensor.name, Group{})->second, tensor);
  for (const Layer& layer : draft_.layers) {
    Group& group = groups.emplace(layer.module, Group{})->second;
    for (const auto& [part, tensor] : layer.parts) add_to(group, tensor);
  }
  std::vector<std::vector<TensorSpec>> specs;
  for (const auto& [name, group] : groups) {
    summary.source_bytes += group.source_bytes;
    specs.emplace_back();
    for (const Tensor* tensor : group.tensors) specs.back().push_back(*tensor);
  }

  const bool one_file = dialect_ != nullptr && dialect_->one_file;
  SafetensorsWriter writer(folder_.path(), specs, one_file ? SIZE_MAX : options_.shard_bytes,
                           draft_.metadata);
  std::future<void> storing;
  size_t done = 0, released = 0;
  const auto reach = [&](size_t position) {
    options_.progress("writing", position, summary.source_bytes);
    if (position - released > size_t{1} << 26) source_.release_pages(), released = position;
  };
  for (const auto& [name, group] : groups) {
    for (const Tensor* tensor : group.tensors) {
      if (tensor->data != nullptr) writer.write(tensor->name, 0, tensor->data, tensor->bytes());
    }
    for (size_t i = 0; group.maker != nullptr && i < group.maker->pieces.size(); ++i) {
      reach(done + group.source_bytes / group.maker->pieces.size() * i);
      if (group.maker->write) {
        group.maker->write(writer, group.maker->pieces[i]);
        continue;
      }
      auto store = group.maker->make(group.maker->pieces[i]);
      if (storing.valid()) storing.get();
      storing = std::async(std::launch::async, std::move(store), std::ref(writer));
    }
    reach(done += group.source_bytes);
  }
  if (storing.valid()) storing.get();
  writer.finish();

  write_json(folder_.path() / "config.json", draft_.config);
  if (dialect_ != nullptr && dialect_->manifest != nullptr) {
    if (dialect_->checksums_key != nullptr)
      draft_.manifest[dialect_->checksums_key] = checksums_of(writer.shards());
    write_json(folder_.path() / dialect_->manifest, draft_.manifest);
  }
  if (fs::is_directory(source_.path))
    summary.files_left_out = copy_companions(source_, folder_.path(), destination_);
  summary.notes.insert(summary.notes.end(), draft_.notes.begin(), draft_.notes.end());

  // What cannot be opened is never put in place.
  naming("the new checkpoint would not open", [&] { return Checkpoint(folder_.path()); });
  folder_.commit();
  return summary;
}

void SharedMaxima::add(const std::string& module, std::function<float()> measure) {
  groups_[fusion_key(module)].members.push_back(std::move(measure));
}

float SharedMaxima::of(const std::string& module) {
  Group& group = groups_.at(fusion_key(module));
  for (; !group.members.empty(); group.members.pop_back())
    group.maximum = std::max(group.maximum, group.members.back()());
  return group.maximum;
}

}  // namespace nybble
