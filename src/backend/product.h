// A linear call as the kernels see it.
#pragma once

#include "formats/packed.h"
#include "nybble/producer.h"

namespace nybble {

/// Its input is already quantised, if the call asked for that. For a kernel that takes a narrow form of
/// formats/input.h, `x` points to the codes.
struct Product : LinearArgs {
  const float* token_scales = nullptr;  // If not null, each multiplies its token's sums.
  const std::byte* block_scales = nullptr;

  const float* scales_from(int64_t token) const {
    return token_scales != nullptr ? token_scales + token : nullptr;
  }
};

/// Several that differ only in their rows and pointers may be one launch.
using Products = std::span<const Product>;

inline bool quantizes(const LinearArgs& args) {
  return args.activations.mode != Activations::automatic && args.x.rows > args.activations.exact_tokens;
}

inline bool rounds_weight(const LinearArgs& args) {
  return quantizes(args) && args.activations.mode == Activations::w8a8;
}

/// Whether every row of 16-bit values starts on a multiple of 16 bytes, as bulk copies need.
inline bool has_aligned_rows(const Matrix& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && (matrix.rows == 1 || matrix.stride % 8 == 0);
}

/// What follows the rounding of a result.
enum class Epilogue : uint8_t { none, residual, swiglu };

/// An RMSNorm costs no launch if it is split. The layer before it also writes its output times the norm's
/// weight. The layer after it multiplies that, and scales its sums by 1 / rms. For BF16 and aligned rows
/// only: F16 cannot hold what is not yet normalised.
struct Fusion {
  Matrix residual{};
  const void* norm_weight = nullptr;  // With a residual. Then `weighted`, shaped like it, is written too.
  void* weighted = nullptr;
  float norm_offset = 0;  // It is added to that weight.
  Matrix unnormalised{};  // If given, the input is this times a norm's weight.
  float epsilon = 0;
  bool gelu = false;  // Whether Epilogue::swiglu is the `gelu_product`.
  bool weights_may_be_new = false;  // A plain weight is then not read before the previous kernel has ended.

  void start_norm(const Norm& norm, const MutableMatrix& to) {
    norm_weight = norm.weight.data, weighted = to.data, norm_offset = norm.style == NormStyle::gemma ? 1 : 0;
  }
};

}  // namespace nybble
