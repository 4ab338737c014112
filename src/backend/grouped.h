// The experts' products as the kernels see them.
//
// A pair is one choice of one token; pair p is choice p % top_k of token p / top_k. Whatever lies between x
// and y has a row for each pair, in that order, so only lists of pairs are ever sorted. The rows of skipped
// pairs are never written.
#pragma once

#include "backend/prologue.h"
#include "formats/packed.h"
#include "nybble/experts.h"

namespace nybble {

constexpr int kMaxTopK = 1024;

struct PairIds {
  const void* data;
  int64_t first_expert;
  int experts, pairs;
  bool wide;

  /// An index into the stacks, or -1 for a pair that is skipped.
  NYBBLE_HD int expert(int64_t pair) const {
    const int64_t id =
        wide ? static_cast<const int64_t*>(data)[pair] : static_cast<const int32_t*>(data)[pair];
    return id >= first_expert && id < first_expert + experts ? static_cast<int>(id - first_expert) : -1;
  }
};

/// y[p] = x[p / repeats] W^T + bias, with the weights of p's expert. Of two parts, y is their gating.
struct GroupedProduct {
  ExpertStack parts[2];
  bool gated;
  Gating gating;
  PairIds ids;
  int repeats;
  Matrix x;                   // With aligned rows. As in a Product, it may point to E4M3 codes.
  const float* token_scales;  // Null, or one for each row of x.
  MutableMatrix y;            // With aligned rows, whose padding may be written.
  bool is_down = false;
  bool squares = false;  // Whether y is relu2 of that. Kernels apply no other function to a single part.
};

NYBBLE_HD PackedWeight weight_of(const ExpertStack& stack, int64_t expert) {
  PackedWeight weight = stack.weight;
  weight.data = static_cast<const char*>(weight.data) + expert * PackedLayout(weight.shape).bytes();
  return weight;
}

/// A NaN passes through the limits.
NYBBLE_HD float gate_value(const Gating& gating, DType dtype, float gate, float up) {
  const float g = gate > gating.limit ? gating.limit : gate;
  const float u = up > gating.limit ? gating.limit : up < -gating.limit ? -gating.limit : up;
  float share;
  if (gating.function == GateFunction::gelu) {
    share = fmaf(erff(g * 0.707106781F), 0.5F, 0.5F);
  } else {
    share = gating.function == GateFunction::gelu_tanh ? gelu_tanh_share(g) : sigmoid(g * gating.alpha);
  }
  return round_to(dtype, g * share) * (u + gating.shift);
}

/// A NaN passes.
NYBBLE_HD float squared_relu(float value) { return value < 0 ? 0 : value * value; }

/// For kernels that do not apply the gating themselves. It replaces `gate`; a piece is an element. For
/// experts without a gate, `gate` holds the values of up, and `up` is empty.
struct GatingPass {
  Gating gating;
  MutableMatrix gate;
  Matrix up;

  NYBBLE_HD void operator()(int64_t row, int64_t col) const {
    float g = 0, u = 1;
    read_floats({gate.data, gate.dtype, gate.rows, gate.cols, gate.stride}, row, col, 1, &g);
    if (up.cols > 0) read_floats(up, row, col, 1, &u);
    const float value =
        gating.function == GateFunction::relu2 ? squared_relu(g) : gate_value(gating, gate.dtype, g, u);
    write_floats(gate, row, col, 1, &value);
  }
};

/// y[t] = the sum of weights[t][j] x outputs[t top_k + j].
struct Mixture {
  PairIds ids;
  Matrix weights, outputs;
  MutableMatrix y;
};

/// For the modes with a tensor scale, which is that of a pair's expert. Row p of the quantiser's output comes
/// from row p / repeats of its input.
struct ExpertScales {
  PairIds ids;
  int repeats = 1;
  const float* stored;  // Null, or one for each expert.
  uint64_t* maxima;  // For a kernel that measures in a launch of its own: one for each expert, zero at first.

  NYBBLE_HD bool is_routed() const { return ids.pairs > 0; }

  /// Zero if it is to be fitted.
  NYBBLE_HD float of(int expert, float common) const {
    if (stored == nullptr) return common;
    return stored[expert] >= 0x1p-126F && bits_of(stored[expert]) < kInfBits ? stored[expert] : 0;
  }
};

}  // namespace nybble
