// Experts for a single token, on Hopper. A call is so short that sorting and a launch for the weighted sum
// would add a quarter to it, so here there is neither.
//
// A tile has the same strips of several matrices in turn, its ways, and so a CTA finishes whole outputs:
//
//                 ways                 a CTA's strips are of     rows of x in a stage
//    gate/up      gate, up             one pair                  the token's
//    up alone     up                   one pair                  the token's
//    down         the token's pairs    all pairs                 each pair's; a way uses its own sums only
//
// A share does not depend on the ids, so only their load lies between the previous kernel and the weights.
// In a decoder there are no ids yet, but a router's logits, from which each CTA makes the choice itself.
#pragma once

#include "cuda/device/split_norm.cuh"
#include "cuda/experts/choice.cuh"
#include "cuda/experts/experts.cuh"
#include "cuda/linear/decode/decode_loop.cuh"
#include "cuda/linear/decode/held_input.cuh"

namespace nybble::cuda {

template <Format kFormat, DType kType, bool kHolds>
class TokenExpertsCta {
 public:
  NYBBLE_DEVICE TokenExpertsCta(const TokenExpertsParams& params, uint32_t shared)
      : p_(params),
        job_(params.product),
        plan_(params.plan),
        shared_(shared),
        ring_(shared + plan_.ring_offset, plan_.stages, plan_.stage_bytes) {}

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index(), cta = static_cast<int>(blockIdx.x), pairs = job_.ids.pairs;
    if (warp == 0) {
      ring_.init(kHolds ? 1 : 2, kDecodeWarps * 32);
      ptx::fence_barrier_init();
      chooses() ? WarpChoice::prefetch(p_.routing.choice)
                : (ptx::prefetch(job_.ids.data), ptx::prefetch(p_.routing.weights.data));
    }
    // Spare CTAs repeat a strip. If they left early, their SMs could take two CTAs of the next launch.
    const int rank = job_.is_down ? cta : cta / pairs;
    share_ = Range{0, p_.strips}.piece(
        rank, job_.is_down ? plan_.clusters : ceil_div(plan_.clusters - cta % pairs, pairs));
    is_spare_ = share_.size() == 0;
    if (is_spare_) share_ = {rank % p_.strips, rank % p_.strips + 1};
    tile_strips_ = ceil_div(share_.size(), ceil_div(share_.size(), plan_.tile_strips / p_.ways));

    // Which of a tile's strips this thread loads, or finishes a row of.
    const int place = warp < kDecodeWarps ? static_cast<int>(threadIdx.x) / kAtomRows : ptx::lane_index();
    strip_ = place / p_.ways, way_ = place % p_.ways;
    pair_ = job_.is_down ? way_ : cta % pairs;
    share_.begin = ptx::pinned(share_.begin), tile_strips_ = ptx::pinned(tile_strips_),
    pair_ = ptx::pinned(pair_);
    __syncthreads();

    // Down starts only after gate and up have waited, and so finds the ids or the logits ready.
    if (!job_.is_down) ptx::wait_for_previous_kernel();
    if (plan_.trigger_lead == kTriggerAtOnce) ptx::launch_dependents();
    if (warp > kDecodeWarps) return kHolds ? void() : load_activations();
    if (chooses()) {
      if (warp < kDecodeWarps) choose_together(p_.routing.choice, tables());
      ptx::sync_second_group<(kDecodeWarps + 1) * 32>();
    }
    const int expert = expert_of(pair_);
    if (warp == kDecodeWarps) return load_weights(expert);
    float weight = 0;
    if (job_.is_down && chooses()) {
      const int of_lane = tables().chosen[min(ptx::lane_index(), pairs - 1)];
      weight = __shfl_sync(~0U, WarpChoice(p_.routing.choice, 0).weight(of_lane), pair_);
    } else if (job_.is_down) {
      weight = float_at(p_.routing.weights, 0, pair_);
    }
    multiply(warp, expert, weight);
  }

 private:
  using Loop = DecodeLoop<kFormat, kType, 1, kHolds>;

  static constexpr int kAtomBytes = atom_bytes(kFormat);

  NYBBLE_DEVICE bool chooses() const { return p_.routing.choice.logits.data != nullptr; }
  NYBBLE_DEVICE const ExpertStack& stack() const { return job_.parts[job_.gated ? way_ : 0]; }

  NYBBLE_DEVICE ChoiceTables& tables() const { return ptx::shared<ChoiceTables>(shared_ + kMixingBytes); }

  NYBBLE_DEVICE int expert_of(int pair) const {
    return chooses() ? tables().chosen[pair] : job_.ids.expert(pair);
  }

  /// Calls visit(first strip, strips of each way).
  template <class Visit>
  NYBBLE_DEVICE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int first = share_.begin; first < share_.end; first += tile_strips_)
      visit(first, min(tile_strips_, share_.end - first));
  }

  /// Each lane that has something to copy takes a row of the stage.
  template <bool kReadOnce>
  NYBBLE_DEVICE void fill_stage(bool wanted, int offset, const char* from, int bytes) {
    const int rows = __popc(__ballot_sync(~0U, wanted));
    ring_.wait_until_empty();
    if (ptx::elect_one()) ptx::barrier_expect(ring_.full(), rows * bytes);
    __syncwarp();
    if (wanted) ptx::copy_bulk<kReadOnce>(ring_.stage() + offset, from, bytes, ring_.full());
    ring_.advance();
  }

  /// A skipped pair's strips keep what the stage held. Nobody uses their sums.
  NYBBLE_DEVICE void load_weights(int expert) {
    const int strip_bytes = p_.columns * kAtomBytes, pitch = plan_.step_columns * kAtomBytes;
    const char* matrix = static_cast<const char*>(stack().weight.data) + expert * p_.expert_bytes;
    for_each_tile([&](int first, int strips) {
      const char* from = matrix + int64_t{first + strip_} * strip_bytes;
#pragma unroll 1
      for (int at = 0; at < strip_bytes; at += pitch) {
        fill_stage<true>(expert >= 0 && strip_ < strips, ptx::lane_index() * pitch, from + at,
                         min(pitch, strip_bytes - at));
        if (first + strips == share_.end && strip_bytes - at <= (plan_.trigger_lead + 1) * pitch)
          ptx::launch_dependents();
      }
    });
  }

  NYBBLE_DEVICE void load_activations() {
    const int lane = ptx::lane_index(), row_bytes = p_.columns * kColumnBytes,
              pitch = plan_.step_columns * kColumnBytes;
    const char* from = static_cast<const char*>(job_.x.data) + 2 * job_.x.stride * lane;
    ptx::wait_for_previous_kernel();
    for_each_tile([&](int, int) {
#pragma unroll 1
      for (int at = 0; at < row_bytes; at += pitch)
        fill_stage<false>(lane < job_.x.rows, plan_.x_offset + lane * plan_.x_pitch, from + at,
                          min(pitch, row_bytes - at));
    });
  }

  /// A scale over an expert's whole input spans one row: if it has two, they are equal.
  NYBBLE_DEVICE void hold_input(const HeldInput<kType>& input) const {
    const auto& [options, scales] = p_.rounding;
    InputQuantizer q{job_.x, {InputForm::wide, options.mode}, options.scale};
    const bool has_own_scales = scales.stored != nullptr;
    const bool is_measured = q.measures_tokens() || q.measures_input() || has_own_scales;
    if (has_own_scales) q.stored_scale = scales.of(max(expert_of(job_.is_down ? input.row() : pair_), 0), 0);
    const float scale = input.round(q, is_measured, false, [] {});
    ptx::store_shared_if(input.is_first_of_row() && ptx::lane_index() == 0, input.scales() + 4 * input.row(),
                         scale);
  }

  /// Thread i finishes row i of the tile.
  NYBBLE_DEVICE void multiply(int warp, int expert, float weight) {
    const int x_rows = static_cast<int>(job_.x.rows), x_row = job_.is_down ? way_ : 0;
    const HeldInput<kType> held(plan_, shared_, warp, x_rows, {0, p_.columns});
    const Loop loop(plan_, warp, x_rows, kHolds ? held.origin() : 0);
    if constexpr (kHolds) hold_input(held);
    const Fusion& fusion = p_.routing.fusion;
    const bool adds = job_.is_down && fusion.residual.data != nullptr,
               weighs = adds && fusion.started.exists();
    for_each_tile([&](int first, int strips) {
      const int row = (first + strip_) * kAtomRows + static_cast<int>(threadIdx.x) % kAtomRows;
      const int slots = loop.slots_for(strips * p_.ways);
      const RowTerms terms = RowTerms::of(p_, stack(), max(expert, 0), row);
      const bool stores = way_ == 0 && strip_ < strips && row < job_.y.cols && !is_spare_;
      const uint32_t residual =
          ptx::load_global_if(stores && adds, static_cast<const uint16_t*>(fusion.residual.data) + row);
      const uint32_t norm_weight = ptx::load_global_if(
          stores && weighs, static_cast<const uint16_t*>(fusion.started.norm.weight.data) + row);
      typename Loop::Sums sums = {};
      const uint32_t stage = loop.multiply(ring_, p_.columns, slots, sums);
      loop.share(stage, slots, sums, 0);
      float total = loop.total_of(stage, strip_ < strips ? threadIdx.x / kAtomRows : 0, x_row);
      if constexpr (kHolds) total *= ptx::shared<float>(held.scales() + 4 * x_row);
      if (first + strips < share_.end) ptx::fence_bulk_copies(), Ring::release(stage);

      uint32_t value =
          Pair<kType>::from({fmaf(total, terms.factor, bias_value(terms.bias, stack().bias.dtype)), 0});
      if (job_.gated) {
        value = gate_pair<kType>(job_.gating, value, __shfl_xor_sync(~0U, value, kAtomRows));
      } else if (job_.squares) {
        value = squared_pair<kType>(value);
      } else {
        value = mixed(expert < 0 ? float2{} : float2{decode_half(kType, value, 0), weight});
        if (adds) value = Pair<kType>::sum(value, residual);
      }
      ptx::store_global_if(stores, static_cast<uint16_t*>(job_.y.data) + pair_ * job_.y.stride + row,
                           static_cast<uint16_t>(value));
      if (!weighs) return;
      const float sum = decode_half(kType, value, 0),
                  factor = fusion.started.factor(decode_half(kType, norm_weight, 0));
      ptx::store_global_if(stores, static_cast<uint16_t*>(fusion.started.weighted.data) + row,
                           static_cast<uint16_t>(Pair<kType>::from({sum * factor, 0})));
      add_squares(fusion.started, stores ? 1 : 0, 0, row, {sum});
    });
  }

  /// Takes an output and its weight from every thread, and gives those of the first way their sum.
  NYBBLE_DEVICE uint32_t mixed(float2 term) const {
    const uint32_t mine = shared_ + threadIdx.x * sizeof(float2);
    ptx::shared<float2>(mine) = term;
    ptx::sync_group<kDecodeWarps * 32>();
    float sum = 0;
#pragma unroll
    for (int way = 0; way < kMaxTokenChoices; ++way) {
      if (way >= p_.ways || way_ != 0 || strip_ >= tile_strips_) break;
      const float2 other = ptx::shared<float2>(mine + way * kAtomRows * sizeof(float2));
      sum = fmaf(other.x, other.y, sum);
    }
    return Pair<kType>::from({sum, 0});
  }

  const TokenExpertsParams& p_;
  const GroupedProduct& job_;
  const DecodePlan& plan_;
  uint32_t shared_;
  Ring ring_;
  Range share_{};
  bool is_spare_ = false;
  int tile_strips_ = 0, strip_ = 0, way_ = 0, pair_ = 0;
};

template <Format kFormat, DType kType, bool kHolds>
__global__ void __launch_bounds__(kDecodeExpertsThreads, 2)
    experts_token(const __grid_constant__ TokenExpertsParams params) {
  extern __shared__ __align__(128) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ < 900) {
    __trap();  // A build without sm_90 code, on Hopper.
  } else {
    TokenExpertsCta<kFormat, kType, kHolds>(params, ptx::uniform(ptx::shared_address(shared))).run();
  }
#endif
}

template <Format kFormat>
const void* token_experts_kernel(DType dtype, bool holds_x) {
  void (*const kernels[2][2])(TokenExpertsParams) = {
      {experts_token<kFormat, DType::bf16, false>, experts_token<kFormat, DType::bf16, true>},
      {experts_token<kFormat, DType::f16, false>, experts_token<kFormat, DType::f16, true>}};
  return reinterpret_cast<const void*>(kernels[dtype == DType::f16][holds_x]);
}

}  // namespace nybble::cuda
