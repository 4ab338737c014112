// Load-time operations that are not public.
#pragma once

#include "nybble/weight.h"
#include "ops/buffer.h"
#include "quant/compare.h"

namespace nybble {

/// Both matrices are on the device. The probe is 1 and -1, the same for every layer and on every machine.
Fidelity compare(const Matrix& found, const Matrix& expected, const Device& device = {});

/// For benchmarks, which have no use for the portable form. It rounds to nearest, and returns the memory that
/// `packed` then points to.
Buffer quantize_and_pack(const Matrix& source, Format format, const Device& device, PackedWeight& packed);

}  // namespace nybble
