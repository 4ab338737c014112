// The transform_config of compressed-tensors. Those at `weight_input` and `weight_output` are in the weights
// already; those at `input` and `output` become a layer's block transforms.
#pragma once

#include "checkpoint/dialects/common.h"

namespace nybble::dialect::compressed_tensors {

void read_transforms(Contents& checkpoint, const Json& transform_config);

void lay_out_transforms(const Layer& source, LayerWriter& layer);

/// Names the matrices, and returns the transform_config or null.
Json describe_transforms(Draft& draft);

}  // namespace nybble::dialect::compressed_tensors
