// The launchers of prologues and of the input's quantiser.
#pragma once

#include "backend/grouped.h"
#include "backend/join.h"
#include "cuda/plan/groups.h"

namespace nybble::cuda {

/// The maximum must be zero, if it is measured, and so must the padding of native block scales.
void quantize_input(const InputQuantizer& quantizer, const Device& device,
                    const ExpertScales* experts = nullptr);

/// For at most one target, with no transform, and aligned rows of up to kMaxTokenCols channels.
void produce_by_token(const Prologue& job, const Device& device);
void produce_by_group(const Prologue& job, const GroupPlan& plan, const Device& device);
void produce_in_step(const Prologue& job, const GroupPlan& plan, const Device& device);

void join(const Join& job, const Device& device);

}  // namespace nybble::cuda
