// The steps of linear() that fused layers share.
#pragma once

#include "backend/kernel.h"

namespace nybble {

/// Throws unless the call's shapes and types are right.
const KernelTraits& checked_kernel(const LinearArgs& args);

/// With NYBBLE_CHECK set, checks a call that was just made. On stderr it says how a weight's first call
/// fared, and any later one that is twice as far off.
void check_if_asked(const LinearArgs& args);

/// Several parts make one launch.
void multiply(Products parts, const KernelTraits& kernel, std::byte* workspace,
              Epilogue epilogue = Epilogue::none, const Fusion& fusion = {});

}  // namespace nybble
