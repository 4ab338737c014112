// Choosing a token as Transformers' processors would, in their order, with no sort.
//
// Of probabilities p and noise e from Exp(1), the highest p / e is a draw from p. A token's noise is a hash of
// the row's key and the token, so leaving other tokens out does not change it. If top-p excludes the winner,
// then it excludes all below it too, and the race is run again among those above.
#pragma once

#include <cmath>
#include <cstddef>
#include <type_traits>

#include "backend/choose/argmax.h"
#include "formats/exponential.h"

namespace nybble {

struct SamplingRules {
  float penalty = 1;
  float temperature = 0;  // Zero takes the first highest score.
  int top_k = 0;          // All that tie with the k-th stay. Zero keeps every token.
  float top_p = 1, min_p = 0;
};

struct Sampling {
  static constexpr int kGroups = 1024, kShortlist = 2048;

  struct Memory {
    uint64_t shortlist[kShortlist];  // Ranked indices, in any order.
    uint32_t maxima[kGroups];        // Token t is of group t % kGroups.
    int groups[kGroups];             // Those that reach the shortlist.
    int group_count, listed;
  };

  SamplingRules rules;
  Matrix logits;
  const bool* seen;     // Null, or [rows][tokens]: those that the penalty is for.
  const int64_t* keys;  // Of each row's noise.
  int64_t* tokens;
  float* scores;  // Each row's highest, which shows a NaN or an Inf.

  template <class Team>
  NYBBLE_HD void operator()(int row, Team& team, Memory& memory) const;
};

/// SplitMix64's output function.
NYBBLE_HD uint64_t scrambled(uint64_t z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9, z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

/// Its small values decide which rare tokens win, so those keep all their precision.
NYBBLE_HD float exponential_noise(uint64_t stream, int token) {
  const auto bits = static_cast<uint32_t>(scrambled(stream + token * 0x9E3779B97F4A7C15) >> 32);
  return -log1pf(-lesser((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F));
}

template <DType kType, class Team>
class RowSampler {
 public:
  NYBBLE_HD RowSampler(const Sampling& job, int row, Team& team, Sampling::Memory& memory)
      : job_(job), rules_(job.rules), team_(team), memory_(memory), row_(row) {}

  NYBBLE_HD void run() {
    top_ = value_of(find_maxima());
    const bool draws = rules_.temperature > 0 && magnitude_bits(top_) < kInfBits;
    const bool has_top_k = draws && rules_.top_k > 0 && rules_.top_k < vocabulary();
    // Further down, a token has no mass, and could not win with any noise.
    floor_ = rank_of(draws ? top_ - 27 * rules_.temperature : top_);
    if (has_top_k && rules_.top_k <= kGroups) floor_ = greater(floor_, floor_of_maxima(rules_.top_k));
    make_shortlist();
    const int token = draws ? draw(has_top_k ? kth_rank(rules_.top_k) : 0) : first_highest();
    if (team_.rank() == 0) job_.tokens[row_] = token, job_.scores[row_] = top_;
  }

 private:
  static constexpr int kGroups = Sampling::kGroups;
  using Stored = std::conditional_t<kType == DType::f32, uint32_t, uint16_t>;

  NYBBLE_HD int vocabulary() const { return static_cast<int>(job_.logits.cols); }

  /// Calls visit(score, token) for every `step`-th token from `first` on, with kLoads loads in flight.
  template <int kLoads, class Visit>
  NYBBLE_HD void for_tokens(int first, int step, const Visit& visit) const {
    for (; first < vocabulary(); first += kLoads * step) {
      const Stored* const logits = static_cast<const Stored*>(job_.logits.data) + row_ * job_.logits.stride + first;
      const int left = vocabulary() - first;
      float scores[kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t bits = i * step < left ? logits[ptrdiff_t{i} * step] : 0;
        scores[i] = kType == DType::f32 ? float_of(bits) : decode_half(kType, bits, 0);
      }
      if (job_.seen != nullptr) penalise(job_.seen + int64_t{row_} * vocabulary() + first, step, left, scores);
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (i * step < left) visit(scores[i], first + i * step);
      }
    }
  }

  template <int kLoads>
  NYBBLE_HD void penalise(const bool* seen, int step, int left, float (&scores)[kLoads]) const {
    uint32_t marks = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) marks |= static_cast<uint32_t>(i * step < left ? seen[ptrdiff_t{i} * step] : false) << i;
    if (marks == 0) return;
    NYBBLE_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      if ((marks >> i & 1) != 0) scores[i] = scores[i] < 0 ? scores[i] * rules_.penalty : scores[i] / rules_.penalty;
    }
  }

  /// The same with the ranked indices of those that reach the floor.
  template <class Visit>
  NYBBLE_HD void for_tokens_in_play(int first, int step, const Visit& visit) const {
    for_tokens<8>(first, step, [&](float score, int token) {
      if (const uint32_t rank = rank_of(score); rank >= floor_) visit(ranked_index(rank, token));
    });
  }

  /// This member's share of the shortlist, or if that has overflowed, of the row.
  template <class Visit>
  NYBBLE_HD void for_candidates(const Visit& visit) const {
    if (listed_ > Sampling::kShortlist) return for_tokens_in_play(team_.rank(), team_.size(), visit);
    for (int i = team_.rank(); i < listed_; i += team_.size()) visit(memory_.shortlist[i]);
  }

  /// Returns the highest rank of all.
  NYBBLE_HD uint32_t find_maxima() const {
    uint32_t top = 0;
    for (int group = team_.rank(); group < kGroups; group += team_.size()) {
      float highest = -INFINITY;
      bool has_nan = false;
      for_tokens<32>(group, kGroups, [&](float score, int) { highest = greater(highest, score), has_nan |= score != score; });
      memory_.maxima[group] = has_nan ? ~0U : rank_of(highest), top = greater(top, memory_.maxima[group]);
    }
    if (team_.rank() == 0) memory_.group_count = memory_.listed = 0;
    return team_.max(top);
  }

  /// The k highest maxima are k tokens, so nothing below them is among the k highest.
  NYBBLE_HD uint32_t floor_of_maxima(int k) const {
    return floor_of_highest(k, k / 4 + 12, [&](uint32_t rank) {
      uint32_t count = 0;
      for (int group = team_.rank(); group < kGroups; group += team_.size()) count += memory_.maxima[group] >= rank;
      return team_.sum(count);
    });
  }

  NYBBLE_HD void make_shortlist() {
    for (int group = team_.rank(); group < kGroups; group += team_.size()) {
      if (memory_.maxima[group] >= floor_) memory_.groups[team_.take(memory_.group_count)] = group;
    }
    team_.sync();
    listed_ = Sampling::kShortlist + 1;
    if (memory_.group_count == kGroups && vocabulary() > Sampling::kShortlist) return;  // It would hardly hold them.
    constexpr int kSharers = 16;  // Of one group's tokens.
    for (int i = team_.rank(); i < memory_.group_count * kSharers; i += team_.size()) {
      for_tokens_in_play(memory_.groups[i / kSharers] + i % kSharers * kGroups, kSharers * kGroups, [&](uint64_t ranked) {
        if (const int at = team_.take(memory_.listed); at < Sampling::kShortlist) memory_.shortlist[at] = ranked;
      });
    }
    team_.sync();
    listed_ = memory_.listed;
  }

  /// Zero if fewer are in play. On a list that is really short, comparing all pairs takes the fewest barriers.
  NYBBLE_HD uint32_t kth_rank(int k) const {
    constexpr int kFew = 256;
    if (listed_ <= kFew) {
      uint32_t kth = 0;
      for_candidates([&](uint64_t ranked) {
        int count = 0;
        for (int i = 0; i < listed_; ++i) count += rank_in(memory_.shortlist[i]) >= rank_in(ranked);
        if (count >= k) kth = greater(kth, rank_in(ranked));
      });
      return team_.max(kth);
    }
    return floor_of_highest(k, 0, [&](uint32_t rank) {
      uint32_t count = 0;
      for_candidates([&](uint64_t ranked) { count += rank_in(ranked) >= rank; });
      return team_.sum(count);
    });
  }

  NYBBLE_HD int first_highest() const {
    uint64_t best = 0;
    for_candidates([&](uint64_t ranked) { best = greater(best, ranked); });
    return index_of(team_.max(best));
  }

  /// Over the top token's.
  NYBBLE_HD float probability(uint64_t ranked) const {
    return exponential((value_of(rank_in(ranked)) - top_) / rules_.temperature);
  }

  /// In fixed point, so that the order of the sum does not matter.
  NYBBLE_HD uint64_t mass_from(uint64_t lowest) const {
    uint64_t mass = 0;
    for_candidates([&](uint64_t ranked) {
      if (ranked >= lowest) mass += static_cast<uint64_t>(probability(ranked) * 0x1p33F + 0.5F);
    });
    return team_.sum(mass);
  }

  /// Returns the winner's ranked index.
  NYBBLE_HD uint64_t race_from(uint64_t lowest) const {
    const uint64_t stream = scrambled(job_.keys[row_]);
    uint64_t best = 0, winner = 0;
    for_candidates([&](uint64_t ranked) {
      const float p = ranked >= lowest ? probability(ranked) : -1;
      if (p < rules_.min_p) return;
      const int token = index_of(ranked);
      const uint64_t result = ranked_index(rank_of(p / exponential_noise(stream, token)), token);
      if (result > best) best = result, winner = ranked;
    });
    return team_.max(team_.max(best) == best ? winner : 0);
  }

  NYBBLE_HD int draw(uint32_t floor) const {
    uint64_t lowest = uint64_t{floor} << 32;
    const double nucleus = rules_.top_p < 1 ? rules_.top_p * static_cast<double>(mass_from(lowest)) : 0;
    for (;;) {
      const uint64_t winner = race_from(lowest);
      lowest = winner + 1;
      const uint64_t above = rules_.top_p < 1 ? mass_from(lowest) : 0;
      if (above == 0 || static_cast<double>(above) < nucleus) return index_of(winner);
    }
  }

  const Sampling& job_;
  const SamplingRules& rules_;
  Team& team_;
  Sampling::Memory& memory_;
  int row_, listed_ = 0;
  float top_ = 0;
  uint32_t floor_ = 0;  // No lower rank can be chosen.
};

template <class Team>
NYBBLE_HD void Sampling::operator()(int row, Team& team, Memory& memory) const {
  if (logits.dtype == DType::bf16) return RowSampler<DType::bf16, Team>(*this, row, team, memory).run();
  if (logits.dtype == DType::f16) return RowSampler<DType::f16, Team>(*this, row, team, memory).run();
  RowSampler<DType::f32, Team>(*this, row, team, memory).run();
}

}  // namespace nybble
