// One head of a new token, from the projections' output to its place in the cache: its norm and its rotation.
#pragma once

#include "backend/attention.h"
#include "cuda/mixers/cached.cuh"
#include "cuda/plan/attention.h"

namespace nybble::cuda {

/// Where the threads of a CTA keep what they need beside their input. Attention has no registers for it.
struct HeadConstants {
  float4 cosines[2][kAttentionThreads], sines[2][kAttentionThreads];
  Eight weights[2][kAttentionThreads];  // Of a thread's own channels, and of those that they turn with.
  void* places[kAttentionThreads];      // In the cache.
  float scales[kAttentionThreads];
};

/// A thread has eight channels. The constructor fetches what does not depend on the previous kernel.
template <DType kType, int kLanes, bool kFp8>
class NewHead {
 public:
  using Stored = Cached<kType, kFp8>;

  NYBBLE_DEVICE NewHead(const AttentionJob& a, int token, int index, AttentionJob::Place place,
                        HeadConstants& constants)
      : a_(a),
        norm_(index < a.heads ? a.query_norm : a.key_norm),
        constants_(constants),
        index_(index),
        place_(place) {
    const bool adjacent = a.rotary.adjacent_pairs;
    const int64_t angle =
        a.first_angle(token, place) + (adjacent ? channel() / 2 : min(channel(), partner()));
    const auto* weights = static_cast<const uint16_t*>(norm_.weight.data);
    const auto fetch = [](auto* slots, const void* from) {
      ptx::copy_16_cached(ptx::shared_address(slots + threadIdx.x), from);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (weights != nullptr && is_live())
        fetch(constants.weights[i], weights + (i == 0 ? channel() : partner()));
      if (!turns() || (adjacent && i > 0)) continue;
      fetch(constants.cosines[i], a.rotary.cosines + angle + 4 * i);
      fetch(constants.sines[i], a.rotary.sines + angle + 4 * i);
    }
    ptx::commit_copies();
    if (index < a.heads) return;
    auto* cache = static_cast<typename Stored::Bits*>(a.is_value(index) ? a.cache.values : a.cache.keys);
    const int kv_head = index - a.heads - (a.is_value(index) ? a.kv_heads : 0);
    constants.places[threadIdx.x] =
        cache + ((a.cache_offset(place.sequence, kv_head, place.position) + channel()) >> 3);
    if constexpr (kFp8) constants.scales[threadIdx.x] = a.cache.scales[index - a.heads];
  }

  NYBBLE_DEVICE static int channel() { return static_cast<int>(threadIdx.x) % kLanes * 8; }
  NYBBLE_DEVICE bool is_live() const { return channel() < a_.head_dim; }

  /// All lanes of a warp call this. It gives zeros past the head's end, and NaN for a token that has no
  /// place.
  NYBBLE_DEVICE Eight make(int token) const {
    const Eight given = load(token, channel()), across = load(token, partner());
    float squares = given.squares(kType);
    if constexpr (kLanes > 32) squares += load(token, channel() ^ 256).squares(kType);  // The other warp's.
    const float scale = inverse_rms(lane_sum<lesser(kLanes, 32)>(squares), a_.head_dim, norm_.epsilon);
    if (!is_live()) return given;
    if (a_.is_value(index_)) {
      return Eight::of(
          kType, [&](int, int i) { return given.at(kType, 0, i) * (a_.normalises_values ? scale : 1); });
    }
    ptx::wait_for_copies<0>(0);
    const Eight own = normed(given, 0, scale);
    if (!place_.valid) return Eight::of(kType, [](int, int) { return float_of(kNanBits); });
    if (!turns()) return own;
    if (a_.rotary.adjacent_pairs) {
      return Eight::of(kType, [&](int, int i) {
        return turned(own.at(kType, 0, i), own.at(kType, 0, i ^ 1), i / 2, i % 2 == 0);
      });
    }
    const Eight other = normed(across, 1, scale);
    return Eight::of(kType, [&](int, int i) {
      return turned(own.at(kType, 0, i), other.at(kType, 0, i), i, channel() < partner());
    });
  }

  /// These two are for a key or a value.
  NYBBLE_DEVICE auto stored(const Eight& made) const {
    return Stored::of(made, constants_.scales[threadIdx.x]);
  }

  NYBBLE_DEVICE void append(typename Stored::Bits bits) const {
    if (place_.valid && is_live()) *static_cast<decltype(bits)*>(constants_.places[threadIdx.x]) = bits;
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

  NYBBLE_DEVICE Eight normed(const Eight& given, int whose, float scale) const {
    const Eight weights = constants_.weights[whose][threadIdx.x];
    return norm_.weight.data == nullptr ? given : Eight::of(kType, [&](int, int i) {
      return normalised(norm_.style, kType, given.at(kType, 0, i), weights.at(kType, 0, i), scale);
    });
  }

  NYBBLE_DEVICE float turned(float own, float partner, int angle, bool is_first) const {
    const float4 c = constants_.cosines[angle / 4][threadIdx.x], s = constants_.sines[angle / 4][threadIdx.x];
    const float cosines[] = {c.x, c.y, c.z, c.w}, sines[] = {s.x, s.y, s.z, s.w};
    return own * cosines[angle % 4] + (is_first ? -partner : partner) * sines[angle % 4];
  }

  const AttentionJob& a_;
  const Norm& norm_;
  const HeadConstants& constants_;
  int index_;
  AttentionJob::Place place_;
};

}  // namespace nybble::cuda
