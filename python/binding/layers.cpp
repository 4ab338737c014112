#include "layers.h"

#include <algorithm>

#include "formats/format.h"

namespace nybble::python {

std::vector<Part> extra_parts() {
  std::vector<Part> parts;
  for (int i = static_cast<int>(Part::channel_scales); i <= static_cast<int>(Part::output_permutation); ++i) {
    parts.push_back(static_cast<Part>(i));
  }
  return parts;
}

Layer with_extras(Layer layer, const Extras& extras) {
  const auto& [parts, input, output] = extras;
  layer.input_blocks = std::make_from_tuple<BlockTransform>(input);
  layer.output_blocks = std::make_from_tuple<BlockTransform>(output);
  for (const Part part : extra_parts()) {
    for (const auto& [role, dtype, shape, tensor] : parts) {
      if (role != name(part)) continue;
      const TensorSpec spec{formatted("{}{}weight_{}", layer.module, layer.module.empty() ? "" : ".", role),
                            dtype, shape};
      layer.parts[part] = {
          spec, static_cast<const char*>(host_bytes(tensor, "a transform or correction", spec.bytes()))};
    }
  }
  check_extras(layer);
  return layer;
}

Layer layer_of(const LayerTuple& tuple) {
  const auto& [module, shape_tuple, arrays, divide, activations, extras, stacking] = tuple;
  const auto& [mode, input_scale, input_scale_divides, exact_tokens] = activations;
  Layer layer{.module = module,
              .shape = shape_of(shape_tuple),
              .row_scales_divide = divide,
              .input_scale_divides = input_scale_divides,
              .activations = parse_activations(mode),
              .exact_tokens = exact_tokens};
  if (stacking) {
    const auto& [experts, transposed, scales] = *stacking;
    layer.experts = experts, layer.dense_form = transposed ? DenseForm::bare_transposed : DenseForm::bare;
    if (!scales.empty())
      layer.parts[Part::input_scale] =
          Tensor::of({module + ".input_scale", "F32", {std::ssize(scales)}}, scales);
  }
  Format& format = layer.shape.format;
  const WeightSizes sizes = weight_sizes(layer.shape);
  const auto part = [&](Part which, const char* dtype, size_t count, nb::handle tensor) -> Tensor& {
    const TensorSpec spec{formatted("{}.weight_{}", std::get<0>(tuple), name(which)),
                          dtype,
                          {layer.matrices() * static_cast<int64_t>(count)}};
    return layer.parts[which] = {spec,
                                 static_cast<const char*>(host_bytes(tensor, "a weight", spec.bytes()))};
  };
  part(Part::codes, "U8", sizes.codes, std::get<0>(arrays));
  if (has_byte_scales(format)) part(Part::block_scales, "U8", sizes.block_scales, std::get<1>(arrays));
  if (format == Format::fp8_block)
    part(Part::block_scales, "F32", sizes.block_scales / 4, std::get<1>(arrays));
  Tensor& row_scales = part(Part::row_scales, "F32", layer.shape.rows, std::get<2>(arrays));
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
  if (least == 1 && most == 1 && format != Format::fp8 && !has_tensor_scale(format))
    layer.parts.erase(Part::row_scales), layer.row_scales_divide = false;
  if (input_scale)
    layer.parts[Part::input_scale] =
        Tensor::of({module + ".input_scale", "F32", {}}, std::vector{*input_scale});
  return with_extras(std::move(layer), extras);
}

}  // namespace nybble::python
