// Compiled once for each format, so that the build runs in parallel.
#include "cuda/linear/prefill/prefill_fp8.cuh"

namespace nybble::cuda {

template const void* prefill_fp8_kernel<Format::NYBBLE_FORMAT>(int);

}  // namespace nybble::cuda
