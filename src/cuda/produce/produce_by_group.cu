// A producer, its transforms and their quantisers in one launch.
//
// A group's table (formats/transform.h) is 25 times the size of the values that it turns. So a warp keeps to
// one group of one target, holds that table in shared memory, and takes batches of tokens. A lane has four
// channels of each. The results go to a tile of [channel][8 tokens], from which a transposing ldmatrix gives
// each lane 32 channels of one token: what the quantiser takes.
//
// Each CTA sums a token's squares for itself. A token's maximum is only known after the transform, so the
// CTAs that share a token are then a cluster.
#include "cuda/device/table.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

/// Each has two copies, used in turn, so that one barrier is enough.
struct Reductions {
  float squares[2][kGroupBatch][32], maxima[2][kGroupBatch][32];  // By warp.
  float of_ctas[2][kGroupBatch][kMaxClusterCtas];
};
static_assert(sizeof(Reductions) <= kReductionBytes);

template <DType kType, int kBatch, bool kAligned>
class GroupCta {
 public:
  NYBBLE_DEVICE GroupCta(const GroupParams& params, char* shared)
      : job_(params.job),
        plan_(params.plan),
        target_(job_.targets[target_index()]),
        layout_(params.layouts[target_index()]),
        reductions_(*reinterpret_cast<Reductions*>(shared)),
        warp_(ptx::warp_index()),
        group_(slice() * plan_.warps + warp_),
        tile_(ptx::shared_address(shared) + kReductionBytes + warp_ * plan_.warp_bytes) {}

  NYBBLE_DEVICE void run() {
    const int worker = static_cast<int>(blockIdx.x) / plan_.slices / job_.count;
    release_next_kernel();
    if (worker < plan_.workers) fetch_constants();
    if constexpr (kChains) {
      if (plan_.clustered) ptx::cluster_sync();  // No CTA is written to before it has started.
    }
    wait_for_input();
    if (worker >= plan_.workers) return;
    for (int token = worker * kBatch; token < job_.x.rows; token += plan_.workers * kBatch, parity_ ^= 1) {
      if constexpr (kBatch > 1) prefetch(token + plan_.workers * kBatch);
      const float scale = job_.producer.kind == ProducerKind::rms_norm ? measure(token) : 1;
      Values values = {};
      if (has_group()) gather(token, scale, values);
      if (has_group() && has_transform()) run_table(values);
      fill_tile(values);
      write(token + lane() / 4);
    }
  }

 private:
  using In = Operands<kType, kBatch, 2, kAligned>;
  using Values = float[kBatch][4];

  NYBBLE_DEVICE static int lane() { return ptx::lane_index(); }
  NYBBLE_DEVICE int slice() const { return static_cast<int>(blockIdx.x) % plan_.slices; }
  NYBBLE_DEVICE int target_index() const { return static_cast<int>(blockIdx.x) / plan_.slices % job_.count; }
  NYBBLE_DEVICE bool has_group() const { return group_ * kTransformGroup < job_.x.cols; }
  NYBBLE_DEVICE bool has_transform() const { return target_.transform.data != nullptr; }
  NYBBLE_DEVICE uint32_t table() const { return tile_ + kGroupTileBytes; }
  NYBBLE_DEVICE static Walk walk(int token, int group) {
    return {token, group * kTransformGroup + 4 * lane(), 1, 0};
  }

  template <class T>
  NYBBLE_DEVICE const T* packed(int64_t offset) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(target_.transform.data) + offset);
  }

  /// What does not depend on the previous kernel.
  NYBBLE_DEVICE void fetch_constants() const {
    if (!has_group() || !has_transform()) return;
    const char* from = packed<char>(layout_.table(group_));
    for (int at = 16 * lane(); at < layout_.table_bytes(); at += 512)
      ptx::copy_16_async(table() + at, from + at);
    ptx::commit_copies();
    const int col = walk(0, group_).col;
    ptx::prefetch(packed<float>(0) + col);
    if (const Matrix& weight = job_.producer.norm.weight; col < weight.cols) {
      ptx::prefetch(static_cast<const uint16_t*>(weight.data) + col);
    }
  }

  /// A batch of one input is 16 lines of 128 bytes.
  NYBBLE_DEVICE void prefetch(int token) const {
    const Matrix& m = lane() < 16 ? job_.x : job_.producer.other;
    const int row = token + lane() % 16 / 2, col = group_ * kTransformGroup + lane() % 2 * 64;
    if (row < m.rows && col < m.cols)
      ptx::prefetch(static_cast<const uint16_t*>(m.data) + row * m.stride + col);
  }

  /// Combines one value of each warp, for the token of this lane's quad.
  template <class Combine>
  NYBBLE_DEVICE float over_warps(const float (&by_warp)[kGroupBatch][32], Combine combine) const {
    __syncthreads();
    float total = 0;
    for (int warp = lane() % 4; warp < plan_.warps; warp += 4)
      total = combine(total, by_warp[lane() / 4 % kBatch][warp]);
    total = combine(total, __shfl_xor_sync(~0U, total, 1));
    return combine(total, __shfl_xor_sync(~0U, total, 2));
  }

  /// Quad i gets the inverse_rms() of the batch's token i.
  NYBBLE_DEVICE float measure(int token) const {
    constexpr int kGroups = kBatch == 1 ? 4 : 1;  // Loaded together.
    const Norm& norm = job_.producer.norm;
    float squares[kBatch] = {};
#pragma unroll 1
    for (int group = warp_; group * kTransformGroup < job_.x.cols; group += kGroups * plan_.warps) {
      Walk chunks = walk(token, group);
      if (kBatch == 1) chunks.row_step = 0, chunks.col_step = plan_.warps * kTransformGroup;
      const Operands<kType, kBatch * kGroups, 2, kAligned> in(job_, chunks);
      in.template add_squares<ProducerKind::rms_norm>(norm.style, squares);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float sum = lane_sum<32>(squares[i]);
      if (lane() == 0) reductions_.squares[parity_][i][warp_] = sum;
    }
    return inverse_rms(over_warps(reductions_.squares[parity_], [](float a, float b) { return a + b; }),
                       job_.x.cols, norm.epsilon);
  }

  NYBBLE_DEVICE typename In::Values produce(int token, int group, float scale) const {
    const auto& [kind, other, norm, sum] = job_.producer;
    const bool gated = kind == ProducerKind::gated_norm, stores = group == group_ && target_index() == 0;
    const In in(job_, walk(token, group));
    const auto weights = Chunks<1, 2>::load<kAligned>(norm.weight, walk(0, gated ? 0 : group));
    float scales[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (kind == ProducerKind::rms_norm) scales[i] = __shfl_sync(~0U, scale, 4 * i);
    }
    if (gated) {
      in.template add_squares<ProducerKind::gated_norm>(norm.style, scales);
#pragma unroll
      for (float& total : scales) total = inverse_rms(lane_sum<32>(total), kGatedNormChannels, norm.epsilon);
    }
    if (stores && sum.data != nullptr) in.sum().template store<kAligned>(sum, walk(token, group));
    const auto result = in.result(kind, norm.style, weights, scales);
    if (stores) result.template store<kAligned>(job_.plain, walk(token, group));
    return result;
  }

  /// Everything before the table. A block that is wider than a group, or lies across two, has each of its
  /// warps produce all of it.
  NYBBLE_DEVICE void gather(int token, float scale, Values& values) const {
    int first = group_, last = group_;
    if (const int block = layout_.block; block > 0) {
      const int end = lesser((group_ + 1) * kTransformGroup, static_cast<int>(job_.x.cols));
      first = group_ * kTransformGroup / block * block / kTransformGroup;
      last = (round_up(end, block) - 1) / kTransformGroup;
    }
#pragma unroll 1
    for (int group = first; group <= last; ++group) {
      const float4 four = has_transform() ? packed<float4>(0)[group * 32 + lane()] : float4{1, 1, 1, 1};
      const float scales[] = {four.x, four.y, four.z, four.w};
      const auto source = produce(token, group, scale);
      if (layout_.has_matrix) {
        add_matrix_rows(group, source, values);
        continue;
      }
      const float sign = __popc((group - first) & (group_ - first)) % 2 == 0 ? 1 : -1;
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) {
        values[i / 4][i % 4] =
            fmaf(source.at(kType, i / 4, i % 4), sign * scales[i % 4], values[i / 4][i % 4]);
      }
    }
  }

  NYBBLE_DEVICE void add_matrix_rows(int group, const typename In::Values& source, Values& values) const {
    const int block = layout_.block, col = walk(0, group_).col;
    const int end = lesser((group + 1) * kTransformGroup, static_cast<int>(job_.x.cols));
    const float* matrix = packed<float>(layout_.matrix());
    int start = group * kTransformGroup / block * block;  // Of the block that holds k.
#pragma unroll 2
    for (int k = group * kTransformGroup; k < end; ++k) {
      if (k == start + block) start = k;
      const float scale = packed<float>(0)[k];
      float row[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int j = col + e - start;
        row[e] = j >= 0 && j < block ? matrix[int64_t{k - start} * block + j] * scale : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t pair =
            __shfl_sync(~0U, k % 4 < 2 ? source.words[i][0] : source.words[i][1], k / 4 % 32);
        const float value = decode_half(kType, pair >> k % 2 * 16, 0);
#pragma unroll
        for (int e = 0; e < 4; ++e) values[i][e] = fmaf(value, row[e], values[i][e]);
      }
    }
  }

  NYBBLE_DEVICE void run_table(Values& values) const {
    ptx::wait_for_copies<0>(0);
    __syncwarp();
    uint32_t step = table() + kTableSteps;
#pragma unroll 1
    for (int left = layout_.steps; left > 0; --left, step += kStepBytes) {
      const TableStep turns{ptx::shared<float4>(step + 16 * lane()),
                            {ptx::shared<uint16_t>(step + kStepRoutes + 2 * lane())}};
#pragma unroll
      for (auto& four : values) turns.turn_pairs(four);
      if (left == 1) break;
#pragma unroll
      for (auto& four : values) turns.send(four);
    }
    const float4 factors = ptx::shared<float4>(table() + 16 * lane());
#pragma unroll
    for (auto& v : values) v[0] *= factors.x, v[1] *= factors.y, v[2] *= factors.z, v[3] *= factors.w;
  }

  /// The twist keeps both of read_tile()'s orders free of bank conflicts.
  NYBBLE_DEVICE uint32_t tile_row(uint32_t channel) const {
    return tile_ + 16 * (channel ^ ((channel >> 2 ^ channel >> 4) & 6));
  }

  NYBBLE_DEVICE void fill_tile(const Values& values) const {
    const uint32_t channels = has_group() && has_transform()
                                  ? ptx::shared<uint32_t>(table() + kTableChannels + 4 * lane())
                                  : 0x03020100 + 0x04040404 * lane();
    const auto rows =
        Chunks<4, 4>::of(kType, [&](int e, int i) { return i < kBatch ? values[i % kBatch][e] : 0; });
    __syncwarp();
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      ptx::shared<uint4>(tile_row(channels >> 8 * e & 0xFF)) = reinterpret_cast<const uint4&>(rows.words[e]);
    }
    __syncwarp();
  }

  /// Lane t of a quad gets, as chunk i, the 8 channels from t x lane_step + i x chunk_step.
  NYBBLE_DEVICE Chunks<4, 4> read_tile(int lane_step, int chunk_step) const {
    Chunks<4, 4> chunks;
    const int first = lane() % 8 / 2 * lane_step + lane() / 8 * 2 + lane() % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::load_matrices_transposed(chunks.words[i], tile_row(first + i * chunk_step));
    return chunks;
  }

  NYBBLE_DEVICE void write(int token) const {
    const bool wanted = lane() / 4 < kBatch && token < job_.x.rows && has_group();
    const int col = group_ * kTransformGroup;
    if (target_.values.data != nullptr) {
      const Chunks<4, 4> chunks = read_tile(8, 32);
      if (wanted) chunks.template store<kAligned>(target_.values, {token, col + lane() % 4 * 8, 0, 32});
    }
    const InputQuantizer& q = target_.quantizer;
    if (q.out == nullptr) return;
    InputRun run;
    to_run(read_tile(32, 8), kType, run);
    const float piece_max = lane_max<4>(run_max(run));
    const float outer = q.token_scale(q.measures_tokens() ? token_max(piece_max) : 0);
    if (wanted) q.write_any(token, col + lane() % 4 * kInputRun, run, outer, piece_max);
  }

  NYBBLE_DEVICE float token_max(float of_warp) const {
    const int quad = lane() / 4;
    if (lane() % 4 == 0) reductions_.maxima[parity_][quad][warp_] = of_warp;
    float top = over_warps(reductions_.maxima[parity_], [](float a, float b) { return fmaxf(a, b); });
    if constexpr (kChains) {
      if (!plan_.clustered) return top;
      const float* of_ctas = reductions_.of_ctas[parity_][quad];
      for (int rank = lane() % 4; warp_ == 0 && rank < plan_.slices; rank += 4) {
        ptx::store_in(rank, ptx::shared_address(of_ctas + slice()), top);
      }
      __syncwarp();
      ptx::cluster_sync();
      for (int rank = 0; rank < plan_.slices; ++rank) top = fmaxf(top, of_ctas[rank]);
    }
    return top;
  }

  const Prologue& job_;
  const GroupPlan& plan_;
  const Target& target_;
  const TransformLayout& layout_;
  Reductions& reductions_;
  int warp_, group_;
  uint32_t tile_;
  int parity_ = 0;
};

template <DType kType, int kBatch, bool kAligned>
__global__ void __launch_bounds__(kMaxGroupWarps * 32, 1)
    by_group(const __grid_constant__ GroupParams params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
#ifdef __CUDA_ARCH__
  if (!kChains && params.plan.clustered) __trap();  // A build without sm_90 code, on Hopper.
#endif
  GroupCta<kType, kBatch, kAligned>(params, shared).run();
}

}  // namespace

void produce_by_group(const Prologue& job, const GroupPlan& plan, const Device& device) {
  constexpr DType kBf16 = DType::bf16, kF16 = DType::f16;
  void (*const kernels[2][3])(GroupParams) = {
      {by_group<kBf16, 1, false>, by_group<kBf16, 1, true>, by_group<kBf16, kGroupBatch, true>},
      {by_group<kF16, 1, false>, by_group<kF16, 1, true>, by_group<kF16, kGroupBatch, true>}};
  const GroupParams params(job, plan);
  const Launch shape{.blocks = plan.slices * job.count * plan.workers,
                     .threads = 32 * plan.warps,
                     .shared_bytes = kReductionBytes + plan.warps * plan.warp_bytes,
                     .cluster = plan.clustered ? plan.slices : 1};
  launch(reinterpret_cast<const void*>(kernels[job.x.dtype == kF16][plan.batch > 1 ? 2 : job.is_aligned()]),
         between_products(shape, job.x.rows, gpu(device.cuda_index)), &params, device);
}

}  // namespace nybble::cuda
