// The only place that picks a back end.
#pragma once

#include "backend/backend.h"

namespace nybble {

/// Throws unless this build and this machine can use the device.
const Backend& backend_of(const Device& device);

}  // namespace nybble
