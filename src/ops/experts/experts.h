// The experts operation, for the decoder.
#pragma once

#include "backend/arena.h"
#include "nybble/experts.h"

namespace nybble {

void check_experts(const ExpertsArgs& args);

/// It checks them too.
void run_experts_in(const ExpertsArgs& args, Arena arena);

}  // namespace nybble
