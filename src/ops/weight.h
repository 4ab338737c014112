// For trials and benchmarks, which have no use for a weight's portable form.
#pragma once

#include "nybble/weight.h"
#include "ops/buffer.h"

namespace nybble {

/// Rounds to nearest. Returns the memory that `packed` then points to.
Buffer quantize_and_pack(const Matrix& source, Format format, const Device& device, PackedWeight& packed);

}  // namespace nybble
