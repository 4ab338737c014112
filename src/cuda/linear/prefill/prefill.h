// Between the prefill launcher and the kernels, which are compiled in one file per format.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "cuda/plan/prefill.h"
#include "nybble/fused.h"

namespace nybble::cuda {

struct PrefillPart {
  CUtensorMap weight_map, x_map, last_x_map, scale_map, y_map;
  const char* atoms;
  const float* factors;
  const float* token_scales;
  Matrix bias;
  uint16_t* y;
  int rows;
};

struct PrefillParams {
  PrefillPlan plan;
  int first_tiles[kMostParts];  // Each part starts a new row tile.
  int64_t y_stride;
  uint64_t* flags;
  float4* sums;
  int tokens, columns;
  DType y_dtype;
  bool has_token_scales, has_scale_map, has_y_map;
  PrefillPart parts[kMostParts];
};

template <Format kFormat>
const void* prefill_kernel(DType dtype, int tiling);

template <Format kFormat>
const void* prefill_fp8_kernel(int tiling);

}  // namespace nybble::cuda
