// An Argmax in one launch. Many CTAs share a row, and the last to finish writes its result.
#include "cuda/choose/launch.h"
#include "cuda/device/atom.cuh"
#include "cuda/device/chain.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256, kLoads = 16, kShare = kThreads * kLoads;

template <class Bits>
__global__ void __launch_bounds__(kThreads) find_highest(const __grid_constant__ Argmax job) {
  const auto cols = static_cast<int>(job.x.cols), shares = ceil_div(cols, kShare);
  const int64_t row = blockIdx.x / shares;
  const auto first = static_cast<int>(blockIdx.x % shares * kShare + threadIdx.x);
  wait_for_input();
  Bits loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    loaded[i] =
        static_cast<const Bits*>(job.x.data)[row * job.x.stride + min(first + i * kThreads, cols - 1)];
  uint32_t best = 0;
  int index = 0;
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint32_t rank = rank_of(bias_value(loaded[i], job.x.dtype));
    if (rank > best) best = rank, index = min(first + i * kThreads, cols - 1);
  }
  const uint32_t top = __reduce_max_sync(~0U, best);
  index = __reduce_min_sync(~0U, best == top ? index : cols);
  auto* const highest = reinterpret_cast<unsigned long long*>(job.scratch + 2 * row);
  if (ptx::lane_index() == 0) atomicMax(highest, ranked_index(top, index)), __threadfence();
  __syncthreads();
  if (threadIdx.x != 0 || atomicInc(reinterpret_cast<unsigned*>(highest + 1), shares - 1) != shares - 1)
    return;
  __threadfence();
  const int winner = index_of(atomicExch(highest, 0));
  job.indices[row] = winner, job.values[row] = float_at(job.x, row, winner);
}

}  // namespace

void argmax(const Argmax& job, const Device& device) {
  void (*const kernel)(Argmax) = job.x.dtype == DType::f32 ? find_highest<uint32_t> : find_highest<uint16_t>;
  launch(reinterpret_cast<const void*>(kernel),
         {.blocks = static_cast<int>(job.x.rows * ceil_div(job.x.cols, kShare)),
          .threads = kThreads,
          .overlap = gpu(device.cuda_index).is_hopper()},
         &job, device);
}

}  // namespace nybble::cuda
