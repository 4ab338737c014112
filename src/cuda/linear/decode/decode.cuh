// Decode: y = x W^T for up to 16 tokens, at the speed at which W can be read.
//
// decode_loop.cuh has the main loop. When k is split over a pair of CTAs, a row's sums travel to its owner,
// which adds them in a fixed order, so results repeat bit for bit.
//
// A layer is a few microseconds of work, about as long as a launch. So on Hopper a CTA takes half an SM, and
// the next kernel fills its ring with weights in the other half while this one finishes.
#pragma once

#include "cuda/linear/decode/decode.h"
#include "cuda/linear/decode/decode_epilogue.cuh"
#include "cuda/linear/decode/held_input.cuh"

namespace nybble::cuda {

template <Format kFormat, DType kType, int kOctets, bool kHopper, bool kHolds = false>
class DecodeCta {
 public:
  NYBBLE_DEVICE DecodeCta(const DecodeParamsOf<kFormat>& params, uint32_t shared)
      : p_(params),
        plan_(params.plan),
        shared_(shared),
        ring_(shared + plan_.ring_offset, plan_.stages, plan_.stage_bytes),
        rank_(is_split() ? static_cast<int>(blockIdx.x % 2) : 0),
        part_((cluster() >= plan_.first_clusters[1]) + (cluster() >= plan_.first_clusters[2])),
        strips_(Range{0, part_strips()}.piece(cluster_in_part() % part_strips(),
                                              plan_.first_clusters[part_ + 1] - plan_.first_clusters[part_])),
        columns_(Range{0, p_.columns}.piece(rank_, plan_.split)),
        tiles_(ceil_div(strips_.size() << gated(), plan_.tile_strips)),
        least_strips_(ptx::uniform(strips_.size() / tiles_)) {}

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index();
    if (warp == 0) init_barriers();
    __syncthreads();
    if constexpr (kHopper) {
      if (plan_.trigger_lead == kTriggerAtOnce) ptx::launch_dependents();
      if (is_split()) open_inbox(warp);
    }
    if (warp < kDecodeWarps) {
      multiply(warp);
    } else if (warp > kDecodeWarps) {
      if constexpr (!kHolds) load_activations();
    } else if constexpr (kFormat == kPlain) {
      load_plain_weights();
    } else {
      load_weights();
    }
  }

 private:
  using Loop = DecodeLoop<kFormat, kType, kOctets, kHolds>;
  using Row = DecodeRow<kType>;

  static constexpr int kAtomBytes = atom_bytes(kFormat);

  static constexpr int kPairBytes = kSumsBytes / 4;  // A strip's sums for a pair of tokens.
  static constexpr int kSenderBytes = kOctets * kSumsBytes;

  NYBBLE_DEVICE bool is_split() const { return kHopper && plan_.split > 1; }
  NYBBLE_DEVICE int cluster() const { return static_cast<int>(is_split() ? blockIdx.x / 2 : blockIdx.x); }
  NYBBLE_DEVICE int cluster_in_part() const { return cluster() - plan_.first_clusters[part_]; }
  NYBBLE_DEVICE int part_strips() const { return p_.parts[part_].strips; }
  NYBBLE_DEVICE int gated() const { return plan_.epilogue == Epilogue::swiglu; }

  NYBBLE_DEVICE int pairs() const { return (p_.tokens + 1) >> 1; }  // Of tokens.

  NYBBLE_DEVICE int steps() const { return tiles_ * ceil_div(columns_.size(), plan_.step_columns); }

  /// The strips that it has of each part.
  NYBBLE_DEVICE Range tile_at(int index) const { return strips_.piece(index, tiles_, least_strips_); }

  /// With fewer strips than clusters, the spare ones repeat another's work and store nothing. That holds
  /// their place on the SM for as long as the others do; ending early made the next layers up to 30% slower.
  NYBBLE_DEVICE bool is_understudy() const { return cluster_in_part() >= part_strips(); }

  NYBBLE_DEVICE uint32_t inbox_barrier() const { return shared_; }

  NYBBLE_DEVICE void init_barriers() const {
    ring_.init(arrivals(kHopper) + (kHolds ? 0 : arrivals(kHopper && p_.has_x_map)), kDecodeWarps * 32);
    if constexpr (kHopper) {
      if (ptx::lane_index() == 0) ptx::barrier_init(inbox_barrier(), 1);
      ptx::fence_barrier_init();
    }
  }

  /// Returns once the other CTA's barriers exist. The loading warps need not wait for that, but racecheck
  /// hangs unless they do.
  NYBBLE_DEVICE void open_inbox(int warp) const {
    ptx::cluster_arrive();
    const int owned_strips = (strips_.size() + 1 - rank_) / 2;
    if (warp == 0 && ptx::elect_one()) {
      ptx::barrier_expect(inbox_barrier(),
                          owned_strips * 2 * (plan_.finishes_octets ? 4 * kOctets : pairs()) * kPairBytes);
    }
    ptx::cluster_wait();
  }

  /// Calls load(tile, step's columns) for each step, as soon as its stage is free.
  template <class Load>
  NYBBLE_DEVICE void for_each_step(Load load) {
    for (int index = 0; index < tiles_; ++index) {
      const Range tile = tile_at(index);
      for (int column = columns_.begin; column < columns_.end; column += plan_.step_columns) {
        ring_.wait_until_empty();
        load(tile, Range{column, min(column + plan_.step_columns, columns_.end)});
        ring_.advance();
      }
    }
  }

  /// Weights do not depend on the previous kernel, so this warp never waits for it.
  NYBBLE_DEVICE void load_weights() {
    const int64_t strip_bytes = int64_t{p_.columns} * kAtomBytes;
    const int pitch = plan_.step_columns * kAtomBytes;
    [[maybe_unused]] int steps_left = steps();
    LaneLoader lanes(ring_, plan_.stages);
    for_each_step([&](Range tile, Range columns) {
      if constexpr (kHolds) {
        if (--steps_left <= plan_.trigger_lead) ptx::launch_dependents();
      }
      const auto copy_of = [&](int way) -> RowCopy {
        const char* atoms =
            p_.parts[part_ + way].atoms + tile.begin * strip_bytes + int64_t{columns.begin} * kAtomBytes;
        return {ring_.stage() + way * pitch, pitch << gated(), atoms, strip_bytes, tile.size(),
                columns.size() * kAtomBytes};
      };
      if constexpr (!kHopper) {
        if (gated()) load_by_lanes(copy_of(1));
        lanes.load(copy_of(0));
      } else if (ptx::elect_one()) {
        ptx::barrier_expect(ring_.full(), (tile.size() << gated()) * columns.size() * kAtomBytes);
        copy_rows_in_bulk(copy_of(0), ring_.full());
        if (gated()) copy_rows_in_bulk(copy_of(1), ring_.full());
      }
    });
    lanes.finish();
  }

  /// A box always counts in full, even where it reaches past the weight.
  NYBBLE_DEVICE void load_plain_weights() {
    const int box_bytes = plan_.step_columns * kAtomBytes;
    if (p_.fusion.is_alone) ptx::wait_for_previous_kernel();
    for_each_step([&](Range tile, Range columns) {
      if (!ptx::elect_one()) return;
      ptx::barrier_expect(ring_.full(), (tile.size() << gated()) * box_bytes);
#pragma unroll 1
      for (int i = 0; i < tile.size() << gated(); ++i) {
        ptx::stream_box(ring_.stage() + i * box_bytes, &p_.weight_maps[part_ + (i & gated())], 0,
                        (tile.begin + (i >> gated())) * kAtomRows, columns.begin, ring_.full());
      }
    });
  }

  /// Calls load(address in the stage, step's columns), which must first wait for the previous kernel.
  template <class Load>
  NYBBLE_DEVICE void for_each_input(Load load) {
    [[maybe_unused]] int steps_left = steps();
    for_each_step([&](Range /*tile*/, Range columns) {
      load(ring_.stage() + plan_.x_offset, columns);
      if constexpr (kHopper) {
        if (--steps_left <= plan_.trigger_lead) ptx::launch_dependents();
      }
    });
  }

  NYBBLE_DEVICE void load_activations() {
    const int second = plan_.second_x != 0;
    if constexpr (kHopper) {
      if (p_.has_x_map) return load_activation_boxes(second);
    }
    LaneLoader lanes(ring_, plan_.stages);
    for_each_input([&](uint32_t to, Range columns) {
      if constexpr (kHopper) ptx::wait_for_previous_kernel();
#pragma unroll 1
      for (int i = 0; i <= second; ++i)
        copy_activations(p_.parts[part_ + i], to + i * plan_.second_x, columns);
      lanes.end_stage();
    });
    lanes.finish();
  }

  NYBBLE_DEVICE void load_activation_boxes(int second) {
    ptx::prefetch_map(&p_.x_maps[part_]), ptx::prefetch_map(&p_.x_maps[part_ + second]);
    const int bytes = ptx::pinned(p_.tokens * plan_.x_pitch << second);
    for_each_input([&](uint32_t to, Range columns) {
      if (!ptx::elect_one()) return;
      const int first = columns.begin * kColumnBytes / 8;
      ptx::barrier_expect(ring_.full(), bytes);
      ptx::wait_for_previous_kernel();  // As late as can be, and free after the first time.
      ptx::copy_box(to, &p_.x_maps[part_], first, 0, ring_.full());
      if (second) ptx::copy_box(to + plan_.second_x, &p_.x_maps[1], first, 0, ring_.full());
    });
  }

  /// Without a tensor map: on sm_80, and for input that is too badly aligned to have one.
  NYBBLE_DEVICE void copy_activations(const DecodePart& part, uint32_t to, Range columns) const {
    const int copyable = max(min(columns.end, p_.copyable_columns) - columns.begin, 0);
    copy_by_elements(part, to + copyable * kColumnBytes, {columns.begin + copyable, columns.end});
    load_by_lanes({to, plan_.x_pitch, reinterpret_cast<const char*>(part.x + columns.begin * kAtomCols),
                   part.x_stride * 2, p_.tokens, copyable * kColumnBytes});
  }

  /// For a last, partial column and for misaligned input. Padding must be zero: the weights there are, but
  /// stale bytes could be NaN.
  NYBBLE_DEVICE void copy_by_elements(const DecodePart& part, uint32_t to, Range columns) const {
#pragma unroll 1
    for (int i = ptx::lane_index(); i < columns.size() * kAtomCols; i += 32) {
      const int k = columns.begin * kAtomCols + i;
#pragma unroll 4
      for (int token = 0; token < p_.tokens; ++token) {
        ptx::shared<uint16_t>(to + token * plan_.x_pitch + 2 * i) =
            k < p_.cols ? __ldcg(part.x + token * part.x_stride + k) : 0;
      }
    }
  }

  NYBBLE_DEVICE void hold_input(const HeldInput<kType>& input, Row& row) const {
    const InputQuantizer& q = p_.rounding;
    const float scale = input.round(q, q.measures_tokens() || q.measures_input(), true,
                                    [&] { row.fetch_bias(), row.fetch_stream(); });
    ptx::store_shared_if(input.is_first_of_row() && ptx::lane_index() < 2,
                         token_scales_of(ptx::lane_index(), shared_) + 4 * input.row(), scale);
  }

  NYBBLE_DEVICE void multiply(int warp) {
    const HeldInput<kType> held(plan_, shared_, warp, p_.tokens, columns_);
    const Loop loop(plan_, warp, p_.tokens, kHolds ? held.origin() : 0);
    const Turns turns(plan_);
    for (int index = 0; index < tiles_; ++index) {
      const Range tile = tile_at(index);
      const int strips = tile.size() << gated(), slots = loop.slots_for(strips);
      const bool finishes =
          turns.strip() < strips && !is_understudy() && (!is_split() || (turns.strip() & 1) == rank_);
      Row row(p_, part_ + (turns.strip() & gated()), shared_, turns, tile.begin + (turns.strip() >> gated()),
              finishes, kFormat != kPlain);
      if (kHolds && index == 0) {
        hold_input(held, row);
      } else {
        if (index == 0) {
          if constexpr (kHopper)
            ptx::wait_for_previous_kernel();  // It may have written the bias, or be reading y.
          if (p_.scales_tokens) find_token_scales<kType>(p_, part_, shared_, warp);
        }
        row.fetch_bias();
        if constexpr (kOctets == 1) row.fetch_stream();
      }
      typename Loop::Sums sums = {};
      const uint32_t last_stage = loop.multiply(ring_, columns_.size(), slots, sums);
      if constexpr (kOctets > 1) row.fetch_stream();  // Its main loop has no registers to spare.
      if (!kHolds && plan_.finishes_octets) {
        const bool has_row = turns.strip() < strips && turns.first_pair() == 0;
        finish_octets(loop, last_stage, turns.strip(), has_row, slots, sums, row);
      } else {
        finish_pairs(loop, last_stage, turns, turns.strip() < strips, slots, sums, row);
      }
      if (index + 1 < tiles_) {
        if constexpr (kHopper) ptx::fence_bulk_copies();
        Ring::release(last_stage);
      }
    }
  }

  /// In a pair of CTAs, strips are owned in turn. This is where a strip's sums land, from both senders.
  NYBBLE_DEVICE uint32_t inbox_of(int strip) const {
    return shared_ + kInboxOffset + (strip & ~1) * kSenderBytes;
  }

  /// A sender's sums are [quad of tokens][row].
  NYBBLE_DEVICE void finish_octets(const Loop& loop, uint32_t stage, int strip, bool has_row, int slots,
                                   const typename Loop::Sums& sums, const Row& row) const {
    const uint32_t inbox = inbox_of(strip) + threadIdx.x % kAtomRows * 16;
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      loop.share(stage, slots, sums, o);
      if (!__any_sync(~0U, has_row)) continue;
      const RowSums total = loop.total(stage, has_row ? strip : 0);
      if (!is_split()) {
        row.store(o, total);
      } else if constexpr (kHopper) {
        const uint32_t to = inbox + rank_ * kSenderBytes + o * kSumsBytes;
        ptx::send_if(has_row, strip & 1, to, total.quads[0], inbox_barrier());
        ptx::send_if(has_row, strip & 1, to + kSumsBytes / 2, total.quads[1], inbox_barrier());
      }
    }
    if constexpr (kHopper) {
      if (!is_split() || !__any_sync(~0U, has_row && (strip & 1) == rank_)) return;
      ptx::barrier_wait_cluster(inbox_barrier(), 0);
#pragma unroll 1
      for (int o = 0; o < kOctets; ++o) row.store(o, add_up(inbox + o * kSumsBytes, kSenderBytes, 2));
    }
  }

  /// A sender's sums are [pair of tokens][row].
  NYBBLE_DEVICE void finish_pairs(const Loop& loop, uint32_t stage, const Turns& turns, bool has_row,
                                  int slots, const typename Loop::Sums& sums, Row& row) const {
    const int owner = turns.strip() & 1;
    const uint32_t inbox = inbox_of(turns.strip()) + threadIdx.x % kAtomRows * 8;
    int pair = has_row ? turns.first_pair() : kDecodeTokens;
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      loop.share(stage, slots, sums, o);
      turns.until(min(pairs(), 4 * o + 4), pair, [&](bool has_turn) {
        const float2 total = loop.pair_total(stage, turns.strip(), pair & 3);
        if (!is_split()) {
          row.store(has_turn, pair, total);
        } else if constexpr (kHopper) {
          ptx::send_if(has_turn, owner, inbox + rank_ * kSenderBytes + pair * kPairBytes, total,
                       inbox_barrier());
        }
      });
    }
    if constexpr (kHopper) {
      if (!is_split()) return;
      pair = has_row && owner == rank_ ? turns.first_pair() : kDecodeTokens;
      turns.until(pairs(), pair, [&](bool has_turn) {
        ptx::barrier_wait_cluster(inbox_barrier(), 0);
        const float2 first = ptx::load_pair_if(has_turn, inbox + pair * kPairBytes);
        const float2 second = ptx::load_pair_if(has_turn, inbox + kSenderBytes + pair * kPairBytes);
        row.store(has_turn, pair, {first.x + second.x, first.y + second.y});
      });
    }
  }

  const DecodeParamsOf<kFormat>& p_;
  const DecodePlan& plan_;
  uint32_t shared_;
  Ring ring_;
  int rank_, part_;
  Range strips_, columns_;
  int tiles_, least_strips_;
};

template <Format kFormat, DType kType, int kOctets, bool kHopper, bool kHolds = false>
__global__ void __launch_bounds__(kDecodeThreads, 2) decode(const __grid_constant__ DecodeParams params) {
  extern __shared__ __align__(128) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
#ifdef __CUDA_ARCH__
  if constexpr (kHopper && __CUDA_ARCH__ < 900) {
    __trap();  // A build without sm_90 code, on Hopper: better no result than a wrong one.
  } else {
    DecodeCta<kFormat, kType, kOctets, kHopper, kHolds>(params, ptx::uniform(ptx::shared_address(shared)))
        .run();
  }
#endif
}

template <Format kFormat>
const void* decode_kernel(DType dtype, int tokens, bool hopper, bool holds_x) {
  constexpr DType kBf16 = DType::bf16, kF16 = DType::f16;
  void (*const kernels[2][2][2])(DecodeParams) = {
      {{decode<kFormat, kBf16, 1, false>, decode<kFormat, kBf16, 1, true>},
       {decode<kFormat, kBf16, 2, false>, decode<kFormat, kBf16, 2, true>}},
      {{decode<kFormat, kF16, 1, false>, decode<kFormat, kF16, 1, true>},
       {decode<kFormat, kF16, 2, false>, decode<kFormat, kF16, 2, true>}}};
  void (*const holding[2])(DecodeParams) = {decode<kFormat, kBf16, 1, true, true>,
                                            decode<kFormat, kF16, 1, true, true>};
  return reinterpret_cast<const void*>(holds_x ? holding[dtype == kF16]
                                               : kernels[dtype == kF16][tokens > 8][hopper]);
}

}  // namespace nybble::cuda
