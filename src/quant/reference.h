// The scalar reference: the definition of what the kernels compute, in FP64, from the portable form.
#pragma once

#include <vector>

#include "nybble/weight.h"

namespace nybble {

double reference_weight(const Weight& weight, int64_t row, int64_t col);

struct ReferenceProduct {
  std::vector<double> values;      // [tokens, rows]
  std::vector<double> magnitudes;  // The same sums over absolute values: what rounding errors scale with.
};

/// x W^T + bias, all in host memory. `bias` may be empty.
ReferenceProduct reference_linear(const Weight& weight, const Matrix& x, const Matrix& bias);

}  // namespace nybble
