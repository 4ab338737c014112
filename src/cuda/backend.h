// The back end for NVIDIA's GPUs. A build without nvcc links absent.cpp in its place.
#pragma once

#include "backend/backend.h"

namespace nybble::cuda {

int device_count();

/// Throws unless this build and this machine can use that GPU.
const Backend& backend(int index);

}  // namespace nybble::cuda
