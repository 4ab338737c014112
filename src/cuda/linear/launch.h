// The launchers of products with packed weights.
#pragma once

#include "backend/grouped.h"
#include "cuda/plan/expand.h"
#include "cuda/plan/experts.h"
#include "cuda/plan/mma.h"

namespace nybble::cuda {

const DecodePlan& decode_plan(Products parts, Kernel kernel, Epilogue epilogue, const Fusion& fusion = {});

/// At most kDecodeTokens tokens. The parts differ only in their rows and their pointers.
void decode_linear(Products parts, const DecodePlan& plan, const Fusion& fusion = {});

/// The same holds for these parts, whose inputs must have aligned rows.
void prefill_linear(Products parts, const PrefillPlan& plan, std::byte* workspace);

/// The input must have aligned rows.
void mma_linear(const Product& args, const MmaPlan& plan, std::byte* workspace);

void expand_linear(const Product& args, const ExpandPlan& plan, std::byte* workspace);

void native_linear(const Product& args, std::byte* workspace);

/// One projection of the experts, on the kernel of mma_linear().
void mma_experts(const GroupedProduct& product, const GroupTables& tables, const Device& device);

// Planning and launching together, for any kernel.
size_t workspace_bytes(Products parts, Kernel kernel);
void multiply(Products parts, Kernel kernel, std::byte* workspace, Epilogue epilogue, const Fusion& fusion);

}  // namespace nybble::cuda
