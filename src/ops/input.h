// Quantising an input, for one call or for several.
#pragma once

#include "formats/input.h"

namespace nybble {

void check_activation_options(const ActivationOptions& options, const Device& device);

/// Throws if the options make a token depend on its batch.
void check_batch_invariant(const ActivationOptions& options);

/// The form in which quantize_input() leaves a mode on a device.
InputForm shared_form(Activations mode, const Device& device);

struct InputQuantizer;

/// Zeros what the quantiser's kernels take to be zero.
void clear_for(const InputQuantizer& quantizer, const Device& device);
void run_quantizer(const InputQuantizer& quantizer, const Device& device);

/// On a GPU it only enqueues the work.
void quantize_into(const Matrix& x, const InputLayout& layout, float stored_scale, std::byte* out,
                   const Device& device);

}  // namespace nybble
