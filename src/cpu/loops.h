// The CPU inner loops, over a `Simd` that supplies:
//
//   kLanes, kTileTokens     the vector width, and how many tokens' sums fit in the registers
//   Floats, Words           vectors of kLanes floats and of kLanes uint32_t
//   widen_bytes(p)          kLanes bytes, zero-extended
//   repeat4(p)              four floats, repeated over the vector
//   e2m1(words, out[8])     the value of each nibble of each word
//   e4m3(words, out[4])     the value of each byte, times 2^-8
//
// They read the same packed bytes as the GPU. Weights are widened to F32 and activations are never rounded.
#pragma once

#include "cpu/kernels.h"

namespace nybble::cpu {

template <class Simd, Format kFormat>
class Loops {
 public:
  static constexpr Kernels kernels() { return {dot, block, Simd::kTileTokens}; }

 private:
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;

  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kElements = word_elements(kFormat);
  static constexpr int kPlanes = planes(kFormat);
  static constexpr int kScaleBytes = atom_scale_bytes(kFormat);
  static constexpr int kAtomBytes = atom_bytes(kFormat);
  static constexpr int kMostScales = kAtomRows * kAtomCols / 16;

  NYBBLE_HD static void widen(Words words, Floats (&values)[kElements]) {
    if constexpr (is_fp4(kFormat)) {
      Simd::e2m1(words, values);
    } else {
      Simd::e4m3(words, values);
    }
  }

  /// An atom's scales as multipliers, indexed by scale_slot(); an F32 scale goes to [0].
  NYBBLE_HD static void decode_scales(const char* atom, float (&scales)[kMostScales]) {
    const char* stored = atom + atom_code_bytes(kFormat);
    if constexpr (has_byte_scales(kFormat)) {
      NYBBLE_UNROLL
      for (int i = 0; i < kScaleBytes; i += kLanes) {
        store(scales + i, 0, unit_scale_bits(kFormat, Simd::widen_bytes(stored + i)));
      }
    } else {
      scales[0] = kFormat == Format::fp8_block ? load<float>(stored) : 1;
    }
  }

  // One token. A vector holds consecutive words of a quad, so its lanes alternate between rows g and g + 8,
  // and the scales that they need are four consecutive floats. Nothing is shuffled until the strip ends.
  static void dot(const char* strip, int64_t columns, const float* x, float* sums) {
    Floats totals[8] = {};
    for (int64_t column = 0; column < columns; ++column, strip += kAtomBytes, x += kDotColumnFloats) {
      alignas(64) float scales[kMostScales];
      decode_scales(strip, scales);
#pragma GCC unroll 1
      for (int g = 0; g < 8; ++g) {
        // Hardware prefetchers stop at each 4 KB page.
        for (int line = 0; line <= kPlanes; ++line) {
          __builtin_prefetch(strip + 4 * kAtomBytes + (8 * line + g) * 64);
        }
        totals[g] += dot_quad(strip, g, x, scales);
      }
    }
    for (int row = 0; row < kAtomRows; ++row) {
      sums[row] = 0;
      for (int lane = row / 8; lane < kLanes; lane += 2) sums[row] += totals[row % 8][lane];
    }
  }

  NYBBLE_HD static Floats dot_quad(const char* atom, int g, const float* x, const float* scales) {
    Floats parts[2];  // FP4: elements 0, 1, 4, 5 and 2, 3, 6, 7, which NVFP4 scales apart. FP8: the planes.
    NYBBLE_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      NYBBLE_UNROLL
      for (int word = 0; word < 16; word += kLanes) {
        Floats values[kElements];
        widen(load<Words>(atom + word_offset(plane, g, 0, word)), values);
        NYBBLE_UNROLL
        for (int e = 0; e < kElements; ++e) {
          Floats& part = parts[is_fp4(kFormat) ? e / 2 % 2 : plane];
          const auto inputs = load<Floats>(x + (plane * kElements + e) * 16 + word);
          const bool first = word == 0 && (e == 0 || (is_fp4(kFormat) && e == 2));
          part = first ? values[e] * inputs : values[e] * inputs + part;
        }
      }
    }
    const float* mine = scales + scale_slot(kFormat, g, 0);
    if constexpr (kFormat == Format::nvfp4) {
      return parts[0] * Simd::repeat4(mine) + parts[1] * Simd::repeat4(mine + 4);
    } else if constexpr (kFormat == Format::mxfp4) {
      return (parts[0] + parts[1]) * Simd::repeat4(mine);
    } else if constexpr (kFormat == Format::mxfp8) {
      const float by_plane[2][4] = {{mine[0], mine[1], mine[0], mine[1]},
                                    {mine[2], mine[3], mine[2], mine[3]}};
      return parts[0] * Simd::repeat4(by_plane[0]) + parts[1] * Simd::repeat4(by_plane[1]);
    } else {
      return (parts[0] + parts[1]) * scales[0];
    }
  }

  // Many tokens. A panel of weights is expanded once into L1, with a row in each lane, and every tile of
  // tokens then passes over it as an ordinary register-blocked product.
  static constexpr int kPanelRows = greater(kAtomRows, 2 * kLanes);
  static constexpr int kPanelVectors = kPanelRows / kLanes;
  static constexpr int kPanelColumns = 4;
  using Panel = Floats[kPanelColumns * kAtomCols][kPanelVectors];

  static void block(const char* strips, int count, int64_t columns, const float* x, int tiles, float* sums) {
    constexpr int kTokens = Simd::kTileTokens;
    Panel panel;
    for (int64_t column = 0; column < columns; column += kPanelColumns) {
      const auto width = static_cast<int>(lesser<int64_t>(kPanelColumns, columns - column));
      for (int first_row = 0; first_row < count * kAtomRows; first_row += kPanelRows) {
        for (int v = 0; v < kPanelVectors; ++v) {
          const int row = first_row + v * kLanes;
          const int strip =
              lesser(row / kAtomRows, count - 1);  // Rows past the end repeat; nobody reads them.
          for (int c = 0; c < width; ++c) {
            expand(strips + (strip * columns + column + c) * kAtomBytes, row % kAtomRows,
                   panel + c * kAtomCols, v);
          }
        }
        for (int64_t tile = 0; tile < tiles; ++tile) {
          multiply(panel, width * kAtomCols, x + (tile * columns + column) * kAtomCols * kTokens,
                   sums + tile * kTokens * kBlockRows + first_row, column > 0);
        }
      }
    }
  }

  /// Rows first_row .. first_row + kLanes of an atom, into out[k][v].
  static void expand(const char* atom, int first_row, Floats (*out)[kPanelVectors], int v) {
    alignas(64) float scales[kMostScales];
    decode_scales(atom, scales);
    alignas(64) float by_16[4][kLanes];
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      NYBBLE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        by_16[i][lane] =
            scales[has_byte_scales(kFormat) ? scale_slot(kFormat, row_of(first_row, lane), 16 * i) : 0];
      }
    }
#pragma GCC unroll 1
    for (int t = 0; t < 4; ++t) {
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kPlanes; ++i) {
        const int plane = i / 2, w = i % 2 * 2;
        Words words = {};
        NYBBLE_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          const int row = row_of(first_row, lane);
          words[lane] = load<uint32_t>(atom + word_offset(plane, row & 7, t, w + (row >> 3)));
        }
        Floats values[kElements];
        widen(words, values);
        NYBBLE_UNROLL
        for (int e = 0; e < kElements; ++e) {
          out[element_k(kFormat, plane, t, w, e)][v] =
              values[e] * load<Floats>(by_16[element_k(kFormat, plane, 0, w, e) / 16]);
        }
      }
    }
  }

  /// first_row + lane, spelled so that the compiler sees the low bits as constants.
  NYBBLE_HD static int row_of(int first_row, int lane) { return (first_row & (kAtomRows - kLanes)) | lane; }

  NYBBLE_HD static void multiply(const Panel& panel, int depth, const float* x, float* sums,
                                 bool accumulate) {
    Floats totals[Simd::kTileTokens][kPanelVectors] = {};
#pragma GCC unroll 4
    for (int k = 0; k < depth; ++k, x += Simd::kTileTokens) {
      NYBBLE_UNROLL
      for (int token = 0; token < Simd::kTileTokens; ++token) {
        NYBBLE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) totals[token][v] += panel[k][v] * x[token];
      }
    }
    NYBBLE_UNROLL
    for (int token = 0; token < Simd::kTileTokens; ++token) {
      NYBBLE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* to = sums + token * kBlockRows;
        store(to, v, accumulate ? load<Floats>(to, v) + totals[token][v] : totals[token][v]);
      }
    }
  }
};

template <class Simd>
Kernels kernels_for(Format format) {
  return with_format(format, [](auto tag) { return Loops<Simd, decltype(tag)::value>::kernels(); });
}

}  // namespace nybble::cpu
