// The two ends of a SplitNorm's sums of squares. Both are called by whole warps.
#pragma once

#include "backend/product.h"
#include "cuda/device/chain.cuh"

namespace nybble::cuda {

/// Each half of the warp has the rows of one strip, for some tokens from `first` on. Only `tokens` of them
/// count.
template <int kCount>
NYBBLE_DEVICE void add_squares(const SplitNorm& split, int tokens, int first, uint32_t row,
                               const float (&values)[kCount]) {
  float sums[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = lane_sum<kAtomRows>(i < tokens ? values[i] * values[i] : 0);
  float* const to = split.squares + (first * split.strips() + row / kAtomRows);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    ptx::store_global_if(i < tokens && row % kAtomRows == 0, to + i * split.strips(), sums[i]);
}

NYBBLE_DEVICE float inverse_rms_of(const SplitNorm& split, int token) {
  constexpr int kLoads = 8;
  const float* squares = split.squares + (token * split.strips() + ptx::lane_index());
  float sum = 0;
#pragma unroll 1
  for (int left = split.strips(); left > 0; left -= 32 * kLoads, squares += ptrdiff_t{32} * kLoads) {
    float parts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      parts[i] = 32 * i < left - ptx::lane_index() ? __ldcg(squares + ptrdiff_t{32} * i) : 0;
#pragma unroll
    for (const float part : parts) sum += part;
  }
  return inverse_rms(lane_sum<32>(sum), split.weighted.cols, split.norm.epsilon);
}

}  // namespace nybble::cuda
