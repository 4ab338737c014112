// Prefill's main loops for E4M3 activations, on weights that are folded to E4M3 in registers
// (formats/fold.h).
//
// FP8 wgmma cuts every product off 13 bits below the largest term, which is soon the running sum: left alone,
// it stops counting at about 2^14 like terms. So its sums are moved into totals of our own, every 1024 k or,
// if there are F32 block scales to apply, every 128. Neighbouring warpgroups take turns at that, so that the
// tensor core stays busy.
//
// A running wgmma leaves other instructions about half of their cycles. A tile of 256 tokens can thus hide
// some 32 integer instructions in each, and MXFP4 takes 25 of them; every further one shows in the time.
#pragma once

#include "cuda/linear/prefill/prefill.cuh"
#include "formats/fold.h"

namespace nybble::cuda {

template <Format kFormat>
class Fp8Atom : public AtomWords<kFormat> {
 public:
  /// The A operand for a half of the atom. `tables` is the address of a FoldTable for each scale byte.
  NYBBLE_DEVICE void fold(int half, uint32_t tables, uint32_t (&a)[4]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint32_t row[2];
      if constexpr (is_fp4(kFormat)) {
        // A dot product picks the byte, scales it and adds the base, and is off the busy ALU pipe.
        const auto table = [&](uint32_t bytes) {
          const uint2 t = ptx::shared<uint2>(__dp4a(bytes, 8U << 8 * (2 * half + r), tables));
          return FoldTable{t.x, t.y};
        };
        fold_e2m1<kFormat>(word(0, 2 * half + r), table(scales_.x),
                           kFormat == Format::nvfp4 ? table(scales_.y) : FoldTable{}, row);
      } else {
        row[0] = shifted(word(half, r), half, r), row[1] = shifted(word(half, 2 + r), half, r);
      }
      a[r] = row[0], a[2 + r] = row[1];
    }
  }

  NYBBLE_DEVICE float late_scale() const { return kFormat == Format::fp8_block ? float_of(scales_.x) : 1; }

 private:
  using AtomWords<kFormat>::scales_;
  using AtomWords<kFormat>::word;

  /// MXFP8 codes times 2^-d, by way of F16, which rounds what becomes subnormal.
  NYBBLE_DEVICE uint32_t shifted(uint32_t codes, int half, int r) const {
    if constexpr (kFormat != Format::mxfp8) return codes;
    using F16 = Pair<DType::f16>;
    const uint32_t multipliers = mx_fold_multipliers(scales_.x, r);
    const uint2 pairs = ptx::e4m3_to_f16(codes);
    return ptx::f16_to_e4m3({F16::times(pairs.x, multipliers, half), F16::times(pairs.y, multipliers, half)});
  }
};

/// A second set of F32 sums.
template <int kSums>
struct Totals {
  float values[kSums] = {};

  NYBBLE_DEVICE void absorb(const float (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) values[i] += sums[i];
  }

  NYBBLE_DEVICE float plus(int i, float sum) const { return values[i] + sum; }
};

/// The same in half the registers. Only the upper 16 bits of a total are kept here, and the rest goes back
/// into the sum, where it is too small to cut anything off.
///
/// A token's two rows share a register. The upper one is used as it lies, with the other for its low bits:
/// they are taken off the sum too, so nothing is lost. Beside a total of zero they make a subnormal, which we
/// flush.
template <int kSums>
struct SplitTotals {
  uint32_t pairs[kSums / 2] = {};

  NYBBLE_DEVICE void absorb(float (&sums)[kSums]) {
#pragma unroll
    for (int pair = 0; pair < kSums / 2; ++pair) {
      const int low = pair / 2 * 4 + pair % 2, high = low + 2;
      const float first = plus(low, sums[low]), second = plus(high, sums[high]);
      pairs[pair] = select_bytes(bits_of(first), bits_of(second), 0x7632);
      sums[low] = ptx::add_flushing(first, -kept(low)), sums[high] = ptx::add_flushing(second, -kept(high));
    }
  }

  NYBBLE_DEVICE float plus(int i, float sum) const { return ptx::add_flushing(kept(i), sum); }

 private:
  NYBBLE_DEVICE float kept(int i) const { return float_of(pairs[i / 4 * 2 + i % 2] << (i % 4 < 2 ? 16 : 0)); }
};

template <Format kFormat, class Tiled>
struct Fp8Loop {
  static constexpr Tiling kTiling = Tiled::kTiling;
  static constexpr int kColumns = kTiling.columns, kSums = kTiling.sums(),
                       kPanelBytes = kTiling.panel_bytes();
  static constexpr int kScalesOffset = kTiling.scales_offset(), kThreads = kTiling.threads();
  static constexpr bool kSplits = kTiling.splits_totals(), kScaled = kTiling.loop == Loop::fp8_scaled;
  static constexpr float kUnit = folded_unit(kFormat);
  static constexpr int kPeriod = 1024 / kAtomCols / kColumns;  // Steps.
  static constexpr int kBatchHalves = kColumns == 2 ? 1 : 2;   // Of an atom, folded and issued at once.

  /// Atoms that are loaded ahead of their turn. E4M3 words are the operand as they are, so with two columns
  /// such a load would hit the registers of a running wgmma.
  static constexpr int kLead = kColumns > 2 || (is_fp4(kFormat) && !kSplits) ? 1 : 0;

  using Sums = float[kSums];

  const bool& has_block_scales;  // Of the tokens.
  uint32_t shared;
  int codes, scales;  // Of this lane's first atom, in a stage.

  NYBBLE_DEVICE static void prepare(uint32_t shared) {
    if constexpr (is_fp4(kFormat)) {
      for (uint32_t byte = threadIdx.x; byte < 256; byte += kThreads) {
        ptx::shared<FoldTable>(shared + 8 * byte) = fold_table(kFormat, byte);
      }
    }
  }

  template <class Work>
  NYBBLE_DEVICE static void with_output_type(DType dtype, Work work) {
    dtype == DType::f16 ? work(Pair<DType::f16>()) : work(Pair<DType::bf16>());
  }

  NYBBLE_DEVICE void multiply(Ring& ring, const Segment& segment, int row_group, Sums& sums) const {
    if constexpr (kScaled) {
      multiply_scaled(ring, segment, sums);
    } else {
      multiply_plain(ring, segment, row_group, sums);
    }
  }

 private:
  /// The B operand for half `index` of a stage's atoms.
  NYBBLE_DEVICE static uint32_t operand(uint32_t panels, int index) {
    return panels + index / 4 * kPanelBytes / 16 + index % 4 * 2;
  }

  NYBBLE_DEVICE void multiply_plain(Ring& ring, const Segment& segment, int row_group, Sums& sums) const {
    std::conditional_t<kSplits, SplitTotals<kSums>, Totals<kSums>> totals;
    const int phase = row_group % 2 * kPeriod / 2;
#pragma unroll 1
    for (int begin = segment.begin;;) {
      const int end = min(((begin + phase) | (kPeriod - 1)) + 1 - phase, segment.end);
      multiply_steps(ring, end - begin, sums);
      if (end == segment.end) break;
      totals.absorb(sums);
      ptx::hold(sums);
      begin = end;
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = totals.plus(i, sums[i]);
  }

  NYBBLE_DEVICE void multiply_steps(Ring& ring, int all, Sums& sums) const {
    int steps = all;
    uint32_t previous = 0, sets[2][kBatchHalves][4] = {};
#pragma unroll 1
    for (bool more = !Tiled::kOneOfMany || all > 0; more; more = --steps > 0) {
      const uint32_t stage = ring.stage(), panels = ptx::uniform(stage / 16);
      ring.wait_until_full();
      ring.advance();
      Fp8Atom<kFormat> atoms[kColumns];
#pragma unroll
      for (int index = 0; index < 2 * kColumns; index += kBatchHalves) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          if (index == 2 * max(c - kLead, 0)) atoms[c].load(stage + codes, stage + scales, c);
        }
        ptx::wgmma_wait<1>();  // The batch before last is done with its registers.
        if (index == kBatchHalves) Ring::release(previous, previous != 0);
        auto& a = sets[index / kBatchHalves % 2];
#pragma unroll
        for (int h = 0; h < kBatchHalves; ++h) atoms[index / 2].fold((index + h) % 2, shared, a[h]);
        ptx::hold(a);
        ptx::wgmma_fence();
#pragma unroll
        for (int h = 0; h < kBatchHalves; ++h) {
          ptx::wgmma_e4m3(sums, a[h], operand(panels, index + h), kSplits || index + h > 0 || steps < all);
        }
        ptx::wgmma_commit();
      }
      previous = stage;
    }
    ptx::wgmma_wait<0>();
    Ring::release(previous);
    if constexpr (Tiled::kOneOfMany) ptx::end_life(sets, previous == 1);
    ptx::hold(sums);
  }

  NYBBLE_DEVICE void multiply_scaled(Ring& ring, const Segment& segment, Sums& totals) const {
    Sums sums = {};
    uint32_t stage = 0;
#pragma unroll 1
    for (int step = segment.begin; step < segment.end; ++step) {
      Ring::release(stage, stage != 0);  // Only by now have its scales been used.
      stage = ring.stage();
      const uint32_t panels = ptx::uniform(stage / 16);
      ring.wait_until_full();
      ring.advance();
#pragma unroll
      for (int panel = 0; 2 * panel < kColumns; ++panel) {
        Fp8Atom<kFormat> atoms[2];
        uint32_t a[4][4];
#pragma unroll
        for (int c = 0; c < 2; ++c) atoms[c].load(stage + codes, stage + scales, 2 * panel + c);
#pragma unroll
        for (int i = 0; i < 4; ++i) atoms[i / 2].fold(i % 2, shared, a[i]);
        ptx::hold(a);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::wgmma_e4m3(sums, a[i], operand(panels, 4 * panel + i), i > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::hold(sums);
        add_scaled(totals, sums, atoms[0].late_scale(), stage + kScalesOffset + panel * kSums * 8);
      }
    }
    ptx::fence_bulk_copies();
    Ring::release(stage);
  }

  NYBBLE_DEVICE void add_scaled(Sums& totals, const Sums& sums, float of_weight, uint32_t of_tokens) const {
    if (kFormat == Format::fp8_block && !has_block_scales) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) totals[i] = fmaf(sums[i], of_weight, totals[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      const float2 scale = ptx::shared<float2>(of_tokens + i / 4 * 32 + threadIdx.x % 4 * 8);
      totals[i] = fmaf(sums[i], scale.x * of_weight, totals[i]);
      totals[i + 1] = fmaf(sums[i + 1], scale.y * of_weight, totals[i + 1]);
    }
  }
};

}  // namespace nybble::cuda
