#include "checkpoint/write/output.h"

#include <algorithm>
#include <future>
#include <set>
#include <utility>

#include "checkpoint/files/scratch.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/views.h"
#include "checkpoint/models/names.h"
#include "checkpoint/read/merged.h"
#include "checkpoint/write/card.h"
#include "checkpoint/write/destination.h"

namespace nybble {
namespace {

Companions checked_companions(const Checkpoint& source, const fs::path& destination, bool overwrite) {
  check_apart(source, destination);
  settle(destination);
  Companions companions = companions_of(source);
  std::vector<fs::path> incoming(companions.files.begin(), companions.files.end());
  incoming.emplace_back("config.json");
  files_to_replace(destination, incoming, overwrite);
  return companions;
}

/// Tensors that stay in one shard: those that have their data, and perhaps some that a Maker writes.
struct Group {
  std::vector<const Tensor*> tensors;
  const Maker* maker = nullptr;
  size_t source_bytes = 0;
};

}  // namespace

// Transformers and vLLM read no JSON that has a byte order mark, and some of it they then pass over in
// silence.
void copy_companion(const fs::path& from, const fs::path& to) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  const MappedFile file(from);
  const bool has_mark = from.extension() == ".json" && file.bytes().starts_with(kMark);
  fs::create_directories(to.parent_path());
  write_file(to, file.bytes().substr(has_mark ? kMark.size() : 0));
}

void check_destination(const Checkpoint& source, const fs::path& destination, bool overwrite) {
  checked_companions(source, destination, overwrite);
  const ScratchFolder trial(destination);
}

Output::Output(const Checkpoint& source, const fs::path& destination, const Dialect* dialect,
               const RewriteOptions& options)
    : source_(source),
      dialect_(dialect),
      options_(options),
      destination_(destination),
      companions_(checked_companions(source, destination, options.overwrite)),
      draft_{.config = source.config, .settings = source.settings, .metadata = source.metadata} {
  for (const char* key :
       {"quantization_config", "compression_config", "mage_vl_quantization", "transformers_weights"})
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

void Output::add_dense(const Layer& layer, DType dtype, Difference* rounding) {
  if (layer.has(Part::bias)) add(dense_bias(layer));
  const auto write = [layer, dtype, rounding](SafetensorsWriter& writer, const Piece& piece) {
    naming_piece(layer.module, layer, piece, [&] {
      const int64_t cols = layer.shape.cols, count = piece.rows * cols;
      const auto bytes = std::make_unique_for_overwrite<char[]>(count * size_of(dtype));
      const MutableMatrix values{bytes.get(), dtype, piece.rows, cols};
      read_dense(layer, piece, values);
      write_dense_piece(writer, layer, piece, values);
      if (rounding != nullptr)
        rounding->add(difference_of(Tensor{{"", safetensors_name(dtype), {count}}, bytes.get()}.floats(),
                                    read_dense(layer, piece)));
    });
  };
  const TensorSpec spec = layer.dense_spec(dtype);
  makers_.emplace(spec.name, Maker{pieces_of(layer, options_.piece_elements), source_bytes(layer), write});
  draft_.plain.push_back({spec});
}

void Output::add_dense(std::vector<Layer> layers, TensorMap plain, DType dtype) {
  const Family& family = source_.family;
  if (family.stacks && !layers.empty()) {
    for (const auto& [name, tensor] : TensorMap(plain)) {
      std::optional<Layer> layer =
          tensor.shape.size() == 2 ? plain_layer(plain, tensor, family) : std::nullopt;
      if (!layer || !is_expert(layer->module)) continue;
      if (auto bias = plain.extract(layer->module + ".bias"))
        layer->parts[Part::bias] = std::move(bias.mapped());
      plain.erase(name), layers.push_back(*layer);
    }
    join_experts(layers, plain, family, Joining::values, [](const Layer&) { return true; });
  }
  for (Layer& layer : layers) {
    if (family.stacks && layer.experts == 0 && is_expert(layer.module))
      fail(
          "{}: expected every layer of each expert, since the model's class reads only stacks; found only "
          "some",
          name_for_policy(layer.module));
    layer.module = renamed(layer.module);
    add_dense(layer, dtype);
  }
  for (const auto& [name, tensor] : plain) add(tensor);
}

/// Scales of queries and of attention, and offsets of the cache, have their names in one dialect only.
void Output::drop_foreign_cache_tensors(bool may_drop) {
  if (source_.dialect == "plain" ||
      (dialect_ != nullptr && (dialect_->name == source_.dialect || dialect_ == &dialect::kNybble)))
    return;
  std::set<std::string> modules;
  for (const Layer& layer : source_.layers) modules.insert(layer.module);
  std::vector<std::string> dropped;
  std::erase_if(draft_.plain, [&](const Tensor& tensor) {
    const bool is_foreign = is_of_the_cache(tensor.name) && (modules.contains(parent_of(tensor.name)) ||
                                                             tensor.name.ends_with("output_scale"));
    if (is_foreign && !may_drop)
      fail("{}: {} has no place for this setting of the KV cache or of attention; --requantize drops it",
           tensor.name, dialect_->name);
    if (is_foreign) dropped.push_back(tensor.name);
    return is_foreign;
  });
  if (!dropped.empty())
    draft_.notes.push_back("settings of the KV cache or of attention are dropped: " + some_of(dropped));
}

void Output::describe(bool may_drop) {
  drop_foreign_cache_tensors(may_drop);
  // A packed head is a weight of its own, and loaders would put the embedding in its place.
  if (std::ranges::any_of(draft_.layers, [](const Layer& layer) { return is_head(layer.module); }) &&
      !source_.family.is_diffusion && draft_.config.contains("model_type")) {
    draft_.config["tie_word_embeddings"] = false;
    if (member(draft_.config, "text_config").is_object())
      draft_.config["text_config"]["tie_word_embeddings"] = false;
  }
  if (dialect_ != nullptr) dialect_->describe(draft_);
  const Json& scales = member(draft_.settings, "kv_scales");
  if (scales.is_object() && !scales.empty() && !may_drop) {
    fail("{}_scale: {} has no place for this KV cache's scales; --requantize drops them",
         scales.begin().key(), dialect_->name);
  }
  if (!scales.empty() || draft_.settings.contains("kv_cache"))
    draft_.notes.emplace_back("the KV cache is no longer marked as quantised");
}

void Output::write_weights(const fs::path& folder, RewriteSummary& summary) {
  std::multimap<std::string, Group> groups;
  std::map<std::string, const char*> seen;  // Layers may share a tensor.
  std::set<const Tensor*>
      input_scales;  // Published ones are NaN where calibration saw no token, and are then not used.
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
    if (layer.has(Part::input_scale)) input_scales.insert(&layer[Part::input_scale]);
  }
  std::vector<std::vector<TensorSpec>> specs;
  const bool by_block = source_.family.has_own_runtime && dialect_ == &dialect::kModelOpt;
  int64_t block = -1;
  for (const auto& [name, group] : groups) {
    summary.source_bytes += group.source_bytes;
    const int64_t before = std::exchange(block, BlockPlace(name).index);
    if (!by_block || specs.empty() || block != before) specs.emplace_back();
    for (const Tensor* tensor : group.tensors) specs.back().push_back(*tensor);
  }

  const bool one_file = dialect_ != nullptr && dialect_->one_file;
  const size_t shard_bytes = one_file ? SIZE_MAX : by_block ? 1 : options_.shard_bytes;
  SafetensorsWriter writer(folder, specs, shard_bytes, draft_.metadata,
                           source_.family.is_diffusion ? "diffusion_pytorch_model" : "model");
  std::future<void> storing;
  size_t done = 0, released = 0;
  const auto reach = [&](size_t position) {
    options_.progress("writing", position, summary.source_bytes);
    if (position - released > size_t{1} << 26)
      source_.release_pages(), options_.release_pages(), released = position;
  };
  for (const auto& [name, group] : groups) {
    for (const Tensor* tensor : group.tensors) {
      if (tensor->data == nullptr) continue;
      if (!input_scales.contains(tensor)) tensor->check_no_nan();
      writer.write(tensor->name, 0, tensor->data, tensor->bytes());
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

  if (dialect_ == nullptr || dialect_->manifest == nullptr) return;
  if (dialect_->checksums_key != nullptr)
    draft_.manifest[dialect_->checksums_key] = checksums_of(writer.shards());
  write_json(folder / dialect_->manifest, draft_.manifest);
}

RewriteSummary Output::write(RewriteSummary summary) {
  const ScratchFolder scratch(destination_);
  if (!source_.checksums.empty()) options_.progress("checking sums", 0, 1);
  source_.check_shard_sums();
  const fs::path folder = scratch.files();
  write_weights(folder, summary);
  write_json(folder / "config.json", draft_.config);
  for (const fs::path& name : companions_.files) copy_companion(source_.folder / name, folder / name);
  summary.files_left_out = companions_.left_out;
  summary.notes.insert(summary.notes.end(), draft_.notes.begin(), draft_.notes.end());

  // What cannot be opened, or would be misread, is never put in place.
  const Checkpoint written = naming("the new checkpoint would not open", [&] { return Checkpoint(folder); });
  if (dialect_ != nullptr && dialect_->merged_by_engines)
    refuse_merge_conflicts(written.layers, written.plain, written.family, options_.old_conflicts);
  summary.engines = engines_for(written);
  for (const Layer& layer : written.layers) summary.packed_weights += layer.elements();
  summary.all_weights = summary.packed_weights;
  for (const auto& [name, tensor] : written.plain) summary.all_weights += tensor.elements();
  if (has_room_for_card(destination_)) {
    write_file(folder / kCard, model_card(written, summary, options_.provenance));
  } else {
    summary.notes.push_back(formatted("{} there is yours, so it stays and no model card is written", kCard));
  }
  scratch.commit(
      [&](const std::vector<fs::path>& incoming) {
        return files_to_replace(destination_, incoming, options_.overwrite);
      },
      "config.json");
  std::error_code ignored;
  fs::remove_all(destination_ / kProgressFolder, ignored);
  return summary;
}

void SharedMaxima::add(const std::string& module, std::function<float()> measure) {
  groups_[merge_key(module)].members.push_back(std::move(measure));
}

float SharedMaxima::of(const std::string& module) {
  Group& group = groups_.at(merge_key(module));
  for (; !group.members.empty(); group.members.pop_back())
    group.maximum = std::max(group.maximum, group.members.back()());
  return group.maximum;
}

}  // namespace nybble
