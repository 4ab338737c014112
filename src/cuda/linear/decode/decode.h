// Between the decode launcher and the kernels, which are compiled in one file per format.
#pragma once

#include <cuda.h>

#include "cuda/plan/decode.h"
#include "quant/activations.h"

namespace nybble::cuda {

constexpr int kDecodeThreads = (kDecodeWarps + 2) * 32;

struct DecodePart {
  const char* atoms;
  const float* factors;  // Null for a plain weight.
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
  InputQuantizer rounding;  // For a plan that holds x.
};

/// A box of a weight's map is one strip's atoms for a step.
struct PlainDecodeParams : DecodeParams {
  CUtensorMap weight_maps[kMostParts];
};

template <Format kFormat>
using DecodeParamsOf = std::conditional_t<kFormat == kPlain, PlainDecodeParams, DecodeParams>;

template <Format kFormat>
const void* decode_kernel(DType dtype, int tokens, bool hopper, bool holds_x);

const void* plain_decode_kernel(DType dtype, int tokens);

}  // namespace nybble::cuda
