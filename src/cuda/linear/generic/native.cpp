// Blackwell's block-scaled products, through cuBLASLt. This has not run on that hardware.
#include "backend/passes.h"
#include "cuda/linear/generic/finish.h"
#include "cuda/linear/launch.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {

namespace {

/// Multiplies a piece, and finishes its part of the output.
void native_gemm(const Product& args, const NativeGemm& piece) {
  const bool fp4 = args.weight.shape.format == Format::nvfp4;
  gemm({.input_type = fp4 ? kE2m1Type : CUDA_R_8F_E4M3,
        .output_type = CUDA_R_32F,
        .tokens = piece.tokens,
        .rows = piece.rows,
        .cols = piece.cols,
        .w = piece.w,
        .w_stride = piece.cols,
        .x = piece.x,
        .x_stride = piece.cols,
        .y = piece.sums,
        .y_stride = piece.rows,
        .alpha = piece.alpha,
        .w_scales = piece.w_scales,
        .x_scales = piece.x_scales},
       piece.workspace, args.device);
  const int64_t rows = lesser(piece.rows, args.y.cols - piece.first_row);
  finish_sums(args, {piece.sums, piece.first_token, piece.tokens, piece.first_row, rows, piece.rows});
}

}  // namespace

void native_linear(const Product& args, std::byte* workspace) {
  for (const NativeGemm& piece : native_pieces(args, workspace)) {
    if (piece.first_token == 0)
      run_pass(native_copy(args.weight, piece), piece.rows, piece.cols / kAtomCols, args.device);
    native_gemm(args, piece);
  }
}

}  // namespace nybble::cuda
