// Prefill's main loop for `fp8_block` weights and many E4M3 tokens: y = x W^T, with both in shared memory.
//
// Every 128 k, the sums are scaled and added to totals. A tile's 128 rows share their scale, but each token
// has its own. So tokens are the A operand here, of which a thread has two, and scaling takes one FMA a sum.
// As the B operand, every two sums would need a load and a multiply as well.
#pragma once

#include "cuda/linear/prefill/prefill_fp8.cuh"

namespace nybble::cuda {

template <class Tiled>
struct BlockLoop : Fp8Loop<Format::fp8_block, Tiled> {
  static constexpr Tiling kTiling = Tiled::kTiling;
  static constexpr int kSums = kTiling.sums(), kWaveSums = kTiling.rows() / 2, kWaves = kSums / kWaveSums;

  /// A warpgroup takes its tokens in waves of 64. While it scales one, another keeps the tensor core busy.
  NYBBLE_DEVICE void multiply(Ring& ring, const Segment& segment, int group, float (&totals)[kSums]) const {
    const int token = kWaves * kGroupRows * group, own = ptx::pinned(4 * (token + token_in_wave()));
    float sums[kWaveSums] = {};
#pragma unroll 1
    for (int step = segment.begin; step < segment.end; ++step) {
      const uint32_t stage = ring.stage(), operands = ptx::uniform(stage / 16);
      ring.wait_until_full();
      ring.advance();
      float scales[2 * kWaves];
#pragma unroll
      for (int wave = 0; wave < kWaves; ++wave) {
        start(sums, operands + (token + wave * kGroupRows) * 128 / 16, operands + kAtomsOffset / 16);
        if (wave == 0) read_scales(stage, own, scales);
        ptx::wgmma_wait<0>();
        ptx::hold(sums);
        if (wave == kWaves - 1) Ring::release(stage);
#pragma unroll
        for (int i = 0; i < kWaveSums; ++i) {
          float& total = totals[wave * kWaveSums + i];
          total = fmaf(sums[i], scales[2 * wave + i / 2 % 2], total);
        }
      }
    }
  }

 private:
  static constexpr int kAtomsOffset = kTiling.atoms_offset(), kScalesOffset = kTiling.scales_offset();
  static constexpr int kColumnBytes = kTiling.rows() * kAtomCols;

  /// Both addresses are over 16.
  NYBBLE_DEVICE static void start(float (&sums)[kWaveSums], uint32_t tokens, uint32_t weights) {
    ptx::hold(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2 * kColumnBytes + word_offset(Format::fp8_block, i % 2, 0, 0, 0);
      ptx::wgmma_e4m3_unswizzled(sums, tokens + 2 * i, weights + half / 16, i > 0);
    }
    ptx::wgmma_commit();
  }

  NYBBLE_DEVICE void read_scales(uint32_t stage, int own, float (&scales)[2 * kWaves]) const {
    const float of_weight = ptx::shared<float>(stage + kAtomsOffset + 2 * kColumnBytes);
#pragma unroll
    for (int i = 0; i < 2 * kWaves; ++i) {
      const float of_token =
          ptx::shared<float>(stage + kScalesOffset + own + 4 * (i / 2 * kGroupRows + i % 2 * 8));
      scales[i] = of_weight * (this->has_block_scales ? of_token : 1);
    }
    ptx::hold(scales);
  }
};

}  // namespace nybble::cuda
