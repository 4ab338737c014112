// Compiled once for each NYBBLE_FORMAT, so that the formats build in parallel.
#include "cuda/linear/decode/decode.cuh"

namespace nybble::cuda {

template const void* decode_kernel<Format::NYBBLE_FORMAT>(DType, int, bool, bool);

}  // namespace nybble::cuda
