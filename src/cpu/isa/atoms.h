// Reading the packed atoms into vectors, over a `Simd` that supplies:
//
//   kLanes, kTileTokens     the vector width, and how many tokens' sums fit in the registers
//   Floats, Words           vectors of kLanes floats and of kLanes uint32_t
//   widen_bytes(p)          kLanes bytes, zero-extended
//   repeat4(p)              four floats, repeated over the vector
#pragma once

#include <utility>

#include "cpu/isa/interface.h"

namespace nybble::cpu {

template <class Simd, Format kFormat>
struct Atoms {
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;

  static constexpr int kLanes = Simd::kLanes, kScaleBytes = atom_scale_bytes(kFormat);
  static constexpr int kPanelRows = greater(kAtomRows, 2 * kLanes);
  static constexpr int kPanelVectors = kPanelRows / kLanes, kAtomVectors = kAtomRows / kLanes;

  using Scales = float[kAtomRows * kAtomCols / 16];

  /// An atom's scales as multipliers, indexed by scale_slot(); an F32 scale goes to [0].
  NYBBLE_HD static void decode_scales(const char* atom, Scales& scales) {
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

  /// An atom's scales as multipliers, with a row in each lane.
  class ScalesByRow {
   public:
    NYBBLE_HD explicit ScalesByRow(const char* atom) {
      decode_scales(atom, scales_);
      if constexpr (has_byte_scales(kFormat)) transpose<kScaleBytes>(scales_, scales_);
    }

    /// Those that cover `k` in vector `v` of the atom's rows.
    NYBBLE_HD Floats at(int k, int v) const {
      if constexpr (has_byte_scales(kFormat)) return load<Floats>(scales_ + 8 * scale_slot(kFormat, 0, k), v);
      return Floats{} + scales_[0];
    }

   private:
    alignas(64) Scales scales_;
  };

  /// An atom's planes, with each lane's four words together. They are stored so, except for fp8_block.
  class Codes {
   public:
    NYBBLE_HD explicit Codes(const char* atom) : atom_(atom) {
      if constexpr (kFormat == Format::fp8_block) {
        NYBBLE_UNROLL
        for (int i = 0; i < 64; i += kLanes) {
          const auto word = [&](int w) {
            return load<Words>(atom + word_offset(kFormat, i / 32, i % 32 / 4, 0, w));
          };
          const Words words[] = {word(0), word(1), word(2), word(3)};
          transpose<4 * kLanes, 2>(words, copy_ + 4 * i);
        }
      }
    }

    NYBBLE_HD const char* data() const {
      return kFormat == Format::fp8_block ? reinterpret_cast<const char*>(copy_) : atom_;
    }

   private:
    const char* atom_;
    alignas(64) uint32_t copy_[atom_code_bytes(kFormat) / 4];
  };

  /// The words of one of an atom's planes, with a row in each lane.
  class WordsByRow {
   public:
    NYBBLE_HD WordsByRow(const char* codes, int plane) {
      transpose<128>(codes + plane * kPlaneBytes, words_);
    }

    /// Word `w`, which is 0 or 2, in vector `v` of the atom's rows.
    NYBBLE_HD Words at(int t, int w, int v) const { return load<Words>(words_ + 8 * (4 * t + w), v); }

   private:
    alignas(64) uint32_t words_[128];
  };

 private:
  template <int kFirst, int... kLane>
  NYBBLE_HD static Words interleave(Words a, Words b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return Words{(kLane % 2 == 0 ? a : b)[kFirst + kLane / 2]...};
  }

  /// [g][i] to [i][g], for kCount words. Rows g and g + 8 are neighbours in i, so all 16 end up in order.
  /// Interleaving the two halves moves an index's top bit to the bottom, and g has kBits of them.
  template <int kCount, int kBits = 3>
  NYBBLE_HD static void transpose(const void* from, void* to) {
    constexpr int kVectors = kCount / kLanes;
    constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
    Words rounds[kBits + 1][kVectors];
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) rounds[0][v] = load<Words>(from, v);
    NYBBLE_UNROLL
    for (int bit = 0; bit < kBits; ++bit) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors / 2; ++v) {
        const Words a = rounds[bit][v], b = rounds[bit][v + kVectors / 2];
        rounds[bit + 1][2 * v] = interleave<0>(a, b, kEach);
        rounds[bit + 1][2 * v + 1] = interleave<kLanes / 2>(a, b, kEach);
      }
    }
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to, v, rounds[kBits][v]);
  }
};

/// Adds a tile of totals to sums[token][kBlockRows].
template <class Floats, int kTokens, int kVectors>
NYBBLE_HD void add_tile(const Floats (&totals)[kTokens][kVectors], float* sums) {
  NYBBLE_UNROLL
  for (int token = 0; token < kTokens; ++token, sums += kBlockRows) {
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(sums, v, load<Floats>(sums, v) + totals[token][v]);
  }
}

}  // namespace nybble::cpu
