// What comes before a product: Q(T(producer(x))), in one launch.
#pragma once

#include "nybble/linear.h"

namespace nybble {

/// A transform of a layer's input, in host memory. Its steps run in this order, in F32, and each may be left
/// empty.
struct TransformSpec {
  int64_t cols = 0;
  std::span<const float> channel_scales{};
  int64_t block = 0;                ///< Each run v of this many channels becomes v H.
  std::span<const float> matrix{};  ///< H, row-major. If empty, Sylvester's over sqrt(block).
  /// [1 to 8 layers, cols]. In each group of 128, a permutation of 0 to 127 that lists its 64 pairs.
  std::span<const int16_t> pairs{};
  std::span<const float> angles{};  ///< [layers, cols / 2]: (a, b) becomes (a cos + b sin, b cos - a sin).
};

/// The kernels' form of a transform. As with a packed weight, its bytes are the same on every device but
/// change between releases, and the stream's previous kernel must not be the one that writes them.
struct Transform {
  const void* data = nullptr;  ///< Null is no transform.
  int64_t cols = 0;
  int64_t block = 0;
  bool has_matrix = false;
  int rotation_layers = 0;

  bool operator==(const Transform&) const = default;
};

size_t transform_bytes(const TransformSpec& spec);

/// Fills `buffer` (16-byte aligned), and waits for the stream.
[[nodiscard]] Transform pack_transform(const TransformSpec& spec, void* buffer, const Device& device = {});

/// Models differ in where RMSNorm rounds. T rounds to the input's type, and r is 1 / rms(v).
enum class NormStyle : uint8_t {
  llama,  ///< T(T(v r) w), as in Llama, Qwen, Mistral and S2-Pro's blocks.
  torch,  ///< T(v r w), as torch.nn.RMSNorm.
  gemma,  ///< T(v r (1 + w)). After a residual add, v is not rounded.
};

struct Norm {
  Matrix weight{};  ///< [1, channels], in the input's type. Left empty, there is no norm.
  float epsilon = 1e-6F;
  NormStyle style = NormStyle::llama;
};

enum class ProducerKind : uint8_t {
  none,
  add,           ///< T(x + other)
  rms_norm,      ///< The norm of x, or of T(x + other).
  silu_product,  ///< T(T(silu(x)) other)
  sigmoid_gate,  ///< T(x T(sigmoid(other)))
  gated_norm,    ///< T(x r w silu(other)), for each 128 channels with the same 128 weights.
  gelu_product,  ///< T(T(gelu(x)) other), in the form with tanh.
};

struct Producer {
  ProducerKind kind = ProducerKind::none;
  Matrix other{};  ///< Shaped like x.
  Norm norm{};
  MutableMatrix sum{};  ///< `rms_norm` leaves T(x + other) here, unless this is empty.
};

/// No output may overlap an input.
struct ProduceArgs {
  Matrix x;
  Producer producer{};
  Transform transform{};
  MutableMatrix y{};  ///< The result before it is quantised. It may be left empty if `quantized` is given.
  ActivationOptions activations{};
  void* quantized = nullptr;  ///< As for quantize_input(), unless the mode is `automatic`.
  Device device{};
  bool batch_invariant = false;
};

size_t workspace_bytes(const ProduceArgs& args);

/// Returns the quantised result, if any. On a GPU the call only enqueues work, and can be captured in a
/// graph.
QuantizedInput produce(const ProduceArgs& args, std::span<std::byte> workspace = {});

}  // namespace nybble
