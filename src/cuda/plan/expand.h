// How the paths through cuBLASLt divide their work and their workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>
#include "backend/product.h"

namespace nybble {
struct AnyPass;
}

namespace nybble::cuda {

struct ExpandPlan {
  int64_t piece_rows;    // Expanded at a time; whole strips.
  int64_t piece_tokens;  // Multiplied at a time.
  int terms;             // 16-bit matrices per weight. An F32 block scale needs a second for the remainder.

  // Workspace: terms | F32 sums | cuBLASLt's own.
  size_t term_bytes;
  size_t sums_bytes;
  size_t blas_bytes;

  size_t workspace_bytes() const { return terms * term_bytes + sums_bytes + blas_bytes; }
};

/// sums[tokens][rows] = alpha x w^T. Both operands are dense, in the native form of formats/input.h.
struct NativeGemm {
  int64_t first_token, tokens, first_row, rows, cols;
  std::byte *w, *w_scales;
  const std::byte *x, *x_scales;
  float alpha;
  float* sums;
  std::span<std::byte> workspace;
};

ExpandPlan plan_expand(const WeightShape& shape, int64_t tokens);
ExpandPlan plan_native(const WeightShape& shape, int64_t tokens);

/// Blackwell's product in pieces. Before each whose `first_token` is zero, its rows of the weight have to be
/// copied by native_copy(), over rows x (cols / kAtomCols).
std::vector<NativeGemm> native_pieces(const Product& args, std::byte* workspace);
AnyPass native_copy(const PackedWeight& weight, const NativeGemm& piece);

}  // namespace nybble::cuda
