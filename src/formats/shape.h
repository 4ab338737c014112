// The shapes that a weight may have.
#pragma once

#include "formats/format.h"

namespace nybble {

constexpr int64_t kMaxDimension = (1 << 30) - 1;  // Kernels index rows and columns in 32 bits.

/// Throws unless the format can hold the shape.
void check_shape(const WeightShape& shape);

}  // namespace nybble
