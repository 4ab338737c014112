// One lane's share of an atom (formats/packed.h), and its expansion to tensor-core operands.
// Every GPU kernel reads weights through this.
#pragma once

#include "cuda/device/pair.cuh"
#include "cuda/device/ptx.cuh"
#include "formats/packed.h"
#include "formats/widen.h"

namespace nybble::cuda {

/// A bias as raw bits, so that its load can be issued long before bias_value() needs it.
NYBBLE_DEVICE uint32_t load_bias(const Matrix& bias, int64_t row) {
  if (bias.data == nullptr) return 0;
  if (bias.dtype == DType::f32) return __ldcg(static_cast<const uint32_t*>(bias.data) + row);
  return __ldcg(static_cast<const uint16_t*>(bias.data) + row);
}

NYBBLE_DEVICE float bias_value(uint32_t bits, DType dtype) {
  return dtype == DType::f16 ? Pair<DType::f16>::to_floats(bits).x
                             : float_of(bits << (dtype == DType::bf16 ? 16 : 0));
}

/// The one rounding of a result.
template <DType kType>
NYBBLE_DEVICE uint16_t finish(float sum, float factor, float bias) {
  return static_cast<uint16_t>(Pair<kType>::from({fmaf(sum, factor, bias), 0}));
}

template <Format kFormat>
class AtomWords {
 public:
  /// Where in an atom a lane finds its codes and its scales.
  NYBBLE_DEVICE static int codes_offset(int lane) {
    return kFormat == Format::fp8_block ? word_offset(kFormat, 0, lane % 8, 0, lane / 8) : 16 * lane;
  }
  NYBBLE_DEVICE static int scales_offset(int lane) {
    return atom_code_bytes(kFormat) + (has_byte_scales(kFormat) ? scale_slot(kFormat, lane / 4, 0) : 0);
  }

  /// From shared memory. Called by whole warps.
  NYBBLE_DEVICE void load(const char* codes, const char* scales) {
#pragma unroll
    for (int plane = 0; plane < planes(kFormat); ++plane) {
      const char* from = codes + word_offset(kFormat, plane, 0, 0, 0);
      if constexpr (kFormat == Format::fp8_block) {
        uint32_t words[4];
        ptx::load_matrices(words, ptx::shared_address(from));
        codes_[plane] = {words[0], words[1], words[2], words[3]};
      } else {
        codes_[plane] = *reinterpret_cast<const uint4*>(from);
      }
    }
    load_scales(scales);
  }

  NYBBLE_DEVICE void load_global(const char* atom, int lane) {
    const auto* aligned = static_cast<const char*>(__builtin_assume_aligned(atom, 16));
#pragma unroll
    for (int plane = 0; plane < planes(kFormat); ++plane) {
      const auto word = [&](int w) {
        return *reinterpret_cast<const uint32_t*>(aligned +
                                                  word_offset(kFormat, plane, lane / 4, lane % 4, w));
      };
      codes_[plane] = {word(0), word(1), word(2), word(3)};
    }
    load_scales(atom + scales_offset(lane));
  }

  /// The same lane's share of a later atom.
  NYBBLE_DEVICE void load(uint32_t codes, uint32_t scales, int atoms_on) {
    load(&ptx::shared<char>(codes) + atoms_on * atom_bytes(kFormat),
         &ptx::shared<char>(scales) + atoms_on * atom_bytes(kFormat));
  }

 protected:
  NYBBLE_DEVICE uint32_t word(int plane, int w) const {
    const uint4& words = codes_[plane];
    return w == 0 ? words.x : w == 1 ? words.y : w == 2 ? words.z : words.w;
  }

  uint4 codes_[planes(kFormat)];
  uint2 scales_;

 private:
  NYBBLE_DEVICE void load_scales(const char* scales) {
    if constexpr (kFormat == Format::nvfp4) {
      scales_ = *reinterpret_cast<const uint2*>(scales);
    } else if constexpr (kFormat != Format::fp8) {
      scales_.x = *reinterpret_cast<const uint32_t*>(scales);
    }
  }
};

/// With F16 operands, MX scales are exact at any spread if they come late, and to a spread of 2^16 if folded.
enum class MxScales : uint8_t { late, folded };

template <Format kFormat, DType kType, MxScales kMx = MxScales::late>
class Atom : public AtomWords<kFormat> {
 public:
  /// F32 block scales never fit a 16-bit product, and MX scales outrun F16. expand() leaves those out, and
  /// the caller multiplies its sums by late_scale() instead.
  static constexpr bool kLateScale =
      kFormat == Format::fp8_block || (is_mx(kFormat) && kType == DType::f16 && kMx == MxScales::late);

  /// The A operands of the two k16 steps in a half of the atom: a[step][2 i + r] holds row g + 8 r at
  /// k = 32 half + 16 step + 8 i + 2 t and the next.
  NYBBLE_DEVICE void expand(int half, uint32_t (&a)[2][4]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint32_t pairs[4];
      if constexpr (is_fp4(kFormat)) {
        widen_e2m1<kType>(word(0, 2 * half + r), pairs);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) pairs[j] = widen_e4m3<kType>(word(half, r), word(half, 2 + r), j);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) a[j / 2][j % 2 * 2 + r] = scaled(pairs[j], half, j / 2, r);
    }
  }

  NYBBLE_DEVICE float late_scale(int half, int r) const {
    if constexpr (kFormat == Format::fp8_block) return float_of(scales_.x);
    // Widened to F16, E2M1 is v 2^-14 and E4M3 is v 2^-8: both reach their unit weight by MXFP8's multiplier.
    return float_of(unit_scale_bits(Format::mxfp8, __byte_perm(scales_.x, 0, 0x4440 + 2 * half + r)));
  }

 private:
  using AtomWords<kFormat>::scales_;
  using AtomWords<kFormat>::word;

  NYBBLE_DEVICE uint32_t scaled(uint32_t pair, int half, int step, int r) const {
    if constexpr (kFormat == Format::nvfp4) {
      return Pair<kType>::times(pair, nvfp4_multipliers<kType>(step ? scales_.y : scales_.x, r), half);
    } else if constexpr (kType == DType::f16) {
      return is_mx(kFormat) && !kLateScale ? Pair<kType>::times(pair, mx_f16_multipliers(scales_.x, r), half)
                                           : pair;
    } else {
      constexpr uint32_t kTwoTo112 = 0x77807780;
      return Pair<kType>::times(pair, is_mx(kFormat) ? mx_multipliers(scales_.x, r) : kTwoTo112, half);
    }
  }
};

/// 16 rows of 128 bytes with the copy engine's swizzle, on a multiple of 1024. It stays in shared memory
/// until it is used, since it would take 16 registers.
template <DType kType>
class Atom<kPlain, kType> {
 public:
  static constexpr bool kLateScale = false;

  NYBBLE_DEVICE static int codes_offset(int lane) { return lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16; }
  NYBBLE_DEVICE static int scales_offset(int /*lane*/) { return 0; }

  NYBBLE_DEVICE void load(const char* codes, const char* /*scales*/) { row_ = ptx::shared_address(codes); }

  NYBBLE_DEVICE void expand(int half, uint32_t (&a)[2][4]) const {
    ptx::load_matrices(a[0], row_ ^ 64 * half), ptx::load_matrices(a[1], row_ ^ (64 * half + 32));
  }

 private:
  uint32_t row_;
};

/// An F32 scale cannot go into the operand, and a wide tile has no room for a second set of sums. So they
/// count in units of the current scale; this returns what to multiply them by. Under a scale of zero the
/// codes are zero, and any unit will do.
NYBBLE_DEVICE float change_unit(float& unit, float scale) {
  const float ratio = scale == 0 ? 1 : __fdividef(unit, scale);
  unit = scale == 0 ? unit : scale;
  return ratio;
}

}  // namespace nybble::cuda
