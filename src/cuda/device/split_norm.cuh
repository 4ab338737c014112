// The two ends of a SplitNorm's sums of squares. Both are called by whole warps.
#pragma once

#include "backend/product.h"
#include "cuda/device/chain.cuh"

namespace nybble::cuda {

/// Each half of the warp has the rows of one strip.
NYBBLE_DEVICE void add_square(const SplitNorm& split, bool counts, int token, int row, float value) {
  const float sum = lane_sum<kAtomRows>(counts ? value * value : 0);
  ptx::store_global_if(counts && row % kAtomRows == 0,
                       split.squares + token * split.strips() + row / kAtomRows, sum);
}

NYBBLE_DEVICE float inverse_rms_of(const SplitNorm& split, int token) {
  constexpr int kLoads = 8;
  const float* const squares = split.squares + token * split.strips();
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < split.strips(); first += 32 * kLoads) {
    float parts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      parts[i] = __ldcg(squares + min(first + 32 * i + ptx::lane_index(), split.strips() - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      sum += first + 32 * i + ptx::lane_index() < split.strips() ? parts[i] : 0;
  }
  return inverse_rms(lane_sum<32>(sum), split.weighted.cols, split.norm.epsilon);
}

}  // namespace nybble::cuda
