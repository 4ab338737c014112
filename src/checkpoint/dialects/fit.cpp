#include "checkpoint/dialects/fit.h"

#include <algorithm>
#include <cmath>

#include "formats/format.h"
#include "formats/input.h"

namespace nybble {
namespace {

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::equal(a, b, {}, bits_of, bits_of);
}

/// `from`'s values under the name, type and shape of `to`.
Tensor carried(const Tensor& from, const TensorSpec& to, bool invert, bool may_round) {
  if (from.elements() != to.elements())
    fail("{} has {} values, and its place takes {}", from.name, from.elements(), to.elements());
  if (from.dtype == to.dtype && !invert) return {to, from.data, from.owner};
  if (!to.float_type()) return Tensor::of(to, from.integers());  // Indices, which check_layer() has bounded.
  std::vector<float> values = from.floats();
  if (invert) std::ranges::transform(values, values.begin(), [](float value) { return 1 / value; });
  Tensor cast = Tensor::of(to, values);
  if (!may_round && !same_bits(cast.floats(), values))
    fail("{} ({}) is not exact in {}", from.name, from.dtype, to.dtype);
  return cast;
}

void check_row_scales(const Layer& layer, const Layer& target) {
  const Tensor& scales = layer[Part::row_scales];
  if (!target.has(Part::row_scales) || target[Part::row_scales].elements() < scales.elements()) {
    fail("there is no place for the {} scales of {}", scales.elements(), scales.name);
  }
  if (layer.row_scales_divide == target.row_scales_divide) return;
  for (const float scale : scales.floats()) {
    if (!std::isnormal(1 / scale)) fail("{} is {}, and its place takes the reciprocal", scales.name, scale);
  }
}

}  // namespace

Layer fit(const Layer& layer, const Dialect& dialect, bool lossy) {
  if (std::ranges::count(dialect.formats, layer.shape.format) == 0) {
    std::vector<std::string_view> names;
    for (const Format format : dialect.formats) names.push_back(name(format));
    fail("expected {}, found {}", fmt::join(names, " or "), name(layer.shape.format));
  }
  weight_sizes(layer.shape);  // Throws if the format cannot hold it.
  Layer target = dialect.lay_out(layer);
  if (layer.has(Part::row_scales)) check_row_scales(layer, target);
  for (const auto& [part, tensor] : layer.parts) {
    if (part <= Part::row_scales) continue;
    const bool is_input_scale = part == Part::input_scale;
    if (target.has(part)) {
      target.parts[part] = carried(tensor, target[part],
                                   is_input_scale && layer.input_scale_divides != target.input_scale_divides,
                                   lossy && part == Part::bias);
    } else if (!is_input_scale || !(lossy || tensor.name.empty())) {
      fail("there is no place for {}", tensor.name);
    }
  }
  if (target.input_blocks != layer.input_blocks || target.output_blocks != layer.output_blocks) {
    fail("there is no place for its Hadamard or block transform");
  }
  return target;
}

Layer in_format(const Layer& layer, Format format, bool lossy) {
  Layer changed = layer;
  changed.shape.format = format, changed.e5m2 = changed.row_scales_divide = false;
  changed.code_layout = changed.scale_layout = Layout::linear;
  for (const Part part : {Part::codes, Part::block_scales, Part::row_scales}) changed.parts.erase(part);

  const bool suits_any =
      layer.activations == Activations::fp8 || layer.activations == Activations::fp8_tensor;
  if (format == layer.shape.format || suits_any || layer.activations == mode_like(format)) return changed;
  if (layer.has(Part::input_scale) && !lossy)
    fail("{} is of no use with {}", layer[Part::input_scale].name, name(format));
  changed.parts.erase(Part::input_scale);
  changed.activations = Activations::automatic, changed.input_scale_divides = false;
  return changed;
}

}  // namespace nybble
