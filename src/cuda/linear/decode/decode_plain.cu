// The decode kernel for weights that are not quantised. It needs Hopper's copy engine.
#include "cuda/linear/decode/decode.cuh"

namespace nybble::cuda {
namespace {

template <DType kType, int kOctets>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    decode_plain(const __grid_constant__ PlainDecodeParams params) {
  extern __shared__ __align__(1024) char swizzled[];  // NOLINT(bugprone-dynamic-static-initializers)
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ < 900) {
    __trap();  // A build without sm_90 code, on Hopper.
  } else {
    DecodeCta<kPlain, kType, kOctets, true>(params, ptx::uniform(ptx::shared_address(swizzled))).run();
  }
#endif
}

}  // namespace

const void* plain_decode_kernel(DType dtype, int tokens) {
  void (*const kernels[2][2])(PlainDecodeParams) = {
      {decode_plain<DType::bf16, 1>, decode_plain<DType::bf16, 2>},
      {decode_plain<DType::f16, 1>, decode_plain<DType::f16, 2>}};
  return reinterpret_cast<const void*>(kernels[dtype == DType::f16][tokens > 8]);
}

}  // namespace nybble::cuda
