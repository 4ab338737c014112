// A token's experts, chosen by one warp from its logits. Lane i ends with choice i.
//
// That takes less time than a launch, so for a single token every CTA that needs the result repeats it.
#pragma once

#include "backend/routing.h"
#include "cuda/device/chain.cuh"

namespace nybble::cuda {

class WarpChoice {
 public:
  NYBBLE_DEVICE WarpChoice(const ExpertChoice& choice, int64_t token)
      : c_(choice), logits_(static_cast<const float*>(choice.logits.data) + token * choice.logits.stride) {}

  /// What does not depend on the previous kernel.
  NYBBLE_DEVICE static void prefetch(const ExpertChoice& choice) {
    const auto fetch = [at = 128 * ptx::lane_index()](const Matrix& row) {
      if (at < row.cols * size_of(row.dtype)) ptx::prefetch(static_cast<const char*>(row.data) + at);
    };
    fetch(choice.bias), fetch(choice.choice_bias), fetch(choice.expert_scales);
  }

  NYBBLE_DEVICE int expert() const { return c_.experts() <= 128 ? among<4>() : among<kMaxRoutedExperts / 32>(); }

  /// Each lane passes its expert().
  NYBBLE_DEVICE float weight(int expert) const {
    const float own = score(expert), top = ptx::uniform(own), share = c_.share(own, top);
    float total = ptx::lane_index() < c_.choices ? share : 0;
    if (c_.sums_all()) {
      total = 0;
      for (int other = ptx::lane_index(); other < c_.experts(); other += 32) total += c_.share(score(other), top);
    }
    return c_.weight(expert, share, lane_sum<32>(total));
  }

 private:
  NYBBLE_DEVICE float score(int expert) const { return c_.score(expert, __ldcg(logits_ + expert)); }

  /// A lane has kEach experts in a row, so that of equal ones the lowest lane wins.
  template <int kEach>
  NYBBLE_DEVICE int among() const {
    const int lane = ptx::lane_index(), first = kEach * lane, last = c_.experts() - 1;
    float logits[kEach];
    uint32_t ranks[kEach];
#pragma unroll
    for (int j = 0; j < kEach; ++j) logits[j] = __ldcg(logits_ + min(first + j, last));
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int expert = min(first + j, last);
      ranks[j] = first + j > last ? 0 : c_.rank(expert, c_.score(expert, logits[j]));
    }
    int mine = 0;
#pragma unroll 1
    for (int choice = 0; choice < c_.choices; ++choice) {
      uint32_t best = ranks[0];
      int own = 0;
#pragma unroll
      for (int j = 1; j < kEach; ++j) {
        if (ranks[j] > best) best = ranks[j], own = j;
      }
      const uint32_t leaders = __ballot_sync(~0U, best == __reduce_max_sync(~0U, best));
      const bool wins = leaders << (31 - lane) == 1U << 31;
#pragma unroll
      for (int j = 0; j < kEach; ++j) ranks[j] = wins && j == own ? 0 : ranks[j];
      const int winner = __shfl_sync(~0U, first + own, __ffs(static_cast<int>(leaders)) - 1);
      if (lane == choice) mine = winner;
    }
    return mine;
  }

  const ExpertChoice& c_;
  const float* logits_;
};

}  // namespace nybble::cuda
