// A prompt's attention on Hopper, by the scheme of FlashAttention-3 (Shah et al., 2024).
//
// A run's queries are rows in the order [token][head of the group], so that 128 of them share their keys. One
// warpgroup gathers tiles of keys and of values from the cache's pages into a ring, and expands them if they
// are FP8. Two others have 64 rows each. They take turns at the tensor cores: while one starts the scores of
// tile j and the values of tile j - 1, the other does its softmax. So the ring's order is K0 K1 V0 K2 V1 ...
//
// In shared memory, a tile is panels of 64 channels, whose rows of 128 bytes have the copy engine's swizzle.
#include "cuda/device/wgmma.cuh"
#include "cuda/mixers/cached.cuh"
#include "cuda/mixers/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kRows = 128, kGroupRows = 64, kGroupThreads = 128, kPanelChannels = 64;

template <int kDim>
struct TileLayout {
  static constexpr int kPanels = kDim / kPanelChannels, kKeys = kDim > 128 ? 64 : 128,
                       kStages = kDim > 128 ? 5 : 6;
  static constexpr int kQueryPanel = kRows * 128, kKeyPanel = kKeys * 128, kStageBytes = kPanels * kKeyPanel;
  static constexpr int kRing = kPanels * kQueryPanel, kBarriers = kRing + kStages * kStageBytes;
  static constexpr int kBytes = kBarriers + 16 * kStages;
};

NYBBLE_DEVICE uint32_t swizzled(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

/// As Ring, but its stages leave no room for barriers between them.
template <int kDim>
class TileRing : TileLayout<kDim> {
 public:
  NYBBLE_DEVICE explicit TileRing(uint32_t shared) : shared_(shared) {}

  NYBBLE_DEVICE uint32_t stage() const { return shared_ + this->kRing + index_ * this->kStageBytes; }
  NYBBLE_DEVICE uint32_t full() const { return shared_ + this->kBarriers + 16 * index_; }
  NYBBLE_DEVICE uint32_t empty() const { return full() + 8; }
  NYBBLE_DEVICE void wait_until_full() const { ptx::barrier_wait(full(), parity_); }
  NYBBLE_DEVICE void wait_until_empty() const { ptx::barrier_wait(empty(), parity_ ^ 1); }

  NYBBLE_DEVICE void advance() {
    if (++index_ == this->kStages) index_ = 0, parity_ ^= 1;
  }

 private:
  uint32_t shared_;
  int index_ = 0, parity_ = 0;
};

/// The index of a run's first CTA among those of a KV head. It leaves every run enough of them.
NYBBLE_HD int first_cta(const AttentionJob& a, int run, int first_row) {
  return static_cast<int>(int64_t{first_row} * (a.heads / a.kv_heads) / kRows) + run;
}

/// What a CTA has to do. Later rows see more keys, so they start first.
struct QueryTile {
  TokenRun run;
  int kv_head, group, first, count;  // The last two are its rows, within the run's.
  int first_key, end_key;

  NYBBLE_DEVICE explicit QueryTile(const AttentionJob& a) : group(a.heads / a.kv_heads) {
    const int each = static_cast<int>(gridDim.x) / a.kv_heads,
              own = each - 1 - static_cast<int>(blockIdx.x) % each;
    int low = 0;
    for (int high = a.tokens.batch.runs; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_cta(a, middle, a.tokens.run(middle).first_row) <= own ? low : high) = middle;
    }
    run = a.tokens.run(low), kv_head = static_cast<int>(blockIdx.x) / each;
    run.first_position = ptx::uniform(run.first_position);
    first = ptx::uniform((own - first_cta(a, low, run.first_row)) * kRows);
    count = ptx::uniform(first < 0 ? 0 : min(run.rows * group - first, kRows));
    first_key = a.first_seen(position(0)), end_key = position(count - 1) + 1;
  }

  NYBBLE_DEVICE int position(int row) const {
    return run.first_position + (first + min(row, count - 1)) / group;
  }
  NYBBLE_DEVICE int token(int row) const { return run.first_row + (first + row) / group; }
  NYBBLE_DEVICE int head(int row) const { return kv_head * group + (first + row) % group; }
};

template <DType kType, int kDim, bool kFp8>
class TileLoader : TileLayout<kDim> {
 public:
  NYBBLE_DEVICE TileLoader(const AttentionJob& a, const QueryTile& tile, uint32_t shared)
      : a_(a), tile_(tile), ring_(shared) {}

  NYBBLE_DEVICE void run() {
    int first = tile_.first_key / kKeys * kKeys;
    uint32_t pages = pages_from(first), next = pages_from(first + kKeys);
    wait_for_input();
    load(a_.cache.keys, first, pages);
#pragma unroll 1
    for (; first < tile_.end_key; first += kKeys) {
      const uint32_t later = pages_from(first + 2 * kKeys);
      if (first + kKeys < tile_.end_key) load(a_.cache.keys, first + kKeys, next);
      load(a_.cache.values, first, pages);
      pages = next, next = later;
    }
    if constexpr (!kFp8) ptx::wait_for_copies<0>(0), announce(landing_);
  }

 private:
  using TileLayout<kDim>::kKeys, TileLayout<kDim>::kPanels, TileLayout<kDim>::kKeyPanel;
  using Bits = typename Cached<kType, kFp8>::Bits;
  static constexpr int kPages = kKeys / kPageTokens, kLines = ceil_div(kDim * int{sizeof(Bits)} / 8, 128);

  NYBBLE_DEVICE static int key() { return static_cast<int>(threadIdx.x) % kGroupThreads / 8; }
  NYBBLE_DEVICE static int piece() { return static_cast<int>(threadIdx.x) % 8; }

  /// Lane i gets where keys 16 i and on begin, in chunks of eight channels.
  NYBBLE_DEVICE uint32_t pages_from(int first) const {
    const int position = min(first + ptx::lane_index() % kPages * kPageTokens, tile_.end_key - 1);
    return a_.cache_offset(tile_.run.sequence, tile_.kv_head, position / kPageTokens * kPageTokens) / 8;
  }

  NYBBLE_DEVICE static void announce(uint32_t full) {
    ptx::fence_bulk_copies();
    ptx::barrier_arrive_if(full != 0, full);
  }

  /// Calls visit(page, line, address, whether it is wanted) for 16 bytes of every 128, of one key in each 16.
  /// What no row sees could be NaN, and is to be loaded as zeros.
  template <class Visit>
  NYBBLE_DEVICE void for_each_load(const void* cache, int first, uint32_t pages, const Visit& visit) const {
    constexpr int kChunks = 16 / sizeof(Bits);
    const Bits* const own =
        static_cast<const Bits*>(cache) + key() * (a_.cache.token_stride / 8) + kChunks * piece();
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      const int position = first + page * kPageTokens + key();
      const Bits* const from = own + __shfl_sync(~0U, pages, page);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const bool has_channels = 8 * kChunks * (8 * line + piece()) < a_.head_dim;
        visit(page, line, from + 8 * kChunks * line,
              position >= tile_.first_key && position < tile_.end_key && has_channels);
      }
    }
  }

  NYBBLE_DEVICE void load(const void* cache, int first, uint32_t pages) {
    if constexpr (kFp8) {
      expand(cache, first, pages);
    } else {
      const uint32_t to = ring_.stage() + swizzled(key(), piece());
      ring_.wait_until_empty();
      for_each_load(cache, first, pages, [&](int page, int panel, const Bits* from, bool wanted) {
        ptx::copy_16_async(to + panel * kKeyPanel + page * kPageTokens * 128, from, wanted ? 16 : 0);
      });
      ptx::commit_copies();
      ptx::wait_for_copies<1>(1), announce(landing_);
      landing_ = ring_.full();
    }
    ring_.advance();
  }

  /// A line of codes fills two panels. Those of the second store their later chunk first, to use other banks.
  NYBBLE_DEVICE void expand(const void* cache, int first, uint32_t pages) const {
    uint4 codes[kPages][kLines];
    for_each_load(cache, first, pages, [&](int page, int line, const Bits* from, bool wanted) {
      codes[page][line] = wanted ? __ldcg(reinterpret_cast<const uint4*>(from)) : uint4{};
    });
    const int panel = piece() / 4;
    const uint32_t to = ring_.stage() + panel * kKeyPanel + swizzled(key(), piece() % 4 * 2 + panel);
    ring_.wait_until_empty();
#pragma unroll
    for (int i = 0; i < 2 * kPages * kLines; ++i) {
      const int page = i / 2 / kLines, line = i / 2 % kLines;
      const auto [a, b, c, d] = codes[page][line];
      const uint4 values = Cached<kType, true>::operand(i % 2 == panel ? uint2{a, b} : uint2{c, d});
      if (panel < kPanels)
        ptx::shared<uint4>((to ^ i % 2 * 16) + 2 * line * kKeyPanel + page * kPageTokens * 128) = values;
    }
    announce(ring_.full());
  }

  const AttentionJob& a_;
  const QueryTile& tile_;
  TileRing<kDim> ring_;
  uint32_t landing_ = 0;  // The barrier of the tile whose copies are still in flight.
};

/// A warpgroup's 64 rows. In its arrays of F32, [4 j + 2 r + i] is column 8 j + 2 t + i of the lane's row r.
template <DType kType, int kDim, bool kFp8>
class TileMultiplier : TileLayout<kDim> {
 public:
  // The caller has the arrays, since the compiler would not keep so large an object in registers.
  using Scores = float[TileLayout<kDim>::kKeys / 2];
  using Sums = float[kDim / 2];

  NYBBLE_DEVICE TileMultiplier(const AttentionJob& a, const QueryTile& tile, uint32_t shared, int group,
                               Scores& scores, Sums& sums)
      : a_(a),
        tile_(tile),
        ring_(shared),
        queries_(shared + group * kGroupRows * 128),
        group_(group),
        scores_(scores),
        sums_(sums) {
    scale_ = a.scale * kLog2E * a.key_scale(tile.kv_head);
  }

  NYBBLE_DEVICE void run() {
    const int positions[] = {tile_.position(row(0)), tile_.position(row(1))};
    const int seen_by_all = a_.first_seen(tile_.end_key - 1), end_for_all = tile_.position(0) + 1;
    const auto weigh_tile = [&](int first) {
      if (first < seen_by_all || first + kKeys > end_for_all) mask(first, positions);
      weigh();
    };
    wait_for_input();
    load_queries();
    if (group_ == 1) pass_turn();

    int first = tile_.first_key / kKeys * kKeys;
    const uint32_t first_keys = start_scores();
    ptx::wgmma_wait<0>(), ptx::hold(scores_), release(first_keys);
    weigh_tile(first), round_weights();
#pragma unroll 1
    for (first += kKeys; first < tile_.end_key; first += kKeys) {
      await_turn();
      const uint32_t keys = start_scores(), values = start_values();
      pass_turn();
      ptx::wgmma_wait<1>(), ptx::hold(scores_), release(keys);
      weigh_tile(first);
      ring_.wait_until_full();  // This loop also keeps ptxas from moving the next wait above the softmax.
      ptx::wgmma_wait<0>(), ptx::hold(sums_), ptx::hold(weights_), release(values);
      round_weights();
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) sums_[i] *= falls_[i / 2 % 2];
    }
    start_values();
    if (group_ == 0) await_turn();  // It matches the other's last.
    ptx::wgmma_wait<0>(), ptx::hold(sums_), ptx::hold(weights_);
    finish(0), finish(1);
  }

 private:
  using TileLayout<kDim>::kKeys, TileLayout<kDim>::kKeyPanel, TileLayout<kDim>::kQueryPanel;
  static constexpr DType kOperand = Cached<kType, kFp8>::kOperand;
  static constexpr float kNoScore = -1e30F;  // Finite, so that a row that has seen nothing yet stays at zero.

  NYBBLE_DEVICE static int thread() { return static_cast<int>(threadIdx.x) % kGroupThreads; }
  NYBBLE_DEVICE static int column() { return ptx::lane_index() % 4 * 2; }
  NYBBLE_DEVICE int row(int r) const {
    return group_ * kGroupRows + thread() / 32 * 16 + ptx::lane_index() / 4 + 8 * r;
  }

  NYBBLE_DEVICE void await_turn() const { ptx::sync_warps<8>(2 + group_); }
  NYBBLE_DEVICE void pass_turn() const { ptx::arrive_at_warps<8>(3 - group_); }
  NYBBLE_DEVICE static void release(uint32_t empty) { ptx::barrier_arrive_if(ptx::lane_index() == 0, empty); }

  /// Of a row's query, and then of its result.
  NYBBLE_DEVICE uint16_t* place_of(int row) const {
    return static_cast<uint16_t*>(a_.out.data) + tile_.token(row) * a_.out.stride +
           tile_.head(row) * a_.head_dim;
  }

  NYBBLE_DEVICE void load_queries() const {
    const int own = thread() / 2, in_tile = group_ * kGroupRows + own;
    const auto* const query = reinterpret_cast<const Eight*>(place_of(in_tile));
    Eight values[kDim / 16];
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const int channel = 16 * i + thread() % 2 * 8;
      values[i] = in_tile < tile_.count && channel < a_.head_dim ? query[channel / 8] : Eight{};
    }
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i)
      ptx::shared<uint4>(queries_ + i / 4 * kQueryPanel + swizzled(own, i % 4 * 2 + thread() % 2)) =
          Cached<kType, kFp8>::query(values[i]);
    ptx::fence_bulk_copies();
    ptx::sync_warpgroup(group_);
  }

  /// Both start a product on the ring's next stage, and return the barrier that releases it.
  template <class Start>
  NYBBLE_DEVICE uint32_t on_next_stage(const Start& start) {
    const uint32_t empty = ring_.empty();
    ring_.wait_until_full();
    ptx::wgmma_fence(), start(ring_.stage()), ptx::wgmma_commit();
    ring_.advance();
    return empty;
  }

  NYBBLE_DEVICE uint32_t start_scores() {
    return on_next_stage([&](uint32_t keys) {
#pragma unroll
      for (int k = 0; k < kDim / 16; ++k) {
        ptx::wgmma_shared<kOperand>(scores_, (queries_ + k / 4 * kQueryPanel + k % 4 * 32) / 16,
                                    (keys + k / 4 * kKeyPanel + k % 4 * 32) / 16, k > 0);
      }
    });
  }

  NYBBLE_DEVICE uint32_t start_values() {
    ptx::hold(sums_), ptx::hold(weights_);
    return on_next_stage([&](uint32_t values) {
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k)
        ptx::wgmma_transposed<kOperand, kKeyPanel>(sums_, weights_[k], (values + k * 16 * 128) / 16);
    });
  }

  NYBBLE_DEVICE void mask(int first, const int (&positions)[2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const uint32_t age = positions[i / 2 % 2] - (first + column() + i / 4 * 8 + i % 2);
      if (age >= a_.window) scores_[i] = -INFINITY;
    }
  }

  /// Turns the scores into weights below each row's highest score so far.
  NYBBLE_DEVICE void weigh() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = tops_[r], total = 0;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) top = fmaxf(top, scores_[i / 2 * 4 + 2 * r + i % 2]);
      top = lane_max<4>(top);
      falls_[r] = ptx::exp2_flushing((tops_[r] - top) * scale_), tops_[r] = top;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores_[i / 2 * 4 + 2 * r + i % 2];
        score = ptx::exp2_flushing(fmaf(score, scale_, -top * scale_)), total += score;
      }
      totals_[r] = fmaf(totals_[r], falls_[r], total);
    }
    ptx::hold(scores_);
  }

  NYBBLE_DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      weights_[i / 4][i % 4] = encode_pair(kOperand, scores_[2 * i], scores_[2 * i + 1]);
  }

  NYBBLE_DEVICE void finish(int r) const {
    float total = lane_sum<4>(totals_[r]);
    if (row(r) >= tile_.count) return;
    const int token = tile_.token(row(r)), head = tile_.head(row(r));
    if (a_.sinks.data != nullptr)
      total += ptx::exp2_flushing(float_at(a_.sinks, 0, head) * kLog2E - tops_[r] * scale_);
    const float scale = a_.value_scale(tile_.kv_head) / total;
    auto* const out = place_of(row(r)) + column();
    const auto* const gates = static_cast<const uint16_t*>(a_.qkv.data) + token * a_.qkv.stride +
                              a_.column_of(head) + a_.head_dim + column();
    uint32_t pairs[kDim / 8];
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j)
      pairs[j] = encode_pair(kType, sums_[4 * j + 2 * r] * scale, sums_[4 * j + 2 * r + 1] * scale);
    if (a_.gated) {
#pragma unroll
      for (int j = 0; j < kDim / 8; ++j) {
        const uint32_t gate = 8 * j < a_.head_dim ? *reinterpret_cast<const uint32_t*>(gates + 8 * j) : 0;
        const auto gated = [&](int i) {
          return produced(ProducerKind::sigmoid_gate, kType, decode_half(kType, pairs[j], i),
                          decode_half(kType, gate, i));
        };
        pairs[j] = encode_pair(kType, gated(0), gated(1));
      }
    }
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      if (8 * j < a_.head_dim) *reinterpret_cast<uint32_t*>(out + 8 * j) = pairs[j];
    }
  }

  const AttentionJob& a_;
  const QueryTile& tile_;
  TileRing<kDim> ring_;
  uint32_t queries_;
  int group_;
  float scale_;

  Scores& scores_;
  Sums& sums_;
  uint32_t weights_[kKeys / 16][4];
  float tops_[2] = {kNoScore, kNoScore}, totals_[2] = {}, falls_[2];  // A total is this lane's part.
};

template <DType kType, int kDim, bool kFp8>
__global__ void __launch_bounds__(3 * kGroupThreads, 1) attend_tile(const __grid_constant__ AttentionJob a) {
  extern __shared__ __align__(1024) char panels[];  // NOLINT(bugprone-dynamic-static-initializers)
  const uint32_t shared = ptx::uniform(ptx::shared_address(panels));
  release_next_kernel();
  const QueryTile tile(a);
  if (tile.count <= 0) return;
  if (threadIdx.x < TileLayout<kDim>::kStages) {
    const uint32_t full = shared + TileLayout<kDim>::kBarriers + 16 * threadIdx.x;
    ptx::barrier_init(full, kGroupThreads), ptx::barrier_init(full + 8, 2 * kGroupThreads / 32);
  }
  __syncthreads();
  if (const int group = ptx::warp_index() / 4; group == 2) {
    ptx::keep_only_registers<72>();
    TileLoader<kType, kDim, kFp8>(a, tile, shared).run();
  } else {
    ptx::take_registers<216>();
    using Multiplier = TileMultiplier<kType, kDim, kFp8>;
    typename Multiplier::Scores scores = {};
    typename Multiplier::Sums sums = {};
    Multiplier(a, tile, shared, group, scores, sums).run();
  }
}

template <int kDim>
void launch_tiles(const AttentionJob& job, const Device& device) {
  void (*const kernels[2][2])(AttentionJob) = {
      {attend_tile<DType::bf16, kDim, false>, attend_tile<DType::bf16, kDim, true>},
      {attend_tile<DType::f16, kDim, false>, attend_tile<DType::f16, kDim, true>}};
  launch(reinterpret_cast<const void*>(kernels[job.qkv.dtype == DType::f16][job.is_fp8()]),
         {.blocks = job.kv_heads * first_cta(job, job.tokens.batch.runs, job.tokens.rows),
          .threads = 3 * kGroupThreads,
          .shared_bytes = TileLayout<kDim>::kBytes,
          .overlap = true},
         &job, device);
}

}  // namespace

void attend_in_tiles(const AttentionJob& job, const Device& device) {
  (job.head_dim <= 64    ? launch_tiles<64>
   : job.head_dim <= 128 ? launch_tiles<128>
                         : launch_tiles<kMaxTiledDim>)(job, device);
}

}  // namespace nybble::cuda
