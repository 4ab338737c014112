// Prefill on Hopper: y^T = W x^T with wgmma, since only its A operand may come from registers.
//
// CTAs are persistent. One warp loads weights and one loads activations, into a ring that runs on across
// tiles. Each multiplying warp expands the atoms of its own strip into one set of registers while the tensor
// core works on the other. Sums come out with tokens along the fragment, so stmatrix turns them round for the
// store.
//
// Tiles that would leave SMs idle are cut along k ("stream-K"). A CTA first computes the part that it hands
// on, then its whole tiles, and last the part for which it collects the others' sums. It only ever waits for
// CTAs with a lower index, which were started earlier and wait for nobody before they deliver, so this cannot
// deadlock beside other kernels. Sums are added in a fixed order, so results repeat bit for bit.
#pragma once

#include "cuda/atom.cuh"
#include "cuda/prefill.h"
#include "cuda/ring.cuh"
#include "cuda/wgmma.cuh"

namespace nybble::cuda {

/// Some steps of one tile.
struct Segment {
  int tile, begin, end;
};

/// A CTA's segments, in order. Every warp walks its own copy.
class Schedule {
 public:
  NYBBLE_DEVICE Schedule(const PrefillPlan& plan, int worker)
      : plan_(plan),
        whole_(worker),
        begin_(worker * plan.share),
        end_(min(begin_ + plan.share, (plan.row_tiles * plan.token_tiles - plan.whole_tiles) * plan.steps)) {}

  NYBBLE_DEVICE bool next(Segment& segment) {
    const int shared_tile = (end_ - 1) / plan_.steps, first = shared_tile * plan_.steps;
    if (end_ > begin_ && (end_ - first < plan_.steps || whole_ >= plan_.whole_tiles)) {
      segment = {plan_.whole_tiles + shared_tile, max(begin_ - first, 0), end_ - first};
      end_ = first;
      return true;
    }
    segment = {whole_, 0, plan_.steps};
    whole_ += plan_.workers;
    return segment.tile < plan_.whole_tiles;
  }

 private:
  const PrefillPlan& plan_;
  int whole_, begin_, end_;  // The last two count the steps of the shared tiles.
};

template <Format kFormat, DType kType, int kIndex>
class PrefillCta {
 public:
  NYBBLE_DEVICE PrefillCta(const PrefillParams& params, uint32_t shared)
      : p_(params),
        plan_(params.plan),
        shared_(shared),
        ring_(shared + kRingOffset, plan_.stages, kStageBytes) {}

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index();
    if (warp == 0) {
      ring_.init(2, 32 * kWarps);
      ptx::fence_barrier_init();
    }
    __syncthreads();
    ptx::launch_dependents();
    if (warp < kWarps) {
      if constexpr (kTradesRegisters) ptx::take_registers<kGroups == 2 ? 232 : 160>();
      multiply(warp);
    } else {
      if constexpr (kTradesRegisters) ptx::keep_only_registers<kGroups == 2 ? 40 : 32>();
      if (warp == kWarps) load_weights();
      if (warp == kWarps + 1) load_activations();
    }
  }

 private:
  static constexpr Tiling kTiling = kTilings[kIndex];
  static constexpr int kGroups = kTiling.groups, kTokens = kTiling.tokens;
  static constexpr int kColumns = kTiling.columns, kRows = kTiling.rows(), kSums = kTiling.sums();
  static constexpr int kWarps = 4 * kGroups, kAtomBytes = atom_bytes(kFormat);
  static constexpr int kPanelBytes = kTiling.panel_bytes(), kWeightBytes = kTiling.weight_bytes(kFormat);
  static constexpr int kStageBytes = kTiling.stage_bytes(kFormat), kRingOffset = kTiling.ring_offset();
  static constexpr int kBoxTokens = kTiling.box_tokens(), kBoxBytes = kTiling.box_bytes();
  static constexpr int kOutboxOffset = kTiling.outbox_offset(), kStageParts = kTiling.stage_parts(kFormat);
  static constexpr bool kTradesRegisters = kTiling.trades_registers();

  /// A batch is what is expanded and issued at once: an atom, or half of one if a step would not have two.
  static constexpr int kBatchHalves = kColumns == 1 ? 1 : 2;
  static constexpr int kBatches = 2 * kColumns / kBatchHalves;

  static constexpr int kBand = kBandTokens / kTokens;

  /// Any workspace will do, since it holds this by chance once in 2^64, and whoever reads it clears it.
  static constexpr uint64_t kDelivered = 0x9E6C'63D0'676A'9A99;

  using Operand = Atom<kFormat, kType, MxScales::folded>;
  using Sums = float[kSums];  // [4 j + 2 r + i]: row g + 8 r, token 8 j + 2 t + i.

  struct Corner {
    int row, token;
  };

  /// What a thread needs to finish a tile. It comes from DRAM, so it is asked for before the tile begins.
  struct Finishing {
    float factors[2];
    uint32_t biases[2];
    float token_scales[ceil_div(kTokens, 128)];
  };

  NYBBLE_DEVICE static int cta() { return static_cast<int>(blockIdx.x); }

  NYBBLE_DEVICE Corner corner_of(int tile) const {
    const int first = tile / (kBand * plan_.row_tiles) * kBand, width = min(kBand, plan_.token_tiles - first);
    const int in_band = tile - first * plan_.row_tiles;
    return {in_band / width * kRows, (first + in_band % width) * kTokens};
  }

  /// Calls load(corner, first column) in one lane for each step, as soon as its stage is free.
  template <class Load>
  NYBBLE_DEVICE void for_each_step(Load load) {
    Schedule schedule(plan_, cta());
    for (Segment segment{}; schedule.next(segment);) {
      const Corner corner = corner_of(segment.tile);
      for (int step = segment.begin; step < segment.end; ++step) {
        ring_.wait_until_empty();
        if (ptx::elect_one()) load(corner, step * kColumns);
        ring_.advance();
      }
    }
  }

  /// Weights do not depend on the previous kernel, so this warp never waits for it.
  NYBBLE_DEVICE void load_weights() {
    for_each_step([&](Corner corner, int column) {
      ptx::barrier_expect(ring_.full(), kWeightBytes);
      ptx::copy_box(ring_.stage() + kColumns * kPanelBytes, &p_.weight_map, 0, column, corner.row / kAtomRows,
                    ring_.full());
    });
  }

  NYBBLE_DEVICE void load_activations() {
    ptx::prefetch_map(&p_.x_map);
    if (p_.has_y_map) ptx::prefetch_map(&p_.y_map);
    ptx::wait_for_previous_kernel();
    for_each_step([&](Corner corner, int column) {
      ptx::barrier_expect(ring_.full(), kColumns * kPanelBytes);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        ptx::copy_box(ring_.stage() + c * kPanelBytes, &p_.x_map, (column + c) * kAtomCols, corner.token,
                      ring_.full());
      }
    });
  }

  NYBBLE_DEVICE void multiply(int warp) {
    const int atoms = kColumns * (kPanelBytes + warp * kAtomBytes), lane = ptx::lane_index();
    const int codes = ptx::pinned(atoms + Operand::codes_offset(lane)),
              scales = ptx::pinned(atoms + Operand::scales_offset(lane));
    int outbox = 0;
    ptx::wait_for_previous_kernel();

    Schedule schedule(plan_, cta());
    for (Segment segment{}; schedule.next(segment);) {
      const Corner corner = corner_of(segment.tile);
      const Finishing finishing = fetch(corner, warp);
      Sums sums = {};
      multiply_segment(segment, codes, scales, sums);
      if (segment.end < plan_.steps) {
        hand_on(warp, sums);
        continue;
      }
      if (segment.begin > 0) collect(warp, segment.tile, sums);
      store(warp, corner, finishing, sums, outbox);
    }
    ptx::wait_for_stores();
  }

  NYBBLE_DEVICE Finishing fetch(Corner corner, int warp) const {
    Finishing finishing;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = min(corner.row + warp * kAtomRows + 8 * r + ptx::lane_index() / 4, p_.rows - 1);
      finishing.factors[r] = p_.factors[row];
      finishing.biases[r] = load_bias(p_.bias, row);
    }
#pragma unroll
    for (int i = 0; 128 * i < kTokens; ++i) {
      const int token = min(corner.token + 128 * i + static_cast<int>(threadIdx.x % 128), p_.tokens - 1);
      finishing.token_scales[i] = p_.token_scales != nullptr ? __ldcg(p_.token_scales + token) : 1;
    }
    return finishing;
  }

  NYBBLE_DEVICE void multiply_segment(const Segment& segment, int codes, int scales, Sums& sums) {
    float unit = 0;
    uint32_t previous = 0;
#pragma unroll 1
    for (int step = segment.begin; step < segment.end; ++step) {
      const uint32_t stage = ring_.stage(), panels = ptx::uniform(stage / 16);
      ring_.wait_until_full();
      ring_.advance();
      Operand atoms[kColumns];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        atoms[c].load(&ptx::shared<char>(stage + codes) + c * kAtomBytes,
                      &ptx::shared<char>(stage + scales) + c * kAtomBytes);
      }
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const int column = batch * kBatchHalves / 2, first_half = batch * kBatchHalves % 2;
        if (Operand::kLateScale && column % 2 == 0 && first_half == 0) {
          if (kColumns > 1 || step % 2 == 0 || step == segment.begin)
            change_unit(atoms[column].late_scale(0, 0), unit, sums);
        }
        ptx::wgmma_wait<1>();  // The batch before last is done with its registers.
        if (batch == 1) Ring::release(previous, step > segment.begin);
        uint32_t a[kBatchHalves][2][4];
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
    ptx::hold(sums);
    if constexpr (Operand::kLateScale) change_unit(1, unit, sums);
  }

  /// An F32 scale cannot go into the operand, and there is no room for a second set of sums. So they count in
  /// units of the current scale. Under a scale of zero the codes are zero, and any unit will do.
  NYBBLE_DEVICE static void change_unit(float scale, float& unit, Sums& sums) {
    const float ratio = scale == 0 ? 1 : __fdividef(unit, scale);
    unit = scale == 0 ? unit : scale;
    ptx::wgmma_wait<0>();
    ptx::hold(sums);
#pragma unroll
    for (float& sum : sums) sum *= ratio;
    ptx::hold(sums);
  }

  // A warp trades sums with the same warp of other CTAs, so no barrier is needed.

  NYBBLE_DEVICE int slot(int worker, int warp) const { return worker * kWarps + warp; }
  NYBBLE_DEVICE float4* sums_of(int slot) const {
    return p_.sums + slot * (kSums / 4 * 32) + ptx::lane_index();
  }

  NYBBLE_DEVICE void hand_on(int warp, const Sums& sums) const {
    float4* to = sums_of(slot(cta(), warp));
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float* s = &sums[i];
      to[i / 4 * 32] = {s[0], s[1], s[2], s[3]};
    }
    __syncwarp();
    ptx::store_release_if(ptx::lane_index() == 0, p_.flags + slot(cta(), warp), kDelivered);
  }

  /// This is a CTA's last segment, so the ring is free. Landing there, all the parts can be in flight at
  /// once. They keep clear of its barriers, which the SM may write back at any time.
  NYBBLE_DEVICE void collect(int warp, int tile, Sums& sums) const {
    constexpr int kQuads = kSums / 4;
    const int first = (tile - plan_.whole_tiles) * plan_.steps / plan_.share,
              room = plan_.stages * kStageParts / kWarps;
    const auto inbox = [&](int part) {
      const int place = part * kWarps + warp;
      return shared_ + kRingOffset + place / kStageParts * kStageBytes + place % kStageParts * kQuads * 512 +
             ptx::lane_index() * 16;
    };
    ptx::sync_group<kWarps * 32>();

    uint64_t* flag = p_.flags + slot(min(first + ptx::lane_index(), cta() - 1), warp);  // At most 32 deliver.
    while (!__all_sync(~0U, ptx::load_acquire(flag) == kDelivered)) {
    }
    __syncwarp();
    *flag = 0;
#pragma unroll 1
    for (int worker = first; worker < cta(); worker += room) {
      const int parts = min(room, cta() - worker);
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        const float4* from = sums_of(slot(worker + part, warp));
#pragma unroll
        for (int i = 0; i < kQuads; ++i) ptx::copy_16_async(inbox(part) + i * 512, from + i * 32);
      }
      ptx::commit_copies();
      ptx::wait_for_copies<0>(0);
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
          const float4 quad = ptx::shared<float4>(inbox(part) + i * 512);
          float* s = &sums[4 * i];
          s[0] += quad.x, s[1] += quad.y, s[2] += quad.z, s[3] += quad.w;
        }
      }
    }
  }

  /// Results leave in boxes of [tokens][64 rows], through the warpgroup's two outboxes in turn.
  NYBBLE_DEVICE void store(int warp, Corner corner, const Finishing& finishing, Sums& sums,
                           int& outbox) const {
    const int group = warp / 4, lane = ptx::lane_index();
    if (p_.token_scales != nullptr) scale_tokens(group, finishing, sums);
    const uint32_t in_box =
        (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    const float (&factors)[2] = finishing.factors;
    const float biases[] = {bias_value(finishing.biases[0], p_.bias.dtype),
                            bias_value(finishing.biases[1], p_.bias.dtype)};
#pragma unroll
    for (int token = 0; token < kTokens; token += kBoxTokens, outbox ^= 1) {
      const uint32_t box = shared_ + kOutboxOffset + (2 * group + outbox) * kBoxBytes;
#pragma unroll
      for (int t = 0; t < kBoxTokens; t += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          const float* s = &sums[(token + t) / 2 + 2 * m];
          pairs[m] = Pair<kType>::from(
              {fmaf(s[0], factors[m % 2], biases[m % 2]), fmaf(s[1], factors[m % 2], biases[m % 2])});
        }
        ptx::store_matrices_transposed(box + t * 128 + in_box, pairs);
      }
      // One barrier says both that this box is written and that the other has been read.
      ptx::fence_bulk_copies();
      if (warp % 4 == 0) ptx::wait_for_stores();
      ptx::sync_warpgroup(group);
      send(warp, box, {corner.row + group * kGroupRows, corner.token + token});
    }
  }

  NYBBLE_DEVICE void scale_tokens(int group, const Finishing& finishing, Sums& sums) const {
    const uint32_t scales = shared_ + group * kTokens * 4;
#pragma unroll
    for (int i = 0; 128 * i < kTokens; ++i) {
      const int token = 128 * i + static_cast<int>(threadIdx.x % 128);
      if (token < kTokens) ptx::shared<float>(scales + 4 * token) = finishing.token_scales[i];
    }
    ptx::sync_warpgroup(group);
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      const float2 scale = ptx::shared<float2>(scales + i / 4 * 32 + threadIdx.x % 4 * 8);
      sums[i] *= scale.x, sums[i + 1] *= scale.y;
    }
  }

  NYBBLE_DEVICE void send(int warp, uint32_t box, Corner corner) const {
    if (p_.has_y_map) {
      if (warp % 4 == 0 && ptx::elect_one()) ptx::store_box(&p_.y_map, corner.row, corner.token, box);
      return;
    }
    // Output that is too badly aligned for the copy engine.
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x % 128); i < kBoxTokens * kGroupRows; i += 128) {
      const int token = i / kGroupRows, row = i % kGroupRows;
      ptx::store_global_if(corner.token + token < p_.tokens && corner.row + row < p_.rows,
                           p_.y + (corner.token + token) * p_.y_stride + corner.row + row,
                           ptx::shared<uint16_t>(box + token * 128 + (2 * row ^ token % 8 * 16)));
    }
  }

  const PrefillParams& p_;
  const PrefillPlan& plan_;
  uint32_t shared_;
  Ring ring_;
};

template <Format kFormat, DType kType, int kIndex, int kThreads = kTilings[kIndex].threads(),
          int kPerSm = kTilings[kIndex].per_sm>
__global__ void __launch_bounds__(kThreads, kPerSm) prefill(const __grid_constant__ PrefillParams params) {
  extern __shared__ __align__(1024) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  PrefillCta<kFormat, kType, kIndex>(params, ptx::uniform(ptx::shared_address(shared))).run();
}

template <Format kFormat, int... kIndex>
const void* prefill_kernel(DType dtype, int tiling, std::integer_sequence<int, kIndex...> /*all*/) {
  void (*const kernels[][2])(PrefillParams) = {
      {prefill<kFormat, DType::bf16, kIndex>, prefill<kFormat, DType::f16, kIndex>}...};
  return reinterpret_cast<const void*>(kernels[tiling][dtype == DType::f16]);
}

template <Format kFormat>
const void* prefill_kernel(DType dtype, int tiling) {
  return prefill_kernel<kFormat>(dtype, tiling, std::make_integer_sequence<int, std::size(kTilings)>());
}

}  // namespace nybble::cuda
