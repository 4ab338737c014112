// Between the decode launcher and the kernels, which are compiled in one file per format.
#pragma once

#include <cuda.h>

#include "cuda/plan/decode.h"
#include "nybble/linear.h"

namespace nybble::cuda {

constexpr int kDecodeThreads = (kDecodeWarps + 2) * 32;

struct DecodePart {
  const char* atoms;
  const float* factors;
  const float* token_scales;
  const uint16_t* x;
  uint16_t* y;
  Matrix bias;
  int64_t x_stride;
  int rows, strips;
};

struct DecodeParams {
  CUtensorMap x_maps[kMostParts];
  DecodePlan plan;
  int64_t y_stride;
  int tokens, cols, columns;
  int copyable_columns;  // Atom columns of x that are whole and 16-byte aligned.
  bool has_x_map, scales_tokens;
  Fusion fusion;
  DecodePart parts[kMostParts];
};

template <Format kFormat>
const void* decode_kernel(DType dtype, int tokens, bool hopper);

}  // namespace nybble::cuda
