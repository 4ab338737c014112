// From wgmma's sums, which have tokens along the fragment, to rows of the output in shared memory.
// Sum 4 j + 2 r + i of a thread belongs to row g + 8 r of its warp's strip, and to token 8 j + 2 t + i.
#pragma once

#include "cuda/device/ptx.cuh"

namespace nybble::cuda {

/// `scales` is in shared memory.
template <int kSums>
NYBBLE_DEVICE void scale_tokens(uint32_t scales, float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; i += 2) {
    const float2 scale = ptx::shared<float2>(scales + i / 4 * 32 + threadIdx.x % 4 * 8);
    sums[i] *= scale.x, sums[i + 1] *= scale.y;
  }
}

/// A box is [tokens][a warpgroup's 64 rows], with the copy engine's swizzle. This is where 8 rows of it are.
NYBBLE_DEVICE uint32_t in_box(int token, int octet) { return token * 128 + (octet ^ token % 8) * 16; }

/// A thread's rounded results for 16 tokens.
struct Results {
  uint32_t pairs[4];

  template <class Pair>
  NYBBLE_DEVICE static Results of(Pair pair, const float* sums, const float (&factors)[2],
                                  const float (&biases)[2]) {
    Results results;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      results.pairs[m] = pair.from({fmaf(sums[2 * m], factors[m % 2], biases[m % 2]),
                                    fmaf(sums[2 * m + 1], factors[m % 2], biases[m % 2])});
    }
    return results;
  }

  /// Called by whole warps.
  NYBBLE_DEVICE void put(uint32_t box, int token, int warp) const {
    const int lane = ptx::lane_index();
    ptx::store_matrices_transposed(
        box + token * 128 + in_box(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2), pairs);
  }
};

}  // namespace nybble::cuda
