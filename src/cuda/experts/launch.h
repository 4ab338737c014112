// The launchers for experts.
#pragma once

#include "cuda/experts/experts.h"

namespace nybble {
class Arena;
}

namespace nybble::cuda {

/// At most kMaxDecodePairs pairs, which it sorts by itself. It lets the next launch start only once its own
/// input has come. So that launch may read the ids early, and fetch its weights: `follows_decode` says so.
void decode_experts(const GroupedProduct& product, const DecodePlan& plan, bool follows_decode,
                    const Device& device);

/// The same for one token, on Hopper. Down's y is the weighted sum.
void token_experts(const GroupedProduct& product, const ExpertsProblem& problem, const TokenRouting& routing,
                   const TokenRounding& rounding);

/// prefill_experts() and mma_experts() take their pairs from these tables.
void sort_pairs(const PairIds& ids, const GroupTables& tables, const Device& device);
void prefill_experts(const GroupedProduct& product, const GroupTables& tables, Loop loop,
                     const Device& device);

void mix_experts(const Mixture& mixture, bool follows_decode, const Device& device);

/// False if the job has too many tokens or rows.
bool score_at_once(const Scoring& job, bool launches, const Device& device);
void choose_experts(const ExpertChoice& choice, const Chosen& chosen, const Device& device);

/// All the launches of one call.
void run_experts(const ExpertsArgs& args, const PairIds& ids, Arena arena);

/// Whether those are two of token_experts(). Then they can also take another routing.
bool takes_token_kernels(const ExpertsArgs& args);
void run_token_experts(const ExpertsArgs& args, const PairIds& ids, const TokenRouting& routing, Arena arena);

}  // namespace nybble::cuda
