// The CPU inner loops, for either kind of product. They read the same packed bytes as the GPU.
#pragma once

#include "cpu/isa/float_products.h"
#include "cpu/isa/integer_products.h"

namespace nybble::cpu {

template <class Simd, Format kFormat, template <class, Format> class Kind>
class LoopsOf {
  using Products = Kind<Simd, kFormat>;
  using Reader = Atoms<Simd, kFormat>;

  static constexpr int kLanes = Simd::kLanes, kTokens = Products::kTokens, kAtomBytes = atom_bytes(kFormat);
  static_assert(Products::kMaxDotTokens * Products::kDotFloats <= kMaxTileTokens * kAtomCols);
  static_assert(kMaxTileTokens % kTokens == 0 && Products::kBlockFloats <= kAtomCols);

  // One token. A vector holds consecutive words of a quad, so its lanes alternate between rows g and g + 8,
  // and the scales that they need are four consecutive floats. Nothing is shuffled until the strip ends.
  static void dot(const char* strip, int64_t columns, const float* x, float* sums) {
    typename Simd::Floats totals[8] = {};
    for (int64_t column = 0; column < columns; ++column, strip += kAtomBytes, x += Products::kDotFloats) {
      alignas(64) typename Reader::Scales scales;
      Reader::decode_scales(strip, scales);
      const auto input = Products::dot_input(x);
#pragma GCC unroll 1
      for (int g = 0; g < 8; ++g) {
        // Hardware prefetchers stop at each 4 KB page.
        for (int line = 0; line <= planes(kFormat); ++line) {
          __builtin_prefetch(strip + 4 * kAtomBytes + (8 * line + g) * 64);
        }
        totals[g] += Products::dot_quad(strip, g, input, scales);
      }
    }
    for (int row = 0; row < kAtomRows; ++row) {
      sums[row] = 0;
      for (int lane = row / 8; lane < kLanes; lane += 2) sums[row] += totals[row % 8][lane];
    }
  }

  // Many tokens. A panel of weights is expanded once into L1, with a row in each lane, and every tile of
  // tokens then passes over it as an ordinary register-blocked product.
  static void block(const char* strips, int count, int64_t columns, const float* x, int tiles, float* sums) {
    typename Products::PanelColumn panel[Products::kPanelColumns];
    memset(sums, 0, sizeof(float) * tiles * kTokens * kBlockRows);
    for (int64_t column = 0; column < columns; column += Products::kPanelColumns) {
      const auto width = static_cast<int>(lesser<int64_t>(Products::kPanelColumns, columns - column));
      for (int first_row = 0; first_row < count * kAtomRows; first_row += Reader::kPanelRows) {
        for (int row = 0; row < Reader::kPanelRows; row += kAtomRows) {
          // Rows past the end repeat; nobody reads them.
          const int strip = lesser((first_row + row) / kAtomRows, count - 1);
          const char* atoms = strips + (strip * columns + column) * kAtomBytes;
          for (int c = 0; c < width; ++c, atoms += kAtomBytes) {
            for (int at = 0; at < kAtomBytes; at += 64)
              __builtin_prefetch(atoms + width * kAtomBytes + at, 0, 2);
            Products::expand(atoms, panel[c], row / kLanes);
          }
        }
        for (int64_t tile = 0; tile < tiles; ++tile) {
          Products::multiply(panel, width, x + (tile * columns + column) * Products::kBlockFloats * kTokens,
                             sums + tile * kTokens * kBlockRows + first_row);
        }
      }
    }
  }

 public:
  static constexpr Loops loops() {
    return {dot,   Products::lay_out_for_dot,   Products::kDotFloats,   Products::kMaxDotTokens,
            block, Products::lay_out_for_block, Products::kBlockFloats, kTokens};
  }
};

template <class Simd, class IntegerSimd = Simd>
Loops loops_for(Format format, bool in_integers) {
  return with_format(format, [&](auto tag) {
    constexpr Format kFormat = decltype(tag)::value;
    if constexpr (is_fp4(kFormat)) {
      if (in_integers) return LoopsOf<IntegerSimd, kFormat, IntegerProducts>::loops();
    }
    return LoopsOf<Simd, kFormat, FloatProducts>::loops();
  });
}

}  // namespace nybble::cpu
