// A linear call as the kernels see it.
#pragma once

#include "nybble/linear.h"

namespace nybble {

/// Its input is already quantised, if the call asked for that. For a kernel that takes a narrow form of
/// formats/input.h, `x` points to the codes.
struct Product : LinearArgs {
  const float* token_scales = nullptr;  // If not null, each multiplies its token's sums.
  const std::byte* block_scales = nullptr;

  const float* scales_from(int64_t token) const {
    return token_scales != nullptr ? token_scales + token : nullptr;
  }
};

}  // namespace nybble
