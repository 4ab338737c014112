// Choosing a token as Transformers' processors would, in their order, with no sort.
//
// Of probabilities p and noise e from Exp(1), the highest p / e is a draw from p. A token's noise is a hash
// of the row's key and the token, so leaving other tokens out does not change it. If top-p excludes the
// winner, then it excludes all below it too, and the race is run again among those above.
#pragma once

#include <cmath>

#include "backend/argmax.h"
#include "formats/exponential.h"

namespace nybble {

struct SamplingRules {
  float penalty = 1;
  float temperature = 0;  // Zero takes the first highest score.
  int top_k = 0;          // All that tie with the k-th stay. Zero keeps every token.
  float top_p = 1, min_p = 0;
};

/// The ranks of some rows' scores. Token t is of part t % parts(), and each part has its maximum beside it.
struct Ranks {
  static constexpr int kMostParts = 16384;

  uint32_t* data;  // For each row, the ranks and then the maxima.
  int vocabulary;

  NYBBLE_HD int parts() const { return lesser(vocabulary, kMostParts); }
  NYBBLE_HD int64_t row_words() const { return vocabulary + parts(); }
  NYBBLE_HD uint32_t* of(int row) const { return data + row * row_words(); }
  NYBBLE_HD uint32_t* maxima(int row) const { return of(row) + vocabulary; }
};

/// The first job, in which several teams share a row. Only it reads every logit.
struct Ranking {
  static constexpr int kTeamParts = 1024, kLoads = 5;
  struct Memory {};

  Ranks ranks;
  Matrix logits;
  const bool* seen;  // Null, or like the logits: the tokens that the penalty is for.
  float penalty;

  NYBBLE_HD int teams() const { return ceil_div(ranks.parts(), kTeamParts); }

  template <class Team>
  NYBBLE_HD void operator()(int index, Team& team, Memory& /*memory*/) const {
    const int row = index / teams(), first = index % teams() * kTeamParts;
    NYBBLE_NO_UNROLL
    for (int part = first + team.rank(); part < lesser(first + kTeamParts, ranks.parts());
         part += team.size())
      ranks.maxima(row)[part] = rank_part(row, part);
  }

 private:
  NYBBLE_HD uint32_t rank_part(int row, int part) const {
    uint32_t highest = 0;
    NYBBLE_NO_UNROLL
    for (int first = part; first < ranks.vocabulary; first += kLoads * Ranks::kMostParts) {
      uint32_t bits[kLoads];
      bool is_seen[kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int token = lesser(first + i * Ranks::kMostParts, ranks.vocabulary - 1);
        const int64_t at = row * logits.stride + token;
        bits[i] = logits.dtype == DType::f32 ? static_cast<const uint32_t*>(logits.data)[at]
                                             : static_cast<const uint16_t*>(logits.data)[at];
        is_seen[i] = seen != nullptr ? seen[row * logits.cols + token] : false;
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int token = first + i * Ranks::kMostParts;
        if (token >= ranks.vocabulary) break;
        const float logit =
            logits.dtype == DType::f32 ? float_of(bits[i]) : decode_half(logits.dtype, bits[i], 0);
        const uint32_t rank = rank_of(!is_seen[i] ? logit : logit < 0 ? logit * penalty : logit / penalty);
        ranks.of(row)[token] = rank, highest = greater(highest, rank);
      }
    }
    return highest;
  }
};

struct Sampling {
  static constexpr int kGroups = 1024, kShortlist = 4096;

  struct Memory {
    uint64_t shortlist[kShortlist];  // Ranked indices, in any order.
    uint32_t maxima[kGroups];        // Part p is of group p % kGroups.
    int listed;
  };

  SamplingRules rules;
  Ranks ranks;
  const int64_t* keys;  // Of each row's noise.
  int64_t* tokens;
  float* scores;  // Each row's highest, which shows a NaN or an Inf.

  template <class Team>
  NYBBLE_HD void operator()(int row, Team& team, Memory& memory) const;
};

NYBBLE_HD int lowest_bit(uint32_t bits) {
  return static_cast<int>(bits_of(static_cast<float>(bits & -bits)) >> 23) - 127;
}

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

/// On a GPU this runs once and is mostly waiting for its own instructions, so its loops stay rolled.
template <class Team>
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

  NYBBLE_HD int vocabulary() const { return job_.ranks.vocabulary; }

  /// Calls visit(ranked index) for a part's tokens that reach the floor.
  template <int kLoads, class Visit>
  NYBBLE_HD void for_part(int part, const Visit& visit) const {
    NYBBLE_NO_UNROLL
    for (int first = part; first < vocabulary(); first += kLoads * Ranks::kMostParts) {
      uint32_t ranks[kLoads];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i)
        ranks[i] = job_.ranks.of(row_)[lesser(first + i * Ranks::kMostParts, vocabulary() - 1)];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int token = first + i * Ranks::kMostParts;
        if (ranks[i] >= floor_ && token < vocabulary()) visit(ranked_index(ranks[i], token));
      }
    }
  }

  /// Calls visit(index within the group, maximum) for each of a group's parts.
  template <class Visit>
  NYBBLE_HD void for_maxima(int group, const Visit& visit) const {
    NYBBLE_UNROLL
    for (int i = 0; i < Ranks::kMostParts / kGroups; ++i)
      visit(i, group + i * kGroups < job_.ranks.parts() ? job_.ranks.maxima(row_)[group + i * kGroups] : 0);
  }

  /// This member's share of the tokens that reach the floor.
  template <int kLoads, class Visit>
  NYBBLE_HD void for_row(const Visit& visit) const {
    NYBBLE_NO_UNROLL
    for (int group = team_.rank(); group < kGroups; group += team_.size()) {
      uint32_t parts = 0;
      if (memory_.maxima[group] >= floor_)
        for_maxima(group, [&](int i, uint32_t rank) { parts |= uint32_t{rank >= floor_} << i; });
      NYBBLE_NO_UNROLL
      for (; parts != 0; parts &= parts - 1) for_part<kLoads>(group + lowest_bit(parts) * kGroups, visit);
    }
  }

  /// The same from the shortlist, unless that has overflowed.
  template <class Visit>
  NYBBLE_HD void for_candidates(const Visit& visit) const {
    if (listed_ > Sampling::kShortlist) return for_row<2>(visit);
    NYBBLE_NO_UNROLL
    for (int i = team_.rank(); i < listed_; i += team_.size()) visit(memory_.shortlist[i]);
  }

  /// Returns the highest rank of all.
  NYBBLE_HD uint32_t find_maxima() const {
    uint32_t top = 0;
    NYBBLE_NO_UNROLL
    for (int group = team_.rank(); group < kGroups; group += team_.size()) {
      uint32_t highest = 0;
      for_maxima(group, [&](int, uint32_t rank) { highest = greater(highest, rank); });
      memory_.maxima[group] = highest, top = greater(top, highest);
    }
    if (team_.rank() == 0) memory_.listed = 0;
    return team_.max(top);
  }

  /// The k highest maxima are k tokens, so nothing below them is among the k highest.
  NYBBLE_HD uint32_t floor_of_maxima(int k) const {
    return floor_of_highest(k, k / 4 + 12, [&](uint32_t rank) {
      uint32_t count = 0;
      NYBBLE_NO_UNROLL
      for (int group = team_.rank(); group < kGroups; group += team_.size())
        count += memory_.maxima[group] >= rank;
      return team_.sum(count);
    });
  }

  NYBBLE_HD void make_shortlist() {
    bool has_room = true;
    for_row<10>([&](uint64_t ranked) {
      if (!has_room) return;
      const int at = team_.take(memory_.listed);
      has_room = at < Sampling::kShortlist;
      if (has_room) memory_.shortlist[at] = ranked;
    });
    team_.sync();
    listed_ = memory_.listed;
  }

  /// Zero if fewer are in play. On a list that is really short, comparing all pairs takes the fewest
  /// barriers.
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
      if (ranked >= lowest) mass += llrintf(probability(ranked) * 0x1p33F);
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

  NYBBLE_HD int draw(uint32_t floor) {
    uint64_t lowest = uint64_t{floor} << 32;
    const double nucleus = rules_.top_p < 1 ? rules_.top_p * static_cast<double>(mass_from(lowest)) : 0;
    NYBBLE_NO_UNROLL
    for (;;) {
      const uint64_t winner = race_from(lowest);
      lowest = winner + 1, floor_ = rank_in(winner);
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
  RowSampler<Team>(*this, row, team, memory).run();
}

}  // namespace nybble
