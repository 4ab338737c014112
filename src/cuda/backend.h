// What the rest of the library sees of CUDA. It needs no CUDA header. In a build without CUDA these functions
// do not exist, so calls stand inside `if constexpr (cuda::kBuilt)`.
#pragma once

#include "cuda/decode_plan.h"
#include "cuda/expand_plan.h"
#include "cuda/mma_plan.h"
#include "cuda/prefill_plan.h"
#include "quant/product.h"

namespace nybble {
struct InputQuantizer;
}

namespace nybble::cuda {

constexpr bool kBuilt = NYBBLE_CUDA;

int device_count();

/// Queried once per device. Throws if there is no such GPU or it is older than sm_80.
const Gpu& gpu(int index);

bool is_capturing(const Device& device);

void* allocate(size_t bytes, const Device& device);
void release(void* data) noexcept;
void fill(void* data, int byte, size_t bytes, const Device& device);

/// Either side may be on the host. Waits for the stream.
void copy(void* to, const void* from, size_t bytes, const Device& device);

/// Only enqueues the copy.
void copy_rows(const MutableMatrix& to, const Matrix& from, const Device& device);

/// Calls pass(row, piece) over the grid; see quant/pass.h.
template <class Pass>
void run_pass(const Pass& pass, int64_t rows, int64_t pieces, const Device& device);

/// Whether every row of 16-bit values starts on a multiple of 16 bytes.
inline bool suits_copy_engine(const Matrix& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && (matrix.rows == 1 || matrix.stride % 8 == 0);
}

/// The maximum must be zero, if it is measured, and so must the padding of native block scales.
void quantize_input(const InputQuantizer& quantizer, const Device& device);

/// At most kDecodeTokens tokens.
void decode_linear(const Product& args, const DecodePlan& plan);

/// The input must suit the copy engine.
void prefill_linear(const Product& args, const PrefillPlan& plan, std::byte* workspace);

/// The input must suit the copy engine, and have zeros after each row up to a multiple of 8.
void mma_linear(const Product& args, const MmaPlan& plan, std::byte* workspace);

void expand_linear(const Product& args, const ExpandPlan& plan, std::byte* workspace);

/// Multiplies a piece, and finishes its part of the output.
void native_gemm(const Product& args, const NativeGemm& piece);

}  // namespace nybble::cuda
