// The CPU inner loops, for any kind of product. They read the same packed bytes as the GPU.
#pragma once

#include "cpu/isa/core_products.h"
#include "cpu/isa/integer_products.h"

namespace nybble::cpu {

template <class Simd, Format kFormat, template <class, Format> class Kind>
class LoopsOf {
  using Products = Kind<Simd, kFormat>;
  using Reader = Atoms<Simd, kFormat>;
  using Floats = typename Simd::Floats;

  static constexpr int kLanes = Simd::kLanes, kTokens = Products::kTokens, kAtomBytes = atom_bytes(kFormat);

  // A few tokens. A vector holds consecutive words of a quad, so its lanes alternate between rows g and g +
  // 8, and the scales that they need are four consecutive floats. Nothing is shuffled until the strip ends.
  template <int kMost>
  NYBBLE_HD static void dots(const char* strip, int64_t columns, const float* x, int tokens, float* sums) {
    constexpr int kQuads =
        kMost > 1 && kLanes == 16 ? Products::kWideQuads : 1;  // They share an input's loads.
    constexpr int kAll = Products::Quad::kInAtom;
    typename Products::Total totals[kMost][kAll];
    memset(totals, 0, tokens * sizeof totals[0]);
    for (int64_t column = 0; column < columns; ++column, strip += kAtomBytes) {
      alignas(64) typename Reader::Scales scales;
      Reader::decode_scales(strip, scales);
      typename Products::DotInput inputs[kMost];
      for (int token = 0; token < tokens; ++token, x += Products::kDotFloats)
        inputs[token] = Products::dot_input(x);
#pragma GCC unroll 1
      for (int first = 0; first < kAll; first += kQuads) {
        typename Products::Quad quads[kQuads];
        NYBBLE_UNROLL
        for (int i = 0, g = first; i < kQuads; ++i, ++g) {
          // Hardware prefetchers stop at each 4 KB page.
          for (int line = 0; line * kAll * 64 < kAtomBytes; ++line) {
            __builtin_prefetch(strip + 4 * kAtomBytes + (kAll * line + g) * 64);
          }
          quads[i].decode(strip, g, scales);
        }
        for (int token = 0; token < tokens; ++token) {
          const auto input = inputs[token];
          NYBBLE_UNROLL
          for (int i = 0; i < kQuads; ++i) quads[i].add_dot(input, totals[token][first + i]);
        }
      }
    }
    for (int token = 0; token < tokens; ++token, sums += kAtomRows) {
      if constexpr (kFormat == Format::fp8_block) {
        Products::store_rows(totals[token], sums);
      } else {
        store_rows(totals[token], sums);
      }
    }
  }

  /// A lone token's input stays in registers.
  static void dot(const char* strip, int64_t columns, const float* x, int tokens, float* sums) {
    tokens == 1 ? dots<1>(strip, columns, x, 1, sums) : dots<kFewCpuTokens>(strip, columns, x, tokens, sums);
  }

  /// Every other pair of lanes, from the two vectors in turn.
  template <int kFirst, int... kLane>
  NYBBLE_HD static Floats pairs(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 * 4 + kLane % 2)...);
  }

  /// Each round joins two vectors and halves the lanes that a row has, until each has one.
  NYBBLE_HD static void store_rows(Floats (&totals)[8], float* sums) {
    constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
    NYBBLE_UNROLL
    for (int left = 4; left * kLanes >= kAtomRows; left /= 2) {
      NYBBLE_UNROLL
      for (int64_t i = 0; i < left; ++i) {
        const Floats a = totals[2 * i], b = totals[2 * i + 1];
        totals[i] = pairs<0>(a, b, kEach) + pairs<2>(a, b, kEach);
      }
    }
    NYBBLE_UNROLL
    for (int row = 0; row < kAtomRows; ++row) sums[row] = load<float>(totals, row % 8 * 2 + row / 8);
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
  static constexpr BlockLoop block_loop() {
    static_assert(kTokens <= kMaxTileTokens && kBlockTokens % kTokens == 0 &&
                  Products::kBlockFloats <= kAtomCols);
    return {block, Products::lay_out_for_block, Products::kBlockFloats, kTokens, Products::kTokenPitch};
  }

  static constexpr Loops loops() {
    static_assert(Products::kDotFloats <= kMaxDotFloats);
    return {{dot, Products::lay_out_for_dot, Products::kDotFloats}, block_loop()};
  }
};

template <class Simd, class IntegerSimd = Simd>
Loops loops_for(const Operands& operands) {
  return with_format(operands.format, [&](auto tag) {
    constexpr Format kFormat = decltype(tag)::value;
    if constexpr (is_fp4(kFormat)) {
      if (operands.in_integers) return LoopsOf<IntegerSimd, kFormat, IntegerProducts>::loops();
    }
    if constexpr (kFormat == Format::fp8_block) {
      return LoopsOf<Simd, kFormat, CoreProducts>::loops();
    } else {
      return LoopsOf<Simd, kFormat, FloatProducts>::loops();
    }
  });
}

}  // namespace nybble::cpu
