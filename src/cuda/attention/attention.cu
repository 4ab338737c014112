// A step's attention in one launch: q/k norm, rotary positions, the append, and softmax(q K^T) V.
//
// A CTA has up to 8 query heads of one KV head, and a range of its keys; a warp takes 16 keys at a time. Both
// products run on mma.sync straight from global memory, since a sum over channels may take them in any order:
//
//   scores [head][key]    = q K^T     lane (g, t) loads 16 bytes of key g, at channel 32 c + 8 t
//   out [channel][head]   = V^T p     it loads and interleaves keys 2 t and 2 t + 1, at channel 64 c + 8 g
//
// The scores come out as the second product wants its B operand. A short context is all latency, so the cache
// is read while the previous kernel still runs. The CTA with the newest keys collects the others' results
// from their mailboxes, by polling the data itself. It waits only for CTAs with a lower index.
#include "backend/attention.h"

#include "cuda/attention/launch.h"
#include "cuda/device/chunks.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = kAttentionThreads / 32, kTileKeys = 16;
constexpr int kHeadLanes = kMaxHeadDim / 8;
constexpr uint32_t kNoMail = 0xFFFFFFFF;  // A NaN that no arithmetic makes.

using Eight = Chunks<1, 4>;

/// One head of a new token, over 16 lanes. The constructor loads what does not depend on the previous kernel.
template <DType kType>
class NewHead {
 public:
  /// `index` counts through the queries, the keys and the values.
  NYBBLE_DEVICE NewHead(const Attention& a, int index, Attention::Place place)
      : a_(a), norm_(index < a.heads ? a.query_norm : a.key_norm), index_(index), place_(place) {
    weights_ = Eight::load(norm_.weight, {0, channel()});
    const int half = a.head_dim / 2, first = !is_live()         ? 0
                                             : a.adjacent_pairs ? channel() / 2
                                                                : channel() % half;
    const int64_t at = (int64_t{place.position} * half + first) / 4;
    const auto read = [&](const float* table, float (&to)[8]) {
      const float4 a = reinterpret_cast<const float4*>(table)[at];
      const float4 b = reinterpret_cast<const float4*>(table)[at + !a_.adjacent_pairs];
      const float angles[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) to[i] = a_.adjacent_pairs ? angles[i / 2] : angles[i];
    };
    read(a.cosines, cosines_), read(a.sines, sines_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (a.adjacent_pairs ? i % 2 == 0 : channel() < half) sines_[i] = -sines_[i];
    }
  }

  NYBBLE_DEVICE static int channel() { return static_cast<int>(threadIdx.x) % kHeadLanes * 8; }
  NYBBLE_DEVICE bool is_live() const { return channel() < a_.head_dim; }

  /// All lanes of a warp call this. It gives zeros past the head's end, and NaN for a token outside the
  /// cache.
  NYBBLE_DEVICE Eight make(int64_t token) const {
    const Eight given = is_live() ? Eight::load(a_.qkv, {token, index_ * a_.head_dim + channel()}) : Eight{};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(given.at(kType, 0, i), given.at(kType, 0, i), squares);
    const float scale = inverse_rms(lane_sum<kHeadLanes>(squares), a_.head_dim, norm_.epsilon);
    const Eight normed = norm_.weight.data == nullptr ? given : Eight::of(kType, [&](int, int i) {
      return produced(ProducerKind::rms_norm, kType, given.at(kType, 0, i), 0, norm_.style,
                      weights_.at(kType, 0, i), scale);
    });
    const int partner = ptx::lane_index() + (2 * channel() < a_.head_dim ? 1 : -1) * a_.head_dim / 16;
    Eight partners;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint32_t own = normed.words[0][w], across = __shfl_sync(~0U, own, partner);
      partners.words[0][w] = a_.adjacent_pairs ? own << 16 | own >> 16 : across;
    }
    if (index_ >= a_.heads + a_.kv_heads || !is_live()) return given;
    return Eight::of(kType, [&](int, int i) {
      return place_.valid ? normed.at(kType, 0, i) * cosines_[i] + partners.at(kType, 0, i) * sines_[i]
                          : float_of(kNanBits);
    });
  }

  /// For a key or a value.
  NYBBLE_DEVICE void append(const Eight& made) const {
    if (!place_.valid || !is_live()) return;
    const int index = index_ - a_.heads;
    const int64_t row = a_.row(place_.sequence, index % a_.kv_heads, place_.position);
    auto* cache = static_cast<uint16_t*>(index < a_.kv_heads ? a_.keys : a_.values);
    *reinterpret_cast<uint4*>(cache + row * a_.head_dim + channel()) = reinterpret_cast<const uint4&>(made);
  }

 private:
  const Attention& a_;
  const Norm& norm_;
  int index_;
  Attention::Place place_;
  Eight weights_;
  float cosines_[8], sines_[8];
};

template <DType kType>
__global__ void __launch_bounds__(kAttentionThreads) append(const __grid_constant__ Attention a) {
  const int heads = a.heads + 2 * a.kv_heads;
  const int64_t at = (int64_t{blockIdx.x} * kAttentionThreads + threadIdx.x) / kHeadLanes;
  const int64_t token = lesser(at / heads, a.qkv.rows - 1);
  const int index = static_cast<int>(at % heads);
  release_next_kernel();
  wait_for_input();
  const NewHead<kType> head(a, index, a.place(token));
  const Eight made = head.make(token);
  if (at / heads > token || !head.is_live()) return;
  index < a.heads ? made.store(a.out, {token, index * a.head_dim + head.channel()}) : head.append(made);
}

struct AttendParams {
  Attention a;
  AttentionPlan plan;
  float4* mail;
};

/// A softmax over some keys: four channels of its weighted sum, in units of 2^top, and the sum of the
/// weights.
struct Partial {
  float4 sum;
  float top, total;

  NYBBLE_DEVICE void add(const Partial& other) {
    const float higher = fmaxf(top, other.top), a = exp2f(top - higher), b = exp2f(other.top - higher);
    sum = {a * sum.x + b * other.sum.x, a * sum.y + b * other.sum.y, a * sum.z + b * other.sum.z,
           a * sum.w + b * other.sum.w};
    top = higher, total = a * total + b * other.total;
  }
};

struct AttendShared {
  static constexpr int kKey = kAttentionHeads, kValue = kKey + 1;

  uint4 heads[kAttentionHeads + 2][kHeadLanes + 4];  // The queries, then the new key and value.
  float4 sums[kWarps][kAttentionHeads][kMaxHeadDim / 4 + 1];
  float2 weights[kWarps][kAttentionHeads];
};

template <DType kType, int kDim>
class AttendCta {
 public:
  NYBBLE_DEVICE AttendCta(const AttendParams& params, AttendShared& shared)
      : p_(params), a_(params.a), shared_(shared), split_(static_cast<int>(blockIdx.x) % params.plan.splits) {
    const int item = static_cast<int>(blockIdx.x) / p_.plan.splits, group = a_.heads / a_.kv_heads;
    const int in_group = item % p_.plan.head_groups * kAttentionHeads;
    kv_head_ = item / p_.plan.head_groups % a_.kv_heads, token_ = item / p_.plan.head_groups / a_.kv_heads;
    first_head_ = kv_head_ * group + in_group, heads_ = min(group - in_group, kAttentionHeads);
    if (token_ >= a_.qkv.rows) return;
    place_ = a_.place(token_);
    place_.position = ptx::uniform(place_.position);
    origin_ = a_.row(token_, kv_head_, 0) * a_.head_dim;
    // No more CTAs than have a tile for each warp: collecting costs as much as that.
    const int first = a_.first_seen(place_.position), count = place_.position + 1 - first;
    const int each =
        round_up(ceil_div(count, min(p_.plan.splits, ceil_div(count, kWarps * kTileKeys))), kTileKeys);
    begin_ = first + split_ * each, end_ = min(begin_ + each, place_.position + 1);
  }

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index(), role = static_cast<int>(threadIdx.x) / kHeadLanes;
    if (begin_ >= end_) return wait_for_input();
    int key = begin_ + warp * kTileKeys;
    load_keys(key, 0), load_keys(key, 1), load_values(key, 0);
    if constexpr (kValueChunks > 1) load_values(key, 1);
    if (warp >= kWarps - 2) prefetch_rest(warp % 2 == 0 ? a_.keys : a_.values);
    const NewHead<kType> head(a_,
                              role < kAttentionHeads ? first_head_ + min(role, heads_ - 1)
                                                     : a_.heads + role % 2 * a_.kv_heads + kv_head_,
                              place_);
    wait_for_input();
    if (2 * warp <= AttendShared::kValue) {
      const Eight made = head.make(token_);
      shared_.heads[role][threadIdx.x % kHeadLanes] = reinterpret_cast<const uint4&>(made);
      if (role >= AttendShared::kKey && is_last() && first_head_ % (a_.heads / a_.kv_heads) == 0)
        head.append(made);
    }
    __syncthreads();

    if (key < end_) take_tile<true>(key);
#pragma unroll 1
    for (key += kWarps * kTileKeys; key < end_; key += kWarps * kTileKeys) take_tile<false>(key);
    publish(warp);
    __syncthreads();
    if (warp < heads_ && 4 * ptx::lane_index() < a_.head_dim) finish(warp);
  }

 private:
  static constexpr int kKeyChunks = kDim / 32, kValueChunks = kDim / 64;

  NYBBLE_DEVICE static int g() { return ptx::lane_index() / 4; }
  NYBBLE_DEVICE static int t() { return ptx::lane_index() % 4; }
  NYBBLE_DEVICE bool is_last() const { return end_ > place_.position; }

  /// Which key of a tile a lane holds as its value j, and as its score j.
  NYBBLE_DEVICE static int key_in_tile(int j) { return j / 2 * 8 + 2 * t() + j % 2; }

  NYBBLE_DEVICE const uint16_t* cached(const void* cache, int key) const {
    return static_cast<const uint16_t*>(cache) + origin_ + int64_t{key} * a_.head_dim;
  }

  /// Eight channels of a token. What is not in the cache yet could be NaN, and reads as zeros.
  NYBBLE_DEVICE uint4 load(const void* cache, int key, int channel) const {
    const bool wanted = key < min(end_, place_.position) && channel < a_.head_dim;
    return wanted ? *reinterpret_cast<const uint4*>(cached(cache, key) + channel) : uint4{};
  }

  NYBBLE_DEVICE void load_keys(int first, int octet) {
#pragma unroll
    for (int c = 0; c < kKeyChunks; ++c)
      keys_[octet][c] = load(a_.keys, first + 8 * octet + g(), 32 * c + 8 * t());
  }

  NYBBLE_DEVICE void load_values(int first, int chunk) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      values_[j][chunk] = load(a_.values, first + key_in_tile(j), 64 * chunk + 8 * g());
  }

  NYBBLE_DEVICE void prefetch_rest(const void* cache) const {
    constexpr int kLoaded = kWarps * kTileKeys;
    const int keys = min(end_ - begin_ - kLoaded, 2 * kLoaded);
    if (keys > 0) prefetch_range(cached(cache, begin_ + kLoaded), 2 * keys * a_.head_dim);
  }

  /// Beside the sums there are registers for three quarters of a tile, so each quarter is loaded as another
  /// is done.
  template <bool kLoaded>
  NYBBLE_DEVICE void take_tile(int first) {
    const int next = first + kWarps * kTileKeys;
    float products[2][4] = {};
    multiply_keys(place_.position - first, products);
    if constexpr (kValueChunks > 1 && !kLoaded) load_values(first, 1);
    load_keys(next, 0);
    uint32_t weights[2];
    weigh(first, products, weights);
    add_values(place_.position - first, 0, weights);
    load_keys(next, 1);
    if constexpr (kValueChunks > 1) add_values(place_.position - first, 1, weights);
    load_values(next, 0);
  }

  /// `newest` is the new token's place in the tile, if it has one there.
  NYBBLE_DEVICE void multiply_keys(int newest, float (&products)[2][4]) {
#pragma unroll
    for (int c = 0; c < kKeyChunks; ++c) {
      const uint4 q = shared_.heads[g()][4 * c + t()];
#pragma unroll
      for (int o = 0; o < 2; ++o) {
        if (8 * o + g() == newest) keys_[o][c] = shared_.heads[AttendShared::kKey][4 * c + t()];
        ptx::mma<kType>(products[o], {q.x, 0, q.y, 0}, keys_[o][c].x, keys_[o][c].y);
        ptx::mma<kType>(products[o], {q.z, 0, q.w, 0}, keys_[o][c].z, keys_[o][c].w);
      }
    }
  }

  /// The weights of head g for a tile, below its highest score so far. Earlier sums are brought down to that.
  NYBBLE_DEVICE void weigh(int first, const float (&products)[2][4], uint32_t (&weights)[2]) {
    constexpr float kLog2E = 1.442695041F;
    float scores[4];
    float top = top_;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      scores[j] = first + key_in_tile(j) < end_ ? products[j / 2][j % 2] * (a_.scale * kLog2E) : -INFINITY;
      top = fmaxf(top, scores[j]);
    }
    top = lane_max<4>(top);
    const float fall = exp2f(top_ - top);
    top_ = top, total_ *= fall;
#pragma unroll
    for (float& score : scores) score = exp2f(score - top), total_ += score;
    weights[0] = encode_pair(kType, scores[0], scores[1]),
    weights[1] = encode_pair(kType, scores[2], scores[3]);
    const float falls[] = {__shfl_sync(~0U, fall, 8 * t()), __shfl_sync(~0U, fall, 8 * t() + 4)};
#pragma unroll
    for (int i = 0; i < 16 * kValueChunks; ++i) sums_[i / 16][i / 4 % 4][i % 4] *= falls[i % 2];
  }

  NYBBLE_DEVICE void add_values(int newest, int chunk, const uint32_t (&weights)[2]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (key_in_tile(j) == newest) values_[j][chunk] = shared_.heads[AttendShared::kValue][8 * chunk + g()];
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const auto word = [&](int j) { return reinterpret_cast<const uint32_t*>(&values_[j][chunk])[w]; };
      const uint32_t a[] = {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                            __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
      ptx::mma<kType>(sums_[chunk][w], a, weights[0], weights[1]);
    }
  }

  NYBBLE_DEVICE void publish(int warp) const {
    const float total = lane_sum<4>(total_);
    if (t() == 0) shared_.weights[warp][g()] = {top_, total};
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i) {
      const int c = i / 4, w = i & 2, h = i % 2;
      const auto& s = sums_[c];
      if (2 * t() + h >= heads_) continue;
      shared_.sums[warp][2 * t() + h][16 * c + 2 * g() + w / 2] = {s[w][h], s[w][2 + h], s[w + 1][h],
                                                                   s[w + 1][2 + h]};
    }
  }

  /// A warp for each head, and a lane for four of its channels.
  NYBBLE_DEVICE void finish(int head) const {
    const auto of_warp = [&](int warp) {
      const float2 weights = shared_.weights[warp][head];
      return Partial{shared_.sums[warp][head][ptx::lane_index()], weights.x, weights.y};
    };
    Partial all = of_warp(0);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) all.add(of_warp(warp));
    if (!is_last()) {
      ptx::store_relaxed(mailbox(split_), all.sum);
      ptx::store_relaxed(mailbox(split_) + kAttentionThreads, {all.top, all.total, 0, 0});
      return;
    }
    collect(all);
    const float scale = __fdividef(1, all.total), sums[] = {all.sum.x, all.sum.y, all.sum.z, all.sum.w};
    Chunks<1, 2>::of(kType, [&](int, int i) {
      return sums[i] * scale;
    }).store(a_.out, {token_, (first_head_ + head) * a_.head_dim + 4 * ptx::lane_index()});
  }

  NYBBLE_DEVICE float4* mailbox(int split) const {
    return p_.mail + (int64_t{blockIdx.x} - split_ + split) * 2 * kAttentionThreads + threadIdx.x;
  }

  NYBBLE_DEVICE void collect(Partial& all) const {
    constexpr int kAtOnce = 8;
    const float nothing = float_of(kNoMail);
#pragma unroll 1
    for (int first = 0; first < split_; first += kAtOnce) {
      Partial mail[kAtOnce] = {};
      for (bool waiting = true; waiting;) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (first + i >= split_) continue;
          const float4 weights = ptx::load_relaxed(mailbox(first + i) + kAttentionThreads);
          mail[i] = {ptx::load_relaxed(mailbox(first + i)), weights.x, weights.y};
        }
        uint32_t highest = 0;
#pragma unroll
        for (const auto& [sum, top, total] : mail) {
          highest = max(max(highest, max(bits_of(top), bits_of(total))),
                        max(max(bits_of(sum.x), bits_of(sum.y)), max(bits_of(sum.z), bits_of(sum.w))));
        }
        waiting = highest == kNoMail;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= split_) break;
        all.add(mail[i]);
        mailbox(first + i)[0] = mailbox(first + i)[kAttentionThreads] = {nothing, nothing, nothing, nothing};
      }
    }
  }

  const AttendParams& p_;
  const Attention& a_;
  AttendShared& shared_;
  int split_, token_, kv_head_, first_head_, heads_;
  Attention::Place place_ = {};
  int64_t origin_ = 0;       // Of its head in the cache.
  int begin_ = 0, end_ = 0;  // Its keys.

  uint4 keys_[2][kKeyChunks], values_[4][kValueChunks];
  float sums_[kValueChunks][4][4] = {};  // [c][w][2 r + h]: channel 64 c + 8 g + 2 w + r of head 2 t + h.
  float top_ = -INFINITY, total_ = 0;    // Of head g; the total is this lane's part.
};

/// A decode CTA has three warps of 96 registers on some schedulers. With more than 112, our two do not fit
/// beside them; then SMs take two CTAs of one launch and none of the next, which doubles the time of every
/// product.
template <DType kType, int kDim>
__global__ void __maxnreg__(112) attend_step(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  release_next_kernel();
  AttendCta<kType, kDim>(params, *reinterpret_cast<AttendShared*>(shared)).run();
}

}  // namespace

void append_to_cache(const Attention& attention, const Device& device) {
  void (*const kernel)(Attention) =
      attention.qkv.dtype == DType::f16 ? append<DType::f16> : append<DType::bf16>;
  const int64_t lanes = attention.qkv.rows * (attention.heads + 2 * attention.kv_heads) * kHeadLanes;
  launch(reinterpret_cast<const void*>(kernel),
         {.blocks = static_cast<int>(ceil_div(lanes, kAttentionThreads)),
          .threads = kAttentionThreads,
          .overlap = gpu(device.cuda_index).is_hopper()},
         &attention, device);
}

void attend(const Attention& attention, const AttentionPlan& plan, std::byte* mailboxes,
            const Device& device) {
  void (*const kernels[2][2])(AttendParams) = {{attend_step<DType::bf16, 64>, attend_step<DType::bf16, 128>},
                                               {attend_step<DType::f16, 64>, attend_step<DType::f16, 128>}};
  const AttendParams params{attention, plan, reinterpret_cast<float4*>(mailboxes)};
  launch(reinterpret_cast<const void*>(kernels[attention.qkv.dtype == DType::f16][attention.head_dim > 64]),
         in_decode_slots({plan.ctas, kAttentionThreads, sizeof(AttendShared)}, attention.qkv.rows,
                         gpu(device.cuda_index)),
         &params, device);
}

}  // namespace nybble::cuda
