// Experts for a back end that has no kernels for them, and whose memory the host can read.
#pragma once

#include "backend/arena.h"
#include "backend/grouped.h"

namespace nybble {

/// One after another, each through linear(), whose threads share its rows.
void run_experts_in_turn(const ExpertsArgs& args, const PairIds& ids, Arena arena);

}  // namespace nybble
