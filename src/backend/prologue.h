// A prologue is all that comes before a product: a producer, and for each target a transform and a quantiser.
// The CPU and the GPU share its arithmetic.
#pragma once

#include "backend/product.h"
#include "formats/exponential.h"
#include "formats/transform.h"
#include "nybble/fused.h"
#include "quant/activations.h"

namespace nybble {

/// One form of the result. Outputs with no data are not wanted.
struct Target {
  Transform transform;
  MutableMatrix values;
  InputQuantizer quantizer;

  NYBBLE_HD bool is_quantized() const { return quantizer.out != nullptr; }
};

struct Prologue {
  Matrix x;
  Producer producer;
  MutableMatrix plain;  // Before any transform.
  Target targets[kMostParts];
  int count;
  bool batch_invariant;
  uint64_t* maximum;  // If given, produce_by_token() raises it to the bits of the result's finite_max().
  bool has_room;      // Beside the product that follows: see Fusion::leaves_room.
  SplitNorm norm;     // If it exists, x goes through it to a lone target, with no producer and no transform.

  /// Where a target's values go, or could go, before they are quantised.
  MutableMatrix& values_of(Target& target) {
    return target.transform.data != nullptr ? target.values : plain;
  }

  /// Whether every row of every matrix is whole chunks of 16 bytes.
  bool is_aligned() const {
    const auto suits = [](const Matrix& m) {
      return reinterpret_cast<uintptr_t>(m.data) % 16 == 0 && m.stride % 8 == 0 && m.cols % 8 == 0;
    };
    bool all = suits(x) && suits(producer.other) && suits(producer.norm.weight) && suits(producer.sum) &&
               suits(plain);
    for (const Target& target : targets) all = all && suits(target.values);
    return all;
  }
};

constexpr int kGatedNormChannels = 128;

NYBBLE_HD float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  float result;  // The intrinsics guard against subnormals, which change nothing here and double the work.
  asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
      : "=f"(result)
      : "f"(value * -1.442695041F));
  return result;
#else
  return 1 / (1 + exponential(-value));
#endif
}

/// The share of a value that GELU lets through: (1 + tanh z) / 2 is sigmoid(2 z).
NYBBLE_HD float gelu_tanh_share(float value) {
  return sigmoid(value * fmaf(value * value, 0.0713548163F, 1.59576912F));
}

NYBBLE_HD float inverse_rms(float squares, int64_t count, float epsilon) {
#ifdef __CUDA_ARCH__
  return rsqrtf(__fdividef(squares, static_cast<float>(count)) + epsilon);
#else
  return 1 / std::sqrt(squares / static_cast<float>(count) + epsilon);
#endif
}

/// What `rms_norm` measures and scales.
NYBBLE_HD float norm_input(NormStyle style, DType dtype, float x, float other) {
  return style == NormStyle::gemma ? x + other : round_to(dtype, x + other);
}

/// One element, before its last rounding. `scale` is its inverse_rms().
NYBBLE_HD float normalised(NormStyle style, DType dtype, float value, float weight, float scale) {
  const float unit = value * scale;
  return (style == NormStyle::llama ? round_to(dtype, unit) : unit) *
         (style == NormStyle::gemma ? 1 + weight : weight);
}

/// The same for any producer.
NYBBLE_HD float produced(ProducerKind kind, DType dtype, float x, float other, NormStyle style = {},
                         float weight = 1, float scale = 1) {
  switch (kind) {
    case ProducerKind::add: return x + other;
    case ProducerKind::rms_norm:
      return normalised(style, dtype, norm_input(style, dtype, x, other), weight, scale);
    case ProducerKind::gelu_product: return round_to(dtype, x * gelu_tanh_share(x)) * other;
    case ProducerKind::silu_product: return round_to(dtype, x * sigmoid(x)) * other;
    case ProducerKind::sigmoid_gate: return x * round_to(dtype, sigmoid(other));
    case ProducerKind::gated_norm: return x * scale * weight * (other * sigmoid(other));
    default: return x;
  }
}

}  // namespace nybble
