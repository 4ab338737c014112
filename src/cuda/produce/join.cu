// A Join in one launch, with a CTA for each token. The weights of its four norms wait in shared memory, where
// they are copied while the previous kernel still runs.
#include "backend/join.h"

#include "cuda/device/token.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kNorms = 4;

template <int kTurns>
struct JoinShared {
  uint4 weights[kNorms][kTurns][kTokenThreads];
  float slots[kNorms][kTokenThreads / 32];
};

template <DType kType, int kTurns>
__global__ void __maxnreg__(kMaxRegistersBetweenDecodes) join_token(const __grid_constant__ Join job) {
  extern __shared__ __align__(16) char memory[];  // NOLINT(bugprone-dynamic-static-initializers)
  using Token = Chunks<kTurns, 4>;
  auto& shared = *reinterpret_cast<JoinShared<kTurns>*>(memory);
  const Norm* const norms[kNorms] = {&job.terms[0].norm, &job.terms[1].norm, &job.post_norm, &job.norm};
  const Walk walk = walk_along(blockIdx.x);
  release_next_kernel();
  if (walk.row >= job.x.rows) return keep_place();
#pragma unroll
  for (int i = 0; i < kNorms * kTurns; ++i) {
    const Matrix& weight = norms[i / kTurns]->weight;
    const int col = walk.col + i % kTurns * kTokenTurn;
    if (weight.data == nullptr) continue;
    ptx::copy_16_async(ptx::shared_address(&shared.weights[i / kTurns][i % kTurns][threadIdx.x]),
                       static_cast<const uint16_t*>(weight.data) + (col < weight.cols ? col : 0),
                       col < weight.cols ? 16 : 0);
  }
  ptx::commit_copies();
  const float scale = job.scale.data != nullptr ? float_at(job.scale, 0, 0) : 1;
  ptx::wait_for_copies<0>(0);

  const auto through = [&](int norm, const Token& values) {
    if (norms[norm]->weight.data == nullptr) return values;
    Token weights;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      reinterpret_cast<uint4&>(weights.words[turn]) = shared.weights[norm][turn][threadIdx.x];
    return normalise_token<kType>(values, *norms[norm], weights, shared.slots[norm]);
  };
  const auto times = [](const Token& values, float factor) {
    return Token::of(kType, [&](int turn, int i) { return values.at(kType, turn, i) * factor; });
  };
  const auto plus = [](const Token& a, const Token& b) {
    return Token::of(kType, [&](int turn, int i) { return a.at(kType, turn, i) + b.at(kType, turn, i); });
  };

  wait_for_input();
  const Token x = Token::load(job.x, walk), first = Token::load(job.terms[0].values, walk),
              second = Token::load(job.terms[1].values, walk);
  const float share = job.second_share(walk.row);
  Token update = through(0, first);
  if (job.terms[1].values.data != nullptr) update = plus(update, times(through(1, second), share));
  const Token sum = times(plus(x, through(2, update)), scale);
  sum.store(job.sum, walk);
  through(3, sum).store(job.normed, walk);
}

template <int kTurns>
void launch_join(const Join& job, const Device& device) {
  void (*const kernels[])(Join) = {join_token<DType::bf16, kTurns>, join_token<DType::f16, kTurns>};
  const Launch shape{static_cast<int>(job.x.rows), kTokenThreads, sizeof(JoinShared<kTurns>)};
  launch(reinterpret_cast<const void*>(kernels[job.x.dtype == DType::f16]),
         between_products(shape, job.x.rows, gpu(device.cuda_index)), &job, device);
}

}  // namespace

void join(const Join& job, const Device& device) {
  static_assert(4 * kTokenTurn == kMaxJoinCols);
  for (const Matrix& matrix : {job.x, job.terms[0].norm.weight, job.terms[1].norm.weight,
                               job.post_norm.weight, job.norm.weight, Matrix(job.normed)}) {
    if (!has_aligned_rows(matrix))
      throw Error("post-norms, scales and shared experts expect rows that are aligned to 16 bytes");
  }
  (job.x.cols <= 2 * kTokenTurn ? launch_join<2> : launch_join<4>)(job, device);
}

}  // namespace nybble::cuda
