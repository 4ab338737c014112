// What the rest of the library sees of CUDA. It needs no CUDA header. In a build without CUDA these functions
// do not exist, so calls stand inside `if constexpr (cuda::kBuilt)`.
#pragma once

#include "cuda/decode_plan.h"
#include "cuda/expand_plan.h"
#include "quant/product.h"

namespace nybble::cuda {

constexpr bool kBuilt = NYBBLE_CUDA;

int device_count();

/// Queried once per device. Throws if there is no such GPU or it is older than sm_80.
const Gpu& gpu(int index);

void* allocate(size_t bytes, const Device& device);
void release(void* data) noexcept;
void fill(void* data, int byte, size_t bytes, const Device& device);

/// Either side may be on the host. Waits for the stream.
void copy(void* to, const void* from, size_t bytes, const Device& device);

/// Calls pass(row, piece) over the grid; see quant/pass.h.
template <class Pass>
void run_pass(const Pass& pass, int64_t rows, int64_t pieces, const Device& device);

/// At most kDecodeTokens tokens.
void decode_linear(const Product& args, const DecodePlan& plan);

void expand_linear(const Product& args, const ExpandPlan& plan, std::byte* workspace);

}  // namespace nybble::cuda
