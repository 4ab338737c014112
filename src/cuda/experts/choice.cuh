// A token's experts from its logits: by one warp where there are many tokens, or sooner by a whole CTA.
#pragma once

#include "backend/routing.h"
#include "cuda/device/chain.cuh"
#include "cuda/plan/experts.h"

namespace nybble::cuda {

/// Lane i ends with choice i.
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

  NYBBLE_DEVICE int expert() const {
    return c_.experts() <= 128 ? among<4>() : among<kMaxRoutedExperts / 32>();
  }

  /// Each lane passes its expert().
  NYBBLE_DEVICE float weight(int expert) const {
    const float own = score(expert), top = ptx::uniform(own), share = c_.share(own, top);
    float total = ptx::lane_index() < c_.choices ? share : 0;
    if (c_.sums_all()) {
      total = 0;
      for (int other = ptx::lane_index(); other < c_.experts(); other += 32)
        total += c_.share(score(other), top);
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

/// For one token, and at most a choice for each of the CTA's first kDecodeWarps warps, which all call it.
///
/// So many experts rank as high as the lowest of the warps' best ones. Some twenty do on average, and each of
/// those counts how many beat it.
NYBBLE_DEVICE void choose_together(const ExpertChoice& choice, ChoiceTables& tables) {
  constexpr int kThreads = 32 * kDecodeWarps, kEach = kMaxRoutedExperts / kThreads;
  const int thread = static_cast<int>(threadIdx.x), first = thread % 32 * kDecodeWarps + thread / 32;
  const int last = choice.experts() - 1;
  float logits[kEach];
  uint32_t ranks[kEach];
#pragma unroll
  for (int j = 0; j < kEach; ++j)
    logits[j] = __ldcg(static_cast<const float*>(choice.logits.data) + min(first + j * kThreads, last));
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    const int expert = first + j * kThreads;
    ranks[j] = expert > last ? 0 : choice.rank(expert, choice.score(expert, logits[j]));
  }
  static_assert(kEach == 2);
  const uint32_t own_best = __reduce_max_sync(~0U, max(ranks[0], ranks[1]));
  if (thread % 32 == 0) tables.bests[thread / 32] = own_best;
  if (thread == 0) tables.count = 0;
  ptx::sync_group<kThreads>();

  uint32_t least = tables.bests[0];
#pragma unroll
  for (const uint32_t best : tables.bests) least = min(least, best);
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    if (ranks[j] >= max(least, 1U))
      tables.candidates[atomicAdd(&tables.count, 1)] = ranked_index(ranks[j], first + j * kThreads);
  }
  ptx::sync_group<kThreads>();

  const int count = tables.count;
#pragma unroll 1
  for (int index = thread / 8; index < round_up(count, 4); index += kThreads / 8) {  // Eight lanes for each.
    const uint64_t own = index < count ? tables.candidates[index] : 0;
    float beaten = 0;
#pragma unroll 4
    for (int other = thread % 8; other < count; other += 8) beaten += tables.candidates[other] > own ? 1 : 0;
    const auto place = static_cast<int>(lane_sum<8>(beaten));
    if (place < choice.choices && thread % 8 == 0) tables.chosen[place] = index_of(own);
  }
}

}  // namespace nybble::cuda
