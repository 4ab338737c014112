// Quantising an input, for one call or for several.
#pragma once

#include "formats/input.h"

namespace nybble {

void check_activation_options(const ActivationOptions& options, const Device& device);

/// Throws if the options make a token depend on its batch.
void check_batch_invariant(const ActivationOptions& options);

/// On a GPU it only enqueues the work.
void quantize_into(const Matrix& x, const InputLayout& layout, float stored_scale, std::byte* out,
                   const Device& device);

}  // namespace nybble
