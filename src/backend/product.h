// A linear call as the kernels see it.
#pragma once

#include "formats/packed.h"
#include "nybble/producer.h"

namespace nybble {

/// If the call quantises its input, that has been done, unless it is left to the kernel. For a kernel that
/// takes a narrow form of formats/input.h, `x` points to the codes.
struct Product : LinearArgs {
  const float* token_scales = nullptr;  // If not null, each multiplies its token's sums.
  const std::byte* block_scales = nullptr;
  bool rounds_x = false;  // Whether the kernel is left to quantise it.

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

inline bool has_whole_chunks(const Matrix& x) { return has_aligned_rows(x) && x.cols % 8 == 0; }

/// What follows the rounding of a result.
enum class Epilogue : uint8_t { none, residual, swiglu };

/// An RMSNorm costs no launch if it is split. The layer before it also writes its output times the norm's
/// weight, and the sum of each strip's squares. The layer after it multiplies the first, and scales its sums
/// by the 1 / rms of the second. One that quantises its input has its prologue normalise the plain output
/// with the second. For BF16 only: F16 cannot hold what is not yet normalised.
struct SplitNorm {
  Norm norm;
  MutableMatrix weighted;    // Empty if there is no such norm.
  float* squares = nullptr;  // [tokens][strips()]

  NYBBLE_HD bool exists() const { return weighted.data != nullptr; }
  NYBBLE_HD int strips() const { return ceil_div(static_cast<int>(weighted.cols), kAtomRows); }
  NYBBLE_HD float factor(float weight) const { return norm.style == NormStyle::gemma ? 1 + weight : weight; }
};

struct Fusion {
  Matrix residual{};
  SplitNorm started{};  // With a residual, and with the strides of y.
  SplitNorm finished{};
  int draft_tokens = 1;
  bool gelu = false;         // Whether Epilogue::swiglu is the `gelu_product`.
  bool is_alone = false;     // Outside a decoder, where the previous kernel may have written a plain weight.
  bool leaves_room = false;  // For the transform of its input, which runs beside it.
};

}  // namespace nybble
