// Compiled once for each NYBBLE_FORMAT, so that the formats build in parallel.
#include "cuda/experts/experts_prefill.cuh"

namespace nybble::cuda {

template const void* prefill_experts_kernel<Format::NYBBLE_FORMAT>(DType, Loop);

}  // namespace nybble::cuda
