// Attention and the gated delta rule: from a call's arguments to their jobs. Both throw unless those agree.
#pragma once

#include "backend/attention.h"
#include "backend/delta.h"

namespace nybble {

void check_cache(const DecoderArgs& args);

/// The jobs lack only their inputs and outputs.
AttentionJob attention_job(const Attention& attention, const DecoderArgs& args);
DeltaJob delta_job(const GatedDelta& delta, const DecoderArgs& args);

}  // namespace nybble
