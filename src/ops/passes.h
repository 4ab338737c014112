// Runs a pass of quant/ on any device. On a GPU it only enqueues the work.
#pragma once

#include "backend/passes.h"
#include "ops/backends.h"

namespace nybble {

template <class Pass>
void run_pass(const Pass& pass, int64_t rows, int64_t pieces, const Device& device) {
  backend_of(device).run_pass({pass}, rows, pieces, device);
}

}  // namespace nybble
