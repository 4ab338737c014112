// Changing a weight's format without changing its codes: only the scales are said another way.
#pragma once

#include <limits>

#include "nybble/weight.h"

namespace nybble {

/// A step is block scale x row scale. Blocks whose codes are all zero can take any step, and are left out.
struct StepRange {
  float least = std::numeric_limits<float>::infinity(), most = 0;

  void add(const Weight& weight);
  void add(const StepRange& other);
};

/// The multiplying tensor scale with which `format` best holds these steps: for NVFP4, a power of two.
float tensor_scale_for(Format format, const StepRange& range);

/// Writes the scales of `to`, which has the elements and size of `from`, so that it has the same steps.
/// Returns false if it cannot. `tensor_scale` is for the formats that have one.
[[nodiscard]] bool recast(const Weight& from, const MutableWeight& to, float tensor_scale);

/// MXFP4 to NVFP4 where recast() fails: blocks whose step is too small are rounded again under the least one,
/// and the others stay exact.
void narrow_to_nvfp4(const Weight& from, const MutableWeight& to, float tensor_scale);

}  // namespace nybble
