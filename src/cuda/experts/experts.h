// Between the launchers for experts and their kernels, which are compiled in one file per format.
#pragma once

#include <cuda.h>

#include "backend/grouped.h"
#include "backend/routing.h"
#include "cuda/plan/experts.h"

namespace nybble::cuda {

struct ExpertsParams {
  GroupedProduct product;
  int64_t expert_bytes, factors_offset;
  int strips, columns;  // Of one part.
};

struct DecodeExpertsParams : ExpertsParams {
  DecodePlan plan;
  bool follows_decode;
};

/// Where a single token's experts come from, and where their sum goes.
struct TokenRouting {
  Matrix weights;       // Beside the product's ids.
  ExpertChoice choice;  // In place of both, if it has logits.
  Fusion fusion;        // Down adds its residual, and starts its norm.
};

/// For a plan that holds x.
struct TokenRounding {
  ActivationOptions options;
  ExpertScales scales;
};

struct TokenExpertsParams : ExpertsParams {
  TokenRouting routing;
  DecodePlan plan;
  int ways;
  TokenRounding rounding;
};

struct PrefillExpertsParams : ExpertsParams {
  CUtensorMap weight_maps[3][2];  // For steps of 1, 2 and 4 columns, and for each part.
  GroupTables tables;
  int row_tiles;
  int x_bytes, x_pitch_16;  // A row's length, and its pitch in units of 16 bytes.
};

constexpr int kDecodeExpertsThreads = (kDecodeWarps + 2) * 32;
constexpr int kPrefillExpertsThreads = 3 * 128;

template <Format kFormat>
const void* decode_experts_kernel(DType dtype, const DecodePlan& plan);

template <Format kFormat>
const void* token_experts_kernel(DType dtype, bool holds_x);

template <Format kFormat>
const void* prefill_experts_kernel(DType dtype, Loop loop);

}  // namespace nybble::cuda
