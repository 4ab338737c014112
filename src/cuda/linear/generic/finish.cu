#include "cuda/linear/generic/finish.h"

#include "cuda/device/atom.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokens = 8;  // Per thread, to spread the cost of its factor and bias.

struct FinishParams {
  PartialSums sums;
  const float* factors;
  const float* token_scales;  // This and `y` start at the first token.
  Matrix bias;
  uint16_t* y;
  int64_t y_stride;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads) finish_rows(const FinishParams p) {
  const auto rows = static_cast<int>(p.sums.rows), tokens = static_cast<int>(p.sums.tokens);
  const int row_blocks = ceil_div(rows, kThreads);
  const int row = static_cast<int>(blockIdx.x % row_blocks * kThreads + threadIdx.x);
  const int first = static_cast<int>(blockIdx.x / row_blocks) * kTokens;
  if (row >= rows) return;
  const float factor = p.factors[p.sums.first_row + row];
  const float bias = bias_value(load_bias(p.bias, p.sums.first_row + row), p.bias.dtype);
  float sums[kTokens] = {};
  for (int slice = 0; slice < p.sums.slices; ++slice) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      sums[i] += p.sums.data[(slice * p.sums.tokens + min(first + i, tokens - 1)) * p.sums.stride + row];
    }
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first + i >= tokens) break;
    const float scale = p.token_scales != nullptr ? p.token_scales[first + i] : 1;
    p.y[(first + i) * p.y_stride + p.sums.first_row + row] = finish<kType>(sums[i] * scale, factor, bias);
  }
}

}  // namespace

void finish_sums(const Product& args, const PartialSums& sums) {
  const FinishParams params{.sums = sums,
                            .factors = row_factors(args.weight),
                            .token_scales = args.scales_from(sums.first_token),
                            .bias = args.bias,
                            .y = static_cast<uint16_t*>(args.y.data) + sums.first_token * args.y.stride,
                            .y_stride = args.y.stride};
  void (*const kernel)(FinishParams) =
      args.y.dtype == DType::bf16 ? finish_rows<DType::bf16> : finish_rows<DType::f16>;
  const auto blocks = static_cast<int>(ceil_div(sums.rows, kThreads) * ceil_div(sums.tokens, kTokens));
  launch(reinterpret_cast<const void*>(kernel), {blocks, kThreads}, &params, args.device);
}

}  // namespace nybble::cuda
