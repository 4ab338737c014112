// Products in F32 for fp8_block, whose atoms are made of core matrices (formats/packed.h). For a few tokens
// it reads those as they lie: a vector has four words of each of some rows.
#pragma once

#include "cpu/isa/float_products.h"

namespace nybble::cpu {

template <class Simd, Format kFormat>
class CoreProducts : public FloatProducts<Simd, kFormat> {
  using Floats = typename Simd::Floats;

  static constexpr int kQuadRows = Simd::kLanes / 4;

 public:
  static constexpr int kDotFloats = kAtomCols, kWideQuads = 1;

  /// [plane][core][element][t]. Of a row's two cores in a plane, one has the even k and one the odd.
  static void lay_out_for_dot(const Column& values, float* out) {
#pragma GCC unroll 64
    for (int i = 0; i < kDotFloats; ++i)
      out[i] = values[element_k(kFormat, i / 32, i % 4, i / 16 % 2 * 2, i / 4 % 4)];
  }

  /// Two vectors of sums: for some neighbouring rows, and for those eight further on.
  struct Total {
    Floats halves[2];
  };

  /// One plane of those rows, decoded once for all tokens.
  class Quad {
   public:
    static constexpr int kInPlane = 8 / kQuadRows, kInAtom = 2 * kInPlane;

    NYBBLE_HD void decode(const char* atom, int index, const float* scales) {
      plane_ = index / kInPlane, scale_ = scales[0];
      NYBBLE_UNROLL
      for (int w = 0; w < 4; ++w) {
        const char* words = atom + word_offset(kFormat, plane_, index % kInPlane * kQuadRows, 0, w);
        Simd::e4m3(load<typename Simd::Words>(words), values_[w]);
      }
    }

    NYBBLE_HD void add_dot(const float* x, Total& total) const {
      Floats parts[2];
      x += plane_ * kDotFloats / 2;
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i, x += 4) {
        const Floats input = Simd::repeat4(x);
        NYBBLE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Floats product = values_[i / 4 * 2 + half][i % 4] * input;
          parts[half] = i == 0 ? product : product + parts[half];
        }
      }
      total.halves[0] += parts[0] * scale_, total.halves[1] += parts[1] * scale_;
    }

   private:
    Floats values_[4][4];
    float scale_;
    int plane_;
  };

  /// A row has four lanes in each plane's total.
  NYBBLE_HD static void store_rows(const Total (&totals)[Quad::kInAtom], float* sums) {
    for (int row = 0; row < kAtomRows; ++row) {
      const int quad = row % 8 / kQuadRows, first = row % kQuadRows * 4;
      const Floats both = totals[quad].halves[row / 8] + totals[Quad::kInPlane + quad].halves[row / 8];
      sums[row] = (both[first] + both[first + 1]) + (both[first + 2] + both[first + 3]);
    }
  }
};

}  // namespace nybble::cpu
