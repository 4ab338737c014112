// A linear call as the kernels see it.
#pragma once

#include "nybble/linear.h"

namespace nybble {

/// Its input is already rounded, if the call asked for that.
struct Product : LinearArgs {
  const float* token_scales = nullptr;  // If not null, each multiplies its token's sums.

  const float* scales_from(int64_t token) const {
    return token_scales != nullptr ? token_scales + token : nullptr;
  }
};

}  // namespace nybble
