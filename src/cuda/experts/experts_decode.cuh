// Experts with a few tokens each, at the speed at which the chosen ones can be read.
//
// A launch to sort the pairs would take longer than sorting them, so every CTA does that for itself. The
// strips of all groups then make one long run, of which it takes an equal share. The main loop is decode's,
// with a second octet of tokens only for a "wide" group, which has more than 8 pairs. Merely being able
// to take those costs up to 3% with few tokens, so there is a kernel that cannot.
// With two parts, a tile's strips are gate's and up's in turn, so a warp finishes both rows of an output.
#pragma once

#include "cuda/experts/experts.cuh"
#include "cuda/linear/decode/decode_loop.cuh"

namespace nybble::cuda {

template <Format kFormat, DType kType, bool kHopper, bool kHasWide>
class DecodeExpertsCta {
 public:
  NYBBLE_DEVICE DecodeExpertsCta(const DecodeExpertsParams& params, uint32_t shared)
      : p_(params),
        job_(params.product),
        plan_(params.plan),
        shared_(shared),
        layout_(job_.ids.experts, job_.ids.pairs, plan_.clusters),
        ring_(shared + plan_.ring_offset, plan_.stages, plan_.stage_bytes) {}

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index();
    if (warp == 0) {
      ring_.init(kHopper ? 32 + 1 : 64, kDecodeWarps * 32);
      if constexpr (kHopper) ptx::fence_barrier_init();
    }
    for (int i = thread(); i < job_.ids.experts; i += kDecodeExpertsThreads)
      table<int>(layout_.counts)[i] = 0;
    if (const int at = 128 * thread(); at < job_.ids.pairs * (job_.ids.wide ? 8 : 4))
      ptx::prefetch(static_cast<const char*>(job_.ids.data) + at);
    __syncthreads();
    if constexpr (kHopper) {
      if (!p_.follows_decode) ptx::wait_for_previous_kernel();
      ptx::launch_dependents();
    }
    take_share(find_groups());
    if (warp == kDecodeWarps) return load_weights();
    find_members(min(warp, kDecodeWarps));
    if constexpr (kHopper) ptx::wait_for_previous_kernel();
    warp < kDecodeWarps ? multiply(warp) : load_activations();
  }

 private:
  static constexpr int kAtomBytes = atom_bytes(kFormat);

  /// It has its expert's pairs from this many on, in their own order.
  struct alignas(4) SortedGroup {
    int16_t expert, skipped;
  };

  struct Tile {
    int expert;
    const int* members;  // -1 past the last.
    Range strips;        // Of one part.
  };

  NYBBLE_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }
  NYBBLE_DEVICE int gated() const { return job_.gated; }

  template <class T>
  NYBBLE_DEVICE T* table(int offset) const {
    return &ptx::shared<T>(shared_ + offset);
  }

  /// Wide groups fill the table from its end, and the others from its start. Returns how many there are in
  /// all.
  NYBBLE_DEVICE int find_groups() {
    int* counts = table<int>(layout_.counts);
#pragma unroll 2
    for (int pair = thread(); pair < round_up(job_.ids.pairs, 32); pair += kDecodeExpertsThreads) {
      const int expert = pair < job_.ids.pairs ? job_.ids.expert(pair) : -1;
      table<int16_t>(layout_.experts_of_pairs)[pair] = static_cast<int16_t>(expert);
      if (expert >= 0) atomicAdd(counts + expert, 1);
    }
    __syncthreads();
    const int shift = plan_.group_shift;
    const auto groups_of = [&](int expert) {  // The narrow ones are counted in the upper half.
      const int all = (counts[expert] + (1 << shift) - 1) >> shift;
      const int wide = kHasWide && 1 << shift > 8 ? (counts[expert] + 7) >> shift : 0;
      return (all - wide) << 16 | wide;
    };
    const int both =
        number_groups(job_.ids.experts, table<int>(0), groups_of, [&](int expert, int first, int own) {
          const int wide = kHasWide ? own & 0xFFFF : 0;
#pragma unroll 1
          for (int i = 0; i < wide + (own >> 16); ++i) {
            const int at = i < wide ? job_.ids.pairs - 1 - (first & 0xFFFF) - i : (first >> 16) + i - wide;
            table<SortedGroup>(layout_.groups)[at] = {static_cast<int16_t>(expert),
                                                      static_cast<int16_t>(i << shift)};
          }
        });
    __syncthreads();
    if constexpr (kHasWide) wide_groups_ = ptx::uniform(both & 0xFFFF);
    return wide_groups_ + ptx::uniform(both >> 16);
  }

  /// The wide ones come first.
  NYBBLE_DEVICE SortedGroup group_at(int index) const {
    const int at = index < wide_groups_ ? job_.ids.pairs - 1 - index : index - wide_groups_;
    return table<SortedGroup>(layout_.groups)[at];
  }

  /// A share that lies in two groups has an extra tile. So CTAs keep to one, unless that gives some more to
  /// do.
  NYBBLE_DEVICE void take_share(int groups) {
    const int cta = static_cast<int>(blockIdx.x), ctas = plan_.clusters, all = groups * p_.strips;
    if (groups > 0 && wide_groups_ == 0 && ctas / groups * ceil_div(all, ctas) >= p_.strips) {
      first_group_ = cta % groups;
      share_ = Range{0, p_.strips}.piece(cta / groups, ceil_div(ctas - first_group_, groups));
      return;
    }
    constexpr int kWideCost = 5, kNarrowCost = 4;  // A strip's time.
    const int wide = wide_groups_ * p_.strips;
    const auto strip_at = [&](int cost) {
      return cost < wide * kWideCost ? cost / kWideCost : wide + (cost - wide * kWideCost) / kNarrowCost;
    };
    const Range costs = Range{0, wide * kWideCost + (all - wide) * kNarrowCost}.piece(cta, ctas);
    const Range run{strip_at(costs.begin), strip_at(costs.end)};
    first_group_ = run.begin / p_.strips;
    share_ = {run.begin - first_group_ * p_.strips, run.end - first_group_ * p_.strips};
  }

  /// By all warps but the one that is already fetching weights.
  NYBBLE_DEVICE void find_members(int warp) const {
    const int lane = ptx::lane_index();
#pragma unroll 1
    for (int index = warp; index * p_.strips < share_.end; index += kDecodeWarps + 1) {
      const SortedGroup group = group_at(first_group_ + index);
      int* members = table<int>(layout_.members) + index * kDecodeGroupPairs;
      if (lane < kDecodeGroupPairs) members[lane] = -1;
      __syncwarp();
      int found = -group.skipped;
#pragma unroll 4
      for (int first = 0; first < job_.ids.pairs; first += 32) {
        const bool belongs = table<int16_t>(layout_.experts_of_pairs)[first + lane] == group.expert;
        const uint32_t others = __ballot_sync(~0U, belongs);
        const int place = found + __popc(others & ((1U << lane) - 1));
        if (belongs && place >> plan_.group_shift == 0) members[place] = first + lane;
        found += __popc(others);
      }
    }
    ptx::sync_second_group<(kDecodeWarps + 1) * 32>();
  }

  template <class Visit>
  NYBBLE_DEVICE void for_each_tile(Visit visit) const {
    const int tallest = plan_.tile_strips >> gated();
    int index = 0;
#pragma unroll 1
    for (Range left = share_; left.size() > 0;) {
      const int in_group = min(left.end, p_.strips) - left.begin;
      const int strips = in_group <= tallest ? in_group : ceil_div(in_group, ceil_div(in_group, tallest));
      visit(Tile{ptx::uniform<int>(group_at(first_group_ + index).expert),
                 table<int>(layout_.members) + index * kDecodeGroupPairs,
                 {left.begin, left.begin + strips}});
      left.begin += strips;
      if (left.begin == p_.strips) left = {0, left.end - p_.strips}, ++index;
    }
  }

  /// A short tile would end before they came from DRAM. A lane asks for one strip's.
  NYBBLE_DEVICE void prefetch_terms(const Tile& tile) const {
    const int lane = ptx::lane_index(), strip = tile.strips.begin + (lane >> gated());
    if (strip < tile.strips.end)
      RowTerms::prefetch(p_, job_.parts[lane & gated()], tile.expert, strip * kAtomRows);
  }

  NYBBLE_DEVICE void load_weights() {
    const int64_t strip_bytes = int64_t{p_.columns} * kAtomBytes;
    const int pitch = plan_.step_columns * kAtomBytes;
    LaneLoader lanes(ring_, plan_.stages);
    for_each_tile([&](const Tile& tile) {
      prefetch_terms(tile);
      const int64_t first = tile.expert * p_.expert_bytes + tile.strips.begin * strip_bytes;
#pragma unroll 1
      for (int at = 0; at < strip_bytes; at += pitch) {
        const int bytes = min(pitch, static_cast<int>(strip_bytes) - at);
        const auto copy_of = [&](int part) {
          return RowCopy{ring_.stage() + part * pitch,
                         pitch << gated(),
                         static_cast<const char*>(job_.parts[part].weight.data) + first + at,
                         strip_bytes,
                         tile.strips.size(),
                         bytes};
        };
        ring_.wait_until_empty();
        if constexpr (kHopper) {
          if (ptx::elect_one()) {
            ptx::barrier_expect(ring_.full(), tile.strips.size() * bytes << gated());
            copy_rows_in_bulk(copy_of(0), ring_.full());
            if (gated()) copy_rows_in_bulk(copy_of(1), ring_.full());
          }
        } else {
          if (gated()) load_by_lanes(copy_of(1));
          lanes.load(copy_of(0));
        }
        ring_.advance();
      }
    });
    lanes.finish();
  }

  /// Four lanes take a token of each octet.
  NYBBLE_DEVICE void load_activations() {
    const int token = ptx::lane_index() / 4;
    const int row_bytes = 2 * static_cast<int>(job_.x.cols), step_bytes = plan_.step_columns * kColumnBytes;
    LaneLoader lanes(ring_, plan_.stages);
    for_each_tile([&](const Tile& tile) {
      const char* const rows[] = {row_of(tile.members[token]), row_of(tile.members[8 + token])};
#pragma unroll 1
      for (int first = 0; first < row_bytes; first += step_bytes) {
        lanes.wait_until_empty(ring_);
#pragma unroll
        for (int o = 0; o < (kHasWide ? 2 : 1); ++o) {
          const uint32_t to = ring_.stage() + plan_.x_offset + (8 * o + token) * plan_.x_pitch;
          if (rows[o] != nullptr) copy_step(to - first, rows[o], {first, first + step_bytes}, row_bytes);
        }
        lanes.end_stage();
        ring_.advance();
      }
    });
    lanes.finish();
  }

  NYBBLE_DEVICE const char* row_of(int pair) const {
    return pair < 0 ? nullptr
                    : static_cast<const char*>(job_.x.data) + 2 * job_.x.stride * (pair / job_.repeats);
  }

  /// Zeros follow a row's end: the weights there are zero, but stale bytes could be NaN.
  NYBBLE_DEVICE static void copy_step(uint32_t to, const char* row, Range bytes, int row_bytes) {
    const int first = bytes.begin + ptx::lane_index() % 4 * 16;
    if (bytes.end <= row_bytes) {
#pragma unroll 1
      for (int at = first; at < bytes.end; at += 256) {
#pragma unroll
        for (int i = 0; i < 256; i += 64) ptx::copy_16_async(to + at + i, row + at + i);
      }
    } else {
#pragma unroll 4
      for (int at = first; at < bytes.end; at += 64)
        ptx::copy_16_async(to + at, row + (at < row_bytes ? at : 0), max(min(row_bytes - at, 16), 0));
    }
  }

  NYBBLE_DEVICE void multiply(int warp) {
    for_each_tile([&](const Tile& tile) {
      if constexpr (kHasWide) {
        if (ptx::uniform(tile.members[8]) >= 0) return multiply_tile<2>(warp, tile);
      }
      multiply_tile<1>(warp, tile);
    });
  }

  /// Thread i finishes row i of the tile.
  template <int kOctets>
  NYBBLE_DEVICE void multiply_tile(int warp, const Tile& tile) {
    using Loop = DecodeLoop<kFormat, kType, kOctets>;
    const Loop loop(plan_, warp, 1 << plan_.group_shift);
    const int strips = tile.strips.size() << gated(), slots = loop.slots_for(strips);
    const int strip = thread() / kAtomRows,
              row = (tile.strips.begin + (strip >> gated())) * kAtomRows + thread() % kAtomRows;
    const ExpertStack& stack = job_.parts[strip & gated()];
    const RowTerms terms = RowTerms::of(p_, stack, tile.expert, row);
    typename Loop::Sums sums = {};
    const uint32_t stage = loop.multiply(ring_, p_.columns, slots, sums);
    RowSums totals[2] = {};
#pragma unroll
    for (int o = 0; o < kOctets; ++o) {
      loop.share(stage, slots, sums, o);
      if (2 * warp < strips) totals[o] = loop.total(stage, min(strip, strips - 1));
    }
    if constexpr (kHopper) ptx::fence_bulk_copies();
    Ring::release(stage);
    if (2 * warp >= strips) return;
    const float bias = bias_value(terms.bias, stack.bias.dtype);
#pragma unroll 1
    for (int quad = 0; quad < 2 * kOctets && ptx::uniform(tile.members[4 * quad]) >= 0; ++quad) {
      store(reinterpret_cast<const int4*>(tile.members)[quad], strip < strips && row < job_.y.cols, row,
            totals[0].quads[0], terms.factor, bias);
      totals[0] = {totals[0].quads[1], totals[1].quads[0]}, totals[1].quads[0] = totals[1].quads[1];
    }
  }

  /// Called by whole warps.
  NYBBLE_DEVICE void store(int4 members, bool wanted, int row, float4 quad, float factor, float bias) const {
    const int pairs[] = {members.x, members.y, members.z, members.w};
    float sums[] = {quad.x, quad.y, quad.z, quad.w};
    if (job_.token_scales != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[i] *= __ldcg(job_.token_scales + max(pairs[i], pairs[0]) / job_.repeats);
    }
    const auto rounded = [&](int i) {
      return Pair<kType>::from({fmaf(sums[i], factor, bias), fmaf(sums[i + 1], factor, bias)});
    };
    const auto write = [&](int first, int second, uint32_t values) {
      uint16_t* y = static_cast<uint16_t*>(job_.y.data) + row;
      ptx::store_global_if(wanted && first >= 0, y + first * job_.y.stride, static_cast<uint16_t>(values));
      ptx::store_global_if(wanted && second >= 0, y + second * job_.y.stride, values >> 16);
    };
    const uint32_t low = rounded(0), high = rounded(2);
    if (!gated()) {
      write(pairs[0], pairs[1], job_.squares ? squared_pair<kType>(low) : low);
      return write(pairs[2], pairs[3], job_.squares ? squared_pair<kType>(high) : high);
    }
    // Gate's thread takes two tokens, and up's the other two.
    const bool is_up = ptx::lane_index() >= kAtomRows;
    const uint32_t other = __shfl_xor_sync(~0U, is_up ? low : high, kAtomRows);
    write(is_up ? pairs[2] : pairs[0], is_up ? pairs[3] : pairs[1],
          gate_pair<kType>(job_.gating, is_up ? other : low, is_up ? high : other));
  }

  const DecodeExpertsParams& p_;
  const GroupedProduct& job_;
  const DecodePlan& plan_;
  uint32_t shared_;
  SortLayout layout_;
  Ring ring_;
  int wide_groups_ = 0, first_group_ = 0;
  Range share_{};  // Strips, counted from those of the first group on.
};

template <Format kFormat, DType kType, bool kHopper, bool kHasWide>
__global__ void __launch_bounds__(kDecodeExpertsThreads, 2)
    experts_decode(const __grid_constant__ DecodeExpertsParams params) {
  extern __shared__ __align__(128) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
#ifdef __CUDA_ARCH__
  if constexpr (kHopper && __CUDA_ARCH__ < 900) {
    __trap();  // A build without sm_90 code, on Hopper.
  } else {
    DecodeExpertsCta<kFormat, kType, kHopper, kHasWide>(params, ptx::uniform(ptx::shared_address(shared)))
        .run();
  }
#endif
}

template <Format kFormat>
const void* decode_experts_kernel(DType dtype, const DecodePlan& plan) {
  constexpr DType kBf16 = DType::bf16, kF16 = DType::f16;
  void (*const kernels[3][2])(DecodeExpertsParams) = {
      {experts_decode<kFormat, kBf16, false, true>, experts_decode<kFormat, kF16, false, true>},
      {experts_decode<kFormat, kBf16, true, false>, experts_decode<kFormat, kF16, true, false>},
      {experts_decode<kFormat, kBf16, true, true>, experts_decode<kFormat, kF16, true, true>}};
  return reinterpret_cast<const void*>(kernels[!plan.hopper                 ? 0
                                               : 1 << plan.group_shift <= 8 ? 1
                                                                            : 2][dtype == kF16]);
}

}  // namespace nybble::cuda
