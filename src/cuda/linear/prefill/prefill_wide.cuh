// Prefill's main loop for 16-bit activations. A warp expands weights into one set of registers while the
// tensor core works on the other.
#pragma once

#include "cuda/linear/prefill/prefill.cuh"

namespace nybble::cuda {

template <Format kFormat, DType kType, class Tiled>
struct WideLoop {
  static constexpr Tiling kTiling = Tiled::kTiling;
  static constexpr int kColumns = kTiling.columns, kSums = kTiling.sums(),
                       kPanelBytes = kTiling.panel_bytes();
  static constexpr float kUnit = 1;

  /// A batch is what is expanded and issued at once: an atom, or half of one if a step would not have two.
  static constexpr int kBatchHalves = kColumns == 1 ? 1 : 2;
  static constexpr int kBatches = 2 * kColumns / kBatchHalves;

  using Operand = Atom<kFormat, kType, MxScales::folded>;

  const bool& has_block_scales;  // Of the tokens; only the FP8 loop has any.
  uint32_t shared;
  int codes, scales;  // Of this lane's first atom, in a stage.

  NYBBLE_DEVICE static void prepare(uint32_t /*shared*/) {}

  template <class Work>
  NYBBLE_DEVICE static void with_output_type(DType /*dtype*/, Work work) {
    work(Pair<kType>());
  }

  NYBBLE_DEVICE void multiply(Ring& ring, const Segment& segment, int /*row_group*/,
                              float (&sums)[kSums]) const {
    float unit = 0;
    uint32_t previous = 0, sets[2][kBatchHalves][2][4] = {};
#pragma unroll 1
    for (int step = segment.begin; step < segment.end; ++step) {
      const uint32_t stage = ring.stage(), panels = ptx::uniform(stage / 16);
      ring.wait_until_full();
      ring.advance();
      Operand atoms[kColumns];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) atoms[c].load(stage + codes, stage + scales, c);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const int column = batch * kBatchHalves / 2, first_half = batch * kBatchHalves % 2;
        if (Operand::kLateScale && column % 2 == 0 && first_half == 0) {
          if (kColumns > 1 || step % 2 == 0 || step == segment.begin)
            rescale(sums, change_unit(unit, atoms[column].late_scale(0, 0)));
        }
        ptx::wgmma_wait<1>();  // The batch before last is done with its registers.
        if (batch == 1) Ring::release(previous, step > segment.begin);
        auto& a = sets[batch % 2];
#pragma unroll
        for (int h = 0; h < kBatchHalves; ++h) atoms[column].expand(first_half + h, a[h]);
        ptx::hold(a);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kBatchHalves; ++i) {
          ptx::wgmma<kType>(sums, a[i / 2][i % 2],
                            panels + column * kPanelBytes / 16 + 4 * first_half + 2 * i);
        }
        ptx::wgmma_commit();
      }
      previous = stage;
    }
    ptx::wgmma_wait<0>();
    Ring::release(previous);
    if constexpr (Tiled::kOneOfMany) ptx::end_life(sets, previous == 1);
    ptx::hold(sums);
    if constexpr (Operand::kLateScale) rescale(sums, change_unit(unit, 1));
  }

 private:
  NYBBLE_DEVICE static void rescale(float (&sums)[kSums], float ratio) {
    ptx::wgmma_wait<0>();
    ptx::hold(sums);
#pragma unroll
    for (float& sum : sums) sum *= ratio;
    ptx::hold(sums);
  }
};

template <Format kFormat>
const void* prefill_kernel(DType dtype, int tiling) {
  return with_tiling(tiling, [&](auto index) -> const void* {
    constexpr int kIndex = decltype(index)::value;
    if constexpr (kTilings[kIndex].loop == Loop::wide && kTilings[kIndex].suits(kFormat)) {
      void (*const kernels[])(PrefillParams) = {
          prefill<kFormat, kIndex, WideLoop<kFormat, DType::bf16, DenseTiling<kIndex>>>,
          prefill<kFormat, kIndex, WideLoop<kFormat, DType::f16, DenseTiling<kIndex>>>};
      return reinterpret_cast<const void*>(kernels[dtype == DType::f16]);
    } else {
      return nullptr;
    }
  });
}

}  // namespace nybble::cuda
