// A mixture of experts: y = the sum, over a token's experts, of weight x down(gating(gate(x), up(x))).
// Experts may have no gate, and are then down(f(up(x))).
#pragma once

#include <limits>

#include "nybble/linear.h"

namespace nybble {

constexpr int64_t kMostExperts = 4096;

/// One projection of every expert.
struct ExpertStack {
  /// The shape is one expert's. Their packed bytes lie back to back, and the spread is the largest of theirs.
  PackedWeight weight{};
  Matrix bias{};  ///< [experts, weight rows] in any type, or left empty.
};

/// `relu2` is max(v, 0)^2, and is only for experts without a gate.
enum class GateFunction : uint8_t { silu, gelu, gelu_tanh, relu2 };

/// T(T(f(min(gate, limit))) (clamp(up, -limit, limit) + shift)), where T rounds to the input's type.
/// gpt-oss has {silu, 1.702, 7, 1}. Without a gate it is T(f(up)), with no limit or shift.
struct Gating {
  GateFunction function = GateFunction::silu;
  float alpha = 1;  ///< `silu` is g sigmoid(alpha g).
  float limit = std::numeric_limits<float>::infinity();
  float shift = 0;
};

/// A token's choices. An id that names none of this call's experts is skipped, whatever its weight.
struct Routing {
  const void* ids = nullptr;  ///< Dense, and shaped like the weights.
  int id_bytes = 4;           ///< They are int32_t, or with 8 int64_t.
  Matrix weights{};           ///< [tokens, top k], in any type.
  int64_t first_expert = 0;   ///< The id of this call's first expert, if other ranks hold the rest.
};

struct ExpertsArgs {
  int64_t experts = 0;
  ExpertStack gate, up, down;  ///< Gate has the shape and format of up, or is left empty.
  Gating gating{};
  Matrix x;
  Routing routing;
  MutableMatrix y;  ///< Like x.
  Device device{};
  Kernel kernel = Kernel::automatic;
  /// For the inputs of all three. A tensor scale that is not given is fitted to each expert's own tokens.
  ActivationOptions activations{};
  /// Null, or [2, experts] on the device: the tensor scales of x, and then of down's input. They stand in for
  /// `activations.scale`, and any that is not positive and normal is fitted.
  const float* input_scales = nullptr;
  bool batch_invariant = false;

  bool has_gate() const { return gate.weight.shape.rows != 0 || gate.weight.data != nullptr; }
};

size_t workspace_bytes(const ExpertsArgs& args);

/// Each expert rounds as separate calls of linear() would. A token's sum is in F32, in the order of its ids,
/// and is rounded once. On a GPU the call only enqueues work, and can be captured in a graph.
void run_experts(const ExpertsArgs& args, std::span<std::byte> workspace = {});

}  // namespace nybble
