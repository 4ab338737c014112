// How expand-then-cuBLASLt divides its work and its workspace. Plain data: ops/choose.cpp fills it in.
#pragma once

#include <cstddef>
#include <cstdint>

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

}  // namespace nybble::cuda
