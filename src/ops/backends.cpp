#include "ops/backends.h"

#include "cpu/backend.h"
#include "cuda/backend.h"

namespace nybble {

int cuda_device_count() { return cuda::device_count(); }

const Backend& backend_of(const Device& device) {
  return device.is_cuda() ? cuda::backend(device.cuda_index) : cpu::backend();
}

}  // namespace nybble
