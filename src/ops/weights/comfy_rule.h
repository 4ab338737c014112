// NVFP4 by comfy-kitchen's rule, which S2-Pro's scaling reports and learned roundings were fitted to.
#pragma once

#include "nybble/weight.h"

namespace nybble {

/// Unlike quantize(), the tensor scale multiplies, and a block's scale may be zero. A `tensor_scale` of zero
/// takes the largest magnitude over 2688, rounded to the source's type. In host memory.
void quantize_as_comfy(const Matrix& source, const MutableWeight& out, float tensor_scale);

}  // namespace nybble
