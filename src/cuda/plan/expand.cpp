#include "cuda/plan/expand.h"

#include <algorithm>

#include "backend/passes.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kPieceBytes = 64 << 20;  // For the copy, and as much again for the sums.

/// Even pieces of whole cuBLASLt tiles, so that the last is no sliver.
int64_t piece(int64_t total, int64_t most, int64_t granule) {
  const int64_t unit = most >= 256 ? 256 : granule;
  return std::min(total,
                  round_up(ceil_div(total, ceil_div(total, std::max(most / unit, int64_t{1}) * unit)), unit));
}

ExpandPlan plan_pieces(int64_t all_rows, int64_t granule, int64_t row_bytes, int terms, int64_t tokens) {
  const int64_t max_rows = std::min<int64_t>(kPieceBytes / (terms * row_bytes), 8192);
  const int64_t rows = piece(round_up(all_rows, granule), max_rows, granule);
  const int64_t piece_tokens = piece(tokens, kPieceBytes / (rows * 4), granule);
  return {.piece_rows = rows,
          .piece_tokens = piece_tokens,
          .terms = terms,
          .term_bytes = static_cast<size_t>(rows * row_bytes),
          .sums_bytes = static_cast<size_t>(round_up(rows * piece_tokens * 4, 256)),
          .blas_bytes = 8 << 20};
}

}  // namespace

ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens) {
  return plan_pieces(shape.rows, kAtomRows, round_up(shape.cols, kAtomCols) * 2,
                     shape.format == Format::fp8_block ? 2 : 1, tokens);
}

ExpandPlan plan_native(const WeightShape& shape, int64_t tokens) {
  const int64_t cols = padded_channels(shape.cols);
  return plan_pieces(shape.rows, kNativeScaleRows,
                     code_bytes(shape.format, cols) + cols / block_size(shape.format), 1, tokens);
}

std::vector<NativeGemm> native_pieces(const Product& args, std::byte* workspace) {
  const WeightShape& shape = args.weight.shape;
  const ExpandPlan plan = plan_native(shape, args.x.rows);
  const int64_t cols = padded_channels(shape.cols), row_bytes = code_bytes(shape.format, cols);
  std::vector<NativeGemm> pieces;
  for (int64_t row = 0; row < shape.rows; row += plan.piece_rows) {
    for (int64_t token = 0; token < args.x.rows; token += plan.piece_tokens) {
      pieces.push_back(
          {.first_token = token,
           .tokens = std::min(plan.piece_tokens, args.x.rows - token),
           .first_row = row,
           .rows = std::min(plan.piece_rows, round_up(shape.rows - row, kNativeScaleRows)),
           .cols = cols,
           .w = workspace,
           .w_scales = workspace + plan.piece_rows * row_bytes,
           .x = static_cast<const std::byte*>(args.x.data) + token * row_bytes,
           .x_scales = args.block_scales + native_scale_index(token, 0, cols / block_size(shape.format)),
           .alpha = native_unit(shape.format),
           .sums = reinterpret_cast<float*>(workspace + plan.term_bytes),
           .workspace = {workspace + plan.term_bytes + plan.sums_bytes, plan.blas_bytes}});
    }
  }
  return pieces;
}

AnyPass native_copy(const PackedWeight& weight, const NativeGemm& piece) {
  if (weight.shape.format == Format::nvfp4)
    return {NativeWeightPass<Format::nvfp4>{weight, piece.first_row, piece.w, piece.w_scales}};
  return {NativeWeightPass<Format::mxfp8>{weight, piece.first_row, piece.w, piece.w_scales}};
}

}  // namespace nybble::cuda
