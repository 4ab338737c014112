// Checkpoints for Python: reading them into tensors, and writing a model's packed layers.
#include <algorithm>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/jobs/verify.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/names.h"
#include "checkpoint/layers/runnable.h"
#include "checkpoint/layers/storage.h"
#include "formats/format.h"
#include "layers.h"
#include "quant/pack_transform.h"

namespace nybble::python {
namespace {

StoredActivations activations_of(const Layer& layer) {
  const auto scale =
      layer.has(Part::input_scale) ? std::optional(layer[Part::input_scale].floats()[0]) : std::nullopt;
  return {std::string(name(layer.activations)), scale, layer.input_scale_divides, layer.exact_tokens};
}

std::optional<std::tuple<nb::bytearray, TransformTuple>> packed_transform(const ShapeTuple& shape,
                                                                          const Extras& extras,
                                                                          bool of_output) {
  const Layer layer = with_extras({.shape = shape_of(shape)}, extras);
  const OwnedTransform owned = of_output ? output_transform(layer) : input_transform(layer);
  if (owned.is_empty()) return {};
  const Transform t = describe(owned.spec());
  return std::tuple(bytes_of(packed_bytes(owned.spec())),
                    TransformTuple(t.cols, t.block, t.has_matrix, t.rotation_layers));
}

/// Writes the plain checkpoint at `rest`, together with `layers`. Returns the notes and warnings.
std::vector<std::string> save(const std::string& rest, const std::vector<LayerTuple>& layers,
                              const std::string& settings, const std::string& destination, size_t shard_bytes,
                              const std::string& dialect) {
  Checkpoint checkpoint(rest, {.dialect = "plain"});
  checkpoint.settings = parse_json_object(settings);
  for (const LayerTuple& tuple : layers) {
    Layer& layer = checkpoint.layers.emplace_back(layer_of(tuple));
    if (auto bias = checkpoint.plain.extract(layer.module + ".bias"))
      layer.parts[Part::bias] = std::move(bias.mapped());
  }
  const nb::gil_scoped_release released;
  std::vector<std::string> notes =
      convert_checkpoint(checkpoint, destination, {}, {.dialect = dialect, .shard_bytes = shard_bytes}).notes;
  std::ranges::copy(suspicions(Checkpoint(destination)), std::back_inserter(notes));
  return notes;
}

/// Only the first `rows` rows, since ComfyUI pads.
int pack_layer(const Checkpoint& checkpoint, const Layer& layer, int64_t rows, nb::handle packed) {
  if (rows > layer.shape.rows || layer.experts > 0 || !layer.why_unsupported().empty())
    fail("{}: expected a layer that packs into {} rows", layer.module, rows);
  void* out = host_bytes(packed, "the packed weight",
                         weight_sizes({layer.shape.format, rows, layer.shape.cols}).packed);
  const nb::gil_scoped_release released;
  const int spread =
      naming(layer.module, [&] { return pack(read_piece(layer, {0, 0, rows}).view, out).scale_spread; });
  checkpoint.release_pages();
  return spread;
}

/// One matrix, in the portable form. Returns whether its row scales divide.
bool read_matrix(const Checkpoint& checkpoint, const Layer& layer, int64_t expert, const Arrays& out) {
  if (expert < 0 || expert >= layer.matrices() || !layer.why_unsupported().empty())
    fail("{}: expected a layer that runs and has a matrix {}", layer.module, expert);
  const OwnedWeight piece =
      naming(layer.module, [&] { return read_piece(layer, {expert, 0, layer.shape.rows}); });
  const WeightSizes sizes = weight_sizes(layer.shape);
  const auto copy = [](nb::handle to, const void* from, size_t bytes) {
    if (bytes > 0) std::memcpy(host_bytes(to, "a weight", bytes), from, bytes);
  };
  copy(std::get<0>(out), piece.view.codes, sizes.codes);
  copy(std::get<1>(out), piece.view.block_scales, sizes.block_scales);
  copy(std::get<2>(out), piece.view.row_scales, sizes.row_scales);
  checkpoint.release_pages();
  return piece.view.row_scales_divide;
}

}  // namespace

void bind_checkpoints(nb::module_& m) {
  nb::class_<Tensor>(m, "StoredTensor")
      .def_ro("name", &Tensor::name)
      .def_ro("dtype", &Tensor::dtype)
      .def_ro("shape", &Tensor::shape)
      .def("read_into", [](const Tensor& tensor, nb::handle out) {
        if (tensor.bytes() > 0)
          std::memcpy(host_bytes(out, "the output", tensor.bytes()), tensor.data, tensor.bytes());
      });
  nb::class_<Layer>(m, "Layer")
      .def_ro("module", &Layer::module)
      .def_prop_ro(
          "shape",
          [](const Layer& l) { return ShapeTuple(name(l.shape.format), l.shape.rows, l.shape.cols); })
      .def_ro("experts", &Layer::experts)
      .def_prop_ro("has_extras", &Layer::has_extras)
      .def_prop_ro("input_scales",
                   [](const Layer& l) {
                     return l.has(Part::input_scale) ? l[Part::input_scale].floats() : std::vector<float>();
                   })
      .def_prop_ro("obstacle", &Layer::why_unsupported)
      .def_prop_ro("activations", activations_of)
      .def_prop_ro("usable_input_scale", [](const Layer& layer) { return layer.usable_input_scale(); })
      .def_prop_ro("bias",
                   [](const Layer& layer) { return layer.has(Part::bias) ? &layer[Part::bias] : nullptr; })
      .def_prop_ro("extras",
                   [](const Layer& layer) {
                     std::vector<std::tuple<std::string_view, const Tensor*>> parts;
                     for (const Part part : extra_parts()) {
                       if (layer.has(part)) parts.emplace_back(name(part), &layer[part]);
                     }
                     return parts;
                   })
      .def_prop_ro("blocks",
                   [](const Layer& layer) {
                     const auto tuple = [](const BlockTransform& b) {
                       return BlocksTuple(b.size, b.transposed, b.unnormalised);
                     };
                     return std::tuple(tuple(layer.input_blocks), tuple(layer.output_blocks));
                   })
      .def_prop_ro("tensor_names", [](const Layer& layer) {
        std::vector<std::string> names;
        for (const auto& [part, tensor] : layer.parts) names.push_back(tensor.name);
        return names;
      });
  // Layers and tensors are references that keep their checkpoint, and so its mappings, alive.
  nb::class_<Checkpoint>(m, "Checkpoint")
      .def("__init__",
           [](Checkpoint* self, const std::string& path, const std::string& dialect,
              const std::string& nibbles) {
             try {
               new (self) Checkpoint(path, {dialect, nibbles});
             } catch (const fs::filesystem_error& error) {
               throw Error(error.what());
             }
           })
      .def_ro("dialect", &Checkpoint::dialect)
      .def_ro("layers", &Checkpoint::layers)
      .def_prop_ro("plain",
                   [](const Checkpoint& checkpoint) {
                     std::vector<const Tensor*> tensors;
                     for (const auto& [name, tensor] : checkpoint.plain) tensors.push_back(&tensor);
                     return tensors;
                   })
      .def_prop_ro("folder", [](const Checkpoint& c) { return c.folder.string(); })
      .def_prop_ro(
          "entry_file",
          [](const Checkpoint& c) { return (c.index.empty() ? c.shards.begin()->first : c.index).string(); })
      .def_prop_ro("settings", [](const Checkpoint& c) { return c.settings.dump(); })
      .def_ro("warnings", &Checkpoint::warnings)
      .def("check_sums", &Checkpoint::check_shard_sums, nb::call_guard<nb::gil_scoped_release>())
      .def("release_pages", &Checkpoint::release_pages)
      .def("read_matrix", read_matrix)
      .def("pack", pack_layer);
  m.def("save", save);
  m.def("extra_names", [] {
    std::vector<std::string_view> names;
    for (const Part part : extra_parts()) names.push_back(name(part));
    return names;
  });
  m.def("packed_transform", packed_transform);
  m.def("correction", [](const ShapeTuple& shape, const Extras& extras) {
    const Correction correction = correction_of(with_extras({.shape = shape_of(shape)}, extras));
    return std::tuple(bytes_of(correction.down), bytes_of(correction.up));
  });
  m.def("fold", [](const LayerTuple& tuple, nb::handle out) {
    const Layer layer = layer_of(tuple);
    const auto [format, rows, cols] = layer.shape;
    read_dense(layer, {0, 0, rows}, {host_bytes(out, "the output", rows * cols * 4), DType::f32, rows, cols});
  });
  m.def("manifest_names", [] {
    std::vector<std::string> names;
    for (const Dialect* dialect : dialects()) {
      if (dialect->manifest != nullptr) names.emplace_back(dialect->manifest);
    }
    return names;
  });
  m.def("s2_pro_name", dialect::kS2Pro.rename);
  m.def("some_of", some_of);
  m.def("matches", matches);
  m.def("reason_to_keep", [](const std::string& module) { return reason_to_keep(module, {}); });
}

}  // namespace nybble::python
