// A router for the few tokens of a step: the norm and the logits in one launch, and the choice in another.
//
// All that counts is the time from the stream's arrival to the last logit. So a CTA has one token and a few
// rows of the router, which it copies while the previous kernel still runs, and repeats the token's norm.
#include "cuda/device/token.cuh"
#include "cuda/experts/choice.cuh"
#include "cuda/experts/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = kTokenThreads / 32, kMaxRows = 64;

struct ScoreParams {
  Scoring job;
  int ctas;                    // Those that work.
  int groups, group_rows;      // A token's CTAs, and the rows of each.
  int prefetched[kMostParts];  // Bytes of each of the next weights, by each CTA.
};

/// The rows follow it, as they lie in memory. A thread copies only what it reads.
struct alignas(16) ScoreShared {
  float slots[kWarps];
  float sums[kMaxRows][kWarps];
};

NYBBLE_HD int rows_of(const Scoring& job) { return static_cast<int>(job.weight.rows + job.shared_gate.rows); }

/// Each CTA takes the start of its share, so that all those of the next layer find some of theirs.
NYBBLE_DEVICE void prefetch_next_weights(const ScoreParams& p) {
#pragma unroll
  for (int i = 0; i < kMostParts; ++i) {
    const auto [data, count] = p.job.next_weights[i];
    const int64_t share = static_cast<uint32_t>(count / 16) / p.ctas * 16;
    prefetch_range(static_cast<const char*>(data) + blockIdx.x * share, p.prefetched[i]);
  }
}

template <DType kType, DType kWeights, int kTurns>
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes) score(const __grid_constant__ ScoreParams p) {
  extern __shared__ __align__(16) char memory[];  // NOLINT(bugprone-dynamic-static-initializers)
  using Token = Chunks<kTurns, 4>;
  constexpr int kBytes = size_of(kWeights);
  auto& shared = *reinterpret_cast<ScoreShared*>(memory);
  const Scoring& job = p.job;
  const int group = static_cast<int>(blockIdx.x) % p.groups, cols = static_cast<int>(job.x.cols);
  const int first = group * p.group_rows, rows = min(p.group_rows, rows_of(job) - first);
  const Walk walk = walk_along(blockIdx.x / p.groups);
  release_next_kernel();
  if (blockIdx.x >= p.ctas) return keep_place();

  char* const staged = memory + sizeof(ScoreShared);
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    const char* from = first + row < job.weight.rows ? static_cast<const char*>(job.weight.data) +
                                                           (first + row) * job.weight.stride * kBytes
                                                     : static_cast<const char*>(job.shared_gate.data);
    for (int col = walk.col; col < cols; col += kTokenTurn) {
#pragma unroll
      for (int at = 0; at < 8 * kBytes; at += 16)
        ptx::copy_16_async(ptx::shared_address(staged + (row * cols + col) * kBytes + at),
                           from + col * kBytes + at);
    }
  }
  ptx::commit_copies();
  const Token weights = Token::load(job.norm.weight, walk_along(0));
  ptx::wait_for_copies<0>(0);

  if (ptx::warp_index() == 0) prefetch_next_weights(p);
  wait_for_input();
  Token x = Token::load(job.x, walk);
  if (job.norm.weight.data != nullptr) {
    x = normalise_token<kType>(x, job.norm, weights, shared.slots);
    if (group == 0) x.store(job.normed, walk);
  }
#pragma unroll 4
  for (int row = 0; row < rows; ++row) {
    float sums[2] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int col = walk.col + turn * kTokenTurn;
      if (col >= cols) break;
      const auto words =
          *reinterpret_cast<const Chunks<kBytes / 2, 4>*>(staged + (row * cols + col) * kBytes);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float weight = 0;
        if constexpr (kBytes == 4) {
          weight = float_of(words.words[i / 4][i % 4]);
        } else {
          weight = words.at(kType, 0, i);
        }
        sums[i % 2] = fmaf(weight, x.at(kType, turn, i), sums[i % 2]);
      }
    }
    ptx::store_shared_if(ptx::lane_index() == 0, ptx::shared_address(&shared.sums[row][threadIdx.x / 32]),
                         lane_sum<32>(sums[0] + sums[1]));
  }
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= rows) return;
  float logit = 0;
#pragma unroll
  for (const float sum : shared.sums[threadIdx.x]) logit += sum;
  static_cast<float*>(job.logits.data)[walk.row * job.logits.stride + first + threadIdx.x] = logit;
}

template <DType kType>
const void* score_kernel(const Scoring& job) {
  void (*const kernels[2][2])(ScoreParams) = {{score<kType, kType, 2>, score<kType, kType, 4>},
                                              {score<kType, DType::f32, 2>, score<kType, DType::f32, 4>}};
  return reinterpret_cast<const void*>(kernels[job.weight.dtype == DType::f32][job.x.cols > 2 * kTokenTurn]);
}

struct ChooseParams {
  ExpertChoice choice;
  Chosen chosen;
};

/// A warp for each token.
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes) choose(const __grid_constant__ ChooseParams p) {
  const auto& [choice, chosen] = p;
  release_next_kernel();
  if (blockIdx.x >= choice.logits.rows) return keep_place();
  WarpChoice::prefetch(choice);
  wait_for_input();
  const int64_t token = blockIdx.x + int64_t{ptx::warp_index()} * gridDim.x;
  if (token >= choice.logits.rows) return;
  const WarpChoice own(choice, token);
  const int expert = own.expert();
  const float weight = own.weight(expert);
  if (ptx::lane_index() >= choice.choices) return;
  chosen.ids[token * choice.choices + ptx::lane_index()] = expert;
  chosen.weights[token * choice.choices + ptx::lane_index()] = weight;
}

}  // namespace

bool score_at_once(const Scoring& job, bool launches, const Device& device) {
  // What memory can deliver between this launch's start and the experts' first loads.
  constexpr int64_t kPrefetchedBytes = 10'000'000;
  const Gpu& card = gpu(device.cuda_index);
  const int64_t tokens = job.x.rows, cols = job.x.cols;
  if (tokens > std::min(kDecodeTokens, card.sms) || cols > int64_t{4} * kTokenTurn || cols % 8 != 0)
    return false;
  const int group_rows = ceil_div(rows_of(job), card.sms / static_cast<int>(tokens));
  const auto bytes = static_cast<int>(sizeof(ScoreShared) + group_rows * cols * size_of(job.weight.dtype));
  if (group_rows > kMaxRows || bytes > std::min(kDecodeSharedBytes, card.shared_limit)) return false;
  if (!std::ranges::all_of(std::array{job.x, job.norm.weight, job.weight, job.shared_gate}, has_aligned_rows))
    return false;
  if (!launches) return true;

  const int groups = ceil_div(rows_of(job), group_rows);
  ScoreParams params{job, static_cast<int>(tokens) * groups, groups, group_rows};
  int64_t all = 0;
  for (const auto& [data, count] : job.next_weights) all += count;
  for (int i = 0; i < kMostParts; ++i) {
    const auto [data, count] = job.next_weights[i];
    if (count == 0 || reinterpret_cast<uintptr_t>(data) % 16 != 0) continue;
    params.prefetched[i] =
        static_cast<int>(count * std::min(all, kPrefetchedBytes) / all / params.ctas / 16 * 16);
  }
  launch(job.x.dtype == DType::f16 ? score_kernel<DType::f16>(job) : score_kernel<DType::bf16>(job),
         between_products({params.ctas, kTokenThreads, bytes}, job.x.rows, card), &params, device);
  return true;
}

void choose_experts(const ExpertChoice& choice, const Chosen& chosen, const Device& device) {
  const Gpu& card = gpu(device.cuda_index);
  const ChooseParams params{choice, chosen};
  const int64_t tokens = choice.logits.rows;
  const Launch shape{static_cast<int>(std::max<int64_t>(ceil_div(tokens, kWarps), card.sms)), kTokenThreads};
  launch(reinterpret_cast<const void*>(choose), between_products(shape, tokens, card), &params, device);
}

}  // namespace nybble::cuda
