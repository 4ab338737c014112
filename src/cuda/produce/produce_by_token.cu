// A producer and the quantiser, with no transform between them: a CTA for each token, which stays in
// registers.
//
// Four lanes share 128 channels. For the quantiser each takes 32 in a row; otherwise they take turns of 8, so
// that every access fills whole sectors.
#include "cuda/device/operands.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kMaxThreads = kMaxTokenCols / kInputRun;

using Share = Chunks<4, 4>;

template <DType kType>
NYBBLE_DEVICE Share produce(const Prologue& job, Walk walk, float* slots) {
  const auto& [kind, other, norm, sum] = job.producer;
  const Operands<kType, 4, 4> in(job, walk);
  const int weight_col = kind == ProducerKind::gated_norm ? walk.col % kGatedNormChannels : walk.col;
  const Share weights = Share::load(norm.weight, {0, weight_col, 0, walk.col_step});
  float squares[2] = {}, scale = 1;
  if (kind == ProducerKind::rms_norm) {
    if (sum.data != nullptr) in.sum().store(sum, walk);
    in.template add_squares<ProducerKind::rms_norm>(norm.style, squares);
    const float total = lane_sum<32>(of_every_warp(slots, lane_sum<32>(squares[0] + squares[1])));
    scale = inverse_rms(total, job.x.cols, norm.epsilon);
  } else if (kind == ProducerKind::gated_norm) {
    in.template add_squares<ProducerKind::gated_norm>(norm.style, squares);
    scale = inverse_rms(lane_sum<4>(squares[0] + squares[1]), kGatedNormChannels, norm.epsilon);
  }
  return in.result(kind, norm.style, weights, {scale});
}

template <DType kType, bool kQuantizes>
__global__ void __launch_bounds__(kMaxThreads) by_token(const __grid_constant__ Prologue job) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  auto* slots = reinterpret_cast<float*>(shared);
  const int thread = static_cast<int>(threadIdx.x);
  const Walk walk = kQuantizes ? Walk{blockIdx.x, thread * kInputRun, 0, 8}
                               : Walk{blockIdx.x, thread / 4 * kInputPiece + thread % 4 * 8, 0, 32};
  release_next_kernel();
  if (const Matrix& weight = job.producer.norm.weight; blockIdx.x == 0 && thread * kInputRun < weight.cols) {
    ptx::prefetch(static_cast<const uint16_t*>(weight.data) + thread * kInputRun);
  }
  if (walk.row >= job.x.rows) return keep_place();
  wait_for_input();

  const Share result = produce<kType>(job, walk, slots);
  result.store(job.plain, walk);
  if (!kQuantizes && job.maximum == nullptr) return;

  InputRun values;
  to_run(result, kType, values);
  const float piece_max = lane_max<4>(run_max(values));
  const auto token_max = [&] { return lane_max<32>(of_every_warp(slots + 32, lane_max<32>(piece_max))); };
  if constexpr (kQuantizes) {
    const InputQuantizer& q = job.targets[0].quantizer;
    const float outer = q.token_scale(q.measures_tokens() ? token_max() : 0);
    if (walk.col < padded_channels(job.x.cols)) q.write_any(walk.row, walk.col, values, outer, piece_max);
  } else {
    const float top = token_max();
    if (thread == 0) atomicMax(reinterpret_cast<unsigned long long*>(job.maximum), bits_of(top));
  }
}

}  // namespace

void produce_by_token(const Prologue& job, const Device& device) {
  void (*const kernels[2][2])(Prologue) = {{by_token<DType::bf16, false>, by_token<DType::bf16, true>},
                                           {by_token<DType::f16, false>, by_token<DType::f16, true>}};
  const Launch shape{.blocks = static_cast<int>(job.x.rows),
                     .threads = static_cast<int>(round_up(ceil_div(job.x.cols, kInputRun), 32)),
                     .shared_bytes = 64 * sizeof(float)};
  launch(reinterpret_cast<const void*>(kernels[job.x.dtype == DType::f16][job.count]),
         between_products(shape, job.x.rows, gpu(device.cuda_index)), &job, device);
}

}  // namespace nybble::cuda
