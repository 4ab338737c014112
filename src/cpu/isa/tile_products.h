// Products of many tokens on AMX, for operands that are exact in BF16. The sums are in F32.
//
// Eight tiles hold 32 tokens x 32 rows of sums (0 to 3), and 32 k of those tokens (4, 5) and rows (6, 7).
// The instructions are spelled out, since GCC's intrinsics do not say that they touch memory.
#pragma once

#include "cpu/isa/float_products.h"

namespace nybble::cpu {

/// A thread may use tiles while it has one of these.
class Tiles {
 public:
  static constexpr int kRows = 16, kRowBytes = 64;

  Tiles() { asm volatile("ldtilecfg %0" ::"m"(kConfig)); }
  ~Tiles() { asm volatile("tilerelease"); }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;

  template <int kTile>
  NYBBLE_HD static void load(const void* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(pitch), "n"(kTile) : "memory");
  }

  /// For what should not push other tiles out of L1.
  template <int kTile>
  NYBBLE_HD static void load_once(const void* from, int64_t pitch) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(pitch), "n"(kTile) : "memory");
  }

  template <int kTile>
  NYBBLE_HD static void store(void* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(pitch), "n"(kTile) : "memory");
  }

  /// sums[token][row] += tokens[token][k] x weights[k / 2][row][k % 2].
  template <int kSums, int kTokens, int kWeights>
  NYBBLE_HD static void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums), "n"(kTokens), "n"(kWeights));
  }

 private:
  struct alignas(64) Config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static constexpr Config kConfig = [] {
    Config config{.palette = 1};
    for (int tile = 0; tile < 8; ++tile) config.row_bytes[tile] = kRowBytes, config.rows[tile] = kRows;
    return config;
  }();
};

template <class Simd, Format kFormat>
class TileProducts {
  using Widened = FloatProducts<Simd, kFormat>;
  using Words = typename Simd::Words;

  NYBBLE_HD static auto pair_of(auto first, auto second) { return first >> 16 | (second & 0xFFFF0000); }

 public:
  static constexpr int kTokens = 2 * Tiles::kRows, kBlockFloats = kAtomCols / 2, kPanelColumns = 6;
  static constexpr int kTokenPitch = kBlockFloats;

  static void lay_out_for_block(const Column& values, float* out) {
    NYBBLE_VECTOR_LOOP
    for (int64_t i = 0; i < kBlockFloats; ++i)
      store(out, i, pair_of(bits_of(values[2 * i]), bits_of(values[2 * i + 1])));
  }

  using PanelColumn = Words[2][kAtomCols / 2];  // [strip][pair of k]

  static void expand(const char* atom, PanelColumn& out, int strip) {
    typename Widened::PanelColumn floats;
    Widened::expand(atom, floats, 0);
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kAtomCols / 2; ++i)
      out[strip][i] = pair_of(load<Words>(floats[2 * i]), load<Words>(floats[2 * i + 1]));
  }

  NYBBLE_HD static void multiply(const PanelColumn* panel, int width, const float* x, float* sums) {
    constexpr int kRows = Tiles::kRows, kSumsPitch = 4 * kBlockRows, kInputPitch = 4 * kBlockFloats;
    float* const later_sums = sums + kRows * kBlockRows;
    Tiles::load<0>(sums, kSumsPitch), Tiles::load<1>(sums + kRows, kSumsPitch);
    Tiles::load<2>(later_sums, kSumsPitch), Tiles::load<3>(later_sums + kRows, kSumsPitch);
    for (int column = 0; column < width; ++column, x += kTokens * kBlockFloats) {
      for (int pair = 0; pair < kAtomCols / 2; pair += kRows) {
        Tiles::load_once<4>(x + pair, kInputPitch), Tiles::load<6>(&panel[column][0][pair], Tiles::kRowBytes);
        Tiles::multiply<0, 4, 6>();
        Tiles::load<7>(&panel[column][1][pair], Tiles::kRowBytes);
        Tiles::multiply<1, 4, 7>();
        Tiles::load_once<5>(x + kRows * kBlockFloats + pair, kInputPitch);
        Tiles::multiply<2, 5, 6>(), Tiles::multiply<3, 5, 7>();
      }
    }
    Tiles::store<0>(sums, kSumsPitch), Tiles::store<1>(sums + kRows, kSumsPitch);
    Tiles::store<2>(later_sums, kSumsPitch), Tiles::store<3>(later_sums + kRows, kSumsPitch);
  }
};

}  // namespace nybble::cpu
