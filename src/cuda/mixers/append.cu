// Stores the keys and values of any number of tokens, and leaves their queries and gates.
#include "cuda/mixers/launch.h"
#include "cuda/mixers/new_head.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

template <DType kType, int kLanes, bool kFp8>
__global__ void __launch_bounds__(kAttentionThreads) append(const __grid_constant__ AttentionJob a) {
  __shared__ HeadConstants constants;  // NOLINT(bugprone-dynamic-static-initializers)
  const int64_t at = (int64_t{blockIdx.x} * kAttentionThreads + threadIdx.x) / kLanes;
  const int token = static_cast<int>(lesser(at / a.new_heads(), a.qkv.rows - 1));
  const int index = static_cast<int>(at % a.new_heads());
  release_next_kernel();
  const NewHead<kType, kLanes, kFp8> head(a, token, index, a.place(token), constants);
  wait_for_input();
  const Eight made = head.make(token);
  if (at / a.new_heads() > token || !head.is_live()) return;
  if (index >= a.heads) return head.append(head.stored(made));
  const Walk to{token, index * a.head_dim + head.channel()};
  made.store(a.out, to);
  if (a.gates.data != nullptr)
    Eight::load(a.qkv, {token, a.column_of(index) + a.head_dim + head.channel()}).store(a.gates, to);
}

template <int kLanes>
void launch_append(const AttentionJob& job, const Device& device) {
  void (*const kernels[2][2])(AttentionJob) = {
      {append<DType::bf16, kLanes, false>, append<DType::bf16, kLanes, true>},
      {append<DType::f16, kLanes, false>, append<DType::f16, kLanes, true>}};
  launch(reinterpret_cast<const void*>(kernels[job.qkv.dtype == DType::f16][job.is_fp8()]),
         {.blocks = static_cast<int>(ceil_div(job.qkv.rows * job.new_heads() * kLanes, kAttentionThreads)),
          .threads = kAttentionThreads,
          .overlap = gpu(device.cuda_index).is_hopper()},
         &job, device);
}

}  // namespace

void append_to_cache(const AttentionJob& job, const Device& device) {
  const int slices = head_slices(job.head_dim);
  (slices == 1 ? launch_append<16> : slices == 2 ? launch_append<32> : launch_append<64>)(job, device);
}

}  // namespace nybble::cuda
