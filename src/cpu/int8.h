// Rounding to `int8`. It is apart from the other modes because it is for speed: each of its loops vectorises.
#pragma once

#include <span>

#include "quant/activations.h"

namespace nybble::cpu {

/// Whole runs, in place. The results are exact in `dtype`, and what is not finite stays as it is.
inline void round_to_int8(std::span<float> values, DType dtype) {
  for (size_t first = 0; first < values.size(); first += kInputRun) {
    float* const run = &values[first];
    int32_t top = 0;  // Signed, since vectors compare those best.
    NYBBLE_VECTOR_LOOP
    for (int i = 0; i < kInputRun; ++i) {
      const auto magnitude = static_cast<int32_t>(magnitude_bits(run[i]));
      top = greater(top, magnitude & -int32_t{magnitude < int32_t{kInfBits}});
    }
    const float step = int8_step(float_of(top)), inverse = 1 / step;
    NYBBLE_VECTOR_LOOP
    for (int i = 0; i < kInputRun; ++i) {
      const float rounded = wide_value(round_to_integer(run[i] * inverse), step, dtype);
      run[i] = magnitude_bits(run[i]) < kInfBits ? rounded : run[i];
    }
  }
}

}  // namespace nybble::cpu
