// What a build without nvcc has of the CUDA back end, beside its planners.
#include "cuda/backend.h"
#include "cuda/plan/gpu.h"

namespace nybble::cuda {
namespace {

[[noreturn]] void refuse(int index) {
  fail("expected the CPU, found GPU {}: this nybble was built without nvcc", index);
}

}  // namespace

int device_count() { return 0; }
const Gpu& gpu(int index) { refuse(index); }
const Backend& backend(int index) { refuse(index); }

}  // namespace nybble::cuda
