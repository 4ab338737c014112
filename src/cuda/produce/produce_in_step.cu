// A producer and its transforms for the few tokens of a decode step, where all that counts is the time from
// the input's arrival to the last store.
//
// The work is divided as in produce_by_group.cu. But a warp has its whole table in registers before the
// previous kernel ends, loads each input once, and stores its results from where the table leaves them.
//
// A launch that takes half of every SM keeps the next product from filling its ring early. So where the
// products leave room, a transform runs as a third kernel on their SMs. With CTAs of more than two warps, or
// too little room, it would crowd a few SMs, and others would then take two CTAs of the next product.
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

/// Which group of which target a warp takes, and from which token on.
struct Place {
  int part, worker, group;
  bool is_past_end;  // Then it has the last group, and stores nothing.

  NYBBLE_DEVICE explicit Place(const GroupParams& p) {
    const int cta = static_cast<int>(blockIdx.x),
              wanted = cta % p.plan.slices * p.plan.warps + ptx::warp_index();
    part = cta / p.plan.slices % p.job.count, worker = cta / p.plan.slices / p.job.count;
    group = min(wanted, p.layouts[part].groups - 1), is_past_end = group != wanted;
  }

  NYBBLE_DEVICE int col() const { return group * kTransformGroup + 4 * ptx::lane_index(); }

  /// The start of its group in a token's result.
  NYBBLE_DEVICE uint16_t* output(const Prologue& job, int token) const {
    const MutableMatrix& out = job.targets[part].values;
    return static_cast<uint16_t*>(out.data) + token * out.stride + group * kTransformGroup;
  }
};

template <DType kType>
__global__ void __launch_bounds__(kWarps * 32, 2)
    produce_and_transform(const __grid_constant__ GroupParams params) {
  extern __shared__ __align__(16) char shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  release_next_kernel();
  const auto& [job, plan, layouts] = params;
  const auto& [kind, other, norm, sum] = job.producer;
  const Place place(params);
  if (place.worker >= plan.workers) return keep_place();
  const int col = place.col();
  const HeldTable table(job.targets[place.part].transform.data, layouts[place.part], place.group);
  const auto weights = Chunks<1, 2>::load(norm.weight, {0, col});
  wait_for_input();
#pragma unroll 1
  for (int token = place.worker; token < job.x.rows; token += plan.workers) {
    const Operands<kType, 1, 2> in(job, {token, col});
    float* slots = reinterpret_cast<float*>(shared) + 32 * token;
    const float scale = kind == ProducerKind::rms_norm ? measure<kType>(job, token, slots) : 1;
    if (place.is_past_end) continue;  // It only helps to measure.
    const auto plain = in.result(kind, norm.style, weights, {scale});
    table.apply<kType>(plain, place.output(job, token));
    if (place.part == 0) plain.store(job.plain, {token, col}), in.sum().store(sum, {token, col});
  }
}

/// The same without a producer. The prefetches are there for their addresses, which the assembler would
/// otherwise work out after the wait.
template <DType kType>
__global__ void __launch_bounds__(kWarps * 32, 2) only_transform(const __grid_constant__ GroupParams params) {
  release_next_kernel();
  const auto& [job, plan, layouts] = params;
  const Place place(params);
  if (place.worker >= plan.workers) return keep_place();
  if (place.is_past_end) return;
  const HeldTable table(job.targets[place.part].transform.data, layouts[place.part], place.group);
  const auto* from = static_cast<const uint16_t*>(job.x.data) + place.worker * job.x.stride + place.col();
  uint16_t* to = place.output(job, place.worker);
  ptx::prefetch(from), ptx::prefetch(to);
  wait_for_input();
  uint2 next = __ldcg(reinterpret_cast<const uint2*>(from));
#pragma unroll 1
  for (int token = place.worker + plan.workers;; to = place.output(job, token), token += plan.workers) {
    const uint2 words = next;
    from += plan.workers * job.x.stride;
    if (token < job.x.rows) next = __ldcg(reinterpret_cast<const uint2*>(from));
    table.apply<kType>({{{words.x, words.y}}}, to);
    if (token >= job.x.rows) return;
  }
}

}  // namespace

void produce_in_step(const Prologue& job, const GroupPlan& plan, const Device& device) {
  void (*const kernels[2][2])(GroupParams) = {
      {only_transform<DType::bf16>, only_transform<DType::f16>},
      {produce_and_transform<DType::bf16>, produce_and_transform<DType::f16>}};
  const bool produces = job.producer.kind != ProducerKind::none || job.plain.data != nullptr;
  const GroupParams params(job, plan);
  // Asking for any shared memory keeps the SM's split of it as decode has it.
  const Launch shape{.blocks = plan.slices * job.count * plan.workers,
                     .threads = 32 * plan.warps,
                     .shared_bytes = produces ? kDecodeTokens * 32 * 4 : 16,
                     .overlap = plan.is_beside_decodes};
  launch(reinterpret_cast<const void*>(kernels[produces][job.x.dtype == DType::f16]),
         plan.is_beside_decodes ? shape : between_products(shape, job.x.rows, gpu(device.cuda_index)),
         &params, device);
}

}  // namespace nybble::cuda
