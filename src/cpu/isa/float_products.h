// Products in F32: weights are widened, and activations are never rounded. `Simd` also supplies:
//
//   e2m1(words, out[8])     the value of each nibble of each word
//   e4m3(words, out[4])     the value of each byte, times 2^-8
#pragma once

#include "cpu/isa/atoms.h"

namespace nybble::cpu {

template <class Simd, Format kFormat>
class FloatProducts {
  using Reader = Atoms<Simd, kFormat>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;

  static constexpr int kLanes = Simd::kLanes, kVectors = Reader::kPanelVectors;
  static constexpr int kElements = word_elements(kFormat), kPlanes = planes(kFormat);

  NYBBLE_HD static void widen(Words words, Floats (&values)[kElements]) {
    if constexpr (is_fp4(kFormat)) {
      Simd::e2m1(words, values);
    } else {
      Simd::e4m3(words, values);
    }
  }

 public:
  static constexpr int kDotFloats = 2 * kAtomCols, kBlockFloats = kAtomCols, kPanelColumns = 4,
                       kTokenPitch = 1;
  static constexpr int kTokens = Simd::kTileTokens;

  /// [plane][element][t][w]: each activation where its weight sits in a quad's words, so twice over.
  static void lay_out_for_dot(const Column& values, float* out) {
#pragma GCC unroll 128
    for (int i = 0; i < kDotFloats; ++i) {
      out[i] = values[element_k(kFormat, i / 16 / kElements, i / 4 % 4, i % 4, i / 16 % kElements)];
    }
  }

  using DotInput = const float*;

  NYBBLE_HD static DotInput dot_input(const float* x) { return x; }

  static constexpr int kWideQuads = 2;  // So many fit in 32 registers of 16 lanes.

  using Total = Floats;

  /// Rows g and g + 8 of an atom, decoded once for all tokens.
  class Quad {
   public:
    static constexpr int kInAtom = 8;

    NYBBLE_HD void decode(const char* atom, int g, const float* scales) {
      NYBBLE_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        NYBBLE_UNROLL
        for (int v = 0; v < kQuadVectors; ++v)
          widen(load<Words>(atom + word_offset(kFormat, plane, g, 0, 0), v), values_[plane][v]);
      }
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) factors_[part] = factors(scales, g, part);
    }

    NYBBLE_HD void add_dot(DotInput x, Floats& total) const {
      Floats parts[2];  // FP4: elements 0, 1, 4, 5 and 2, 3, 6, 7, which NVFP4 scales apart. FP8: the planes.
      NYBBLE_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        NYBBLE_UNROLL
        for (int v = 0; v < kQuadVectors; ++v) {
          NYBBLE_UNROLL
          for (int e = 0; e < kElements; ++e) {
            Floats& part = parts[is_fp4(kFormat) ? e / 2 % 2 : plane];
            const Floats product = values_[plane][v][e] * load<Floats>(x + (plane * kElements + e) * 16, v);
            const bool first = v == 0 && (e == 0 || (is_fp4(kFormat) && e == 2));
            part = first ? product : product + part;
          }
        }
      }
      if constexpr (kParts == 1) {
        total += (parts[0] + parts[1]) * factors_[0];
      } else {
        total = parts[1] * factors_[1] + (parts[0] * factors_[0] + total);
      }
    }

   private:
    static constexpr int kQuadVectors = 16 / kLanes;
    static constexpr int kParts = kFormat == Format::nvfp4 || kFormat == Format::mxfp8 ? 2 : 1;

    NYBBLE_HD static Floats factors(const float* scales, int g, int part) {
      if constexpr (!has_byte_scales(kFormat)) return Floats{} + scales[0];
      const float* mine = scales + scale_slot(kFormat, g, part * block_size(kFormat));
      if constexpr (is_fp4(kFormat)) return Simd::repeat4(mine);
      const float pair[4] = {mine[0], mine[1], mine[0], mine[1]};
      return Simd::repeat4(pair);
    }

    Floats values_[kPlanes][kQuadVectors][kElements], factors_[kParts];
  };

  static void lay_out_for_block(const Column& values, float* out) {
    for (int k = 0; k < kAtomCols; ++k) out[k * kTokens] = values[k];
  }

  using PanelColumn = Floats[kAtomCols][kVectors];

  static void expand(const char* atom, PanelColumn& out, int first_vector) {
    const typename Reader::ScalesByRow scales(atom);
    const typename Reader::Codes codes(atom);
    NYBBLE_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      const typename Reader::WordsByRow words(codes.data(), plane);
#pragma GCC unroll 1
      for (int i = 0; i < 4 * Reader::kAtomVectors; ++i) {
        const int t = i % 4, v = i / 4;
        NYBBLE_UNROLL
        for (int w = 0; w < 4; w += 2) {
          Floats values[kElements];
          widen(words.at(t, w, v), values);
          NYBBLE_UNROLL
          for (int e = 0; e < kElements; ++e) {
            const int k = element_k(kFormat, plane, 0, w, e);
            out[k + 2 * t][first_vector + v] = values[e] * scales.at(k, v);
          }
        }
      }
    }
  }

  NYBBLE_HD static void multiply(const PanelColumn* panel, int width, const float* x, float* sums) {
    Floats totals[kTokens][kVectors] = {};
    for (int column = 0; column < width; ++column) {
#pragma GCC unroll 4
      for (int k = 0; k < kAtomCols; ++k, x += kTokens) {
        NYBBLE_UNROLL
        for (int token = 0; token < kTokens; ++token) {
          NYBBLE_UNROLL
          for (int v = 0; v < kVectors; ++v) totals[token][v] += panel[column][k][v] * x[token];
        }
      }
    }
    add_tile(totals, sums);
  }
};

}  // namespace nybble::cpu
