// Prefill on Hopper: y^T = W x^T with wgmma, since only its A operand may come from registers.
//
// CTAs are persistent. One warp loads weights and one loads activations, into a ring that runs on across
// tiles. Each multiplying warp takes the atoms of its own strip through a main loop: prefill_wide.cuh or
// prefill_fp8.cuh. Sums come out with tokens along the fragment, so stmatrix turns them round for the
// store.
//
// Tiles that would leave SMs idle are cut along k ("stream-K"). A CTA first computes the part that it hands
// on, then its whole tiles, and last the part for which it collects the others' sums. It only ever waits for
// CTAs with a lower index, which were started earlier and wait for nobody before they deliver, so this cannot
// deadlock beside other kernels. Sums are added in a fixed order, so results repeat bit for bit.
#pragma once

#include "cuda/device/atom.cuh"
#include "cuda/device/outbox.cuh"
#include "cuda/device/ring.cuh"
#include "cuda/device/wgmma.cuh"
#include "cuda/linear/prefill/prefill.h"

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
        end_(min(begin_ + plan.share, (plan.row_tiles * plan.token_tiles - plan.whole_tiles) * plan.span)) {}

  NYBBLE_DEVICE bool next(Segment& segment) {
    const int shared_tile = (end_ - 1) / plan_.span, first = shared_tile * plan_.span;
    if (end_ > begin_ && (end_ - first < plan_.steps || whole_ >= plan_.whole_tiles)) {
      segment = {plan_.whole_tiles + shared_tile, max(begin_ - first, 0), min(end_ - first, plan_.steps)};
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

template <int kIndex>
struct DenseTiling {
  static constexpr Tiling kTiling = kTilings[kIndex];
  static constexpr bool kOneOfMany = false;  // Main loops in its kernel.
};

template <Format kFormat, int kIndex, class MainLoop>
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
    MainLoop::prepare(shared_);
    __syncthreads();
    ptx::launch_dependents();
    if (warp < kWarps) {
      if constexpr (kTradesRegisters) ptx::take_registers<kRegisters>();
      multiply(warp);
    } else {
      if constexpr (kTradesRegisters) ptx::keep_only_registers<kLoaderRegisters>();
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
  static constexpr int kStageBytes = kTiling.stage_bytes(kFormat), kRingOffset = kTiling.ring_offset(kFormat);
  static constexpr int kBoxTokens = kTiling.box_tokens(kFormat), kBoxes = kTiling.boxes(kFormat);
  static constexpr int kOutboxOffset = kTiling.outbox_offset(), kStageParts = kTiling.stage_parts(kFormat);
  static constexpr bool kTradesRegisters = kTiling.trades_registers(), kByTokens = kTiling.by_tokens;

  static constexpr bool kFetchesLate =
      kTiling.loop == Loop::fp8 && kTokens >= 192;  // It has no register to spare.
  static constexpr int kRegisters = kGroups == 3 ? 160 : kFetchesLate ? 240 : 232;
  static constexpr int kLoaderRegisters = (kGroups == 3 ? 512 : 504) - kGroups * kRegisters;
  static constexpr int kPanels = kTiling.panels(), kScalesOffset = kTiling.scales_offset();
  static constexpr int kAtomsOffset = kTiling.atoms_offset(), kTableBytes = kTiling.table_bytes();
  static constexpr int kBand = ceil_div(kBandTokens, kTokens);

  /// Any workspace will do, since it holds this by chance once in 2^64, and whoever reads it clears it.
  static constexpr uint64_t kDelivered = 0x9E6C'63D0'676A'9A99;

  using Operand = AtomWords<kFormat>;
  using Sums = float[kSums];  // [4 j + 2 r + i]: row g + 8 r, token 8 j + 2 t + i.

  struct Corner {
    int part, row, token;
  };

  /// What a thread needs to finish a tile. It comes from DRAM, so it is asked for before the tile begins.
  struct Finishing {
    float factors[2];
    uint32_t biases[2];
  };

  NYBBLE_DEVICE static int cta() { return static_cast<int>(blockIdx.x); }

  NYBBLE_DEVICE Corner corner_of(int tile) const {
    const int first = tile / (kBand * plan_.row_tiles) * kBand, width = min(kBand, plan_.token_tiles - first);
    const int in_band = tile - first * plan_.row_tiles;
    const int row_tile = in_band / width,
              part = (row_tile >= p_.first_tiles[1]) + (row_tile >= p_.first_tiles[2]);
    return {part, (row_tile - p_.first_tiles[part]) * kRows, (first + in_band % width) * kTokens};
  }

  /// Calls load(corner, step) in one lane for each step, as soon as its stage is free.
  template <class Load>
  NYBBLE_DEVICE void for_each_step(Load load) {
    Schedule schedule(plan_, cta());
    for (Segment segment{}; schedule.next(segment);) {
      const Corner corner = corner_of(segment.tile);
      for (int step = segment.begin; step < segment.end; ++step) {
        ring_.wait_until_empty();
        if (ptx::elect_one()) load(corner, step);
        ring_.advance();
      }
    }
  }

  /// Weights do not depend on the previous kernel, so this warp never waits for it.
  NYBBLE_DEVICE void load_weights() {
    for_each_step([&](Corner corner, int step) {
      const PrefillPart& part = p_.parts[corner.part];
      const uint32_t to = ring_.stage() + kAtomsOffset;
      const int strip = corner.row / kAtomRows, column = step * kColumns;
      if constexpr (kByTokens) {  // The codes, and then the one scale that all these atoms have.
        constexpr int kCodeBytes = kRows * kColumns * kAtomCols, kScaleBytes = atom_scale_bytes(kFormat);
        const char* next_atom = part.atoms + (int64_t{strip} * p_.columns + column + 1) * kAtomBytes;
        ptx::barrier_expect(ring_.full(), kCodeBytes + kScaleBytes);
        ptx::copy_box(to, &part.weight_map, 0, strip, column, ring_.full());
        ptx::copy_bulk<false>(to + kCodeBytes, next_atom - kScaleBytes, kScaleBytes, ring_.full());
      } else {
        ptx::barrier_expect(ring_.full(), kWeightBytes);
        ptx::copy_box(to, &part.weight_map, 0, column, strip, ring_.full());
      }
    });
  }

  /// A last tile that is not full has a map of its own, since the copy engine is slow to make rows of zeros.
  /// What it leaves in the stage only reaches sums that nobody stores.
  NYBBLE_DEVICE void load_activations() {
#pragma unroll 1
    for (int i = 0; i < kMostParts && p_.first_tiles[i] < plan_.row_tiles; ++i) {
      if (p_.tokens >= kTokens) ptx::prefetch_map(&p_.parts[i].x_map);
      if (p_.tokens % kTokens != 0) ptx::prefetch_map(&p_.parts[i].last_x_map);
      if (p_.has_y_map) ptx::prefetch_map(&p_.parts[i].y_map);
    }
    ptx::wait_for_previous_kernel();
    for_each_step([&](Corner corner, int step) {
      const bool scaled = kAtomsOffset > kScalesOffset && p_.has_scale_map;
      const int tokens = min(p_.tokens - corner.token, kTokens);
      const PrefillPart& part = p_.parts[corner.part];
      const CUtensorMap* map = tokens < kTokens ? &part.last_x_map : &part.x_map;
      ptx::barrier_expect(ring_.full(), kPanels * 128 * tokens + (scaled ? kAtomsOffset - kScalesOffset : 0));
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        ptx::copy_box(ring_.stage() + i * kPanelBytes, map, (step * kPanels + i) * 64, corner.token,
                      ring_.full());
      }
      if (scaled) {
        ptx::copy_box(ring_.stage() + kScalesOffset, &part.scale_map, corner.token / 2, step * kPanels,
                      ring_.full());
      }
    });
  }

  NYBBLE_DEVICE void multiply(int warp) {
    const int atoms = kAtomsOffset + warp * kColumns * kAtomBytes, lane = ptx::lane_index();
    const MainLoop loop{p_.has_scale_map, shared_, ptx::pinned(atoms + Operand::codes_offset(lane)),
                        ptx::pinned(atoms + Operand::scales_offset(lane))};
    ptx::wait_for_previous_kernel();

    Schedule schedule(plan_, cta());
    for (Segment segment{}; schedule.next(segment);) {
      Corner corner = corner_of(segment.tile);
      if (p_.has_token_scales && segment.end == plan_.steps) request_token_scales(corner, warp / 4);
      Finishing finishing;
      if constexpr (kFetchesLate) {
        prefetch(corner, warp);
      } else {
        finishing = fetch(corner, warp);
      }
      Sums sums = {};
      loop.multiply(ring_, segment, (kByTokens ? 0 : corner.row / kGroupRows) + warp / 4, sums);
      if (segment.end < plan_.steps) {
        hand_on(warp, sums);
        continue;
      }
      if constexpr (kTiling.loop == Loop::fp8)
        corner = corner_of(ptx::uniform(segment.tile));  // Or it spills.
      if constexpr (kFetchesLate) finishing = fetch(corner, warp);
      if (segment.begin > 0) collect(warp, segment.tile, sums);
      store(warp, corner, finishing, sums);
    }
    ptx::wait_for_stores();
  }

  NYBBLE_DEVICE uint32_t token_scales(int group) const { return shared_ + kTableBytes + group * kTokens * 4; }

  /// Their array is aligned and padded: see formats/input.h.
  NYBBLE_DEVICE void request_token_scales(Corner corner, int group) const {
    const int token = static_cast<int>(threadIdx.x % 128) * 4;
    if (token < kTokens && corner.token + token < p_.tokens) {
      ptx::copy_16_async(token_scales(group) + 4 * token,
                         p_.parts[corner.part].token_scales + corner.token + token);
    }
    ptx::commit_copies();
  }

  NYBBLE_DEVICE void prefetch(Corner corner, int warp) const {
    const PrefillPart& part = p_.parts[corner.part];
    const int64_t row = min(corner.row + warp * kAtomRows + ptx::lane_index() / 2, part.rows - 1);
    ptx::prefetch(part.factors + row);
    if (part.bias.data != nullptr)
      ptx::prefetch(static_cast<const char*>(part.bias.data) + row * size_of(part.bias.dtype));
  }

  NYBBLE_DEVICE Finishing fetch(Corner corner, int warp) const {
    const PrefillPart& part = p_.parts[corner.part];
    Finishing finishing{};
#pragma unroll
    for (int r = 0; r < (kByTokens ? 1 : 2); ++r) {
      const int own =
          kByTokens ? static_cast<int>(threadIdx.x % 128) : warp * kAtomRows + 8 * r + ptx::lane_index() / 4;
      const int row = min(corner.row + own, part.rows - 1);
      finishing.factors[r] = part.factors[row];
      finishing.biases[r] = load_bias(part.bias, row);
    }
    return finishing;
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
    const int first = (tile - plan_.whole_tiles) * plan_.span / plan_.share,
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

  /// Results leave in boxes of [tokens][64 rows], through the warpgroup's outboxes in turn. A last
  /// box that the tile would not fill overlaps the one before it.
  NYBBLE_DEVICE void store(int warp, Corner corner, const Finishing& finishing, Sums& sums) const {
    const int group = warp / 4;
    const float factors[] = {finishing.factors[0] * MainLoop::kUnit, finishing.factors[1] * MainLoop::kUnit};
    const DType bias_type = p_.parts[corner.part].bias.dtype;
    const float biases[] = {bias_value(finishing.biases[0], bias_type),
                            bias_value(finishing.biases[1], bias_type)};
    const uint32_t terms = shared_ + group * kRows * 8;
    if constexpr (kByTokens) ptx::shared<float2>(terms + threadIdx.x % 128 * 8) = {factors[0], biases[0]};
    ptx::wait_for_copies<0>(0);
    if (warp % 4 == 0) ptx::wait_for_stores();
    ptx::sync_warpgroup(group);
    if (!kByTokens && p_.has_token_scales) scale_tokens(token_scales(group), sums);
    constexpr int kPieces = ceil_div(2 * kSums, kBoxTokens);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t box = shared_ + kOutboxOffset + (kBoxes * group + piece % kBoxes) * kBoxTokens * 128;
      const int first = min(piece * kBoxTokens, 2 * kSums - kBoxTokens);
      const int row = (kByTokens ? piece % 2 : group) * kGroupRows,
                token = kByTokens ? (group * kPieces / 2 + piece / 2) * kBoxTokens : first;
      MainLoop::with_output_type(p_.y_dtype, [&](auto pair) {
#pragma unroll
        for (int i = 0; i < kBoxTokens; i += 16) {
          const float* own = &sums[(first + i) / 2];
          if constexpr (kByTokens) {
            put_wave(pair, own, terms + 8 * row, token_scales(group) + 4 * token, box, i);
          } else {
            Results::of(pair, own, factors, biases).put(box, i, warp);
          }
        }
      });
      // One barrier says both that this box is written and that the next has been read.
      ptx::fence_bulk_copies();
      const bool reuses_next = piece + 1 >= kBoxes && piece != kPieces - 1;
      if (reuses_next && warp % 4 == 0) {
        ptx::wait_for_stores<greater(kBoxes - 2, 0)>();
      }
      ptx::sync_warpgroup(group);
      send(warp, box, {corner.part, corner.row + row, corner.token + token});
    }
  }

  NYBBLE_DEVICE void send(int warp, uint32_t box, Corner corner) const {
    const PrefillPart& part = p_.parts[corner.part];
    if (p_.has_y_map) {
      if (warp % 4 == 0 && ptx::elect_one()) ptx::store_box(&part.y_map, corner.row, corner.token, box);
      return;
    }
    // Output that is too badly aligned for the copy engine.
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x % 128); i < kBoxTokens * kGroupRows; i += 128) {
      const int token = i / kGroupRows, row = i % kGroupRows;
      ptx::store_global_if(corner.token + token < p_.tokens && corner.row + row < part.rows,
                           part.y + (corner.token + token) * p_.y_stride + corner.row + row,
                           ptx::shared<uint16_t>(box + token * 128 + (2 * row ^ token % 8 * 16)));
    }
  }

  const PrefillParams& p_;
  const PrefillPlan& plan_;
  uint32_t shared_;
  Ring ring_;
};

template <Format kFormat, int kIndex, class MainLoop, int kThreads = kTilings[kIndex].threads(),
          int kPerSm = kTilings[kIndex].per_sm>
__global__ void __launch_bounds__(kThreads, kPerSm) prefill(const __grid_constant__ PrefillParams params) {
  extern __shared__ __align__(1024) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  PrefillCta<kFormat, kIndex, MainLoop>(params, ptx::uniform(ptx::shared_address(shared))).run();
}

/// Returns kernel_of(index), with the index of the tiling as a constant.
template <int kIndex = 0, class KernelOf>
const void* with_tiling(int tiling, KernelOf kernel_of) {
  if constexpr (kIndex + 1 < std::size(kTilings)) {
    if (tiling != kIndex) return with_tiling<kIndex + 1>(tiling, kernel_of);
  }
  return kernel_of(std::integral_constant<int, kIndex>());
}

}  // namespace nybble::cuda
