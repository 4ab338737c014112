// The plans of the paths that copy pieces of the weight for cuBLASLt.
#include <algorithm>

#include "cuda/plan/kernels.h"

namespace nybble {
namespace {

constexpr int64_t kPieceBytes = 64 << 20;  // For the copy, and as much again for the sums.

/// Even pieces of whole cuBLASLt tiles, so that the last is no sliver.
int64_t piece(int64_t total, int64_t most, int64_t granule) {
  const int64_t unit = most >= 256 ? 256 : granule;
  return std::min(total,
                  round_up(ceil_div(total, ceil_div(total, std::max(most / unit, int64_t{1}) * unit)), unit));
}

cuda::ExpandPlan plan_pieces(int64_t all_rows, int64_t granule, int64_t row_bytes, int terms,
                             int64_t tokens) {
  const int64_t most_rows = std::min<int64_t>(kPieceBytes / (terms * row_bytes), 8192);
  const int64_t rows = piece(round_up(all_rows, granule), most_rows, granule);
  const int64_t piece_tokens = piece(tokens, kPieceBytes / (rows * 4), granule);
  return {.piece_rows = rows,
          .piece_tokens = piece_tokens,
          .terms = terms,
          .term_bytes = static_cast<size_t>(rows * row_bytes),
          .sums_bytes = static_cast<size_t>(round_up(rows * piece_tokens * 4, 256)),
          .blas_bytes = 8 << 20};
}

}  // namespace

cuda::ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens) {
  return plan_pieces(shape.rows, kAtomRows, round_up(shape.cols, kAtomCols) * 2,
                     shape.format == Format::fp8_block ? 2 : 1, tokens);
}

cuda::ExpandPlan plan_native(const WeightShape& shape, int64_t tokens) {
  const int64_t cols = padded_channels(shape.cols);
  return plan_pieces(shape.rows, kNativeScaleRows,
                     code_bytes(shape.format, cols) + cols / block_size(shape.format), 1, tokens);
}

}  // namespace nybble
