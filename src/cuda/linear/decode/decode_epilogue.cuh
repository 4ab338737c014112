// From a decode launch's F32 sums to its output: token scales, factor and bias, then SwiGLU or the residual.
//
// This is the tail of a kernel of a few microseconds, so it waits for no global load. What it needs is
// fetched when a tile begins, into registers or into the thread's own place in the stash.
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
#pragma unroll 1
  for (int token = warp; token < p.tokens; token += kDecodeWarps) {
    float scale = 0;
    if (kType != DType::bf16 || !split.exists()) {
      scale = __ldcg(p.parts[part].token_scales + token);
    } else if (part == 1 && p.plan.epilogue == Epilogue::swiglu) {
      scale = ptx::shared<float>(token_scales_of(0, shared) + 4 * token);
    } else {
      scale = inverse_rms_of(split, token);
    }
    ptx::store_shared_if(ptx::lane_index() == 0, token_scales_of(part, shared) + 4 * token, scale);
  }
}

/// The row of a tile that this thread finishes.
template <DType kType, int kOctets>
class DecodeRow {
 public:
  /// Loads what does not depend on the previous kernel.
  NYBBLE_DEVICE DecodeRow(const DecodeParams& p, int part, uint32_t shared, int first, int end,
                          bool has_factor)
      : p_(p), part_(part), shared_(shared), index_(first + static_cast<int>(threadIdx.x)) {
    live_ = index_ < min(end, p.parts[part].rows);
    if (live_ && has_factor) factor_ = p.parts[part].factors[index_];
    if (live_ && p.fusion.started.exists()) ptx::prefetch(norm_weight());
  }

  NYBBLE_DEVICE void fetch(bool warp_has_rows) {
    if (live_) bias_ = load_bias(p_.parts[part_].bias, index_);
    if (p_.plan.epilogue != Epilogue::residual || !warp_has_rows) return;
    const uint16_t* from = static_cast<const uint16_t*>(p_.fusion.residual.data) + index_;
    weight_ = ptx::load_global_if(live_ && p_.fusion.started.exists(), norm_weight());
    Chunks<kOctets, 4> residual = {};
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i, from += p_.fusion.residual.stride) {
      residual.words[i / 8][i / 2 % 4] |= ptx::load_global_if(live_ && i < p_.tokens, from) << i % 2 * 16;
    }
#pragma unroll
    for (int o = 0; o < kOctets; ++o) stash<uint4>(o) = reinterpret_cast<const uint4&>(residual.words[o]);
  }

  /// Called by whole warps.
  NYBBLE_DEVICE void store(bool wanted, int octet, const RowSums& total) const {
    const auto& [a, b] = total.quads;
    float sums[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    if (p_.scales_tokens) {
      const auto scales = ptx::shared<RowSums>(token_scales_of(part_, shared_) + 32 * octet);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] *= reinterpret_cast<const float*>(&scales)[i];
    }
    const float bias = bias_value(bias_, p_.parts[part_].bias.dtype);
    Octet y = Octet::of(kType, [&](int, int i) { return fmaf(sums[i], factor_, bias); });
    const int tokens = wanted && live_ ? p_.tokens - 8 * octet : 0;

    if (p_.plan.epilogue == Epilogue::swiglu) {
      if (part_ == 0) {
        stash<uint4>(octet) = reinterpret_cast<const uint4&>(y);
        return;
      }
      y = p_.fusion.gelu ? combined(ProducerKind::gelu_product, octet, y)
                         : combined(ProducerKind::silu_product, octet, y);
    } else if (p_.plan.epilogue == Epilogue::residual) {
      y = combined(ProducerKind::add, octet, y);
    }
    write(p_.parts[part_].y, octet, tokens, y);
    if (kType == DType::bf16 && p_.fusion.started.exists()) start_norm(octet, tokens, y);
  }

 private:
  using Octet = Chunks<1, 4>;

  NYBBLE_DEVICE const uint16_t* norm_weight() const {
    return static_cast<const uint16_t*>(p_.fusion.started.norm.weight.data) + index_;
  }

  template <class T>
  NYBBLE_DEVICE T& stash(int slot) const {
    return ptx::shared<T>(shared_ + p_.plan.stash_offset + threadIdx.x * stash_bytes(kOctets) + 16 * slot);
  }

  NYBBLE_DEVICE Octet combined(ProducerKind kind, int octet, const Octet& y) const {
    const uint4 words = stash<uint4>(octet);
    const Octet first{{{words.x, words.y, words.z, words.w}}};
    return Octet::of(
        kType, [&](int, int i) { return produced(kind, kType, first.at(kType, 0, i), y.at(kType, 0, i)); });
  }

  NYBBLE_DEVICE void start_norm(int octet, int tokens, const Octet& y) const {
    const SplitNorm& split = p_.fusion.started;
    const float factor = split.factor(decode_half(kType, weight_, 0));
    write(static_cast<uint16_t*>(split.weighted.data), octet, tokens,
          Octet::of(kType, [&](int, int i) { return y.at(kType, 0, i) * factor; }));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i == 1 && p_.tokens == 1) break;
      add_square(split, i < tokens, 8 * octet + i, index_, y.at(kType, 0, i));
    }
  }

  NYBBLE_DEVICE void write(uint16_t* to, int octet, int tokens, const Octet& values) const {
    to += 8 * octet * p_.y_stride + index_;
#pragma unroll
    for (int i = 0; i < 8; ++i, to += p_.y_stride) {
      ptx::store_global_if(i < tokens, to, static_cast<uint16_t>(values.words[0][i / 2] >> i % 2 * 16));
    }
  }

  const DecodeParams& p_;
  int part_;
  uint32_t shared_;
  int index_;
  bool live_;
  float factor_ = 1;
  uint32_t bias_ = 0, weight_ = 0;
};

}  // namespace nybble::cuda
