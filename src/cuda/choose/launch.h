// The launchers of what lies between a decoder's result and the next token.
#pragma once

#include "backend/choose/screen.h"
#include "backend/choose/team.h"
#include "cuda/plan/decode.h"

namespace nybble::cuda {

void argmax(const Argmax& job, const Device& device);
void run_teams(const TeamJob& job, const Device& device);

void make_screen(const Screen& screen, const Device& device);

/// `plan` is that of the full product, whose order of sums this repeats.
void multiply_screened(const ScreenedProduct& job, const DecodePlan& plan, const Device& device);

}  // namespace nybble::cuda
