// The CPU's back end. It runs on OpenMP's threads, which are PyTorch's too, and no result depends on their
// number.
#pragma once

#include "backend/backend.h"

namespace nybble::cpu {

const Backend& backend();

}  // namespace nybble::cpu
