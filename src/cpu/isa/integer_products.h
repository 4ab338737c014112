// Products of FP4 weights with `int8` activations. Twice an E2M1 value is an integer, so a block's sum is
// exact, and only its scales are applied in F32. `Simd` also supplies:
//
//   look_up(table, words)   the table's byte for each byte, which is under 16
//   negate(words)           of each byte
//   mac(sums, u, s)         adds, in each word, the products of four unsigned and four signed bytes
//   total(sums)             those sums as floats
//
// `mac` may keep two 16-bit sums in a word. They may wrap, for their true values stay under 16 x 12 x 127.
// One operand is offset to make it unsigned, and the sums start from what undoes that. With
// `kHasSignedMac`, both operands are signed, and activations need no offset.
#pragma once

#include "cpu/isa/atoms.h"
#include "quant/activations.h"

namespace nybble::cpu {

using ByteTable = int8_t[16];

template <class Simd, Format kFormat>
class IntegerProducts {
  using Reader = Atoms<Simd, kFormat>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;

  static constexpr int kLanes = Simd::kLanes, kVectors = Reader::kPanelVectors;
  static constexpr int kBlocks = kAtomCols / block_size(kFormat), kSteps = block_size(kFormat) / 4;
  static constexpr uint32_t kOnes = 0x01010101;
  static constexpr uint32_t kInputOffset = requires { Simd::kHasSignedMac; } ? 0 : 128 * kOnes;

  static constexpr ByteTable kDoubled{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr ByteTable kDoubledPlus12{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  /// A word's eight codes make two parts of four bytes. In NVFP4, each part is of one block.
  NYBBLE_HD static Words part_of(Words words, int part) {
    if constexpr (kFormat == Format::mxfp4) return words >> 4 * part & 0x0F0F0F0F;
    return (words >> 8 * part & 0x000F000F) | ((part == 0 ? words << 4 : words >> 4) & 0x0F000F00);
  }

  using RunBytes = int8_t __attribute__((vector_size(kInputRun)));

  /// The channel of a run that byte b of its word [part][t] is for.
  static constexpr int channel(int part, int t, int b) {
    return element_k(kFormat, 0, t, 0,
                     kFormat == Format::mxfp4 ? 2 * b + part : b / 2 * 4 + b % 2 + 2 * part);
  }

  template <int... kByte>
  NYBBLE_HD static void order(const int8_t* bytes, RunBytes& out,
                              std::integer_sequence<int, kByte...> /*all*/) {
    memcpy(&out, bytes, sizeof out);
    out = __builtin_shufflevector(out, out, channel(kByte / 16, kByte / 4 % 4, kByte % 4)...);
  }

  /// The integers of a column, and half of each run's step, which undoes the doubling.
  struct Rounded {
    RunBytes words[2];  // [run][part][t], each with the bytes that meet that part of the weight's word.
    float scales[2];

    NYBBLE_HD explicit Rounded(const Column& values) {
      for (int run = 0; run < 2; ++run) {
        const float* from = values + run * kInputRun;
        uint32_t top = 0;
        NYBBLE_VECTOR_LOOP
        for (int i = 0; i < kInputRun; ++i) top = greater(top, magnitude_bits(from[i]));
        const float step = int8_step(float_of(top)), inverse = 1 / step;
        int8_t bytes[kInputRun];
        NYBBLE_VECTOR_LOOP
        for (int i = 0; i < kInputRun; ++i)
          bytes[i] = static_cast<int8_t>(bits_of(from[i] * inverse + 0x1.8p23F));
        order(bytes, words[run], std::make_integer_sequence<int, kInputRun>());
        scales[run] = top < kInfBits ? step / 2 : float_of(kNanBits);
      }
    }
  };

 public:
  static constexpr int kDotFloats = 48, kBlockFloats = 18, kPanelColumns = 8, kTokenPitch = 1;
  static constexpr int kTokens = Simd::kTileTokens / 2;  // Each has its integers and its totals in registers.

  /// Words [part][t][w], then the scale of each w.
  static void lay_out_for_dot(const Column& values, float* out) {
    const Rounded x(values);
    NYBBLE_UNROLL
    for (int i = 0; i < 32; ++i) store(out, i, load<uint32_t>(x.words, i % 4 / 2 * 8 + i / 4));
    for (int w = 0; w < 4; ++w) out[32 + w] = x.scales[w / 2];
  }

  struct DotInput {
    Words parts[2][16 / kLanes], starts[kBlocks / 2];
    Floats scales;
  };

  NYBBLE_HD static DotInput dot_input(const float* x) {
    DotInput input{.scales = Simd::repeat4(x + 32)};
    NYBBLE_UNROLL
    for (int part = 0; part < 2; ++part) {
      NYBBLE_UNROLL
      for (int v = 0; v < 16 / kLanes; ++v) {
        Words& start = input.starts[part % (kBlocks / 2)];
        input.parts[part][v] = load<Words>(x + 16 * part, v);
        start = Simd::mac(start, Words{} + 12 * kOnes, Simd::negate(input.parts[part][v]));
      }
    }
    return input;
  }

  static constexpr int kWideQuads = 4;  // So many fit in 32 registers of 16 lanes.

  using Total = Floats;

  /// Rows g and g + 8 of an atom, decoded once for all tokens.
  class Quad {
   public:
    static constexpr int kInAtom = 8;

    NYBBLE_HD void decode(const char* atom, int g, const float* scales) {
      NYBBLE_UNROLL
      for (int v = 0; v < 16 / kLanes; ++v) {
        const auto words = load<Words>(atom + word_offset(kFormat, 0, g, 0, 0), v);
        NYBBLE_UNROLL
        for (int part = 0; part < 2; ++part)
          bytes_[part][v] = Simd::look_up(kDoubledPlus12, part_of(words, part));
      }
      NYBBLE_UNROLL
      for (int part = 0; part < kBlocks / 2; ++part)
        factors_[part] = Simd::repeat4(scales + scale_slot(kFormat, g, part * block_size(kFormat)));
    }

    NYBBLE_HD void add_dot(const DotInput& x, Floats& total) const {
      Words sums[2] = {x.starts[0], x.starts[kBlocks / 2 - 1]};
      NYBBLE_UNROLL
      for (int v = 0; v < 16 / kLanes; ++v) {
        NYBBLE_UNROLL
        for (int part = 0; part < 2; ++part) {
          Words& sum = sums[part % (kBlocks / 2)];
          sum = Simd::mac(sum, bytes_[part][v], x.parts[part][v]);
        }
      }
      Floats scaled = Simd::total(sums[0]) * factors_[0];
      if constexpr (kFormat == Format::nvfp4) scaled += Simd::total(sums[1]) * factors_[1];
      total += scaled * x.scales;
    }

   private:
    Words bytes_[2][16 / kLanes];
    Floats factors_[kBlocks / 2];
  };

  /// A word for each step, [run][part][t], with its bytes offset. Then the runs' scales.
  static void lay_out_for_block(const Column& values, float* out) {
    const Rounded x(values);
    NYBBLE_UNROLL
    for (int i = 0; i < 16; ++i) store(out, i * kTokens, load<uint32_t>(x.words, i) ^ kInputOffset);
    for (int run = 0; run < 2; ++run) out[(16 + run) * kTokens] = x.scales[run];
  }

  struct PanelColumn {
    Words steps[16][kVectors], starts[kBlocks][kVectors];
    Floats scales[kBlocks][kVectors];
  };

  static void expand(const char* atom, PanelColumn& out, int first_vector) {
    const typename Reader::ScalesByRow scales(atom);
    const typename Reader::WordsByRow words(atom, 0);
    NYBBLE_UNROLL
    for (int v = 0; v < Reader::kAtomVectors; ++v) {
      NYBBLE_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        Words start = {};
        NYBBLE_UNROLL
        for (int step = block * kSteps; step < (block + 1) * kSteps; ++step) {
          const Words bytes =
              Simd::look_up(kDoubled, part_of(words.at(step % 4, step / 8 * 2, v), step / 4 % 2));
          out.steps[step][first_vector + v] = bytes;
          start = Simd::mac(start, Words{} + kInputOffset, Simd::negate(bytes));
        }
        out.starts[block][first_vector + v] = start;
        out.scales[block][first_vector + v] = scales.at(block * block_size(kFormat), v);
      }
    }
  }

  NYBBLE_HD static void multiply(const PanelColumn* panel, int width, const float* x, float* sums) {
    Totals totals = {};
    for (const PanelColumn* end = panel + width; panel < end; ++panel, x += kBlockFloats * kTokens) {
#pragma GCC unroll 1
      for (int block = 0; block < kBlocks; ++block) multiply_block(*panel, block, x, totals);
    }
    add_tile(totals, sums);
  }

 private:
  using Totals = Floats[kTokens][kVectors];

  NYBBLE_HD static void multiply_block(const PanelColumn& weights, int block, const float* x,
                                       Totals& totals) {
    Words sums[kTokens][kVectors];
    NYBBLE_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const int step = block * kSteps + i;
      NYBBLE_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const Words bytes = Words{} + load<uint32_t>(x + step * kTokens, token);
        NYBBLE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Words before = i == 0 ? weights.starts[block][v] : sums[token][v];
          sums[token][v] = Simd::mac(before, bytes, weights.steps[step][v]);
        }
      }
    }
    const float* scales = x + (16 + block * 2 / kBlocks) * kTokens;
    NYBBLE_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      NYBBLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[token][v] += Simd::total(sums[token][v]) * weights.scales[block][v] * scales[token];
      }
    }
  }
};

}  // namespace nybble::cpu
