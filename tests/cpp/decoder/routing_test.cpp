// A router's logits and its choice, against FP64.
#include "backend/routing.h"

#include "../support/steps.h"
#include "formats/slices.h"
#include "ops/backends.h"

namespace nybble::test {
namespace {

class Routers : public Steps {
 protected:
  void expect_choice(int tokens, int experts, TopK rule) {
    Dense logits = random(DType::f32, tokens, experts);
    for (int expert = 0; expert < experts; ++expert)
      logits.set(0, expert, static_cast<float>(expert % 3));  // Ties.
    const Dense bias = random(DType::f32, 1, experts), scales = random(DType::bf16, 1, experts);
    rule.expert_scales = put(scales);
    if (rule.sigmoid) rule.choice_bias = put(bias);
    const MutableMatrix ids = put(Dense(DType::f32, tokens, rule.choices)),
                        weights = put(Dense(DType::f32, tokens, rule.choices));
    backend_of(device()).choose_experts(
        {rule, put(logits)}, {static_cast<int32_t*>(ids.data), static_cast<float*>(weights.data)}, device());

    const Dense found = get(ids), found_weights = get(weights);
    for (int token = 0; token < tokens; ++token) {
      Row scores = row_of(logits, token), ranks = row_of(bias, 0), expected;
      for (int expert = 0; expert < experts; ++expert) {
        const double power = std::exp(scores[expert] * rule.logit_scale);
        scores[expert] = rule.sigmoid ? power / (1 + power) : power;
        ranks[expert] = scores[expert] + (rule.sigmoid ? ranks[expert] : 0);
      }
      std::vector<int> order(experts);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int expert) { return std::pair(-ranks[expert], expert); });
      double total = rule.sigmoid && !rule.renormalises ? 1 : 0;
      for (int i = 0; i < (rule.renormalises ? rule.choices : rule.sigmoid ? 0 : experts); ++i)
        total += scores[order[i]];
      for (int i = 0; i < rule.choices; ++i) {
        ASSERT_EQ(load<int32_t>(found.bytes.data(), int64_t{token} * rule.choices + i), order[i])
            << "token " << token;
        expected.push_back(scores[order[i]] / total * rule.weight_scale * row_of(scales, 0)[order[i]]);
      }
      EXPECT_TRUE(is_near({row_of(found_weights, token)}, {expected}, 1e-5, 1e-5));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Routers, testing::Bool(), device_name);

TEST_P(Routers, EveryRuleAndSize) {
  for (const auto& [experts, choices] : {std::pair{1, 1}, {8, 8}, {33, 4}, {128, 8}, {160, 8}, {512, 32}}) {
    for (int rule = 0; rule < 4; ++rule)
      expect_choice(5, experts, {choices, rule / 2 != 0, rule % 2 != 0, 0.75F, 2.5F});
  }
  expect_choice(3500, 16, {.choices = 2});
}

TEST_P(Routers, LogitsAfterTheNorm) {
  const Backend& backend = backend_of(device());
  for (const auto& [tokens, experts, cols] :
       {std::array{1, 128, 2048}, {16, 128, 2048}, {3, 512, 2880}, {2, 160, 5120}}) {
    for (const DType dtype : {DType::bf16, DType::f32}) {
      const Dense x = random(DType::bf16, tokens, cols), norm = norm_weight(DType::bf16, cols);
      const Dense weight = random(dtype, experts, cols), gate = random(dtype, 1, cols);
      Scoring job{put(x),      {put(norm)}, put(Dense(DType::bf16, tokens, cols)),
                  put(weight), put(gate),   put(Dense(DType::f32, tokens, experts + 1, 3))};
      const auto score = [&](Arena arena) {
        if (backend.score_at_once(job, arena, device())) return;
        backend.run_prologue({job.x, {ProducerKind::rms_norm, {}, job.norm}, job.normed}, arena, device());
        backend.multiply_dense({job.normed, job.weight, {}, column_slice(job.logits, 0, job.weight.rows)},
                               arena, device());
        backend.multiply_dense(
            {job.normed, job.shared_gate, {}, column_slice(job.logits, job.weight.rows, 1)}, arena, device());
      };
      Arena::run(memory(Arena::measure(score)), score);
      const Rows normed = rows_of(get(job.normed)), logits = rows_of(get(job.logits));
      Rows rows = rows_of(weight);
      rows.push_back(row_of(gate, 0));
      for (int token = 0; token < tokens; ++token) {
        Row expected;
        for (const Row& row : rows)
          expected.push_back(std::inner_product(row.begin(), row.end(), normed[token].begin(), 0.0));
        EXPECT_TRUE(is_near({normed[token]}, {normalised(row_of(x, token), row_of(norm, 0), 1e-6F)},
                            2 * step_of(DType::bf16), 1e-6));
        EXPECT_TRUE(is_near({logits[token]}, {expected}, 1e-5, 1e-4));
      }
    }
  }
}

}  // namespace
}  // namespace nybble::test
