// Checkpoints: reading them into tensors, and writing a model's packed layers.
#include <algorithm>

#include "checkpoint/dialects/fit.h"
#include "checkpoint/files/scratch.h"
#include "checkpoint/jobs/convert.h"
#include "checkpoint/jobs/pipeline.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/storage.h"
#include "checkpoint/read/companions.h"
#include "checkpoint/read/merged.h"
#include "checkpoint/write/destination.h"
#include "layers.h"

namespace nybble::python {
namespace {

/// So that copies of its tensors and layers, which Python may keep longer, keep the files mapped.
void share_mappings(Checkpoint& checkpoint) {
  const auto mappings = std::make_shared<std::map<fs::path, MappedFile>>(checkpoint.shards);
  for (auto& [name, tensor] : checkpoint.plain) tensor.owner = tensor.owner ? tensor.owner : mappings;
  for (Layer& layer : checkpoint.layers) {
    for (auto& [part, tensor] : layer.parts) tensor.owner = tensor.owner ? tensor.owner : mappings;
  }
}

/// The absolute path of the shard that holds each tensor.
std::map<std::string, std::string> weight_map(const Checkpoint& checkpoint) {
  std::map<std::string, std::string> files;
  for (const auto& [name, file] : checkpoint.shards) {
    const std::string path = fs::absolute(checkpoint.folder / name);
    for (const Tensor& tensor : parse_safetensors(file.bytes()).tensors) {
      if (!checkpoint.overlaid.contains(tensor.name) || checkpoint.overlaid.at(tensor.name) == name)
        files[tensor.name] = path;
    }
  }
  return files;
}

/// Only the first `rows` rows, since a dialect may pad them.
PackedWeightValue pack_layer(const Checkpoint& checkpoint, const Layer& layer, int64_t rows,
                             const TorchTensor& into) {
  if (rows > layer.shape.rows || layer.experts > 0 || !layer.why_unsupported().empty())
    fail("{}: expected a layer that packs into {} rows", layer.module, rows);
  const WeightShape shape{layer.shape.format, rows, layer.shape.cols};
  void* out = host_bytes(into, "the packed weight", weight_sizes(shape).packed);
  int spread = 0;
  {
    const nb::gil_scoped_release released;
    spread =
        naming(layer.module, [&] { return pack(read_piece(layer, {0, 0, rows}).view, out).scale_spread; });
    checkpoint.release_pages();
  }
  return {shape, into, spread};
}

/// Separate layers of gate, up and down, with their biases, however the checkpoint holds them. By default the
/// family says whether the rows of gate and up alternate.
std::vector<Layer> split(const Checkpoint& checkpoint, const Layer& layer, std::optional<bool> interleaved) {
  TensorMap biases;
  if (const auto found = checkpoint.plain.find(stack_bias_name(layer)); found != checkpoint.plain.end())
    biases.insert(*found);
  Family family = checkpoint.family;
  family.interleaved = interleaved.value_or(family.interleaved);
  return split_experts(layer, biases, family);
}

std::vector<Tensor> tensors_in(const std::string& path) {
  const auto file = std::make_shared<MappedFile>(path);
  std::vector<Tensor> tensors = naming(path, [&] { return parse_safetensors(file->bytes()).tensors; });
  for (Tensor& tensor : tensors) tensor.owner = file;
  return tensors;
}

/// So that Ctrl-C does not wait for the end of a long write.
void check_signals(std::string_view /*phase*/, size_t /*done*/, size_t /*total*/) {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

using TorchTensors = std::map<std::string, TorchTensor>;

/// Writes `checkpoint` with these layers, and those of the tensors that it lacks. Returns the notes.
std::vector<std::string> save_with(Checkpoint& checkpoint, std::vector<Layer> layers,
                                   const TorchTensors& more, const std::string& destination, bool or_others,
                                   RewriteOptions options) {
  checkpoint.layers = std::move(layers);
  for (const auto& [name, tensor] : more) checkpoint.plain.emplace(name, stored_tensor(name, tensor));
  for (Layer& layer : checkpoint.layers) {
    layer.dense_form = checkpoint.family.form_of(layer.module);
    if (auto bias = checkpoint.plain.extract(layer.module + ".bias"))
      layer.parts[Part::bias] = std::move(bias.mapped());
  }
  const nb::gil_scoped_release released;
  if (options.dialect.empty()) options.dialect = checkpoint.family.dialects[0];
  options.overwrite = true, options.progress = check_signals;
  return convert_checkpoint(checkpoint, destination, {.or_others = or_others}, options).notes;
}

std::vector<std::string> save(const std::string& plain, std::vector<Layer> layers, const TorchTensors& more,
                              const std::string& settings, const std::string& destination, size_t shard_bytes,
                              const std::string& dialect, bool or_others,
                              const std::vector<std::string>& old_conflicts, const std::string& source,
                              const std::string& hub_name) {
  Checkpoint checkpoint(plain, {.dialect = "plain"});
  checkpoint.settings = parse_json_object(settings);
  return save_with(checkpoint, std::move(layers), more, destination, or_others,
                   {.dialect = dialect,
                    .shard_bytes = shard_bytes,
                    .old_conflicts = old_conflicts,
                    .provenance = {source, hub_name}});
}

std::vector<std::string> save_module(std::vector<Layer> layers, const TorchTensors& plain,
                                     const std::string& source, const std::string& destination,
                                     const std::string& dialect) {
  Checkpoint checkpoint = source.empty() ? Checkpoint() : Checkpoint(source);
  checkpoint.plain.clear();
  return save_with(checkpoint, std::move(layers), plain, destination, dialect.empty(),
                   {.dialect = dialect, .provenance = {source}});
}

struct ScratchValue {
  std::optional<ScratchFolder> folder;
};

}  // namespace

void bind_checkpoints(nb::module_& m) {
  bind_layers(m);
  nb::class_<Checkpoint>(m, "Checkpoint")
      .def(
          "__init__",
          [](Checkpoint* self, const std::string& path, const std::string& dialect,
             const std::string& nibbles) {
            share_mappings(*new (self) Checkpoint(path, {dialect, nibbles}));
          },
          "path"_a, "dialect"_a = "", "nibbles"_a = "", WithoutGil())
      .def_prop_ro("dialect", [](const Checkpoint& c) { return c.dialect; })
      .def_prop_ro(
          "layers", [](const Checkpoint& c) { return c.layers; }, nb::rv_policy::move)
      .def_prop_ro(
          "plain", [](const Checkpoint& c) { return c.plain; }, nb::rv_policy::move)
      .def_prop_ro("folder", [](const Checkpoint& c) { return c.folder.string(); })
      .def_prop_ro("settings", [](const Checkpoint& c) { return c.settings.dump(); })
      .def_prop_ro("warnings", [](const Checkpoint& c) { return c.warnings; })
      .def_prop_ro(
          "overlaid",
          [](const Checkpoint& c) {
            std::vector<std::string> names;
            for (const auto& [name, shard] : c.overlaid) names.push_back(name);
            return names;
          },
          "The tensors of which other shards hold stale copies.")
      .def("merge_conflicts",
           [](const Checkpoint& c) {
             std::vector<std::string> keys;
             for (const MergeConflict& conflict : merge_conflicts(c.layers, c.plain, c.family))
               keys.push_back(conflict.key);
             return keys;
           })
      .def("weight_map", weight_map)
      .def(
          "check_sums", [](const Checkpoint& c) { c.check_shard_sums(); }, WithoutGil())
      .def(
          "check_plain_values", [](const Checkpoint& c) { c.check_plain_values(); }, WithoutGil())
      .def("release_pages", [](const Checkpoint& c) { c.release_pages(); })
      .def(
          "holds_rows",
          [](const Checkpoint& c, const Layer& layer, int64_t rows) {
            return holds_rows(layer, rows, find_dialect(c.dialect));
          },
          "layer"_a, "rows"_a)
      .def(
          "lacks_input_scale",
          [](const Checkpoint& c, const Layer& layer) {
            return lacks_input_scale(layer, find_dialect(c.dialect));
          },
          "layer"_a)
      .def("split", split, "layer"_a, "interleaved"_a = nb::none())
      .def("pack", pack_layer, "layer"_a, "rows"_a, "into"_a);
  nb::class_<ScratchValue>(m, "ScratchFolder",
                           "A hidden folder for a write to `destination`. Closing removes it.")
      .def(
          "__init__",
          [](ScratchValue* self, const std::string& destination) {
            (new (self) ScratchValue)->folder.emplace(destination);
          },
          "destination"_a, WithoutGil())
      .def_prop_ro("path",
                   [](const ScratchValue& scratch) { return scratch.folder.value().files().string(); })
      .def("close", [](ScratchValue& scratch) { scratch.folder.reset(); }, WithoutGil());
  m.def("save", save, "plain"_a, "layers"_a, "more"_a, "settings"_a, "destination"_a, "shard_bytes"_a,
        "dialect"_a, "or_others"_a = false, "old_conflicts"_a = std::vector<std::string>(), "source"_a = "",
        "hub_name"_a = "",
        "Writes the checkpoint at `plain` together with `layers` and those of `more` tensors that it lacks, "
        "and returns the notes. An empty dialect is the family's. The last two are for the model card.");
  m.def(
      "save_module", save_module, "layers"_a, "plain"_a, "source"_a, "destination"_a, "dialect"_a,
      "Likewise for a model with no config. The checkpoint `source`, if any, gives that and the side files.");
  m.def("is_pipeline", [](const std::string& path) { return is_pipeline(path); }, "path"_a);
  m.def("tensors_in", tensors_in, "path"_a);
  m.def("companion_patterns", companion_patterns);
  m.def(
      "check_is_no_checkpoint_file", [](const std::string& path) { check_is_no_checkpoint_file(path); },
      "path"_a);
  m.def("s2_pro_name", dialect::kS2Pro.rename, "name"_a);
}

}  // namespace nybble::python
