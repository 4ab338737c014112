// Between the CPU driver and the inner loops, which are compiled once per instruction set.
#pragma once

#include "formats/packed.h"
#include "nybble/linear.h"

namespace nybble::cpu {

constexpr int kMaxTileTokens = 12;  // The laid-out input never takes more than whole such tiles in F32.
constexpr int kMaxDotFloats = 2 * kAtomCols;
constexpr int kBlockStrips = 4;
constexpr int kBlockRows = kBlockStrips * kAtomRows;
constexpr int kBlockTokens = 264;  // A multiple of every tile_tokens. Their 256 columns of x stay in L2.

using Column = float[kAtomCols];

/// Each product reads its input a column after another, in a layout that its `lay_out` writes.
struct Loops {
  /// sums[token][kAtomRows] for one strip, in unit weights. `x` is [column][token][dot_floats].
  /// Beyond kFewCpuTokens, expanding panels for `block` pays.
  void (*dot)(const char* strip, int64_t columns, const float* x, int tokens, float* sums);
  void (*lay_out_for_dot)(const Column& values, float* out);
  int dot_floats;

  /// sums[token][kBlockRows] for up to kBlockStrips strips. `x` is [tile][column][block_floats][tile_tokens].
  void (*block)(const char* strips, int count, int64_t columns, const float* x, int tiles, float* sums);
  void (*lay_out_for_block)(const Column& values, float* out);
  int block_floats, tile_tokens;
};

/// `in_integers` is for FP4 weights, and an input that `int8` has rounded.
Loops portable_loops(Format format, bool in_integers);
Loops avx2_loops(Format format, bool in_integers);
Loops avx512_loops(Format format, bool in_integers);
Loops neon_loops(Format format, bool in_integers);

}  // namespace nybble::cpu
