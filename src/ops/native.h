// Blackwell's block-scaled products. We have no such card, so everything up to the call of cuBLASLt also runs
// on the CPU, where it is tested, and each shape has to pass a trial on the card before it is trusted.
#pragma once

#include <functional>
#include <string>

#include "cuda/backend.h"

namespace nybble {

/// Copies each piece of the weight into the native layout, and has it multiplied by each piece of the input.
void for_each_native_gemm(const Product& args, std::byte* workspace,
                          const std::function<void(const cuda::NativeGemm&)>& multiply);

/// Gives random operands of the call's shape and modes to `candidate` and to a portable kernel. Returns how
/// they disagree or what was thrown, or nothing. It allocates, and waits for the stream.
std::string hold_trial(const LinearArgs& like, const std::function<void(const LinearArgs&)>& candidate);

/// Holds the trial of native_cublaslt once for each shape, type and device, and warns if it fails.
bool native_passes_trial(const LinearArgs& args);

}  // namespace nybble
