// Many tokens: expand a piece of the weight to 16 bits, multiply with cuBLASLt, then finish its F32 sums.
// The expansion holds unit weights, which are exact; row factors and the bias come in before the one
// rounding.
#include <algorithm>

#include "cuda/device/atom.cuh"
#include "cuda/linear/generic/finish.h"
#include "cuda/linear/launch.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr float kRemainderScale = 2048;  // Lifts the second term clear of F16's subnormals.

struct ExpandParams {
  const char* atoms;
  char* out;  // [terms][rows][columns x 64]
  size_t term_bytes;
  int64_t atom_count;
  int columns;
};

template <Format kFormat, DType kType>
NYBBLE_DEVICE uint32_t term_of(uint32_t pair, float scale, int term) {
  if constexpr (!Atom<kFormat, kType, MxScales::folded>::kLateScale) return pair;
  const float2 v = Pair<kType>::to_floats(pair);
  const uint32_t rounded = Pair<kType>::from({v.x * scale, v.y * scale});
  if (term == 0) return rounded;
  const float2 r = Pair<kType>::to_floats(rounded);
  return Pair<kType>::from(
      {fmaf(v.x, scale, -r.x) * kRemainderScale, fmaf(v.y, scale, -r.y) * kRemainderScale});
}

/// A warp per atom. Operands pass through shared memory so that each row leaves as one 128-byte line.
template <Format kFormat, DType kType>
__global__ void __launch_bounds__(kWarps * 32) expand(const ExpandParams p) {
  __shared__ uint4 tiles[kWarps][kAtomRows][9];  // The ninth keeps rows in different banks.
  const int warp = ptx::warp_index(), lane = ptx::lane_index();
  const int64_t index = int64_t{blockIdx.x} * kWarps + warp;
  if (index >= p.atom_count) return;

  using Operand = Atom<kFormat, kType, MxScales::folded>;
  Operand atom;
  atom.load_global(p.atoms + index * atom_bytes(kFormat), lane);
  const int64_t first_row = index / p.columns * kAtomRows, column = index % p.columns;

  for (int term = 0; term < (kFormat == Format::fp8_block ? 2 : 1); ++term) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[2][4];
      atom.expand(half, a);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i % 2;
        const float scale = Operand::kLateScale ? atom.late_scale(half, r) : 1;
        reinterpret_cast<uint32_t*>(&tiles[warp][lane / 4 + 8 * r][4 * half + i / 2])[lane % 4] =
            term_of<kFormat, kType>(a[i / 4][i % 4], scale, term);
      }
    }
    __syncwarp();
    auto* out = reinterpret_cast<uint4*>(p.out + term * p.term_bytes);
    for (int row = lane / 8; row < kAtomRows; row += 4) {
      out[((first_row + row) * p.columns + column) * 8 + lane % 8] = tiles[warp][row][lane % 8];
    }
    __syncwarp();
  }
}

template <DType kType>
void run(const Product& args, const ExpandPlan& plan, std::byte* workspace) {
  const WeightShape& shape = args.weight.shape;
  const PackedLayout layout(shape);
  auto* sums = reinterpret_cast<float*>(workspace + plan.terms * plan.term_bytes);
  const std::span blas_workspace(workspace + plan.terms * plan.term_bytes + plan.sums_bytes, plan.blas_bytes);
  const void* expand_kernel = with_format(shape.format, [](auto format) {
    return reinterpret_cast<const void*>(expand<decltype(format)::value, kType>);
  });

  for (int64_t row = 0; row < shape.rows; row += plan.piece_rows) {
    const int64_t padded_rows = std::min(plan.piece_rows, layout.rows() - row);
    const ExpandParams piece{static_cast<const char*>(args.weight.data) + layout.atom(row / kAtomRows, 0),
                             reinterpret_cast<char*>(workspace), plan.term_bytes,
                             padded_rows / kAtomRows * layout.columns, static_cast<int>(layout.columns)};
    launch(expand_kernel, {static_cast<int>(ceil_div(piece.atom_count, kWarps)), kWarps * 32}, &piece,
           args.device);

    for (int64_t token = 0; token < args.x.rows; token += plan.piece_tokens) {
      const int64_t tokens = std::min(plan.piece_tokens, args.x.rows - token);
      for (int term = 0; term < plan.terms; ++term) {
        gemm({.input_type = kType == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F,
              .output_type = CUDA_R_32F,
              .tokens = tokens,
              .rows = padded_rows,
              .cols = shape.cols,
              .w = workspace + term * plan.term_bytes,
              .w_stride = layout.columns * kAtomCols,
              .x = static_cast<const uint16_t*>(args.x.data) + token * args.x.stride,
              .x_stride = args.x.stride,
              .y = sums,
              .y_stride = padded_rows,
              .alpha = term == 0 ? 1 : 1 / kRemainderScale,
              .beta = term == 0 ? 0.F : 1.F},
             blas_workspace, args.device);
      }
      finish_sums(args, {sums, token, tokens, row, std::min(padded_rows, shape.rows - row), padded_rows});
    }
  }
}

}  // namespace

void expand_linear(const Product& args, const ExpandPlan& plan, std::byte* workspace) {
  (args.x.dtype == DType::bf16 ? run<DType::bf16> : run<DType::f16>)(args, plan, workspace);
}

}  // namespace nybble::cuda
