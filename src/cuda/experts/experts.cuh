// What the kernels for experts share.
#pragma once

#include "cuda/device/atom.cuh"
#include "cuda/device/chain.cuh"
#include "cuda/experts/experts.h"

namespace nybble::cuda {

/// Calls visit(expert, its first group, its groups) for each expert that has pairs, and returns the number of
/// groups. The whole CTA takes part. `slots` has 32 ints. What visit() writes is not yet visible afterwards.
template <class GroupsOf, class Visit>
NYBBLE_DEVICE int number_groups(int experts, int* slots, GroupsOf groups_of, Visit visit) {
  const int lane = ptx::lane_index(), warp = static_cast<int>(threadIdx.x / 32),
            threads = static_cast<int>(blockDim.x);
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < experts; first += threads) {
    const int expert = first + static_cast<int>(threadIdx.x), mine = expert < experts ? groups_of(expert) : 0;
    int end = running_sum(mine);
    if (first > 0) __syncthreads();
    if (lane == 31) slots[warp] = end;
    __syncthreads();
    const int of_warp = lane < threads / 32 ? slots[lane] : 0;
    end += total + __reduce_add_sync(~0U, lane < warp ? of_warp : 0);
    total += __reduce_add_sync(~0U, of_warp);
    if (mine > 0) visit(expert, end - mine, mine);
  }
  return total;
}

/// What finishes a row. It comes from DRAM, so it is asked for before the tile begins.
struct RowTerms {
  float factor;
  uint32_t bias;

  NYBBLE_DEVICE static RowTerms of(const ExpertsParams& p, const ExpertStack& stack, int expert, int row) {
    row = min(row, static_cast<int>(p.product.y.cols) - 1);
    return {factors(p, stack, expert)[row], load_bias(stack.bias, expert * stack.bias.stride + row)};
  }

  NYBBLE_DEVICE static void prefetch(const ExpertsParams& p, const ExpertStack& stack, int expert, int row) {
    const Matrix& bias = stack.bias;
    ptx::prefetch(factors(p, stack, expert) + row);
    if (bias.data == nullptr) return;
    ptx::prefetch(static_cast<const char*>(bias.data) +
                  (expert * bias.stride + row) * (bias.dtype == DType::f32 ? 4 : 2));
  }

  NYBBLE_DEVICE static const float* factors(const ExpertsParams& p, const ExpertStack& stack, int expert) {
    return reinterpret_cast<const float*>(static_cast<const char*>(stack.weight.data) +
                                          expert * p.expert_bytes + p.factors_offset);
  }
};

/// Of two pairs of 16-bit values.
template <DType kType>
NYBBLE_DEVICE uint32_t gate_pair(const Gating& gating, uint32_t gates, uint32_t ups) {
  const auto value = [&](int half) {
    return gate_value(gating, kType, decode_half(kType, gates, half), decode_half(kType, ups, half));
  };
  return Pair<kType>::from({value(0), value(1)});
}

template <DType kType>
NYBBLE_DEVICE uint32_t squared_pair(uint32_t values) {
  return Pair<kType>::from(
      {squared_relu(decode_half(kType, values, 0)), squared_relu(decode_half(kType, values, 1))});
}

}  // namespace nybble::cuda
