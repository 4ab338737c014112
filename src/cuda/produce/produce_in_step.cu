// A producer and its transforms for the few tokens of a decode step, where all that counts is the time from
// the input's arrival to the last store.
//
// The work is divided as in produce_by_group.cu. But a warp has its whole table in registers before the
// previous kernel ends, loads each input once, and stores its results from where the table leaves them.
#include "cuda/device/table.cuh"
#include "cuda/produce/launch.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kWarps = kMaxGroupWarps / 2;

/// Called by the whole CTA. `slots` has a float for each warp.
template <DType kType>
NYBBLE_DEVICE float measure(const Prologue& job, int token, float* slots) {
  const int threads = static_cast<int>(blockDim.x);
  float squares[2] = {};
#pragma unroll 1
  for (int col = 0; col < job.x.cols; col += 16 * threads) {
    const Operands<kType, 2, 4> in(job, {token, col + 8 * static_cast<int>(threadIdx.x), 0, 8 * threads});
    in.template add_squares<ProducerKind::rms_norm>(job.producer.norm.style, squares);
  }
  const float total = lane_sum<32>(of_every_warp(slots, lane_sum<32>(squares[0] + squares[1])));
  return inverse_rms(total, job.x.cols, job.producer.norm.epsilon);
}

template <DType kType>
__global__ void __launch_bounds__(kWarps * 32, 2) in_step(const __grid_constant__ GroupParams params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  release_next_kernel();
  const auto& [job, plan, layouts] = params;
  const auto& [kind, other, norm, sum] = job.producer;
  const int cta = static_cast<int>(blockIdx.x), part = cta / plan.slices % job.count;
  const int worker = cta / plan.slices / job.count;
  if (worker >= plan.workers) return keep_place();

  // Warps past the last group still help to measure.
  const int wanted = cta % plan.slices * plan.warps + ptx::warp_index();
  const int group = min(wanted, layouts[part].groups - 1);
  const int col = group * kTransformGroup + 4 * ptx::lane_index();
  const HeldTable table(job.targets[part].transform.data, layouts[part], group);
  const auto weights = Chunks<1, 2>::load(norm.weight, {0, col});
  const MutableMatrix out = job.targets[part].values;
  wait_for_input();
#pragma unroll 1
  for (int token = worker; token < job.x.rows; token += plan.workers) {
    const Operands<kType, 1, 2> in(job, {token, col});
    float* slots = reinterpret_cast<float*>(shared) + 32 * token;
    const float scale = kind == ProducerKind::rms_norm ? measure<kType>(job, token, slots) : 1;
    if (group != wanted) continue;
    const auto plain = in.result(kind, norm.style, weights, {scale});
    table.apply<kType>(plain,
                       static_cast<uint16_t*>(out.data) + token * out.stride + group * kTransformGroup);
    if (part == 0) plain.store(job.plain, {token, col}), in.sum().store(sum, {token, col});
  }
}

}  // namespace

void produce_in_step(const Prologue& job, const GroupPlan& plan, const Device& device) {
  void (*const kernel)(GroupParams) = job.x.dtype == DType::f16 ? in_step<DType::f16> : in_step<DType::bf16>;
  const GroupParams params(job, plan);
  const Launch shape{.blocks = plan.slices * job.count * plan.workers,
                     .threads = 32 * plan.warps,
                     .shared_bytes = kDecodeTokens * 32 * sizeof(float)};
  launch(reinterpret_cast<const void*>(kernel), between_products(shape, job.x.rows, gpu(device.cuda_index)),
         &params, device);
}

}  // namespace nybble::cuda
