#include "layers.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/runnable.h"
#include "checkpoint/layers/views.h"
#include "formats/input.h"
#include "formats/slices.h"
#include "quant/pack_transform.h"

namespace nybble::python {

Tensor stored_tensor(const std::string& name, const TorchTensor& given) {
  const std::shared_ptr<TorchTensor> held(new TorchTensor(contiguous(given)), [](TorchTensor* tensor) {
    const nb::gil_scoped_acquire gil;  // Writers run without it.
    delete tensor;
  });
  const TensorView view(*held, "a tensor to store");
  const TensorSpec spec{name, view.stored_type(), view.shape()};
  return {spec, static_cast<const char*>(host_bytes(*held, "a tensor to store", spec.bytes())), held};
}

namespace {

/// Transforms and corrections by the names of their parts, and "blocks", which is I64 [input, output][size,
/// transposed, unnormalised].
using Extras = std::map<std::string, TorchTensor>;
constexpr const char* kBlocks = "blocks";

/// What a checkpoint says of one matrix's input.
struct StoredActivations {
  Activations mode;
  std::optional<float> scale;
  bool divides;
  int64_t exact_tokens;

  float scale_for(Activations running) const {
    return scale && running == mode && has_tensor_scale(mode) ? usable_scale(*scale, divides) : 0;
  }
};

std::vector<Part> extra_parts() {
  std::vector<Part> parts;
  for (int i = static_cast<int>(Part::channel_scales); i <= static_cast<int>(Part::output_permutation); ++i)
    parts.push_back(static_cast<Part>(i));
  return parts;
}

Layer with_extras(Layer layer, const Extras& extras) {
  const auto named = [&](std::string_view part) {
    return formatted("{}{}weight_{}", layer.module, layer.module.empty() ? "" : ".", part);
  };
  if (const auto found = extras.find(kBlocks); found != extras.end()) {
    const Tensor blocks = stored_tensor(named(kBlocks), found->second);
    if (blocks.dtype != "I64" || blocks.shape != Shape{2, 3})
      fail("expected blocks of I64 [2, 3], found {}", blocks.type_and_shape());
    const std::vector<int64_t> v = blocks.integers();
    layer.input_blocks = {v[0], v[1] != 0, v[2] != 0}, layer.output_blocks = {v[3], v[4] != 0, v[5] != 0};
  }
  for (const Part part : extra_parts()) {
    if (const auto found = extras.find(std::string(name(part))); found != extras.end())
      layer.parts[part] = stored_tensor(named(name(part)), found->second);
  }
  check_extras(layer);
  return layer;
}

void make_layer(Layer* self, const std::string& module, const WeightValue& weight,
                const StoredActivations& activations, const Extras& extras) {
  Layer layer{.module = module,
              .shape = weight.shape,
              .row_scales_divide = weight.divide,
              .input_scale_divides = activations.divides,
              .activations = activations.mode,
              .exact_tokens = activations.exact_tokens};
  const WeightSizes sizes = weight_sizes(layer.shape);
  const auto put = [&](Part part, const TorchTensor& tensor, size_t bytes) {
    if (bytes == 0) return;
    Tensor& stored = layer.parts[part] = stored_tensor(formatted("{}.weight_{}", module, name(part)), tensor);
    if (stored.bytes() != bytes) fail("{}: expected {} bytes, found {}", stored.name, bytes, stored.bytes());
    stored.shape = {stored.elements()};
  };
  put(Part::codes, weight.codes, sizes.codes);
  put(Part::block_scales, weight.block_scales, sizes.block_scales);
  put(Part::row_scales, weight.row_scales, sizes.row_scales);
  shrink_row_scales(layer);
  if (activations.scale)
    layer.parts[Part::input_scale] =
        Tensor::of({module + ".input_scale", "F32", {}}, std::vector{*activations.scale});
  new (self) Layer(with_extras(std::move(layer), extras));
}

TorchTensor tensor_of(const Tensor& stored) {
  TorchTensor tensor = naming(stored.name, [&] { return empty_on_cpu(stored.shape, stored.dtype); });
  if (stored.bytes() > 0)
    std::memcpy(host_bytes(tensor, "the output", stored.bytes()), stored.data, stored.bytes());
  return tensor;
}

std::map<std::string, Tensor> stored_extras(const Layer& layer) {
  std::map<std::string, Tensor> extras;
  for (const Part part : extra_parts()) {
    if (layer.has(part)) extras.emplace(name(part), layer[part]);
  }
  const BlockTransform &in = layer.input_blocks, &out = layer.output_blocks;
  if (in.size > 0 || out.size > 0)
    extras[kBlocks] =
        Tensor::of({"", "I64", {2, 3}}, std::vector<int64_t>{in.size, in.transposed, in.unnormalised,
                                                             out.size, out.transposed, out.unnormalised});
  return extras;
}

StoredActivations activations_of(const Layer& layer) {
  const std::vector<float> scales =
      layer.has(Part::input_scale) ? layer[Part::input_scale].floats() : std::vector<float>();
  return {layer.activations, scales.empty() ? std::nullopt : std::optional(scales[0]),
          layer.input_scale_divides, layer.exact_tokens};
}

TorchTensor dense_weight(const Layer& layer, const std::string& stored_type) {
  constexpr int64_t kPieceElements = 1 << 24;
  TorchTensor dense = empty_on_cpu({layer.shape.rows, layer.shape.cols}, stored_type);
  const MutableMatrix whole = TensorView(dense, "the output").matrix();
  for (const Piece& piece : pieces_of(layer, kPieceElements)) {
    if (piece.expert > 0) fail("{}: expected one matrix, found a stack", layer.module);
    naming_piece(layer.source_name(), layer, piece,
                 [&] { read_dense(layer, piece, row_slice(whole, piece.first, piece.rows)); });
  }
  return dense;
}

using Rows = std::optional<std::vector<int64_t>>;
using Columns = std::optional<std::pair<int64_t, int64_t>>;

/// Some rows and a range of columns, both in whole tiles of scales. It touches no other codes in the file.
WeightValue weight_of_matrix(const Layer& layer, const Rows& some_rows, const Columns& columns) {
  if (layer.experts > 0 || !layer.is_packed() || !layer.why_unsupported().empty())
    fail("{}: expected one matrix that runs", layer.module);
  const auto [format, all_rows, all_cols] = layer.shape;
  std::vector<int64_t> rows = some_rows.value_or(std::vector<int64_t>(all_rows));
  if (!some_rows) std::iota(rows.begin(), rows.end(), 0);
  const auto [first, end] = columns.value_or(std::pair(0, all_cols));
  const FormatTraits traits = traits_of(format);
  const bool has_scales = traits.block_scale != BlockScale::none;
  if (rows.empty() || std::ranges::min(rows) < 0 || std::ranges::max(rows) >= all_rows || first < 0 ||
      first >= end || end > all_cols || (has_scales && first % traits.block_cols != 0)) {
    fail("{}: expected whole blocks of its {} x {} weight, found columns {} to {}", layer.module, all_rows,
         all_cols, first, end);
  }
  const int64_t top = std::ranges::min(rows) / kScaleTile * kScaleTile;
  const Piece span{0, top, std::min(round_up(std::ranges::max(rows) + 1, kScaleTile), all_rows) - top};
  const OwnedWeight piece = naming(layer.module, [&] { return read_piece(layer, span); });

  const WeightShape shape{format, std::ssize(rows), end - first};
  WeightValue weight = WeightValue::empty(shape, nb::str("cpu"));
  const MutableWeight out = weight.beside({});
  const auto copy = [](void* to, int64_t at, const void* from, int64_t source, int64_t bytes) {
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + source, bytes);
  };
  const int64_t per_byte = is_fp4(format) ? 2 : 1, scale_bytes = has_byte_scales(format) ? 1 : sizeof(float);
  for (int64_t i = 0; i < shape.rows; ++i) {
    const int64_t row = rows[i] - top;
    copy(out.codes, i * shape.cols / per_byte, piece.view.codes, (row * all_cols + first) / per_byte,
         shape.cols / per_byte);
    copy(out.row_scales, i * sizeof(float), piece.view.row_scales, row * sizeof(float), sizeof(float));
    if (!has_scales) continue;
    copy(out.block_scales, scale_index(shape, i, 0) * scale_bytes, piece.view.block_scales,
         scale_index(piece.view.shape, row, first) * scale_bytes, scale_cols(shape) * scale_bytes);
  }
  weight.divide = piece.view.row_scales_divide;
  return weight;
}

Layer chunk_of(const Layer& layer, const std::string& module, int64_t index, int64_t count) {
  if (count < 1 || index < 0 || index >= count || layer.shape.rows % count != 0)
    fail("{}: expected {} equal runs of rows, found {} rows", layer.module, count, layer.shape.rows);
  Run run = run_of(std::make_shared<Layer>(layer));
  run.rows /= count, run.first = index * run.rows;
  return view_of(module, {{run}}, false);
}

Layer concatenated(const std::string& module, const std::vector<Layer>& layers) {
  std::vector<Run> runs;
  for (const Layer& layer : layers) runs.push_back(run_of(std::make_shared<Layer>(layer)));
  if (runs.empty()) fail("{}: expected layers to join, found none", module);
  return view_of(module, {one_after_another(runs)}, false);
}

std::optional<TransformValue> packed_transform(const WeightShape& shape, const Extras& extras,
                                               bool of_output) {
  const Layer layer = with_extras({.shape = shape}, extras);
  const OwnedTransform owned = of_output ? output_transform(layer) : input_transform(layer);
  if (owned.is_empty()) return {};
  const std::vector<std::byte> bytes = packed_bytes(owned.spec());
  return TransformValue{
      tensor_of({{"", "U8", {std::ssize(bytes)}}, reinterpret_cast<const char*>(bytes.data())}),
      describe(owned.spec())};
}

std::optional<std::pair<TorchTensor, TorchTensor>> correction(const WeightShape& shape,
                                                              const Extras& extras) {
  const Correction c = correction_of(with_extras({.shape = shape}, extras));
  if (c.rank == 0) return {};
  return std::pair(tensor_of(Tensor::of({"", "F32", {c.rank, shape.cols}}, c.down)),
                   tensor_of(Tensor::of({"", "F32", {shape.rows, c.rank}}, c.up)));
}

}  // namespace

void bind_layers(nb::module_& m) {
  nb::class_<StoredActivations>(m, "StoredActivations", "What a checkpoint says of one matrix's input.")
      .def(
          "__init__",
          [](StoredActivations* self, std::string_view mode, std::optional<float> scale, bool divides,
             int64_t exact_tokens) {
            new (self) StoredActivations{as_stored(parse_activations(mode)), scale, divides, exact_tokens};
          },
          "mode"_a, "scale"_a = nb::none(), "divides"_a = false, "exact_tokens"_a = 0)
      .def_prop_ro("mode", [](const StoredActivations& stored) { return name(stored.mode); })
      .def_ro("scale", &StoredActivations::scale)
      .def_ro("divides", &StoredActivations::divides)
      .def_ro("exact_tokens", &StoredActivations::exact_tokens)
      .def(
          "scale_for",
          [](const StoredActivations& stored, std::string_view mode) {
            return stored.scale_for(parse_activations(mode));
          },
          "mode"_a, "The multiplier for running in that mode. Zero if it has to be measured.");
  nb::class_<Tensor>(m, "StoredTensor")
      .def_ro("name", &Tensor::name)
      .def_ro("shape", &Tensor::shape)
      .def_ro("stored_type", &Tensor::dtype)
      .def_prop_ro(
          "dtype",
          [](const Tensor& tensor) { return naming(tensor.name, [&] { return torch_type(tensor.dtype); }); })
      .def("read", tensor_of);
  nb::class_<Layer>(m, "Layer")
      .def("__init__", make_layer, "module"_a, "weight"_a, "activations"_a, "extras"_a)
      .def_ro("module", &Layer::module)
      .def_ro("shape", &Layer::shape)
      .def_ro("experts", &Layer::experts)
      .def_prop_ro(
          "is_transposed", [](const Layer& layer) { return is_transposed(layer.dense_form); },
          "Whether the plain model holds it as [inputs, outputs], as a Conv1D does.")
      .def_prop_ro("why_unsupported", &Layer::why_unsupported)
      .def_prop_ro(
          "bias",
          [](const Layer& layer) {
            return layer.has(Part::bias) ? std::optional(layer[Part::bias]) : std::nullopt;
          },
          nb::rv_policy::move)
      .def_prop_ro("extras", stored_extras, nb::rv_policy::move)
      .def_prop_ro("input_block", [](const Layer& layer) { return layer.input_blocks.size; })
      .def_prop_ro("output_block", [](const Layer& layer) { return layer.output_blocks.size; })
      .def_prop_ro("tensor_names",
                   [](const Layer& layer) {
                     std::vector<std::string> names;
                     for (const auto& [part, tensor] : layer.parts) names.push_back(tensor.name);
                     return names;
                   })
      .def_prop_ro(
          "owner",
          [](const Layer& layer) {
            const auto place = expert_place(layer);
            return place ? std::optional(place->owner) : std::nullopt;
          },
          "The module that would hold it among its experts.")
      .def("activations", activations_of)
      .def("weight", weight_of_matrix, "rows"_a = nb::none(), "columns"_a = nb::none())
      .def(
          "renamed", [](Layer layer, const std::string& module) { return layer.module = module, layer; },
          "module"_a)
      .def("chunk", chunk_of, "module"_a, "index"_a, "count"_a, "One of `count` equal runs of its rows.")
      .def_static("concatenate", concatenated, "module"_a, "layers"_a)
      .def("dense", dense_weight, "stored_type"_a = "F32", "With its transforms and corrections folded in.");
  m.def("extra_names", [] {
    std::vector<std::string_view> names{kBlocks};
    for (const Part part : extra_parts()) names.push_back(name(part));
    return names;
  });
  m.def("packed_transform", packed_transform, "shape"_a, "extras"_a, "of_output"_a);
  m.def("correction", correction, "shape"_a, "extras"_a,
        "All corrections as one pair of matrices: down and up.");
}

}  // namespace nybble::python
