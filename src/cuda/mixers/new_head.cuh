// One head of a new token, from the projections' output to its place in the cache: its norm and its rotation.
#pragma once

#include "backend/attention.h"
#include "cuda/device/chunks.cuh"

namespace nybble::cuda {

using Eight = Chunks<1, 4>;

/// A thread has eight channels. The constructor loads what does not depend on the previous kernel.
template <DType kType, int kLanes>
class NewHead {
 public:
  NYBBLE_DEVICE NewHead(const AttentionJob& a, int index, AttentionJob::Place place)
      : a_(a), norm_(index < a.heads ? a.query_norm : a.key_norm), index_(index), place_(place) {
    weights_ = Eight::load(norm_.weight, {0, channel()});
    partner_weights_ = Eight::load(norm_.weight, {0, partner()});
    if (!turns()) return;
    const bool adjacent = a.rotary.adjacent_pairs;
    const int64_t at = (a.first_angle(place) + (adjacent ? channel() / 2 : min(channel(), partner()))) / 4;
    const auto read = [&](const float* table, float (&to)[8]) {
      const float4 a = reinterpret_cast<const float4*>(table)[at];
      const float4 b = reinterpret_cast<const float4*>(table)[at + !adjacent];
      const float angles[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) to[i] = adjacent ? angles[i / 2] : angles[i];
    };
    read(a.rotary.cosines, cosines_), read(a.rotary.sines, sines_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (adjacent ? i % 2 == 0 : channel() < partner()) sines_[i] = -sines_[i];
    }
  }

  NYBBLE_DEVICE static int channel() { return static_cast<int>(threadIdx.x) % kLanes * 8; }
  NYBBLE_DEVICE bool is_live() const { return channel() < a_.head_dim; }

  /// All lanes of a warp call this. It gives zeros past the head's end, and NaN for a token that has no place.
  NYBBLE_DEVICE Eight make(int token) const {
    const Eight given = load(token, channel()), across = load(token, partner());
    float squares = given.squares(kType);
    if constexpr (kLanes > 32) squares += load(token, channel() ^ 256).squares(kType);  // The other warp's.
    const float scale = inverse_rms(lane_sum<lesser(kLanes, 32)>(squares), a_.head_dim, norm_.epsilon);
    if (!is_live()) return given;
    if (a_.is_value(index_)) {
      return Eight::of(kType, [&](int, int i) { return given.at(kType, 0, i) * (a_.normalises_values ? scale : 1); });
    }
    const Eight own = normed(given, weights_, scale), other = normed(across, partner_weights_, scale);
    return Eight::of(kType, [&](int, int i) {
      const float partner = a_.rotary.adjacent_pairs ? other.at(kType, 0, i ^ 1) : other.at(kType, 0, i);
      const float turned = own.at(kType, 0, i) * cosines_[i] + partner * sines_[i];
      return !place_.valid ? float_of(kNanBits) : turns() ? turned : own.at(kType, 0, i);
    });
  }

  /// For a key or a value.
  NYBBLE_DEVICE void append(const Eight& made) const {
    if (!place_.valid || !is_live()) return;
    const bool is_value = a_.is_value(index_);
    const int kv_head = index_ - a_.heads - (is_value ? a_.kv_heads : 0);
    auto* cache = static_cast<uint16_t*>(is_value ? a_.cache.values : a_.cache.keys);
    *reinterpret_cast<uint4*>(cache + a_.cache_offset(place_.sequence, kv_head, place_.position) + channel()) =
        reinterpret_cast<const uint4&>(made);
  }

 private:
  NYBBLE_DEVICE bool turns() const { return channel() < 2 * a_.rotary.pairs; }

  /// The first of the channels that these turn with.
  NYBBLE_DEVICE int partner() const {
    const int pairs = a_.rotary.pairs;
    return channel() + (a_.rotary.adjacent_pairs || !turns() ? 0 : channel() < pairs ? pairs : -pairs);
  }

  NYBBLE_DEVICE Eight load(int token, int first) const {
    return first < a_.head_dim ? Eight::load(a_.qkv, {token, a_.column_of(index_) + first}) : Eight{};
  }

  NYBBLE_DEVICE Eight normed(const Eight& given, const Eight& weights, float scale) const {
    return norm_.weight.data == nullptr ? given : Eight::of(kType, [&](int, int i) {
      return normalised(norm_.style, kType, given.at(kType, 0, i), weights.at(kType, 0, i), scale);
    });
  }

  const AttentionJob& a_;
  const Norm& norm_;
  int index_;
  AttentionJob::Place place_;
  Eight weights_, partner_weights_;
  float cosines_[8] = {}, sines_[8] = {};
};

}  // namespace nybble::cuda
