#include "checkpoint/dialects/fit.h"

#include <algorithm>
#include <cmath>

#include "formats/format.h"
#include "formats/input.h"

namespace nybble {
namespace {

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::equal(a, b, [](float x, float y) { return bits_of(x) == bits_of(y); });
}

/// Gives a part of `target` the values of `from`, under the name, type and shape that it has.
void carry(const Tensor& from, Fit& target, Part part, bool invert, bool may_round) {
  Tensor& to = target.parts[part];
  if (from.elements() != to.elements()) {
    target.refuse("{} has {} values, and its place takes {}", from.name, from.elements(), to.elements());
  } else if (from.dtype == to.dtype && !invert) {
    to.data = from.data, to.owner = from.owner;
  } else if (!to.float_type()) {
    to = Tensor::of(to, from.integers());  // Indices, which check_layer() has bounded.
  } else {
    std::vector<float> values = from.floats();
    if (invert) std::ranges::transform(values, values.begin(), [](float value) { return 1 / value; });
    to = Tensor::of(to, values);
    if (!may_round && !same_bits(to.floats(), values))
      target.refuse("{} ({}) is not exact in {}", from.name, from.dtype, to.dtype);
  }
}

void check_row_scales(const Layer& layer, Fit& target) {
  const Tensor& scales = layer[Part::row_scales];
  if (!target.has(Part::row_scales) || target[Part::row_scales].elements() < scales.elements())
    target.refuse("there is no place for the {} scales of {}", scales.elements(), scales.name);
  if (layer.row_scales_divide == target.row_scales_divide) return;
  for (const float scale : scales.floats()) {
    if (!std::isnormal(1 / scale))
      target.refuse("{} is {}, and its place takes the reciprocal", scales.name, scale);
  }
}

}  // namespace

Fit fit(const Layer& layer, const Dialect& dialect, bool lossy) {
  const auto [format, rows, cols] = layer.shape;
  if (std::ranges::count(dialect.formats, format) == 0) {
    std::vector<std::string_view> names;
    for (const Format other : dialect.formats) names.push_back(name(other));
    return Fit().refuse("expected {}, found {}", fmt::join(names, " or "), name(format));
  }
  if (cols % block_size(format) != 0)
    return Fit().refuse("its width, {}, is not a multiple of {}", cols, block_size(format));
  Fit target = dialect.lay_out(layer);
  if (!target) return target;
  if (layer.has(Part::row_scales)) check_row_scales(layer, target);
  for (const auto& [part, tensor] : layer.parts) {
    if (part <= Part::row_scales) continue;
    const bool is_input_scale = part == Part::input_scale;
    if (target.has(part)) {
      carry(tensor, target, part, is_input_scale && layer.input_scale_divides != target.input_scale_divides,
            lossy && part == Part::bias);
    } else if (!is_input_scale || !(lossy || tensor.name.empty())) {
      target.refuse("there is no place for {}", tensor.name);
    }
  }
  if (target.input_blocks != layer.input_blocks || target.output_blocks != layer.output_blocks)
    target.refuse("there is no place for its Hadamard or block transform");
  return target;
}

Fit fit_in_format(const Layer& layer, Format format, const Dialect& dialect, bool lossy) {
  Layer changed = layer;
  changed.shape.format = format, changed.e5m2 = changed.row_scales_divide = false;
  changed.code_layout = changed.scale_layout = Layout::linear;
  for (const Part part : {Part::codes, Part::block_scales, Part::row_scales}) changed.parts.erase(part);

  const bool suits_any =
      layer.activations == Activations::fp8 || layer.activations == Activations::fp8_tensor;
  if (format != layer.shape.format && !suits_any && layer.activations != mode_like(format)) {
    if (layer.has(Part::input_scale) && !lossy)
      return Fit().refuse("{} is of no use with {}", layer[Part::input_scale].name, name(format));
    changed.parts.erase(Part::input_scale);
    changed.activations = Activations::automatic, changed.input_scale_divides = false;
  }
  return fit(changed, dialect, lossy);
}

bool holds_rows(const Layer& layer, int64_t rows, const Dialect& dialect) {
  if (rows >= layer.shape.rows || layer.experts > 0) return rows == layer.shape.rows;
  Layer shorter = layer;
  shorter.shape.rows = rows;
  return dialect.lay_out(shorter)[Part::codes].shape[0] == layer.shape.rows;
}

bool lacks_input_scale(const Layer& layer, const Dialect& dialect) {
  if (!has_tensor_scale(layer.activations) || layer.usable_input_scale() > 0) return false;
  if (layer.has(Part::input_scale)) return true;
  const Fit unscaled = dialect.lay_out(layer);
  return !unscaled || unscaled.activations != layer.activations;
}

Layer fit_new(Layer layer, const Dialect& dialect) {
  Fit target = fit(layer, dialect);
  if (!target && layer.shape.format == Format::fp8_tensor &&
      std::ranges::count(dialect.formats, Format::fp8) > 0) {
    layer.shape.format = Format::fp8;
    target = fit(layer, dialect);
  }
  if (!target) fail("{}: {} cannot hold it: {}", layer.module, dialect.name, target.refusal);
  return target;
}

}  // namespace nybble
