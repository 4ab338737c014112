// The launchers of attention.
#pragma once

#include "backend/attention.h"
#include "cuda/plan/attention.h"

namespace nybble::cuda {

/// Both store the tokens' keys and values. The first leaves their queries in `out`. The second reads
/// positions and the cache while earlier kernels still run; its mailboxes must be full of 0xFF, and are left
/// so.
void append_to_cache(const Attention& attention, const Device& device);
void attend(const Attention& attention, const AttentionPlan& plan, std::byte* mailboxes,
            const Device& device);

}  // namespace nybble::cuda
