// The last step of the paths that leave F32 sums in the workspace: scales, bias and the one rounding.
#pragma once

#include "backend/product.h"

namespace nybble::cuda {

/// Of part of the output: [slices][tokens][stride]. Slices of k are added in order.
struct PartialSums {
  const float* data;
  int64_t first_token, tokens, first_row, rows, stride;
  int slices = 1;
};

void finish_sums(const Product& args, const PartialSums& sums);

}  // namespace nybble::cuda
