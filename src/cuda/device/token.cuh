// A token in the registers of one CTA, for kernels that normalise it between two products.
#pragma once

#include "cuda/device/chunks.cuh"

namespace nybble::cuda {

constexpr int kTokenThreads = 256;
constexpr int kTokenTurn = 8 * kTokenThreads;  // Channels. A thread has one chunk of each turn.

NYBBLE_DEVICE Walk walk_along(int64_t token) {
  return {token, 8 * static_cast<int>(threadIdx.x), 0, kTokenTurn};
}

/// Called by the whole CTA. `slots` has a float for each warp, for this use alone.
template <DType kType, int kTurns>
NYBBLE_DEVICE Chunks<kTurns, 4> normalise_token(const Chunks<kTurns, 4>& values, const Norm& norm,
                                                const Chunks<kTurns, 4>& weights, float* slots) {
  const float own = lane_sum<32>(values.squares(kType));
  if (ptx::lane_index() == 0) slots[threadIdx.x / 32] = own;
  __syncthreads();
  float squares = 0;
#pragma unroll
  for (int warp = 0; warp < kTokenThreads / 32; ++warp) squares += slots[warp];
  const float scale = inverse_rms(squares, norm.weight.cols, norm.epsilon);
  return Chunks<kTurns, 4>::of(kType, [&](int turn, int i) {
    return normalised(norm.style, kType, values.at(kType, turn, i), weights.at(kType, turn, i), scale);
  });
}

}  // namespace nybble::cuda
