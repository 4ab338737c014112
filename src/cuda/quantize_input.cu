// Quantises activations: a CTA for each token, and a thread for each 32 channels. The input is read from DRAM
// once, unless one scale spans all of it.
#include <algorithm>

#include "cuda/atom.cuh"
#include "cuda/runtime.h"
#include "quant/activations.h"
#include "quant/pass.h"

namespace nybble::cuda {
namespace {

constexpr int kMostThreads = 512;

/// Zeros past the end of the token.
NYBBLE_DEVICE void read_run(const Matrix& x, int64_t token, int col, InputRun& values) {
  const uint16_t* from = static_cast<const uint16_t*>(x.data) + token * x.stride + col;
  uint32_t words[kInputRun / 2];
  if (col + kInputRun <= x.cols && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kInputRun / 2; i += 4) {
      const uint4 quad = reinterpret_cast<const uint4*>(from)[i / 4];
      words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
    }
  } else {
    const auto element = [&](int i) -> uint32_t { return col + i < x.cols ? from[i] : 0; };
#pragma unroll
    for (int i = 0; i < kInputRun; i += 2) words[i / 2] = element(i) | element(i + 1) << 16;
  }
  const auto convert = [&](auto to_floats) {
#pragma unroll
    for (int i = 0; i < kInputRun; i += 2) {
      const float2 pair = to_floats(words[i / 2]);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  };
  if (x.dtype == DType::f16) return convert([](uint32_t word) { return Pair<DType::f16>::to_floats(word); });
  convert([](uint32_t word) { return float2{float_of(word << 16), float_of(word & 0xFFFF0000)}; });
}

NYBBLE_DEVICE int first_col() { return static_cast<int>(threadIdx.x) * kInputRun; }
NYBBLE_DEVICE int pass_cols() { return static_cast<int>(blockDim.x) * kInputRun; }

/// It goes backwards, so that `values` is left with the thread's first run.
NYBBLE_DEVICE float token_max(const Matrix& x, int64_t token, InputRun& values) {
  __shared__ uint32_t maxima[kMostThreads / 32];
  float top = 0;
  for (int col = static_cast<int>(x.cols - 1) / pass_cols() * pass_cols(); col >= 0; col -= pass_cols()) {
    read_run(x, token, col + first_col(), values);
    top = fmaxf(top, finite_max(values, kInputRun));
  }
  const uint32_t of_warp = __reduce_max_sync(~0U, bits_of(top));
  if (ptx::lane_index() == 0) maxima[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return float_of(__reduce_max_sync(~0U, maxima[ptx::lane_index() % (blockDim.x / 32)]));
}

__global__ void __launch_bounds__(kMostThreads) measure(const InputQuantizer q) {
  InputRun values;
  const float top = token_max(q.x, blockIdx.x, values);
  if (threadIdx.x == 0) raise_to(q.input_max(), bits_of(top));
}

template <InputForm kForm>
__global__ void __launch_bounds__(kMostThreads, 2) quantize(const InputQuantizer q) {
#if __CUDA_ARCH__ >= 900
  ptx::wait_for_previous_kernel();
  ptx::launch_dependents();
#endif
  const int64_t token = blockIdx.x;
  const auto cols = static_cast<int>(padded_channels(q.x.cols));
  InputRun values;
  if (!q.measures_tokens()) read_run(q.x, token, first_col(), values);
  const float outer = q.token_scale(q.measures_tokens() ? token_max(q.x, token, values) : 0);
  for (int col = first_col(); col < cols; col += pass_cols()) {
    if (col >= pass_cols()) read_run(q.x, token, col, values);
    float piece_max = 0;
    if (!q.measures_tokens()) {
      const uint32_t quad = 15U << (ptx::lane_index() & 28);
      piece_max = finite_max(values, kInputRun);
      piece_max = fmaxf(piece_max, __shfl_xor_sync(quad, piece_max, 1));
      piece_max = fmaxf(piece_max, __shfl_xor_sync(quad, piece_max, 2));
    }
    q.write<kForm>(token, col, values, outer, piece_max);
  }
}

}  // namespace

void quantize_input(const InputQuantizer& quantizer, const Device& device) {
  void (*const kernels[])(InputQuantizer) = {quantize<InputForm::wide>, quantize<InputForm::e4m3>,
                                             quantize<InputForm::native>};
  const int64_t runs = padded_channels(quantizer.x.cols) / kInputRun;
  Launch shape{.blocks = static_cast<int>(quantizer.x.rows),
               .threads = static_cast<int>(round_up(ceil_div(runs, ceil_div(runs, kMostThreads)), 32))};
  if (quantizer.measures_input()) launch(reinterpret_cast<const void*>(measure), shape, &quantizer, device);
  shape.overlap = gpu(device.cuda_index).is_hopper();
  launch(reinterpret_cast<const void*>(kernels[static_cast<int>(quantizer.layout.form)]), shape, &quantizer,
         device);
}

}  // namespace nybble::cuda
