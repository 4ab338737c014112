// Widens an input that was quantised beforehand. Unlike a plain pass, it lets the decode launch after it
// start early.
#include "cuda/device/chain.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

template <DType kType, Activations kMode>
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes) widen_chunks(WidenInputPass pass) {
  pass.from.form = InputForm::e4m3, pass.from.mode = kMode;
  pass.to.form = InputForm::wide, pass.to.dtype = kType;
  const auto chunks = static_cast<unsigned>(pass.pieces());
  const unsigned count = static_cast<unsigned>(pass.to.tokens) * chunks, first = blockIdx.x * kThreads;
  release_next_kernel();
  if (first >= count) return keep_place();
  wait_for_input();
#pragma unroll 1
  for (unsigned i = first + threadIdx.x; i < count; i += gridDim.x * kThreads) pass(i / chunks, i % chunks);
}

using WideningKernel = void (*)(WidenInputPass);

/// In the e4m3 form, all other modes are laid out as `fp8`.
template <DType kType>
WideningKernel kernel_of(Activations mode) {
  if (mode == Activations::fp8_block) return widen_chunks<kType, Activations::fp8_block>;
  return mode == Activations::w8a8 ? widen_chunks<kType, Activations::w8a8>
                                   : widen_chunks<kType, Activations::fp8>;
}

}  // namespace

void widen_in_step(const WidenInputPass& pass, const Device& device) {
  const Gpu& card = gpu(device.cuda_index);
  const int64_t ctas = std::min<int64_t>(ceil_div(pass.to.tokens * pass.pieces(), kThreads), card.sms);
  const WideningKernel kernel = pass.to.dtype == DType::f16 ? kernel_of<DType::f16>(pass.from.mode)
                                                            : kernel_of<DType::bf16>(pass.from.mode);
  launch(reinterpret_cast<const void*>(kernel), between_decodes({static_cast<int>(ctas), kThreads}, card),
         &pass, device);
}

}  // namespace nybble::cuda
