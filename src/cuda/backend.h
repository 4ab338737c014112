// What the rest of the library sees of CUDA. It needs no CUDA header. In a build without CUDA these functions
// do not exist, so calls stand inside `if constexpr (cuda::kBuilt)`.
#pragma once

#include "cuda/plan/attention.h"
#include "cuda/plan/decode.h"
#include "cuda/plan/expand.h"
#include "cuda/plan/experts.h"
#include "cuda/plan/gpu.h"
#include "cuda/plan/groups.h"
#include "cuda/plan/mma.h"
#include "cuda/plan/prefill.h"
#include "backend/product.h"

namespace nybble {
struct Attention;
struct ExpertScales;
struct GroupedProduct;
struct InputQuantizer;
struct Mixture;
struct PairIds;
struct Production;
}  // namespace nybble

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
void quantize_input(const InputQuantizer& quantizer, const Device& device,
                    const ExpertScales* experts = nullptr);

/// For at most one target, with no transform, and aligned rows of up to kMostTokenCols channels.
void produce_by_token(const Production& job, const Device& device);
void produce_by_group(const Production& job, const GroupPlan& plan, const Device& device);
void produce_in_step(const Production& job, const GroupPlan& plan, const Device& device);

/// Both store the tokens' keys and values. The first leaves their queries in `out`. The second reads
/// positions and the cache while earlier kernels still run; its mailboxes must be full of 0xFF, and are left
/// so.
void append_to_cache(const Attention& attention, const Device& device);
void attend(const Attention& attention, const AttentionPlan& plan, std::byte* mailboxes,
            const Device& device);

/// At most kDecodeTokens tokens. The parts differ only in their rows and their pointers.
void decode_linear(std::span<const Product> parts, const DecodePlan& plan, const DecodeFusion& fusion = {});

/// The same holds for these parts, whose inputs must suit the copy engine.
void prefill_linear(std::span<const Product> parts, const PrefillPlan& plan, std::byte* workspace);

/// The input must suit the copy engine.
void mma_linear(const Product& args, const MmaPlan& plan, std::byte* workspace);

void expand_linear(const Product& args, const ExpandPlan& plan, std::byte* workspace);

/// At most kMostDecodePairs pairs, which it sorts by itself. It lets the next launch start only once its own
/// input has come. So that launch may read the ids early, and fetch its weights: `follows_decode` says so.
void decode_experts(const GroupedProduct& product, const DecodePlan& plan, bool follows_decode,
                    const Device& device);

/// The same for one token, on Hopper. Down takes the routing's weights, and its y is the weighted sum.
void token_experts(const GroupedProduct& product, const Matrix& weights, const DecodePlan& plan,
                   const Device& device);

/// The other two take their pairs from these tables. mma_experts() takes one part.
void sort_pairs(const PairIds& ids, const GroupTables& tables, const Device& device);
void prefill_experts(const GroupedProduct& product, const GroupTables& tables, Loop loop,
                     const Device& device);
void mma_experts(const GroupedProduct& product, const GroupTables& tables, const Device& device);

void mix_experts(const Mixture& mixture, bool follows_decode, const Device& device);

/// y = addend + x W^T through cuBLASLt. The addend is y itself, one row for all tokens, or empty.
void add_dense_product(const Matrix& x, const Matrix& weight, const Matrix& addend, const MutableMatrix& y,
                       std::span<std::byte> workspace, const Device& device);

/// Multiplies a piece, and finishes its part of the output.
void native_gemm(const Product& args, const NativeGemm& piece);

}  // namespace nybble::cuda
