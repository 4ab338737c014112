// Between the prefill launcher and the kernels, which are compiled in one file per format.
#pragma once

#include <cuda.h>
#include <vector_types.h>

#include "cuda/prefill_plan.h"
#include "nybble/linear.h"

namespace nybble::cuda {

struct PrefillParams {
  CUtensorMap weight_map, x_map, last_x_map, scale_map, y_map;
  PrefillPlan plan;
  const float* factors;
  const float* token_scales;
  Matrix bias;
  uint16_t* y;
  int64_t y_stride;
  uint64_t* flags;
  float4* sums;
  int tokens, rows;
  DType y_dtype;
  bool has_scale_map, has_y_map;
};

template <Format kFormat>
const void* prefill_kernel(DType dtype, int tiling);

template <Format kFormat>
const void* prefill_fp8_kernel(int tiling);

}  // namespace nybble::cuda
