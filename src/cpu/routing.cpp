// A router's choice on the CPU.
#include "backend/routing.h"

#include <algorithm>
#include <numeric>

#include "cpu/operations.h"
#include "cpu/wide.h"

namespace nybble::cpu {

void choose_experts(const ExpertChoice& choice, const Chosen& chosen) {
  const int experts = choice.experts(), choices = choice.choices;
  for_each_wide(choice.logits.rows, 32 * choice.logits.rows * experts, [&](int64_t token) {
    float scores[kMaxRoutedExperts];
    uint32_t ranks[kMaxRoutedExperts];
    int ids[kMaxRoutedExperts];
    for (int expert = 0; expert < experts; ++expert) {
      scores[expert] = choice.score(expert, float_at(choice.logits, token, expert));
      ranks[expert] = choice.rank(expert, scores[expert]), ids[expert] = expert;
    }
    std::partial_sort(ids, ids + choices, ids + experts,
                      [&](int a, int b) { return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b; });
    const auto share = [&](int expert) { return choice.share(scores[expert], scores[ids[0]]); };
    const float total =
        std::transform_reduce(ids, ids + (choice.sums_all() ? experts : choices), 0.F, std::plus(), share);
    for (int i = 0; i < choices; ++i) {
      chosen.ids[token * choices + i] = ids[i];
      chosen.weights[token * choices + i] = choice.weight(ids[i], share(ids[i]), total);
    }
  });
}

}  // namespace nybble::cpu
