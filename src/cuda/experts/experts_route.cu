// The launches before and after the experts' products: pairs into groups, and outputs into tokens.
#include "cuda/device/chunks.cuh"
#include "cuda/experts/experts.cuh"
#include "cuda/experts/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kSortThreads = 1024, kMixThreads = 256, kMixSlice = 32 * 8;

struct SortParams {
  PairIds ids;
  GroupTables tables;
  int share;  // A CTA's pairs.
};

/// Calls visit(pair, expert) for the pairs that are not skipped, with eight loads in flight.
template <class Visit>
NYBBLE_DEVICE void for_each_pair(const PairIds& ids, int begin, int end, Visit visit) {
  constexpr int kLoads = 8;
#pragma unroll 1
  for (int first = begin + static_cast<int>(threadIdx.x); first < end; first += kLoads * kSortThreads) {
    int experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) experts[i] = ids.expert(min(first + i * kSortThreads, end - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kSortThreads < end && experts[i] >= 0) visit(first + i * kSortThreads, experts[i]);
    }
  }
}

/// Every CTA counts all pairs, which is cheaper than meeting, and places its own share. The order within a
/// share is left to chance: a token's sums do not depend on its place in a tile, or on the tile's width.
__global__ void __launch_bounds__(kSortThreads) sort(const __grid_constant__ SortParams p) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  const auto& [ids, tables, share] = p;
  int *slots = reinterpret_cast<int*>(shared), *earlier = slots + 32, *counts = earlier + ids.experts,
      *first_groups = counts + ids.experts;
  const int begin = static_cast<int>(blockIdx.x) * share;
  release_next_kernel();
  for (int i = static_cast<int>(threadIdx.x); i < 2 * ids.experts; i += kSortThreads) earlier[i] = 0;
  __syncthreads();
  wait_for_input();
  for_each_pair(ids, 0, ids.pairs,
                [&](int pair, int expert) { atomicAdd((pair < begin ? earlier : counts) + expert, 1); });
  __syncthreads();

  // An expert's groups are nearly equal. Its count makes way for their size.
  const int groups = number_groups(
      ids.experts, slots,
      [&](int expert) { return ceil_div(earlier[expert] + counts[expert], tables.group_pairs); },
      [&](int expert, int first, int count) {
        const int pairs = earlier[expert] + counts[expert], each = round_up(ceil_div(pairs, count), 16);
        counts[expert] = each, first_groups[expert] = first;
        for (int i = static_cast<int>(blockIdx.x); i < count; i += static_cast<int>(gridDim.x)) {
          tables.groups[first + i] = {expert, min(pairs - i * each, each)};
        }
      });
  if (blockIdx.x == 0 && threadIdx.x == 0) *tables.count = groups;
  __syncthreads();
  for_each_pair(ids, begin, min(begin + share, ids.pairs), [&](int pair, int expert) {
    const int rank = atomicAdd(earlier + expert, 1), each = counts[expert];
    tables.pairs[(first_groups[expert] + rank / each) * tables.group_pairs + rank % each] = pair;
  });
}

/// It loads outputs before it knows whether they count, which spares a trip to memory.
template <DType kType>
NYBBLE_DEVICE void mix_8_channels(const Mixture& m, int token, int col) {
  constexpr int kLoads = 8;
  const auto top_k = static_cast<int>(m.weights.cols);
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kLoads) {
    const int choice = min(first + ptx::lane_index() % kLoads, top_k - 1), pair = token * top_k + first;
    const uint32_t weight = load_bias(m.weights, token * m.weights.stride + choice);
    const auto outputs = Chunks<kLoads, 4>::load(
        {m.outputs.data, kType, (token + 1) * top_k, m.outputs.cols, m.outputs.stride}, {pair, col, 1, 0});
    const uint32_t counted = __ballot_sync(~0U, m.ids.expert(token * top_k + choice) >= 0);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float factor = __shfl_sync(~0U, bias_value(weight, m.weights.dtype), i);
      if (first + i >= top_k || (counted >> i & 1) == 0) continue;
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e] = fmaf(outputs.at(kType, i, e), factor, sums[e]);
    }
  }
  const auto y = Chunks<1, 4>::of(kType, [&](int, int e) { return sums[e]; });
  const bool aligned = (reinterpret_cast<uintptr_t>(m.y.data) / 2 | m.y.stride | m.y.cols) % 8 == 0;
  aligned ? y.store(m.y, {token, col}) : y.template store<false>(m.y, {token, col});
}

/// Warps take slices of 256 channels in turn.
template <DType kType>
__global__ void __launch_bounds__(kMixThreads, 4) mix(const __grid_constant__ Mixture m) {
  const auto slices = static_cast<int>(ceil_div(m.y.cols, kMixSlice)),
             all = static_cast<int>(m.y.rows) * slices;
  const auto ctas = static_cast<int>(gridDim.x), warps = ctas * kMixThreads / 32;
  release_next_kernel();
  wait_for_input();
  for (int slice = static_cast<int>(blockIdx.x) + ptx::warp_index() * ctas; slice < all; slice += warps)
    mix_8_channels<kType>(m, slice / slices, slice % slices * kMixSlice + 8 * ptx::lane_index());
}

}  // namespace

void sort_pairs(const PairIds& ids, const GroupTables& tables, const Device& device) {
  const Gpu& card = gpu(device.cuda_index);
  const SortParams params{ids, tables, std::max(ceil_div(ids.pairs, 32), kSortThreads)};
  launch(reinterpret_cast<const void*>(sort),
         {.blocks = ceil_div(ids.pairs, params.share),
          .threads = kSortThreads,
          .shared_bytes = 4 * (32 + 3 * ids.experts),
          .overlap = card.is_hopper()},
         &params, device);
}

void mix_experts(const Mixture& mixture, bool follows_decode, const Device& device) {
  void (*const kernels[])(Mixture) = {mix<DType::bf16>, mix<DType::f16>};
  const Gpu& card = gpu(device.cuda_index);
  // After decode it must take decode's places, or some SMs would get two CTAs of the next such launch.
  const Launch shape = follows_decode ? between_decodes({card.sms, kMixThreads}, card)
                                      : between_prefills({4 * card.sms, kMixThreads}, card);
  launch(reinterpret_cast<const void*>(kernels[mixture.y.dtype == DType::f16]), shape, &mixture, device);
}

}  // namespace nybble::cuda
