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
// from their mailboxes.
//
// FP8 has half the bytes for as much arithmetic, so two tiles must be in flight. They go through shared
// memory.
//
// Heads of more than 128 channels are cut into slices. Neighbouring warps then take the same keys, and add up
// their scores through shared memory.
//
// In a draft, a CTA that needs the keys of earlier new tokens makes them itself, stores them and reads them
// back. Several CTAs then store the same bits. With more tokens, a launch before this one appends them all.
#include "cuda/mixers/launch.h"
#include "cuda/mixers/new_head.cuh"
#include "cuda/mixers/partial.cuh"
#include "cuda/mixers/shares.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kTileKeys = kPageTokens;

struct AttendParams {
  AttentionJob a;
  AttentionPlan plan;
  float4* mail;
  bool appends;
  unsigned placed_ctas;  // One on each SM. Idle ones past these would hold up the next kernel.
};

template <int kDim, bool kFp8>
struct AttendShared {
  static constexpr int kKey = attention_heads(kDim), kValue = kKey + 1;
  static constexpr int kHeadLanes = greater(kDim, kSliceChannels) / 8;

  HeadConstants constants;
  uint4 heads[kValue + 1][kHeadLanes + 4];  // The queries, then the new key and value.
  union {
    float4 sums[kAttentionWarps][kKey][kSliceChannels / 4 + 1];
    uint4 codes[kFp8 ? 2 : 1][kFp8 ? 8 : 1]
               [kAttentionThreads];  // Each thread's four of keys and four of values.
  };
  float4 products[2][kAttentionThreads];  // A slice's part of the scores, for tiles in turn.
  float2 weights[kAttentionWarps][kAttentionWarps];
  float sinks[kAttentionWarps];
  float scales[2];  // Of FP8 keys and values.
  int first_mailbox;
};

enum class Call : uint8_t { plain, by_length, draft };

template <DType kType, int kDim, Call kCall, bool kFp8>
class AttendCta {
 public:
  using Shared = AttendShared<kDim, kFp8>;
  static constexpr bool kByLength = kCall == Call::by_length, kDraft = kCall == Call::draft;

  NYBBLE_DEVICE AttendCta(const AttendParams& params, Shared& shared)
      : p_(params), a_(params.a), shared_(shared) {
    const int cta = static_cast<int>(blockIdx.x), groups = p_.plan.head_groups,
              group = a_.heads / a_.kv_heads;
    int splits = p_.plan.splits, item = 0;  // An item is a group of heads.
    if constexpr (kByLength) {
      const int slot_ctas = groups * a_.kv_heads;
      const Share share = share_by_length(a_, p_.plan.spare_slots, cta / slot_ctas);
      const int own = cta - share.first_slot * slot_ctas;
      splits = share.splits, item = own / splits, split_ = ptx::uniform(own % splits);
      kv_head_ = ptx::uniform(item / groups), token_ = ptx::uniform(share.token);
      if (threadIdx.x == 0)
        shared_.first_mailbox = (share.first_slot - token_) * slot_ctas + item * (splits - 1);
    } else {
      item = cta / splits, split_ = cta % splits;
      if constexpr (kDraft) {  // It may have more CTAs than fit at once, so those that have keys come first.
        const int items = p_.plan.ctas / splits;
        item = cta < p_.plan.ctas ? cta % items : items, split_ = cta / items;
        if (threadIdx.x == 0) shared_.first_mailbox = item * splits;
      }
      kv_head_ = item / groups % a_.kv_heads, token_ = item / groups / a_.kv_heads;
    }
    const int in_group = item % groups * kHeads;
    first_head_ = kv_head_ * group + in_group, heads_ = min(group - in_group, kHeads);
    if constexpr (kByLength) first_head_ = ptx::uniform(first_head_), heads_ = ptx::uniform(heads_);
    if (token_ >= a_.qkv.rows) return;
    place_ = a_.place(token_);
    place_.position = ptx::uniform(place_.position), place_.sequence = ptx::uniform(place_.sequence);
    // No more CTAs than have a tile for each warp: collecting costs as much as that.
    const int first = a_.first_seen(place_.position) / kTileKeys * kTileKeys,
              count = place_.position + 1 - first;
    const int each = round_up(ceil_div(count, min(splits, ceil_div(count, kRoundKeys))), kTileKeys);
    begin_ = first + split_ * each, end_ = min(begin_ + each, place_.position + 1);
    begin_ = ptx::uniform(begin_), end_ = ptx::uniform(end_);
  }

  NYBBLE_DEVICE void run() {
    const int warp = ptx::warp_index();
    if (begin_ >= end_) {
      if (kCall == Call::plain || blockIdx.x < p_.placed_ctas) keep_place();
      return;
    }
    slice_ = warp % kSlices;
    Tile tile = look_ahead(begin_ + warp / kSlices * kTileKeys);
    kDraft ? begin_draft(warp, tile) : begin(warp, tile);

    if (kSlices == 1 && end_ - begin_ <= kRoundKeys) {
      if (tile.first < end_) take_tile<Turn::only>(tile, 0);
      return finish(warp);
    }
    if (tile.first < end_) take_tile<Turn::first>(tile, 1);
#pragma unroll 1
    for (int next = 2; tile.first < end_; ++next) {
      if (next == (kFp8 ? 31 : 32)) tile = look_ahead(tile.first), next = 1;
      take_tile<Turn::later>(tile, next);
    }
    finish(warp);
  }

 private:
  using Stored = Cached<kType, kFp8>;
  using Bits = typename Stored::Bits;

  static constexpr DType kOperand = Stored::kOperand;
  static constexpr int kElementBytes = sizeof(Bits) / 8;
  static constexpr int kSlices = head_slices(kDim), kHeads = attention_heads(kDim);
  static constexpr int kKeyChunks = kDim / kSlices / 32, kValueChunks = kDim / kSlices / 64;
  static constexpr bool kHasValuePairs = kFp8 && kValueChunks == 2;
  static constexpr int kRoundKeys = kAttentionWarps / kSlices * kTileKeys;  // A tile for every warp.

  /// A short context has code of its own, which loads nothing ahead. For sliced heads that would spill more.
  enum class Turn : uint8_t { only, first, later };

  struct Tile {
    int first;
    uint32_t chunk;  // Where this warp's slice of its first key starts, in units of eight channels.
  };

  NYBBLE_DEVICE static int g() { return ptx::lane_index() / 4; }
  NYBBLE_DEVICE static int t() { return ptx::lane_index() % 4; }
  NYBBLE_DEVICE bool is_last() const { return end_ > place_.position; }
  NYBBLE_DEVICE bool is_seen(int key) const { return key < end_ && key > place_.position - a_.window; }
  NYBBLE_DEVICE int first_channel() const { return kSlices > 1 ? slice_ * kSliceChannels : 0; }

  /// The key that is not in the cache yet, if there is one.
  NYBBLE_DEVICE int newest() const { return !kDraft && p_.appends ? place_.position : -1; }

  /// Which key of a tile a lane holds as its value j, and as its score j.
  NYBBLE_DEVICE static int key_in_tile(int j) { return j / 2 * 8 + 2 * t() + j % 2; }

  NYBBLE_DEVICE static int role() { return static_cast<int>(threadIdx.x) / Shared::kHeadLanes; }
  NYBBLE_DEVICE uint4& own_chunk() const { return shared_.heads[role()][threadIdx.x % Shared::kHeadLanes]; }

  /// Threads are a query each, and after those a key and a value in turn.
  NYBBLE_DEVICE NewHead<kType, Shared::kHeadLanes, kFp8> new_head(bool is_query, int token,
                                                                  AttentionJob::Place place) const {
    const int index =
        is_query ? first_head_ + min(role(), heads_ - 1) : a_.heads + role() % 2 * a_.kv_heads + kv_head_;
    return {a_, token, index, place, shared_.constants};
  }

  NYBBLE_DEVICE void load_first(const Tile& tile) {
    if constexpr (kFp8) {
      request_codes(tile.first, 0), request_codes(tile.first + kRoundKeys, 1);
    } else {
      load_keys(tile, 0), load_keys(tile, 1), load_values(tile, 0);
      if constexpr (kValueChunks > 1) load_values(tile, 1);
    }
  }

  NYBBLE_DEVICE void fetch_constants(int warp) const {
    if (warp >= kAttentionWarps - 2) prefetch_rest(warp % 2 == 0 ? a_.cache.keys : a_.cache.values);
    if (a_.sinks.data != nullptr && warp == kAttentionWarps - 1 && ptx::lane_index() < heads_)
      shared_.sinks[ptx::lane_index()] = float_at(a_.sinks, 0, first_head_ + ptx::lane_index()) * kLog2E;
    if (kFp8 && threadIdx.x < 2)
      shared_.scales[threadIdx.x] = a_.cache.scales[threadIdx.x * a_.kv_heads + kv_head_];
  }

  /// Both end with the queries in shared memory, and the first tile on its way.
  NYBBLE_DEVICE void begin(int warp, const Tile& tile) {
    if (!p_.appends) wait_for_input();
    load_first(tile), fetch_constants(warp);
    const bool is_query = role() < kHeads || !p_.appends;
    const auto head = new_head(is_query, token_, place_);
    wait_for_input();
    if (32 * warp / Shared::kHeadLanes <= Shared::kValue) {
      const Eight made = head.make(token_);
      const Bits bits = head.stored(made);
      own_chunk() = is_query ? Stored::query(made) : Stored::operand(bits);
      if (!is_query && is_last() && first_head_ % (a_.heads / a_.kv_heads) == 0) head.append(bits);
    }
    __syncthreads();
  }

  NYBBLE_DEVICE void begin_draft(int warp, const Tile& tile) {
    constexpr int kTokensAtOnce = (kAttentionThreads / Shared::kHeadLanes - kHeads) / 2;
    const bool is_query = warp < kAttentionWarps / 2;
    static_assert(2 * kHeads * Shared::kHeadLanes == kAttentionThreads);
    prefetch_tile(tile), fetch_constants(warp);
    const TokenRun run = a_.tokens.run_of(token_);
    const int newest = ptx::uniform(is_query ? token_ : token_ - (place_.position + 1 - end_));
    const int oldest = ptx::uniform(is_query ? token_ : run.first_row);
#pragma unroll 1
    for (int next = newest; next >= oldest; next -= kTokensAtOnce) {
      const int token = is_query ? token_ : max(next - (role() - kHeads) / 2, oldest);
      const auto head = new_head(is_query, token, a_.place(token));
      wait_for_input();
      const Eight made = head.make(token);
      is_query ? void(own_chunk() = Stored::query(made)) : head.append(head.stored(made));
      ptx::wait_for_copies<0>(0);
    }
    __syncthreads();
    load_first(tile);
  }

  /// Pages and rings take divisions and loads, so each lane works out one of the warp's next 32 tiles.
  NYBBLE_DEVICE Tile look_ahead(int first) {
    const int own = min(first + ptx::lane_index() * kRoundKeys, end_);
    chunks_ = static_cast<uint32_t>((a_.cache_offset(place_.sequence, kv_head_, own) + first_channel()) / 8);
    return {first, ptx::uniform(chunks_)};
  }

  /// Which chunk of eight channels, within its slice, a lane holds as its chunk c. FP8 comes two at a time.
  NYBBLE_DEVICE static int key_chunk(int c) { return kFp8 ? c / 2 * 8 + 2 * t() + c % 2 : 4 * c + t(); }
  NYBBLE_DEVICE static int value_chunk(int c) { return kHasValuePairs ? 2 * g() + c : 8 * c + g(); }

  /// What is not seen could be NaN, and is to be read as zeros.
  NYBBLE_DEVICE bool is_wanted(int position, int chunk) const {
    return is_seen(position) && position != newest() && first_channel() + 8 * chunk < a_.head_dim;
  }

  NYBBLE_DEVICE const Bits* address(const void* cache, const Tile& tile, int key, int chunk) const {
    return static_cast<const Bits*>(cache) +
           (tile.chunk + key * (static_cast<uint32_t>(a_.cache.token_stride) / 8) + chunk);
  }

  /// A token's chunk `own` + `common`.
  NYBBLE_DEVICE Bits load(const void* cache, const Tile& tile, int key, int own, int common) const {
    const bool wanted = is_wanted(tile.first + key, own + common);
    const Bits* const from = address(cache, tile, key, own);
    return wanted ? from[common] : Bits{};
  }

  NYBBLE_DEVICE void load_keys(const Tile& tile, int octet) {
#pragma unroll
    for (int c = 0; c < kKeyChunks; ++c)
      keys_[octet][c] = load(a_.cache.keys, tile, 8 * octet + g(), t(), 4 * c);
  }

  NYBBLE_DEVICE void load_values(const Tile& tile, int chunk) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      values_[j][chunk] = load(a_.cache.values, tile, key_in_tile(j), g(), 8 * chunk);
  }

  /// Of the tile at `first`. They take the two buffers in turn.
  NYBBLE_DEVICE uint4& codes(int first, int index) const {
    return shared_.codes[static_cast<uint32_t>(first - begin_) / kRoundKeys % 2][index][threadIdx.x];
  }

  /// The `lane` knows where that tile is.
  NYBBLE_DEVICE void request_codes(int first, int lane) const {
    const Tile tile{first, __shfl_sync(~0U, chunks_, lane)};
    const auto request = [&](int index, const void* cache, int key, int chunk) {
      ptx::copy_16_async(ptx::shared_address(&codes(first, index)), address(cache, tile, key, chunk),
                         is_wanted(first + key, chunk) ? 16 : 0);
    };
#pragma unroll
    for (int i = 0; i < kKeyChunks; ++i) request(i, a_.cache.keys, i % 2 * 8 + g(), key_chunk(i & 2));
#pragma unroll
    for (int j = 0; j < 4; ++j) request(4 + j, a_.cache.values, key_in_tile(j), value_chunk(0) & ~1);
    ptx::commit_copies();
  }

  NYBBLE_DEVICE void receive_codes(int first) {
    ptx::wait_for_copies<1>(1);
#pragma unroll
    for (int i = 0; i < kKeyChunks; ++i) {
      const uint4 pair = codes(first, i);
      keys_[i % 2][i & 2] = {pair.x, pair.y}, keys_[i % 2][(i & 2) + 1] = {pair.z, pair.w};
    }
#pragma unroll
    for (int i = 0; i < 4 * kValueChunks; ++i)
      values_[i % 4][i / 4] =
          reinterpret_cast<const uint2*>(&codes(first, 4 + i % 4))[kHasValuePairs ? i / 4 : g() % 2];
  }

  /// Into L2: half of the lanes take a key each, and the others its value.
  NYBBLE_DEVICE void prefetch_tile(const Tile& tile) const {
    const int key = ptx::lane_index() % kTileKeys;
    if (tile.first + key >= end_) return;
    const Bits* const head =
        address(ptx::lane_index() < kTileKeys ? a_.cache.keys : a_.cache.values, tile, key, 0);
#pragma unroll
    for (int chunk = 0; chunk < 4 * kKeyChunks; chunk += 128 / sizeof(Bits)) ptx::prefetch(head + chunk);
  }

  /// Where the next keys follow each other in memory.
  NYBBLE_DEVICE void prefetch_rest(const void* cache) const {
    const int first = begin_ + kRoundKeys;
    if (first >= end_ || a_.cache.token_stride != a_.head_dim) return;
    const int keys =
        min(min(end_ - first, 2 * kRoundKeys), a_.cache.page_tokens - first % a_.cache.page_tokens);
    prefetch_range(
        static_cast<const char*>(cache) + a_.cache_offset(place_.sequence, kv_head_, first) * kElementBytes,
        keys * a_.head_dim * kElementBytes);
  }

  /// Beside the sums there are registers for three quarters of a tile, so each quarter is loaded as another
  /// is done. The lane `next` knows where the next tile is.
  template <Turn kTurn>
  NYBBLE_DEVICE void take_tile(Tile& tile, int next) {
    constexpr bool kLoadsAhead = kTurn != Turn::only && !kFp8;
    const int first = tile.first;
    float products[2][4] = {};
    if constexpr (kFp8) receive_codes(first);
    multiply_keys(newest() - first, products);
    if constexpr (kLoadsAhead && kValueChunks > 1 && kTurn == Turn::later) load_values(tile, 1);
    tile = {first + kRoundKeys, __shfl_sync(~0U, chunks_, next)};
    if constexpr (kLoadsAhead) load_keys(tile, 0);
    if constexpr (kSlices > 1) add_slices((first - begin_) / kRoundKeys % 2, products);
    uint32_t weights[2];
    weigh(first, products, weights);
    add_values(newest() - first, 0, weights);
    if constexpr (kLoadsAhead) load_keys(tile, 1);
    if constexpr (kValueChunks > 1) add_values(newest() - first, 1, weights);
    if constexpr (kLoadsAhead) load_values(tile, 0);
    if constexpr (kFp8 && kTurn != Turn::only) request_codes(first + 2 * kRoundKeys, next + 1);
  }

  /// `newest` is the new token's place in the tile, if it has one there.
  NYBBLE_DEVICE void multiply_keys(int newest, float (&products)[2][4]) {
#pragma unroll
    for (int c = 0; c < kKeyChunks; ++c) {
      const int at = first_channel() / 8 + key_chunk(c);
      const uint4 q = shared_.heads[g() % kHeads][at];
#pragma unroll
      for (int o = 0; o < 2; ++o) {
        uint4 key = Stored::operand(keys_[o][c]);
        if (8 * o + g() == newest) key = shared_.heads[Shared::kKey][at];
        ptx::mma<kOperand>(products[o], {q.x, 0, q.y, 0}, key.x, key.y);
        ptx::mma<kOperand>(products[o], {q.z, 0, q.w, 0}, key.z, key.w);
      }
    }
  }

  NYBBLE_DEVICE void add_slices(int turn, float (&products)[2][4]) const {
    shared_.products[turn][threadIdx.x] = {products[0][0], products[0][1], products[1][0], products[1][1]};
    ptx::sync_warps<kSlices>(static_cast<int>(threadIdx.x / (32 * kSlices)));
    products[0][0] = products[0][1] = products[1][0] = products[1][1] = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float4 part = shared_.products[turn][(threadIdx.x & ~(32 * (kSlices - 1))) + 32 * slice];
      products[0][0] += part.x, products[0][1] += part.y, products[1][0] += part.z, products[1][1] += part.w;
    }
  }

  /// The weights of head g for a tile, below its highest score so far. Earlier sums are brought down to that.
  NYBBLE_DEVICE void weigh(int first, const float (&products)[2][4], uint32_t (&weights)[2]) {
    float scores[4];
    float top = top_;
    const float scale = a_.scale * kLog2E * (kFp8 ? shared_.scales[0] : 1);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      scores[j] = is_seen(first + key_in_tile(j)) ? products[j / 2][j % 2] * scale : -INFINITY;
      top = fmaxf(top, scores[j]);
    }
    top = lane_max<4>(top);
    const float fall = ptx::exp2_flushing(top_ - top);
    top_ = top, total_ *= fall;
#pragma unroll
    for (float& score : scores) score = ptx::exp2_flushing(score - top), total_ += score;
    weights[0] = encode_pair(kOperand, scores[0], scores[1]),
    weights[1] = encode_pair(kOperand, scores[2], scores[3]);
    const float falls[] = {__shfl_sync(~0U, fall, 8 * t()), __shfl_sync(~0U, fall, 8 * t() + 4)};
#pragma unroll
    for (int i = 0; i < 16 * kValueChunks; ++i) sums_[i / 16][i / 4 % 4][i % 4] *= falls[i % 2];
  }

  NYBBLE_DEVICE void add_values(int newest, int chunk, const uint32_t (&weights)[2]) {
    uint4 values[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      values[j] = Stored::operand(values_[j][chunk]);
      if (key_in_tile(j) == newest)
        values[j] = shared_.heads[Shared::kValue][first_channel() / 8 + value_chunk(chunk)];
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const auto word = [&](int j) { return reinterpret_cast<const uint32_t*>(&values[j])[w]; };
      const uint32_t a[] = {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                            __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
      ptx::mma<kOperand>(sums_[chunk][w], a, weights[0], weights[1]);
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
      shared_.sums[warp][2 * t() + h][2 * value_chunk(c) + w / 2] = {s[w][h], s[w][2 + h], s[w + 1][h],
                                                                     s[w + 1][2 + h]};
    }
  }

  /// A warp for each slice of a head, and a lane for four of its channels.
  NYBBLE_DEVICE void finish(int warp) const {
    using Four = Chunks<1, 2>;
    const int head = warp / kSlices, channel = first_channel() + 4 * ptx::lane_index();
    const bool is_live = head < heads_ && channel < a_.head_dim;
    Four gates = {};
    if (a_.gated && is_live)
      gates = Four::load(a_.qkv, {token_, a_.column_of(first_head_ + head) + a_.head_dim + channel});
    if constexpr (kFp8) ptx::wait_for_copies<0>(0), __syncthreads();
    publish(warp);
    __syncthreads();
    if (!is_live) return;

    Partial of_warps[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const float2 weights = shared_.weights[i * kSlices + slice_][head];
      of_warps[i] = {shared_.sums[i * kSlices + slice_][head][ptx::lane_index()], weights.x, weights.y};
    }
    Partial all = Partial::of(of_warps);
    float4* const mailboxes = first_mailbox();
    if (!is_last()) return all.send(mailboxes, split_);
    if (a_.sinks.data != nullptr) all = Partial::of({all, {{}, shared_.sinks[head], 1}});
    all.collect(mailboxes, split_);
    const float scale = __fdividef(kFp8 ? shared_.scales[1] : 1, all.total),
                sums[] = {all.sum.x, all.sum.y, all.sum.z, all.sum.w};
    Four result = Four::of(kType, [&](int, int i) { return sums[i] * scale; });
    if (a_.gated) {
      result = Four::of(kType, [&](int, int i) {
        return produced(ProducerKind::sigmoid_gate, kType, result.at(kType, 0, i), gates.at(kType, 0, i));
      });
    }
    result.store(a_.out, {token_, (first_head_ + head) * a_.head_dim + channel});
  }

  /// Of this item's CTAs. Shared by length, only those that may send have one.
  NYBBLE_DEVICE float4* first_mailbox() const {
    return p_.mail +
           (kCall != Call::plain ? shared_.first_mailbox : int64_t{blockIdx.x} - split_) * kMailboxQuads +
           threadIdx.x;
  }

  const AttendParams& p_;
  const AttentionJob& a_;
  Shared& shared_;
  int split_, token_, kv_head_, first_head_, heads_;
  AttentionJob::Place place_ = {};
  int slice_ = 0;
  uint32_t chunks_ = 0;
  int begin_ = 0, end_ = 0;  // Its tiles' keys.

  Bits keys_[2][kKeyChunks], values_[4][kValueChunks];
  float sums_[kValueChunks][4][4] = {};  // [c][w][2 r + h]: channel 2 w + r of chunk c, of head 2 t + h.
  float top_ = -INFINITY, total_ = 0;    // Of head g; the total is this lane's part.
};

template <DType kType, int kDim, Call kCall, bool kFp8>
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes)
    attend_step(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  release_next_kernel();
  AttendCta<kType, kDim, kCall, kFp8>(params, *reinterpret_cast<AttendShared<kDim, kFp8>*>(shared)).run();
}

template <DType kType, int kDim, bool kFp8>
void launch_step(const AttendParams& params, const Device& device) {
  void (*const kernel)(AttendParams) =
      params.plan.spare_slots > 0                    ? attend_step<kType, kDim, Call::by_length, kFp8>
      : params.appends && !params.a.tokens.is_step() ? attend_step<kType, kDim, Call::draft, kFp8>
                                                     : attend_step<kType, kDim, Call::plain, kFp8>;
  const Launch shape{params.plan.ctas, kAttentionThreads, sizeof(AttendShared<kDim, kFp8>)};
  launch(reinterpret_cast<const void*>(kernel),
         between_products(shape, params.a.qkv.rows, gpu(device.cuda_index)), &params, device);
}

template <int kDim>
void launch_attention(const AttendParams& params, const Device& device) {
  constexpr DType kBf16 = DType::bf16, kF16 = DType::f16;
  void (*const launches[2][2])(const AttendParams&, const Device&) = {
      {launch_step<kBf16, kDim, false>, launch_step<kBf16, kDim, true>},
      {launch_step<kF16, kDim, false>, launch_step<kF16, kDim, true>}};
  launches[params.a.qkv.dtype == kF16][params.a.is_fp8()](params, device);
}

}  // namespace

void attend(const AttentionJob& job, const AttentionPlan& plan, std::byte* mailboxes, const Device& device) {
  const bool has_keys = job.source != KeysAndValues::cached;
  const bool appends = has_keys && (job.tokens.is_step() || job.tokens.rows <= kDecodeTokens);
  if (plan.is_tiled || (has_keys && !appends)) append_to_cache(job, device);
  if (plan.is_tiled) return attend_in_tiles(job, device);
  const AttendParams params{job, plan, reinterpret_cast<float4*>(mailboxes), appends,
                            static_cast<unsigned>(gpu(device.cuda_index).sms)};
  if (job.head_dim <= 64) return launch_attention<64>(params, device);
  if (job.head_dim <= 128) return launch_attention<128>(params, device);
  if (job.head_dim <= 256) return launch_attention<256>(params, device);
  launch_attention<kMaxHeadDim>(params, device);
}

}  // namespace nybble::cuda
