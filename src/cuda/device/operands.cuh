// The producers of backend/prologue.h on a thread's chunks. Steps between 16-bit values take two at a time.
#pragma once

#include "cuda/device/chunks.cuh"
#include "cuda/device/pair.cuh"

namespace nybble::cuda {

template <DType kType, int kCount, int kWords, bool kAligned = true>
class Operands {
 public:
  using Values = Chunks<kCount, kWords>;

  NYBBLE_DEVICE Operands(const Prologue& job, Walk walk)
      : x_(Values::template load<kAligned>(job.x, walk)),
        other_(Values::template load<kAligned>(job.producer.other, walk)) {}

  NYBBLE_DEVICE explicit Operands(const Values& x) : x_(x), other_{} {}

  NYBBLE_DEVICE Values sum() const { return pairwise(Pair<kType>::sum, x_, other_); }

  /// What a norm measures. Chunk i goes to total i % kTotals.
  template <ProducerKind kKind, int kTotals>
  NYBBLE_DEVICE void add_squares(NormStyle style, float (&totals)[kTotals]) const {
    const auto add = [&](auto value) {
#pragma unroll
      for (int i = 0; i < kCount * 2 * kWords; ++i) {
        const float element = value(i % kCount, i / kCount);
        totals[i % kCount % kTotals] = fmaf(element, element, totals[i % kCount % kTotals]);
      }
    };
    if (kKind == ProducerKind::rms_norm && style == NormStyle::gemma) {
      return add([&](int i, int e) { return x_.at(kType, i, e) + other_.at(kType, i, e); });
    }
    const Values values = kKind == ProducerKind::rms_norm ? sum() : x_;
    add([&](int i, int e) { return values.at(kType, i, e); });
  }

  /// Chunk i takes the weights' chunk i % kWeights, and the inverse_rms() of scales[i % kScales].
  template <int kWeights, int kScales>
  NYBBLE_DEVICE Values result(ProducerKind kind, NormStyle style, const Chunks<kWeights, kWords>& weights,
                              const float (&scales)[kScales]) const {
    const auto in_floats = [&](ProducerKind known, NormStyle known_style = {}) {
      return Values::of(kType, [&](int i, int e) {
        return produced(known, kType, x_.at(kType, i, e), other_.at(kType, i, e), known_style,
                        weights.at(kType, i % kWeights, e), scales[i % kScales]);
      });
    };
    const auto times = [](const auto& factors, const Values& source, auto function) {
      const Values rounded =
          Values::of(kType, [&](int i, int e) { return function(i, source.at(kType, i, e)); });
      return pairwise(Pair<kType>::product, rounded, factors);
    };
    switch (kind) {
      case ProducerKind::add: return sum();
      case ProducerKind::rms_norm:
        if (style == NormStyle::gemma) return in_floats(ProducerKind::rms_norm, NormStyle::gemma);
        if (style == NormStyle::torch) return in_floats(ProducerKind::rms_norm, NormStyle::torch);
        return times(weights, sum(), [&](int i, float value) { return value * scales[i % kScales]; });
      case ProducerKind::silu_product:
        return times(other_, x_, [](int, float value) { return value * sigmoid(value); });
      case ProducerKind::gelu_product:
        return times(other_, x_, [](int, float value) { return value * gelu_tanh_share(value); });
      case ProducerKind::sigmoid_gate:
        return times(x_, other_, [](int, float value) { return sigmoid(value); });
      case ProducerKind::gated_norm: return in_floats(ProducerKind::gated_norm);
      default: return x_;
    }
  }

 private:
  template <class Function, int kOthers>
  NYBBLE_DEVICE static Values pairwise(Function function, Values a, const Chunks<kOthers, kWords>& b) {
#pragma unroll
    for (int i = 0; i < kCount * kWords; ++i) {
      uint32_t& word = a.words[i / kWords][i % kWords];
      word = function(word, b.words[i / kWords % kOthers][i % kWords]);
    }
    return a;
  }

  Values x_, other_;
};

}  // namespace nybble::cuda
