// A quantised layer as a checkpoint holds it, whatever the dialect.
#pragma once

#include "checkpoint/safetensors.h"
#include "nybble/weight.h"

namespace nybble {

struct Layer {
  std::string module;
  WeightShape shape;
  Tensor codes;
  std::optional<Tensor> block_scales;  // Bytes, or for `fp8_block` any float type.
  std::optional<Tensor> row_scales;    // One value or one a row, in any float type.
  bool row_scales_divide = false;
  std::optional<Tensor> input_scale;  // For quantised activations; a weight-only product ignores it.

  std::vector<Tensor> tensors() const;
  size_t bytes() const;
};

/// A layer in the portable form. Codes and byte scales stay in the mapped file; float scales become F32.
class LayerWeight {
 public:
  explicit LayerWeight(const Layer& layer);

  Weight whole() const { return rows(0, layer_.shape.rows); }

  /// For `fp8_block`, `first` must be a multiple of 128.
  Weight rows(int64_t first, int64_t count) const;

 private:
  const Layer& layer_;
  std::vector<float> block_scales_, row_scales_;
};

}  // namespace nybble
