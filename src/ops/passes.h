// Runs a pass of quant/ on either kind of device. On a GPU it only enqueues the work.
#pragma once

#include "cuda/backend.h"
#include "formats/packed.h"

namespace nybble {

template <class Pass>
void run_pass(const Pass& pass, int64_t rows, int64_t pieces, const Device& device) {
  if constexpr (cuda::kBuilt) {
    if (device.is_cuda()) return cuda::run_pass(pass, rows, pieces, device);
  }
  // A strip at a time, so that no two threads write into the same atom.
#pragma omp parallel for schedule(dynamic, kAtomRows) firstprivate(pass) if (rows * pieces > 1024)
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t piece = 0; piece < pieces; ++piece) pass(row, piece);
  }
}

}  // namespace nybble
