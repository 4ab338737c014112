// Experts with many tokens each, on Hopper. The main loops are prefill's.
//
// A tile is one group by 128 rows, and persistent CTAs take tiles in turn. It runs the loop of the least
// width that holds its group, which only the device knows. Hopper's copy engine cannot gather, so the loading
// warps fetch the group's rows of x with 16-byte copies; x is never copied into sorted order.
//
// With two parts, a warpgroup has 32 rows of gate and the same 32 of up. They meet in its outbox.
#pragma once

#include "cuda/experts/experts.cuh"
#include "cuda/linear/prefill/prefill_fp8.cuh"
#include "cuda/linear/prefill/prefill_wide.cuh"

namespace nybble::cuda {

template <Format kFormat, Loop kLoop, int kWidth>
struct ExpertTiling {
  static constexpr Tiling kTiling = expert_tiling(kFormat, kLoop, kWidth);
  static constexpr int kAtomsOffset = kTiling.atoms_offset();
  static constexpr bool kOneOfMany = true;
};

/// The FP8 loop serves both types, and ignores kType.
template <Format kFormat, DType kType, Loop kLoop>
class PrefillExpertsCta {
 public:
  NYBBLE_DEVICE PrefillExpertsCta(const PrefillExpertsParams& params, uint32_t shared)
      : p_(params),
        job_(params.product),
        shared_(shared),
        ring_(shared + kRingOffset, kExpertStages, kExpertStageBytes) {}

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index();
    if (warp == 0) {
      ring_.init(1 + kTeamThreads, 32 * kWarps);
      ptx::fence_barrier_init();
    }
    Widest::prepare(shared_);
    __syncthreads();
    ptx::launch_dependents();
    ptx::wait_for_previous_kernel();
    tiles_ = ptx::uniform(__ldcg(p_.tables.count)) * p_.row_tiles;
    if (warp < kWarps) {
      ptx::take_registers<kLoop == Loop::wide ? 208 : 224>();
      multiply(warp);
    } else {
      ptx::keep_only_registers<kLoop == Loop::wide ? 88 : 56>();
      load((warp - kWarps) / 2);
    }
  }

 private:
  template <int kWidth>
  using MainLoop =
      std::conditional_t<kLoop == Loop::wide, WideLoop<kFormat, kType, ExpertTiling<kFormat, kLoop, kWidth>>,
                         Fp8Loop<kFormat, ExpertTiling<kFormat, kLoop, kWidth>>>;
  using Widest = MainLoop<kMaxExpertTileWidth>;
  using TileResults = Results[kMaxExpertTileWidth / 16];

  static constexpr int kWarps = 8, kHalfStrips = kWarps / 2, kTeamThreads = 64,
                       kAtomBytes = atom_bytes(kFormat);
  static constexpr int kBoxTokens = 32, kBoxBytes = kBoxTokens * 128;

  // Shared memory: fold table | for each warpgroup, a tile's pairs and their scales | two outboxes for each |
  // stages.
  static constexpr int kPairsOffset = 2048, kPairsBytes = kMaxExpertTileWidth * 4;
  static constexpr int kOutboxOffset = kPairsOffset + 4 * kPairsBytes;
  static constexpr int kRingOffset = round_up(kOutboxOffset + 4 * kBoxBytes + 16, 1024);
  static_assert(kRingOffset + kExpertStages * kExpertStageBytes <= kHopperSharedBytes);
  static_assert(kExpertStages % 2 == 0, "a team must come back to the same stages");

  /// What a tile's width means for a stage.
  struct Layout {
    int width, columns, panels;
  };

  /// Eight loading threads copy a token's 128 bytes. A thread's tokens are 8 apart, so they all swizzle
  /// alike.
  static constexpr int kTurns = kMaxExpertTileWidth / 8;
  struct Rows {
    uint32_t offsets[kTurns];  // In x, in units of 16 bytes.
    int count;
  };

  /// What a multiplying thread fetches one tile ahead.
  struct Ahead {
    Group group;
    int pairs[2];
  };

  /// Calls visit(the width for so many pairs, as a constant).
  template <int kIndex = 0, class Visit>
  NYBBLE_DEVICE static auto with_width(int pairs, Visit visit) {
    constexpr int kWidth = kExpertWidths[kIndex];
    if constexpr (kWidth < kMaxExpertTileWidth) {
      if (pairs > kWidth) return with_width<kIndex + 1>(pairs, visit);
    }
    return visit(std::integral_constant<int, kWidth>());
  }

  NYBBLE_DEVICE static Layout layout_for(int pairs) {
    return with_width(pairs, [](auto width) {
      constexpr Tiling kTiling = expert_tiling(kFormat, kLoop, decltype(width)::value);
      return Layout{kTiling.tokens, kTiling.columns, kTiling.panels()};
    });
  }

  /// Among a stage's atoms. Each half of them is a box of the copy engine, which starts on 128 bytes.
  NYBBLE_DEVICE static int strip_offset(int strip, int columns) {
    return strip * columns * kAtomBytes + strip / kHalfStrips * (-kHalfStrips * columns * kAtomBytes & 127);
  }

  NYBBLE_DEVICE static int cta() { return static_cast<int>(blockIdx.x); }
  NYBBLE_DEVICE static int ctas() { return static_cast<int>(gridDim.x); }
  NYBBLE_DEVICE int first_row(int tile) const {
    return tile % p_.row_tiles * (job_.gated ? 1 : 2) * kGroupRows;
  }

  NYBBLE_DEVICE Group group_of(int tile) const {
    const int2 group = __ldcg(reinterpret_cast<const int2*>(p_.tables.groups) + tile / p_.row_tiles);
    return {group.x, group.y};
  }

  /// Past the group's last pair, the table holds anything.
  NYBBLE_DEVICE const int* pairs_of(int tile) const {
    return p_.tables.pairs + tile / p_.row_tiles * kMaxExpertTileWidth;
  }

  /// Two teams fill the stages in turn. wgmma sees the rows of x only after a fence, and that waits for all
  /// of a thread's copies: so with one team, one stage would be in flight.
  NYBBLE_DEVICE void load(int team) {
    bool is_mine = team == 0;
    for (int tile = cta(); tile < tiles_; tile += ctas()) {
      const Rows rows = rows_of(tile);
      const int expert = ptx::uniform(group_of(tile).expert), strip = first_row(tile) / kAtomRows;
      const Layout layout = layout_for(rows.count);
#pragma unroll 1
      for (int column = 0, at = 0; column < p_.columns; column += layout.columns, at += 128 * layout.panels) {
        if (is_mine) {
          ring_.wait_until_empty();
          if (ptx::warp_index() % 2 == 0) load_weights(layout, expert, strip, column);
          gather(rows, layout, at);
          ptx::commit_copies();
          ptx::wait_for_copies<0>(0);
          ptx::fence_bulk_copies();
          ptx::barrier_arrive_if(true, ring_.full());
        }
        ring_.advance();
        is_mine = !is_mine;
      }
    }
  }

  NYBBLE_DEVICE void load_weights(const Layout& layout, int expert, int strip, int column) const {
    const CUtensorMap* maps = p_.weight_maps[layout.columns / 2];
    const uint32_t to = ring_.stage() + layout.panels * layout.width * 128;
    if (!ptx::elect_one()) return;
    ptx::barrier_expect(ring_.full(), 2 * kHalfStrips * layout.columns * kAtomBytes);
    ptx::copy_box(to, maps, 0, column, strip, expert, ring_.full());
    ptx::copy_box(to + strip_offset(kHalfStrips, layout.columns), maps + 1, 0, column,
                  strip + (job_.gated ? 0 : kHalfStrips), expert, ring_.full());
  }

  NYBBLE_DEVICE static int gathered_token() { return static_cast<int>(threadIdx.x % kTeamThreads / 8); }

  /// Tokens past the group's end repeat its first, or are left stale: nobody stores their sums.
  NYBBLE_DEVICE Rows rows_of(int tile) const {
    Rows rows;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) rows.offsets[i] = __ldcg(pairs_of(tile) + 8 * i + gathered_token());
    rows.count = ptx::uniform(group_of(tile).pairs);
    const uint32_t first = __ldcg(pairs_of(tile));
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      rows.offsets[i] =
          (8 * i + gathered_token() < rows.count ? rows.offsets[i] : first) / job_.repeats * p_.x_pitch_16;
    return rows;
  }

  /// A stage's panels, from byte `at` of the rows on. These warps get few cycles, so two panels share an
  /// address.
  NYBBLE_DEVICE void gather(const Rows& rows, const Layout& layout, int at) const {
    const int piece = static_cast<int>(threadIdx.x % 8), panel_bytes = layout.width * 128;
    const auto for_each_token = [&](int offset, auto copy) {
      const auto* x = reinterpret_cast<const uint4*>(static_cast<const char*>(job_.x.data) + offset);
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        if (i % 2 == 0 && 8 * i >= rows.count) break;
        copy(1024 * i, x + rows.offsets[i]);
      }
    };
    uint32_t to = ring_.stage() + in_box(gathered_token(), piece);
    const int end = at + 128 * layout.panels;
#pragma unroll 1
    for (; at + 256 <= min(end, p_.x_bytes); at += 256, to += 2 * panel_bytes) {
      for_each_token(at + 16 * piece, [&](int offset, const uint4* from) {
        ptx::copy_16_async(to + offset, from);
        ptx::copy_16_async(to + panel_bytes + offset, from + 8);
      });
    }
#pragma unroll 1
    for (; at < end; at += 128, to += panel_bytes) {
      // The weights past a row's end are zero, but stale bytes could be NaN.
      const int bytes = max(min(p_.x_bytes - at - 16 * piece, 16), 0);
      for_each_token(bytes > 0 ? at + 16 * piece : 0,
                     [&](int offset, const uint4* from) { ptx::copy_16_async(to + offset, from, bytes); });
    }
  }

  NYBBLE_DEVICE Ahead fetch(int tile) const {
    if (tile >= tiles_) return {};
    const int* pairs = pairs_of(tile);
    return {group_of(tile), {__ldcg(pairs + threadIdx.x % 128), __ldcg(pairs + 128 + threadIdx.x % 32)}};
  }

  NYBBLE_DEVICE void multiply(int warp) {
    const int lane = ptx::lane_index(), part = job_.gated ? warp / 2 % 2 : 0;
    const int strip = job_.gated ? warp / 4 * 2 + warp % 2 : warp;  // Among those of its part.
    const ExpertStack& stack = job_.parts[part];
    Ahead next = fetch(cta());
    for (int tile = cta(); tile < tiles_; tile += ctas()) {
      const Ahead now = next;
      const int count = ptx::uniform(now.group.pairs), row = first_row(tile) + strip * kAtomRows + lane / 4;
      const RowTerms terms[] = {RowTerms::of(p_, stack, now.group.expert, row),
                                RowTerms::of(p_, stack, now.group.expert, row + 8)};
      note_pairs(warp / 4, now, count);
      next = fetch(tile + ctas());

      TileResults results = {};
      with_width(count, [&](auto width) {
        multiply_tile<decltype(width)::value>(warp / 4, kHalfStrips * part + strip, terms, stack.bias.dtype,
                                              results);
      });
      store(warp, first_row(tile), count, results);
    }
  }

  /// `strip` counts those of a stage.
  template <int kWidth>
  NYBBLE_DEVICE void multiply_tile(int group, int strip, const RowTerms (&terms)[2], DType bias_type,
                                   TileResults& results) {
    using Main = MainLoop<kWidth>;
    const bool has_block_scales = false;
    const int lane = ptx::lane_index(), atoms = ExpertTiling<kFormat, kLoop, kWidth>::kAtomsOffset +
                                                strip_offset(strip, Main::kColumns);
    const Main loop{has_block_scales, shared_, ptx::pinned(atoms + AtomWords<kFormat>::codes_offset(lane)),
                    ptx::pinned(atoms + AtomWords<kFormat>::scales_offset(lane))};
    float sums[Main::kSums] = {};
    loop.multiply(ring_, {0, 0, ceil_div(p_.columns, Main::kColumns)}, group, sums);
    if (job_.token_scales != nullptr) {
      ptx::wait_for_copies<0>(0);
      ptx::sync_warpgroup(group);
      scale_tokens(pairs_table(group) + kPairsBytes, sums);
    }
    const float factors[] = {terms[0].factor * Main::kUnit, terms[1].factor * Main::kUnit};
    const float biases[] = {bias_value(terms[0].bias, bias_type), bias_value(terms[1].bias, bias_type)};
    Main::with_output_type(job_.y.dtype, [&](auto pair) {
#pragma unroll
      for (int i = 0; i < kWidth / 16; ++i) results[i] = Results::of(pair, &sums[8 * i], factors, biases);
    });
  }

  NYBBLE_DEVICE uint32_t pairs_table(int group) const {
    return shared_ + kPairsOffset + 2 * group * kPairsBytes;
  }

  NYBBLE_DEVICE void note_pairs(int group, const Ahead& tile, int count) const {
    ptx::sync_warpgroup(group);  // The last tile is stored.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = static_cast<int>(threadIdx.x % 128) + 128 * i;
      if (token >= count) continue;
      ptx::shared<int>(pairs_table(group) + 4 * token) = tile.pairs[i];
      if (job_.token_scales == nullptr) continue;
      ptx::copy_4_async(pairs_table(group) + kPairsBytes + 4 * token,
                        job_.token_scales + tile.pairs[i] / job_.repeats);
    }
    ptx::commit_copies();
  }

  /// Through the warpgroup's two outboxes in turn, so that one barrier serves for each box.
  NYBBLE_DEVICE void store(int warp, int row, int count, const TileResults& results) const {
    const int group = warp / 4;
#pragma unroll 1
    for (int first = 0; first < count; first += kBoxTokens) {
      const uint32_t box = shared_ + kOutboxOffset + (2 * group + first / kBoxTokens % 2) * kBoxBytes;
#pragma unroll
      for (int token = 0; token < kMaxExpertTileWidth; token += 16) {
        if (token / kBoxTokens * kBoxTokens == first) results[token / 16].put(box, token % kBoxTokens, warp);
      }
      ptx::sync_warpgroup(group);
      Widest::with_output_type(job_.y.dtype, [&](auto pair) {
        send(pair, box, pairs_table(group) + 4 * first, count - first, row + group * (job_.gated ? 32 : 64));
      });
    }
  }

  /// Four threads take a token. Each has 8 rows from the box's lower half, and 8 from its upper.
  template <DType kOutput>
  NYBBLE_DEVICE void send(Pair<kOutput> /*type*/, uint32_t box, uint32_t pairs, int count, int row) const {
    const int thread = static_cast<int>(threadIdx.x % 128), octet = thread % 4;
    const int token = thread / 32 * 8 + thread / 8 % 4 + thread / 4 % 2 * 4;  // No two meet in a bank.
    uint4 low = ptx::shared<uint4>(box + in_box(token, octet));
    uint4 high = ptx::shared<uint4>(box + in_box(token, 4 + octet));
    uint16_t* to = static_cast<uint16_t*>(job_.y.data) + ptx::shared<int>(pairs + 4 * token) * job_.y.stride +
                   row + 8 * octet;
    const int rows_left = token < count ? static_cast<int>(job_.y.cols) - row - 8 * octet : 0;
    if (job_.gated) {
      const auto gate_all = [&](const Gating& gating) {
        low = {gate_pair<kOutput>(gating, low.x, high.x), gate_pair<kOutput>(gating, low.y, high.y),
               gate_pair<kOutput>(gating, low.z, high.z), gate_pair<kOutput>(gating, low.w, high.w)};
      };
      const auto [function, alpha, limit, shift] = job_.gating;
      function == GateFunction::silu ? gate_all({GateFunction::silu, alpha, limit, shift})
                                     : gate_all(job_.gating);
    } else if (job_.squares) {
      const auto squared = [](uint4 v) {
        return uint4{squared_pair<kOutput>(v.x), squared_pair<kOutput>(v.y), squared_pair<kOutput>(v.z),
                     squared_pair<kOutput>(v.w)};
      };
      low = squared(low), high = squared(high);
    }
    ptx::store_global_if(rows_left > 0, to, low);
    ptx::store_global_if(!job_.gated && rows_left > 32, to + 32, high);
  }

  const PrefillExpertsParams& p_;
  const GroupedProduct& job_;
  uint32_t shared_;
  Ring ring_;
  int tiles_ = 0;
};

template <Format kFormat, DType kType, Loop kLoop>
__global__ void __launch_bounds__(kPrefillExpertsThreads, 1)
    experts_prefill(const __grid_constant__ PrefillExpertsParams params) {
  extern __shared__ __align__(1024) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  PrefillExpertsCta<kFormat, kType, kLoop>(params, ptx::uniform(ptx::shared_address(shared))).run();
}

template <Format kFormat>
const void* prefill_experts_kernel(DType dtype, Loop loop) {
  void (*kernel)(PrefillExpertsParams) = dtype == DType::f16
                                             ? experts_prefill<kFormat, DType::f16, Loop::wide>
                                             : experts_prefill<kFormat, DType::bf16, Loop::wide>;
  if constexpr (is_compiled(Loop::fp8, kFormat)) {
    if (loop == Loop::fp8) kernel = experts_prefill<kFormat, DType::bf16, Loop::fp8>;
  }
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace nybble::cuda
