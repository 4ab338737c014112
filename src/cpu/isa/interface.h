// Between the CPU driver and the inner loops, which are compiled once per instruction set.
#pragma once

#include "formats/packed.h"
#include "nybble/linear.h"

namespace nybble::cpu {

constexpr int kMaxTileTokens = 32;
constexpr int kMaxDotFloats = 2 * kAtomCols;
constexpr int kBlockStrips = 4;
constexpr int kBlockRows = kBlockStrips * kAtomRows;
constexpr int kBlockTokens = 288;  // A multiple of every tile_tokens. Their 256 columns of x stay in L2.

using Column = float[kAtomCols];

// Each loop reads its input a column after another, in a layout that its `lay_out` writes. A token's column
// takes `floats`.

/// For up to kFewCpuTokens. Beyond that, expanding panels pays.
struct DotLoop {
  /// sums[token][kAtomRows] for one strip, in unit weights. `x` is [column][token][floats].
  void (*multiply)(const char* strip, int64_t columns, const float* x, int tokens, float* sums);
  void (*lay_out)(const Column& values, float* out);
  int floats;
};

struct BlockLoop {
  /// sums[token][kBlockRows] for up to kBlockStrips strips. `x` is [tile][column][floats x tile_tokens].
  void (*multiply)(const char* strips, int count, int64_t columns, const float* x, int tiles, float* sums);
  void (*lay_out)(const Column& values, float* out);
  int floats, tile_tokens;
  int token_pitch;  // From one token's first float to the next one's.
};

struct Loops {
  DotLoop dots;
  BlockLoop blocks;
};

struct Operands {
  Format format;
  bool in_integers;  // FP4 weights, and an input that `int8` has rounded.
  bool fit_bf16;     // The input is exact in it, and no unit weight is near the bottom of its range.

  bool operator==(const Operands&) const = default;
};

Loops portable_loops(const Operands& operands);
Loops avx2_loops(const Operands& operands);
Loops avx512_loops(const Operands& operands);
Loops amx_loops(const Operands& operands);
Loops neon_loops(const Operands& operands);

}  // namespace nybble::cpu
