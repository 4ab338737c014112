#include "checkpoint/layers/layer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "checkpoint/layers/storage.h"
#include "formats/shape.h"
#include "formats/transform.h"
#include "support/fail.h"

namespace nybble {
namespace {

bool is_extra(Part part) { return part >= Part::channel_scales; }

[[noreturn]] void fail_part(const Tensor& tensor, std::string_view expected) {
  fail("expected {} in {}, found {}", expected, tensor.name, tensor.type_and_shape());
}

void expect_floats(const Layer& layer, Part part, std::initializer_list<int64_t> counts) {
  if (!layer.has(part)) return;
  const Tensor& tensor = layer[part];
  if (tensor.float_type() && std::ranges::count(counts, tensor.elements()) > 0) return;
  fail_part(tensor, formatted("{} floats", fmt::join(std::set(counts), " or ")));
}

void expect_float_matrix(const Tensor& tensor, const Shape& shape) {
  if (!tensor.float_type() || tensor.shape != shape)
    fail_part(tensor, formatted("floats of shape {}", shape));
}

/// The leading dimension of the first of two parts that only come together. Empty if neither is there.
std::optional<int64_t> length_of_pair(const Layer& layer, Part first, Part second) {
  if (!layer.has(first) && !layer.has(second)) return {};
  if (layer.has(first) != layer.has(second)) {
    const bool lacks_first = layer.has(second);
    fail("expected its {} beside {}, found none", name(lacks_first ? first : second),
         layer[lacks_first ? second : first].name);
  }
  if (layer[first].shape.empty()) fail_part(layer[first], "an array");
  return layer[first].shape[0];
}

void expect_permutations(const Tensor& tensor, const Shape& shape, int64_t group) {
  if (tensor.shape != shape) fail_part(tensor, formatted("integers of shape {}", shape));
  const std::vector<int64_t> values = tensor.integers();
  std::vector<int64_t> last_seen(group, -1);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (values[i] >= 0 && values[i] < group && std::exchange(last_seen[values[i]], i / group) != i / group)
      continue;
    fail("expected permutations of 0 to {} in {}, found {} at element {}", group - 1, tensor.name, values[i],
         i);
  }
}

void check_weight(const Layer& layer) {
  check_shape(layer.shape);
  const Format format = layer.shape.format;
  const int64_t matrices = layer.matrices();
  if (!layer.has(Part::codes) || layer.has(Part::block_scales) != (scale_rows(layer.shape) > 0)) {
    fail("expected codes, and block scales just if {} has them", name(format));
  }
  if (layer.e5m2 && format != Format::fp8_tensor)
    fail("expected one scale for E5M2 codes, found {}", name(format));
  for (const Part part : {Part::codes, Part::block_scales}) {
    if (!layer.has(part)) continue;
    const Tensor& tensor = layer[part];
    if (part == Part::block_scales && format == Format::fp8_block) {
      const auto tiles = static_cast<int64_t>(tensor.floats().size());
      if (tiles % matrices == 0 && tiles / matrices == scale_rows(layer.shape) * scale_cols(layer.shape))
        continue;
    } else if (tensor.bytes() % matrices == 0 && tensor.bytes() / matrices >= stored_bytes(layer, part)) {
      continue;
    }
    fail_part(tensor, formatted("the {} of {} {} x {}", name(part), name(format), layer.shape.rows,
                                layer.shape.cols));
  }
  expect_floats(layer, Part::row_scales,
                {1, matrices, format == Format::fp8_tensor ? 1 : matrices * layer.shape.rows});
  expect_floats(layer, Part::input_scale, {1, matrices});
}

void check_blocks(const Layer& layer, int64_t size, int64_t width, Part matrix, Part permutation) {
  if (size == 0 && !layer.has(matrix) && !layer.has(permutation)) return;
  if (size < 1 || width % size != 0)
    fail("expected a transform whose size divides {}, found {}", width, size);
  if (layer.has(matrix)) {
    expect_float_matrix(layer[matrix], {size, size});
  } else if (!std::has_single_bit(static_cast<uint64_t>(size))) {
    fail("expected a Hadamard transform whose size is a power of two, found {}", size);
  }
  if (layer.has(permutation)) expect_permutations(layer[permutation], {size}, size);
}

}  // namespace

std::string_view name(Part part) {
  constexpr std::string_view kNames[] = {
      "codes",          "block_scales",      "row_scales",     "bias",
      "input_scale",    "channel_scales",    "rotation_pairs", "rotation_angles",
      "residual_down",  "residual_up",       "low_rank_down",  "low_rank_up",
      "sparse_indices", "sparse_weight",     "input_matrix",   "input_permutation",
      "output_matrix",  "output_permutation"};
  return kNames[static_cast<int>(part)];
}

size_t Layer::bytes() const {
  size_t total = 0;
  for (const auto& [part, tensor] : parts)
    total += part == Part::bias || tensor.name.empty() ? 0 : tensor.bytes();
  return total;
}

bool Layer::has_extras() const {
  return input_blocks.size > 0 || output_blocks.size > 0 ||
         (!parts.empty() && is_extra(parts.rbegin()->first));
}

Layer Layer::without_extras() const {
  Layer layer = *this;
  layer.input_blocks = layer.output_blocks = {};
  std::erase_if(layer.parts, [](const auto& entry) { return is_extra(entry.first); });
  return layer;
}

std::string Layer::why_unsupported() const {
  if (experts > 0 && !expert_place(module, true))
    return "a stack of experts that is none of gate, up and down";
  return e5m2 ? "E5M2 codes" : int8 ? "INT8 codes" : "";
}

std::string Layer::source_name() const {
  const Layer* source = runs.size() == 1 && runs[0].size() == 1 ? runs[0][0].from.get() : this;
  return source->unquantized && source->experts == experts ? source->unquantized->name : module;
}

TensorSpec Layer::dense_spec(DType dtype) const {
  const bool is_bare = dense_form == DenseForm::bare || dense_form == DenseForm::bare_transposed;
  TensorSpec spec{is_bare ? module : module + ".weight", safetensors_name(dtype), {shape.rows, shape.cols}};
  if (is_transposed(dense_form)) std::ranges::reverse(spec.shape);
  if (experts > 0) spec.shape.insert(spec.shape.begin(), experts);
  return spec;
}

float Layer::usable_input_scale(std::optional<int64_t> expert) const {
  if (!has(Part::input_scale)) return 0;
  std::vector<float> scales = (*this)[Part::input_scale].floats();
  if (expert) scales = {scales[*expert % scales.size()]};
  float largest = 0;
  for (const float stored : scales) {
    const float scale = usable_scale(stored, input_scale_divides);
    if (scale == 0) return 0;
    largest = std::max(largest, scale);
  }
  return largest;
}

void shrink_row_scales(Layer& layer) {
  Format& format = layer.shape.format;
  Tensor& row_scales = layer.parts[Part::row_scales];
  const std::vector<float> scales = row_scales.floats();
  const auto [least, most] = std::ranges::minmax(scales);
  std::vector<float> of_experts;
  bool varies = false;  // Within a matrix.
  for (int64_t i = 0; i < std::ssize(scales); ++i) {
    if (i % layer.shape.rows == 0) of_experts.push_back(scales[i]);
    varies |= scales[i] != of_experts.back();
  }
  if (varies && format == Format::fp8_tensor) format = Format::fp8;
  if (!varies && format != Format::fp8) {
    row_scales = Tensor::of({row_scales.name, "F32", {layer.matrices()}}, of_experts);
    if (least == most) row_scales.shape = {};
  }
  if (least == 1 && most == 1 && traits_of(format).row_scale == RowScale::none)
    layer.parts.erase(Part::row_scales), layer.row_scales_divide = false;
}

void check_extras(const Layer& layer) {
  const auto [format, rows, cols] = layer.shape;
  if (layer.experts > 0 && (layer.has_extras() || layer.has(Part::bias))) {
    fail("expected no transform or correction on a stack of experts");
  }
  expect_floats(layer, Part::bias, {rows});
  expect_floats(layer, Part::channel_scales, {cols});
  check_blocks(layer, layer.input_blocks.size, cols, Part::input_matrix, Part::input_permutation);
  check_blocks(layer, layer.output_blocks.size, rows, Part::output_matrix, Part::output_permutation);
  if (const auto count = length_of_pair(layer, Part::rotation_pairs, Part::rotation_angles)) {
    if (*count < 1 || *count > kMaxRotationLayers || cols % kRotationGroup != 0) {
      fail("expected 1 to {} layers of rotations on a multiple of {} columns, found {} on {}",
           kMaxRotationLayers, kRotationGroup, *count, cols);
    }
    expect_permutations(layer[Part::rotation_pairs], {*count, cols}, kRotationGroup);
    expect_float_matrix(layer[Part::rotation_angles], {*count, cols / 2});
  }
  for (const auto& [down, up] :
       {std::pair{Part::residual_down, Part::residual_up}, {Part::low_rank_down, Part::low_rank_up}}) {
    if (const auto rank = length_of_pair(layer, down, up)) {
      expect_float_matrix(layer[down], {*rank, cols});
      expect_float_matrix(layer[up], {rows, *rank});
    }
  }
  if (const auto count = length_of_pair(layer, Part::sparse_indices, Part::sparse_weight)) {
    const Tensor& indices = layer[Part::sparse_indices];
    if (indices.shape.size() != 1) fail_part(indices, "a list of columns");
    expect_float_matrix(layer[Part::sparse_weight], {rows, *count});
    for (const int64_t index : indices.integers()) {
      if (index < 0 || index >= cols)
        fail("expected columns below {} in {}, found {}", cols, indices.name, index);
    }
  }
}

void check_layer(const Layer& layer) {
  check_weight(layer);
  check_extras(layer);
}

}  // namespace nybble
