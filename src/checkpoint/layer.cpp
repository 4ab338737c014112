#include "checkpoint/layer.h"

#include "formats/format.h"

namespace nybble {
namespace {

std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.elements());
  read_floats({tensor.data, tensor.float_type().value(), 1, tensor.elements()}, 0, 0, tensor.elements(),
              values.data());
  return values;
}

}  // namespace

std::vector<Tensor> Layer::tensors() const {
  std::vector<Tensor> all{codes};
  for (const auto* tensor : {&block_scales, &row_scales, &input_scale}) {
    if (*tensor) all.push_back(**tensor);
  }
  return all;
}

size_t Layer::bytes() const {
  size_t total = 0;
  for (const Tensor& tensor : tensors()) total += tensor.bytes();
  return total;
}

LayerWeight::LayerWeight(const Layer& layer)
    : layer_(layer), row_scales_(layer.row_scales ? floats_of(*layer.row_scales) : std::vector{1.F}) {
  if (row_scales_.size() == 1) row_scales_ = std::vector(layer.shape.rows, row_scales_[0]);
  if (layer.shape.format == Format::fp8_block) block_scales_ = floats_of(layer.block_scales.value());
}

Weight LayerWeight::rows(int64_t first, int64_t count) const {
  const WeightShape& shape = layer_.shape;
  const void* scales = nullptr;
  if (shape.format == Format::fp8_block) scales = block_scales_.data() + scale_index(shape, first, 0);
  if (has_byte_scales(shape.format)) scales = layer_.block_scales.value().data + scale_index(shape, first, 0);
  return {{shape.format, count, shape.cols},
          layer_.codes.data + code_bytes(shape.format, first * shape.cols),
          scales,
          row_scales_.data() + first,
          layer_.row_scales_divide};
}

}  // namespace nybble
