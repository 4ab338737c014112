// Compiled once for each format, so that the build runs in parallel.
#include "cuda/linear/prefill/prefill_wide.cuh"

namespace nybble::cuda {

template const void* prefill_kernel<Format::NYBBLE_FORMAT>(DType, int);

}  // namespace nybble::cuda
