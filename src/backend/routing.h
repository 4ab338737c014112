// A router as the kernels see it: from the stream to logits, and from those to experts and their weights.
#pragma once

#include "backend/argmax.h"
#include "backend/prologue.h"
#include "nybble/model.h"

namespace nybble {

/// logits = norm(x) [weight; shared_gate]^T, in F32. The bias is left to the choice.
struct Scoring {
  Matrix x;
  Norm norm;
  MutableMatrix normed;  // It is written too, if there is a norm.
  Matrix weight, shared_gate;
  MutableMatrix logits;

  /// Until the experts are known, memory has nothing to do. So these, which come after them, may be
  /// prefetched.
  struct Bytes {
    const void* data;
    int64_t count;
  } next_weights[kMostParts];
};

/// The CPU and the GPU share its arithmetic.
struct ExpertChoice : TopK {
  Matrix logits;  // [tokens, experts] in F32.
  Matrix bias;

  NYBBLE_HD int experts() const { return static_cast<int>(logits.cols); }

  /// A softmax is left until the largest logit is known.
  NYBBLE_HD float score(int expert, float logit) const {
    const float value = (bias.data != nullptr ? logit + float_at(bias, 0, expert) : logit) * logit_scale;
    return sigmoid ? nybble::sigmoid(value) : value;
  }

  /// The highest are chosen.
  NYBBLE_HD uint32_t rank(int expert, float score) const {
    return rank_of(choice_bias.data != nullptr ? score + float_at(choice_bias, 0, expert) : score);
  }

  /// `top` is the first choice's score.
  NYBBLE_HD float share(float score, float top) const { return sigmoid ? score : expf(score - top); }

  /// Whether weight() wants the sum of all shares, and not that of the chosen ones.
  NYBBLE_HD bool sums_all() const { return !sigmoid && !renormalises; }

  NYBBLE_HD float weight(int expert, float share, float total) const {
    const float scale = expert_scales.data != nullptr ? float_at(expert_scales, 0, expert) : 1;
    return (sigmoid && !renormalises ? share : share / (total + 1e-20F)) * weight_scale * scale;
  }
};

/// Both are dense, and [tokens, choices].
struct Chosen {
  int32_t* ids;
  float* weights;
};

}  // namespace nybble
