// Runs a pass of quant/ on either kind of device. On a GPU it only enqueues the work.
#pragma once

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "formats/packed.h"

namespace nybble {

/// By value: the compiler then knows that no store changes the pass.
template <class Pass>
void run_row(const Pass pass, int64_t row, int64_t pieces) {
  for (int64_t piece = 0; piece < pieces; ++piece) pass(row, piece);
}

/// Wider vectors, but no FMA, which would round differently.
template <class Pass>
#ifdef __x86_64__
__attribute__((target("avx2")))
#endif
void run_row_avx2(const Pass pass, int64_t row, int64_t pieces) {
  for (int64_t piece = 0; piece < pieces; ++piece) pass(row, piece);
}

template <class Pass>
void run_pass(const Pass& pass, int64_t rows, int64_t pieces, const Device& device) {
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) return cuda::run_pass(pass, rows, pieces, device);
  }
  const auto run = cpu::features().avx2 ? run_row_avx2<Pass> : run_row<Pass>;
  // A strip at a time, so that no two threads write into the same atom.
#pragma omp parallel for schedule(dynamic, kAtomRows) if (rows * pieces > 1024 || rows > 128)
  for (int64_t row = 0; row < rows; ++row) run(pass, row, pieces);
}

}  // namespace nybble
