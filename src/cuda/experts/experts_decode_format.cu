// Compiled once for each NYBBLE_FORMAT, so that the formats build in parallel.
#include "cuda/experts/experts_decode.cuh"
#include "cuda/experts/experts_token.cuh"

namespace nybble::cuda {

template const void* decode_experts_kernel<Format::NYBBLE_FORMAT>(DType, const DecodePlan&);
template const void* token_experts_kernel<Format::NYBBLE_FORMAT>(DType, bool);

}  // namespace nybble::cuda
