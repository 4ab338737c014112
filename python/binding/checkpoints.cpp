// Checkpoints: reading them into tensors, and writing a model's packed layers.
#include <algorithm>

#include "checkpoint/dialects/fit.h"
#include "checkpoint/files/scratch.h"
#include "checkpoint/jobs/convert.h"
#include "checkpoint/layers/storage.h"
#include "checkpoint/read/companions.h"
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
    for (const Tensor& tensor : parse_safetensors(file.bytes()).tensors) files[tensor.name] = path;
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

WeightValue read_matrix(const Checkpoint& checkpoint, const Layer& layer, int64_t expert) {
  if (expert < 0 || expert >= layer.matrices() || !layer.why_unsupported().empty())
    fail("{}: expected a layer that runs and has a matrix {}", layer.module, expert);
  const OwnedWeight piece =
      naming(layer.module, [&] { return read_piece(layer, {expert, 0, layer.shape.rows}); });
  WeightValue weight = WeightValue::empty(layer.shape, nb::str("cpu"));
  const MutableWeight out = weight.beside({});
  const WeightSizes sizes = weight_sizes(layer.shape);
  std::memcpy(out.codes, piece.view.codes, sizes.codes);
  if (sizes.block_scales > 0) std::memcpy(out.block_scales, piece.view.block_scales, sizes.block_scales);
  std::memcpy(out.row_scales, piece.view.row_scales, sizes.row_scales);
  weight.divide = piece.view.row_scales_divide;
  checkpoint.release_pages();
  return weight;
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

std::vector<std::string> save(const std::string& plain, std::vector<Layer> layers,
                              const std::string& settings, const std::string& destination, size_t shard_bytes,
                              const std::string& dialect, bool or_own_dialect) {
  Checkpoint checkpoint(plain, {.dialect = "plain"});
  checkpoint.settings = parse_json_object(settings);
  checkpoint.layers = std::move(layers);
  for (Layer& layer : checkpoint.layers) {
    if (auto bias = checkpoint.plain.extract(layer.module + ".bias"))
      layer.parts[Part::bias] = std::move(bias.mapped());
  }
  const nb::gil_scoped_release released;
  const RewriteOptions options{
      .dialect = dialect, .overwrite = true, .shard_bytes = shard_bytes, .progress = check_signals};
  return convert_checkpoint(checkpoint, destination, {.or_own_dialect = or_own_dialect}, options).notes;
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
      .def("read_matrix", read_matrix, "layer"_a, "expert"_a = 0)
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
  m.def("save", save, "plain"_a, "layers"_a, "settings"_a, "destination"_a, "shard_bytes"_a, "dialect"_a,
        "or_own_dialect"_a = false,
        "Writes the checkpoint at `plain` together with `layers`, and returns the notes.");
  m.def("tensors_in", tensors_in, "path"_a);
  m.def("companion_patterns", companion_patterns);
  m.def(
      "check_is_no_checkpoint_file", [](const std::string& path) { check_is_no_checkpoint_file(path); },
      "path"_a);
  m.def("s2_pro_name", dialect::kS2Pro.rename, "name"_a);
}

}  // namespace nybble::python
