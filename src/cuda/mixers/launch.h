// The launchers of what a decoder runs between its products.
#pragma once

#include "backend/attention.h"
#include "backend/delta.h"
#include "cuda/plan/attention.h"

namespace nybble::cuda {

// In a step, attend() and run_delta() read the lengths and the cache while earlier kernels still run. Their
// mailboxes must be full of 0xFF, and are left so.

void append_to_cache(const AttentionJob& job, const Device& device);

void attend(const AttentionJob& job, const AttentionPlan& plan, std::byte* mailboxes, const Device& device);

/// For Hopper. The keys must be in the cache, and the queries in `out`, where their results replace them.
void attend_in_tiles(const AttentionJob& job, const Device& device);

size_t delta_mail_bytes(const DeltaJob& job, const Gpu& gpu);
bool takes_delta_gates(const DeltaJob& job, const Gpu& gpu);
void run_delta(const DeltaJob& job, std::byte* mailboxes, const Device& device);

}  // namespace nybble::cuda
