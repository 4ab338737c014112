// The bookkeeping of a round of speculation. Each row is one sequence.
#pragma once

#include "backend/argmax.h"

namespace nybble {

/// The tokens of a batch. A length counts the newest token, which has been chosen and has not yet run.
struct Texts {
  int64_t* tokens;  // [sequences][capacity]
  int64_t* lengths;
  int capacity;

  NYBBLE_HD int64_t* of(int sequence) const { return tokens + int64_t{sequence} * capacity; }
};

/// Appends the chosen tokens that count, and cuts the cache back to them. An ended sequence stays as it is.
struct Acceptance {
  struct Memory {};

  /// The chosen tokens follow it, each -1 if its score is not finite.
  struct Report {
    int64_t appended, left, guesses, right;
  };
  static constexpr int kReportFields = sizeof(Report) / sizeof(int64_t);

  Texts texts;
  const int64_t* draft;   // [sequences][1 + guesses]: the newest token, and the guesses at what follows it.
  const int64_t* chosen;  // [sequences][verified], like the scores: what follows each token of the draft.
  const float* scores;
  int guesses, verified, vocabulary, report_stride;
  const bool* stops;          // [vocabulary]
  bool* seen;                 // Null, or [sequences][vocabulary].
  int64_t* left;              // The most tokens that each sequence may still get.
  int32_t *cached, *reached;  // The cache's lengths, and the most that they have been.
  int64_t* reports;

  template <class Team>
  NYBBLE_HD void operator()(int sequence, Team& team, Memory& /*memory*/) const {
    const int64_t *own = chosen + int64_t{sequence} * verified,
                  *guessed = draft + int64_t{sequence} * (1 + guesses) + 1;
    const int64_t length = texts.lengths[sequence], allowed = left[sequence];
    // Counted from the end, so that the first is the highest.
    uint32_t wrong = 0, stop = 0;
    for (int i = team.rank(); i < verified; i += team.size()) {
      if (i >= guesses || guessed[i] != own[i]) wrong = greater<uint32_t>(wrong, verified - i);
      if (stops[own[i]]) stop = greater<uint32_t>(stop, verified - i);
    }
    const int right = verified - static_cast<int>(team.max(wrong)),
              before_stop = verified - static_cast<int>(team.max(stop));
    const int64_t count = lesser<int64_t>(lesser(lesser(right, before_stop) + 1, verified), allowed);

    int64_t* const report = reports + int64_t{sequence} * report_stride;
    for (int i = team.rank(); i < count; i += team.size()) {
      texts.of(sequence)[length + i] = own[i];
      if (seen != nullptr) seen[int64_t{sequence} * vocabulary + own[i]] = true;
      report[kReportFields + i] =
          magnitude_bits(scores[int64_t{sequence} * verified + i]) < kInfBits ? own[i] : -1;
    }
    if (team.rank() != 0) return;
    left[sequence] = count > before_stop ? 0 : allowed - count;
    texts.lengths[sequence] = length + count;
    reached[sequence] = greater(reached[sequence], cached[sequence]);
    cached[sequence] = static_cast<int32_t>(length + count - 1);
    store(report, 0, Report{count, left[sequence], guesses, right});
  }
};

/// Prompt lookup: the draft is what followed the last few tokens when they occurred before.
///
/// Each equal token is a bit of a score, the newest highest. So the longest match wins. Between equals, the
/// tokens before the difference decide, which finds the place again after one word was replaced.
struct Lookup {
  struct Memory {};

  Texts texts;
  int ngram, width;
  int64_t* draft;    // [sequences][width], from the newest token on.
  int64_t* matched;  // The length of each match.

  template <class Team>
  NYBBLE_HD void operator()(int sequence, Team& team, Memory& /*memory*/) const {
    const int64_t* const text = texts.of(sequence);
    const int newest = static_cast<int>(texts.lengths[sequence]) - 1;
    uint64_t best = ranked_index(0, 0);
    for (int end = team.rank(); end < newest; end += team.size()) {
      uint32_t score = 0;
      for (int back = 0; back < ngram; ++back)
        score = score << 1 | (back <= end && text[end - back] == text[newest - back]);
      best = greater(best, ranked_index(score, end));
    }
    best = team.max(best);
    // A copy that reaches the end of the text goes round again, as a repetition would.
    const int first = lesser(index_of(best) + 1, newest);
    for (int i = team.rank(); i < width; i += team.size())
      draft[int64_t{sequence} * width + i] = text[i == 0 ? newest : first + (i - 1) % (newest + 1 - first)];
    int length = 0;
    while (length < ngram && (rank_in(best) >> (ngram - 1 - length) & 1) != 0) ++length;
    if (team.rank() == 0) matched[sequence] = length;
  }
};

}  // namespace nybble
