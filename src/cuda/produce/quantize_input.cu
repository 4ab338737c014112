// Quantises activations: a CTA for each token, and a thread for each 32 channels. The input is read from DRAM
// once, unless one scale spans all of it. The last token goes first, as it is the likeliest to be in L2
// still.
#include <algorithm>

#include "backend/grouped.h"
#include "cuda/device/atom.cuh"
#include "cuda/device/chain.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"
#include "quant/pass.h"

namespace nybble::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxThreadsInStep = 384;  // More would leave a decode launch too few registers.

struct Params {
  InputQuantizer q;
  ExpertScales experts;
};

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
  __shared__ uint32_t maxima[kMaxThreads / 32];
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

__global__ void __launch_bounds__(kMaxThreads) measure(const __grid_constant__ Params params) {
  const auto& [q, experts] = params;
  uint64_t* maximum = q.input_max();
  if (experts.is_routed()) {
    const int expert = experts.ids.expert(blockIdx.x);
    if (expert < 0 || experts.of(expert, q.stored_scale) > 0) return;
    maximum = experts.maxima + expert;
  }
  InputRun values;
  const float top = token_max(q.x, blockIdx.x / experts.repeats, values);
  if (threadIdx.x == 0) raise_to(maximum, bits_of(top));
}

template <InputForm kForm>
__global__ void __launch_bounds__(kMaxThreads, 2) quantize(const __grid_constant__ Params params) {
  const auto& [q, experts] = params;
  const int token = static_cast<int>(q.layout.tokens - 1 - blockIdx.x), source = token / experts.repeats;
  const auto cols = static_cast<int>(padded_channels(q.x.cols));
  release_next_kernel();
  if (token < 0) return keep_place();
  wait_for_input();
  InputRun values;
  if (!q.measures_tokens()) read_run(q.x, source, first_col(), values);
  float outer;
  if (!experts.is_routed()) {
    outer = q.token_scale(q.measures_tokens() ? token_max(q.x, source, values) : 0);
  } else {
    const int expert = experts.ids.expert(token);
    if (expert < 0) return;
    outer = experts.of(expert, q.stored_scale);
    if (outer == 0) outer = q.fitted_scale(experts.maxima[expert]);
  }
  for (int col = first_col(); col < cols; col += pass_cols()) {
    if (col >= pass_cols()) read_run(q.x, source, col, values);
    float piece_max = 0;
    if (q.layout.mode == Activations::fp8_block || q.layout.mode == Activations::fp8_block_e8m0) {
      const uint32_t quad = 15U << (ptx::lane_index() & 28);
      piece_max = run_max(values);
      piece_max = fmaxf(piece_max, __shfl_xor_sync(quad, piece_max, 1));
      piece_max = fmaxf(piece_max, __shfl_xor_sync(quad, piece_max, 2));
    }
    q.write<kForm>(token, col, values, outer, piece_max);
  }
}

}  // namespace

void quantize_input(const InputQuantizer& quantizer, const Device& device, const ExpertScales* experts) {
  void (*const kernels[])(Params) = {quantize<InputForm::wide>, quantize<InputForm::e4m3>,
                                     quantize<InputForm::native>};
  const Params params{quantizer, experts != nullptr ? *experts : ExpertScales{}};
  const int64_t tokens = quantizer.layout.tokens, runs = padded_channels(quantizer.x.cols) / kInputRun;
  const int64_t passes = ceil_div(runs, tokens <= kDecodeTokens ? kMaxThreadsInStep : kMaxThreads);
  const Launch shape{static_cast<int>(tokens), static_cast<int>(round_up(ceil_div(runs, passes), 32))};
  if (quantizer.measures_input() && !quantizer.is_measured)
    launch(reinterpret_cast<const void*>(measure), shape, &params, device);
  launch(reinterpret_cast<const void*>(kernels[static_cast<int>(quantizer.layout.form)]),
         between_products(shape, tokens, gpu(device.cuda_index)), &params, device);
}

}  // namespace nybble::cuda
