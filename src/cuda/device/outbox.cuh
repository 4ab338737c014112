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

// Where tokens are the A operand, sum 4 j + 2 r + i belongs to row 8 j + 2 t + i instead. Its token is this
// one of a wave of 64, plus 8 r.
NYBBLE_DEVICE int token_in_wave() {
  return static_cast<int>(threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4);
}

/// Rounds a wave's sums for 16 rows, from `row` of a box on. `terms` has a factor and a bias for each row of
/// the box, and `scales` the wave's token scales; both are in shared memory. Called by whole warps.
template <class Pair>
NYBBLE_DEVICE void put_wave(Pair pair, const float* sums, uint32_t terms, uint32_t scales, uint32_t box,
                            int row) {
  const int lane = ptx::lane_index();
  uint32_t pairs[4];
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    const auto term = ptx::shared<float4>(terms + 8 * (row + m / 2 * 8 + lane % 4 * 2));
    const float scale = ptx::shared<float>(scales + 4 * (token_in_wave() + m % 2 * 8));
    pairs[m] =
        pair.from({fmaf(sums[2 * m] * scale, term.x, term.y), fmaf(sums[2 * m + 1] * scale, term.z, term.w)});
  }
  ptx::store_matrices(box + in_box(token_in_wave() / 16 * 16 + lane % 16, row / 8 + lane / 16), pairs);
}

}  // namespace nybble::cuda
