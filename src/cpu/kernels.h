// Between the CPU driver and the inner loops, which are compiled once per instruction set.
#pragma once

#include "formats/packed.h"

namespace nybble::cpu {

constexpr int kDotColumnFloats = 2 * kAtomCols;  // See Kernels::dot.
constexpr int kBlockStrips = 4;
constexpr int kBlockRows = kBlockStrips * kAtomRows;
constexpr int kBlockTokens = 264;  // A multiple of every tile_tokens. Their 256 columns of x stay in L2.

struct Kernels {
  /// The 16 sums of one strip with one token, in unit weights. Per atom column, `x` is
  /// [plane][element][t][w]: each activation where its weight sits in a quad's words, so twice over.
  void (*dot)(const char* strip, int64_t columns, const float* x, float* sums);

  /// sums[token][kBlockRows] for up to kBlockStrips strips. `x` is [tile][padded k][tile_tokens].
  void (*block)(const char* strips, int count, int64_t columns, const float* x, int tiles, float* sums);
  int tile_tokens;
};

Kernels portable_kernels(Format format);
Kernels avx2_kernels(Format format);
Kernels avx512_kernels(Format format);

}  // namespace nybble::cpu
