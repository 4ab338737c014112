// Which launches make up a prologue.
#pragma once

#include "backend/backend.h"
#include "backend/prologue.h"

namespace nybble::cuda {

/// One launch, and a further one for each quantiser that needs a maximum that the first cannot find.
void run_prologue(const Backend& backend, Prologue job, Arena arena, const Device& device);

}  // namespace nybble::cuda
