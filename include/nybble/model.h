// A decoder-only model as data: a list of sublayers, each of which adds to the residual stream.
//
// T rounds to the model's type. Matrices that are "in any type" hold a few values, and are used in F32.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "nybble/experts.h"
#include "nybble/fused.h"

namespace nybble {

constexpr int kMaxHeadDim = 512, kMaxDeltaDim = 128;
constexpr int kMaxJoinCols = 8192;  ///< Channels of a model that has post-norms, scales or shared experts.

/// Rotary positions for the first 2 x `pairs` channels of a head.
struct Rotary {
  const float* cosines = nullptr;  ///< Both are [the cache's capacity][pairs], aligned to 16 bytes.
  const float* sines = nullptr;
  int pairs = 0;                ///< A multiple of 8.
  bool adjacent_pairs = false;  ///< Channel 2 i turns with 2 i + 1, not i with i + pairs.
  int64_t sequence_stride = 0;  ///< If each sequence has tables of its own, the floats from one to the next.
  bool by_row = false;  ///< The tables have a row for each row of a call's input, and not for each position.
};

/// What attention's input projections give after the queries.
enum class KeysAndValues : uint8_t {
  both,
  keys,    ///< The keys, before their norm, are also the values.
  cached,  ///< Nothing: an earlier sublayer has stored them in the same cache.
};

/// What happens between attention's projections.
struct AttentionHeads {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  ///< A multiple of 16, up to 512.
  Rotary rotary{};
  Norm query_norm{};  ///< These two are for each head, before it is turned.
  Norm key_norm{};
  bool normalises_values = false;  ///< With no weight, and the epsilon of `key_norm`.
  KeysAndValues source = KeysAndValues::both;
  float scale = 0;     ///< Of the scores. Zero is 1 / sqrt(head_dim).
  int window = 0;      ///< If not zero, a token sees only this many, itself included.
  Matrix sinks{};      ///< [1, heads] in any type: one more score for each head, which has no value.
  bool gated = false;  ///< Each query is followed by as many gates, whose sigmoids multiply its result.
};

struct Attention : AttentionHeads {
  std::vector<Projection> qkv;  ///< Their outputs lie side by side.
  Projection out{};
  int cache = 0;  ///< An index into Cache::attention.
};

constexpr int kConvolutionTaps = 4;

/// What happens between the projections of a gated delta net. After a causal convolution and SiLU, a head
/// with the state S computes S = e^g S; S += k (sigmoid(b) (v - S^T k))^T; S^T q. There q and k have unit
/// length, and g = -exp(log_rates) softplus(a + time_bias). The result is normalised, times silu(z).
struct DeltaHeads {
  int key_heads = 0;
  int value_heads = 0;  ///< A multiple of the key heads.
  int key_dim = 0;      ///< Both are multiples of 8, up to 128.
  int value_dim = 0;
  /// The projections give q, k, v, z, b and a. If grouped, each key head has its q, k, v and z together,
  /// and after all of those its b and a.
  bool grouped = false;
  Matrix convolution{};  ///< [the channels of q, k and v, kConvolutionTaps], in the model's type.
  Matrix log_rates{};    ///< These two are [1, value_heads], in any type.
  Matrix time_bias{};
  Norm norm{};  ///< Of each head's result.
};

struct GatedDelta : DeltaHeads {
  std::vector<Projection> in;  ///< Their outputs lie side by side.
  Projection out{};
  int cache = 0;  ///< An index into Cache::delta.
};

/// down(T(function(gate(x))) up(x)).
struct Mlp {
  std::vector<Projection> gate_up;  ///< Two layers, or one that has the rows of both.
  Projection down{};
  GateFunction function = GateFunction::silu;  ///< Or `gelu_tanh`.
  /// If given, `gate_up` is the gate alone, and up is the call's side input from this column on.
  std::optional<int64_t> side_column{};
};

constexpr int kMaxRoutedExperts = 512;
constexpr int kMaxRouterChoices = 32;

/// How a token's logits, which stay in F32, become its experts and their weights. The lower id wins a tie.
struct TopK {
  int choices = 0;
  bool sigmoid = false;      ///< The scores are the logits' sigmoids, and not their softmax.
  bool renormalises = true;  ///< The chosen scores are divided by their sum.
  float logit_scale = 1;
  float weight_scale = 1;
  Matrix choice_bias{};    ///< [1, experts] in any type. It is added to the sigmoids only for choosing.
  Matrix expert_scales{};  ///< [1, experts] in any type. They multiply the weights.
};

struct Router : TopK {
  Matrix weight{};  ///< [experts, channels], in the model's type or F32.
  Matrix bias{};    ///< [1, experts] in any type.
  Norm norm{};      ///< If given, the router reads the stream through this, and not the sublayer's norm.
};

/// An MLP that every token takes, beside its chosen experts.
struct SharedExpert : Mlp {
  Matrix gate{};  ///< [1, channels], like the router's weight. The result is multiplied by its sigmoid.
  Norm norm{};    ///< As the router's.
  Norm post_norm{};
};

struct Moe {
  Router router{};
  ExpertStack gate{}, up{}, down{};  ///< These and the next three are as in ExpertsArgs.
  Gating gating{};
  ActivationOptions activations{};
  const float* input_scales = nullptr;
  Norm post_norm{};  ///< Of the chosen experts' sum alone.
  std::optional<SharedExpert> shared{};
  /// If other ranks hold some of the router's experts: the first one here, and how many are here.
  int64_t first_expert = 0, own_experts = 0;
};

/// x = (x + post_norm(operation(norm(x)))) scale. A block of a transformer is two of these.
struct Sublayer {
  Norm norm{};
  std::variant<Attention, GatedDelta, Mlp, Moe> operation;
  Norm post_norm{};
  Matrix scale{};  ///< [1, 1] in any type, or left empty.
};

}  // namespace nybble
