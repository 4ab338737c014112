// The highest logits of a plain head, exactly, for half the reading. docs/kernels.md has the proof.
//
// A screen is a copy of the head in 8-bit integers. With the input in 16-bit integers, it gives each logit an
// interval that holds whatever the full product would give. A row whose interval lies below k others is not
// among the k highest, and keeps its upper bound. Only the rest are multiplied with their own weights.
#pragma once

#include <cmath>

#include "backend/argmax.h"
#include "formats/packed.h"

namespace nybble {

constexpr int kScreenTokens = 16, kMaxScreenedTopK = 128;
constexpr int kMaxScreenInputs = 1 << 16;  // Tokens times channels.
constexpr int kScreenGroups = 640;  // Of rows. The k-th highest of their maxima stands in for that of all.

/// A vector is its step times integers of at most this magnitude. An input's split into two signed bytes.
constexpr float kMaxScreenCode = 127, kMaxScreenInput = 127 * 256;
constexpr float kNormMargin = 1.01F;  // For the rounding in a norm of up to kMaxScreenInputs values.

NYBBLE_HD float screen_step(uint32_t largest_magnitude_bits, float largest_code) {
  return greater(float_of(largest_magnitude_bits) / largest_code, 0x1p-100F);
}

/// To the nearest. Of NaN it makes some number.
NYBBLE_HD int screen_code(float steps) {
  constexpr float kRounder = 0x1.8p23F;
  return static_cast<int16_t>(bits_of(steps + kRounder));
}

struct ScreenInput {
  float step, length;  // The second bounds the norms of its codes and of its values, in steps.

  NYBBLE_HD static ScreenInput of(float step, float squares) {
    return {step, greater(sqrtf(squares) * kNormMargin, kMaxScreenInput)};
  }
};

struct LogitBounds {
  uint32_t lower_rank;  // Zero if nothing is known,
  float upper;          // and then this is NaN.
};

struct alignas(8) ScreenRow {
  float step, slack;  // A logit is off by at most its slack times the input's length, in both steps.

  /// The squares are those of the weights and of their rounding errors, in steps.
  NYBBLE_HD static ScreenRow of(float step, float squares, float error_squares, int cols) {
    const float count = static_cast<float>(cols), root = sqrtf(count);
    const float input_rounding = 0.51F * root / kMaxScreenInput, sum_rounding = (count + 64) * 0x1p-22F;
    const float error = sqrtf(error_squares) + root * 0x1p-14F;
    return {step, kNormMargin * (error + sqrtf(squares) * (input_rounding + sum_rounding))};
  }

  /// Rounding is monotonic, so the bounds hold for the rounded logit.
  NYBBLE_HD LogitBounds bounds(DType dtype, int64_t dot, const ScreenInput& input) const {
    const float unit = step * input.step, centre = static_cast<float>(dot) * unit;
    const float radius = slack * input.length * unit + 0x1p-80F;  // What underflow can lose.
    if (!(radius < 0x1p100F)) return {0, float_of(kNanBits)};     // The full product might overflow.
    return {rank_of(round_to(dtype, centre - radius)), round_to(dtype, centre + radius)};
  }
};

/// The codes lie in atoms of 16 rows by 64 columns, a strip after another. The ScreenRows follow them,
/// and then a count to which each product adds the rows that it could not rule out.
struct Screen {
  static constexpr int kAtomBytes = kAtomRows * kAtomCols;

  Matrix head;  // Its columns are whole atoms.
  int8_t* codes;

  NYBBLE_HD int strips() const { return static_cast<int>(ceil_div(head.rows, kAtomRows)); }
  NYBBLE_HD int columns() const { return static_cast<int>(head.cols / kAtomCols); }
  NYBBLE_HD int64_t code_bytes() const { return int64_t{strips()} * columns() * kAtomBytes; }
  NYBBLE_HD size_t bytes() const { return code_bytes() + head.rows * sizeof(ScreenRow) + sizeof(uint64_t); }
  NYBBLE_HD ScreenRow* rows() const { return reinterpret_cast<ScreenRow*>(codes + code_bytes()); }
  NYBBLE_HD uint64_t* undecided() const { return reinterpret_cast<uint64_t*>(rows() + head.rows); }

  NYBBLE_HD int8_t* code(int64_t row, int64_t col) const {
    return codes + (row / kAtomRows * columns() + col / kAtomCols) * kAtomBytes +
           row % kAtomRows * kAtomCols + col % kAtomCols;
  }
};

/// Of the tokens that are not `seen`, the `top_k` highest logits and all that tie with them are those of
/// fused_linear(), and the others are lower. The seen ones are exact too, so any penalty may follow.
struct ScreenedProduct {
  Screen screen;
  Matrix x;
  MutableMatrix y;
  const bool* seen;         // Null, or like y.
  int top_k, draft_tokens;  // The second is that of fused_linear().
  uint32_t* maxima;         // Scratch of [tokens][kScreenGroups], for the ranks of lower bounds.

  NYBBLE_HD bool is_seen(int token, int row) const { return seen != nullptr && seen[token * y.cols + row]; }

  NYBBLE_HD bool needs(int token, int row, uint32_t floor) const {
    const float upper = float_at({y.data, y.dtype, y.rows, y.cols, y.stride}, token, row);
    return (rank_of(upper) >= floor) | is_seen(token, row);
  }
};

}  // namespace nybble
