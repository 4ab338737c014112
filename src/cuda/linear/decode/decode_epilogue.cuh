// From a decode launch's F32 sums to its output: token scales, factor and bias, then SwiGLU or the residual.
//
// This is the tail of a kernel of a few microseconds, and a warp alone takes about four clocks for each
// instruction. So the work is spread thin: half a warp has one strip's rows for a pair of tokens. A tall
// tile would need several such turns, and takes eight tokens in one instead. Whatever comes from global
// memory is requested a turn ahead.
#pragma once

#include "cuda/device/chunks.cuh"
#include "cuda/device/split_norm.cuh"
#include "cuda/linear/decode/decode.h"
#include "cuda/linear/decode/decode_loop.cuh"

namespace nybble::cuda {

/// SwiGLU's two parts may have different ones.
NYBBLE_DEVICE uint32_t token_scales_of(int part, uint32_t shared) {
  return shared + kTokenScalesOffset + part % 2 * kDecodeTokens * 4;
}

/// Called by all multiplying warps, while their first activations are on the way.
template <DType kType>
NYBBLE_DEVICE void find_token_scales(const DecodeParams& p, int part, uint32_t shared, int warp) {
  const SplitNorm& split = p.fusion.finished;
  const int lane = ptx::lane_index(), parts = p.plan.epilogue == Epilogue::swiglu ? 2 : 1;
#pragma unroll 1
  for (int token = warp; token < p.tokens; token += kDecodeWarps) {
    const float scale = kType == DType::bf16 && split.exists()
                            ? inverse_rms_of(split, token)
                            : __ldcg(p.parts[part + min(lane, parts - 1)].token_scales + token);
    ptx::store_shared_if(lane < parts, token_scales_of(part + lane, shared) + 4 * token, scale);
  }
}

/// What a thread finishes of every tile: one row, for every `step`-th pair of tokens.
struct Turns {
  int step;
  uint32_t first;  // Its first pair and its strip, in one register.

  NYBBLE_DEVICE explicit Turns(const DecodePlan& plan)
      : step(ptx::uniform(plan.finishes_octets ? 1 : kFinishedStrips / plan.tile_strips)) {
    const int half = static_cast<int>(threadIdx.x) / kAtomRows, tile_strips = plan.tile_strips;
    first = ptx::pinned((half < step * tile_strips ? half / tile_strips : kDecodeTokens) * kFinishedStrips +
                        half % tile_strips);
  }

  NYBBLE_DEVICE int first_pair() const { return static_cast<int>(first / kFinishedStrips); }
  NYBBLE_DEVICE int strip() const { return static_cast<int>(first % kFinishedStrips); }

  /// Calls take(whether this thread has a turn) while any of the warp has one below `end`.
  template <class Take>
  NYBBLE_DEVICE void until(int end, int& pair, const Take& take) const {
#pragma unroll 1
    while (__any_sync(~0U, pair < end)) {
      take(pair < end);
      if (pair < end) pair += step;
    }
  }
};

/// The row of a tile that this thread finishes.
template <DType kType>
class DecodeRow {
 public:
  /// Loads what does not depend on the previous kernel.
  NYBBLE_DEVICE DecodeRow(const DecodeParams& p, int part, uint32_t shared, const Turns& turns, int strip,
                          bool finishes, bool has_factor)
      : p_(p),
        turns_(turns),
        part_(part),
        shared_(shared),
        index_(strip * kAtomRows + static_cast<int>(threadIdx.x) % kAtomRows) {
    live_ = finishes && index_ < p.parts[part].rows && 2 * turns.first_pair() < p.tokens;
    if (live_ && has_factor) factor_ = p.parts[part].factors[index_];
    if (live_ && p.fusion.started.exists()) ptx::prefetch(norm_weight());
  }

  NYBBLE_DEVICE void fetch_bias() {
    if (live_) bias_ = load_bias(p_.parts[part_].bias, index_);
  }

  NYBBLE_DEVICE void fetch_stream() {
    if (p_.plan.epilogue != Epilogue::residual) return;
    weight_ = ptx::load_global_if(live_ && p_.fusion.started.exists(), norm_weight());
    fetch_residual(true, turns_.first_pair());
  }

  /// Called by whole warps.
  NYBBLE_DEVICE void store(bool has_turn, int pair, float2 sums) {
    const int token = has_turn ? 2 * pair : 0;
    int tokens = has_turn && live_ ? p_.tokens - token : 0;
    if (p_.scales_tokens) {
      const auto scales = ptx::shared<float2>(token_scales_of(part_, shared_) + 4 * token);
      sums = {sums.x * scales.x, sums.y * scales.y};
    }
    uint32_t y = rounded(sums.x, sums.y, bias_value(bias_, p_.parts[part_].bias.dtype));

    if (p_.plan.epilogue == Epilogue::residual) {
      y = combined(ProducerKind::add, residual_[0] | residual_[1] << 16, y);
      fetch_residual(has_turn, pair + turns_.step);
    } else if (p_.plan.epilogue == Epilogue::swiglu) {
      y = gated(__shfl_xor_sync(~0U, y, kAtomRows), y);  // The warp's first half has the gates.
      if (part_ == 0) tokens = 0;
    }
    const int64_t at = token * p_.y_stride + index_;
    write(p_.parts[part_].y + at, tokens, y);
    const SplitNorm& split = p_.fusion.started;
    if (kType != DType::bf16 || !split.exists()) return;
    const float values[] = {decode_half(kType, y, 0), decode_half(kType, y, 1)};
    const float factor = split.factor(decode_half(kType, weight_, 0));
    write(static_cast<uint16_t*>(split.weighted.data) + at, tokens,
          encode_pair(kType, values[0] * factor, values[1] * factor));
    add_squares(split, tokens, token, index_, values);
  }

  /// All of an octet's tokens in one turn, for a plan that finishes_octets. Called by whole warps.
  NYBBLE_DEVICE void store(int octet, RowSums sums) const {
    int token = 8 * octet;
    const float bias = bias_value(bias_, p_.parts[part_].bias.dtype);
    uint32_t y[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float4& quad = sums.quads[i];
      if (p_.scales_tokens) {
        const auto scales = ptx::shared<float4>(token_scales_of(part_, shared_) + 4 * token + 16 * i);
        quad = {quad.x * scales.x, quad.y * scales.y, quad.z * scales.z, quad.w * scales.w};
      }
      y[2 * i] = rounded(quad.x, quad.y, bias), y[2 * i + 1] = rounded(quad.z, quad.w, bias);
    }
    int part = part_, end = live_ ? p_.tokens : 0;
    if (p_.plan.epilogue == Epilogue::swiglu) {
      // Gate's thread takes the first four tokens, and up's the rest.
      const bool is_up = part_ == 1;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t other = __shfl_xor_sync(~0U, is_up ? y[i] : y[2 + i], kAtomRows);
        y[i] = gated(is_up ? other : y[i], is_up ? y[2 + i] : other);
      }
      token += 4 * part_, end = min(end, token + 4), part = 1;
    }
    uint16_t* const to = p_.parts[part].y + token * p_.y_stride + index_;
#pragma unroll
    for (int i = 0; i < 4; ++i) write(to + 2 * i * p_.y_stride, end - token - 2 * i, y[i]);
  }

 private:
  NYBBLE_DEVICE uint32_t rounded(float first, float second, float bias) const {
    return encode_pair(kType, fmaf(first, factor_, bias), fmaf(second, factor_, bias));
  }

  NYBBLE_DEVICE uint32_t gated(uint32_t gates, uint32_t ups) const {
    return p_.fusion.gelu ? combined(ProducerKind::gelu_product, gates, ups)
                          : combined(ProducerKind::silu_product, gates, ups);
  }

  NYBBLE_DEVICE const uint16_t* norm_weight() const {
    return static_cast<const uint16_t*>(p_.fusion.started.norm.weight.data) + index_;
  }

  NYBBLE_DEVICE void fetch_residual(bool wanted, int pair) {
    const Matrix& residual = p_.fusion.residual;
    const uint16_t* from = static_cast<const uint16_t*>(residual.data) + 2 * pair * residual.stride + index_;
#pragma unroll
    for (int i = 0; i < 2; ++i, from += residual.stride)
      residual_[i] = ptx::load_global_if(wanted && live_ && 2 * pair + i < p_.tokens, from, residual_[i]);
  }

  NYBBLE_DEVICE static uint32_t combined(ProducerKind kind, uint32_t first, uint32_t second) {
    const auto half = [&](int i) {
      return produced(kind, kType, decode_half(kType, first, i), decode_half(kType, second, i));
    };
    return encode_pair(kType, half(0), half(1));
  }

  NYBBLE_DEVICE void write(uint16_t* to, int tokens, uint32_t pair) const {
    ptx::store_global_if(tokens > 0, to, static_cast<uint16_t>(pair));
    ptx::store_global_if(tokens > 1, to + p_.y_stride, static_cast<uint16_t>(pair >> 16));
  }

  const DecodeParams& p_;
  const Turns& turns_;
  int part_;
  uint32_t shared_;
  int index_;
  bool live_;
  float factor_ = 1;
  uint32_t bias_ = 0, weight_ = 0, residual_[2] = {};
};

}  // namespace nybble::cuda
