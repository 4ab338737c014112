// Kernels that only benchmarks use: random data, and the read floor.
#include "bench/harness.h"
#include "bench/random.h"
#include "cuda/device/ptx.cuh"
#include "cuda/runtime/runtime.h"

namespace nybble::bench {
namespace {

struct FillParams {
  uint16_t* values;
  int64_t count;
};

__global__ void fill_random(const FillParams p) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < p.count; i += gridDim.x * blockDim.x) {
    p.values[i] = random_value(i);
  }
}

constexpr int kFloorStages = 12, kFloorStageBytes = 8192;

struct FloorParams {
  const char* data;
  int64_t granules;  // Of 128 bytes.
};

/// Each SM pulls an equal share through a 96 KB ring, which it fills before it waits for the previous kernel.
__global__ void read_only([[maybe_unused]] const FloorParams p) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char ring[];
  __shared__ uint64_t barriers[kFloorStages];
  if (!ptx::elect_one()) return;
  const int64_t begin = p.granules * blockIdx.x / gridDim.x * 128,
                end = p.granules * (blockIdx.x + 1) / gridDim.x * 128;
  const auto chunks = static_cast<int>(ceil_div(end - begin, kFloorStageBytes));
  const auto barrier = [&](int chunk) { return ptx::shared_address(barriers + chunk % kFloorStages); };
  const auto request = [&](int chunk) {
    if (chunk >= chunks) return;
    const int64_t at = begin + int64_t{chunk} * kFloorStageBytes;
    const auto bytes = static_cast<uint32_t>(lesser<int64_t>(kFloorStageBytes, end - at));
    ptx::barrier_expect(barrier(chunk), bytes);
    ptx::copy_bulk(ptx::shared_address(ring) + chunk % kFloorStages * kFloorStageBytes, p.data + at, bytes,
                   barrier(chunk));
  };
  for (int stage = 0; stage < kFloorStages; ++stage) ptx::barrier_init(barrier(stage), 1);
  ptx::fence_barrier_init();
  for (int chunk = 0; chunk < kFloorStages; ++chunk) request(chunk);
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  for (int chunk = 0; chunk < chunks; ++chunk) {
    ptx::barrier_wait(barrier(chunk), chunk / kFloorStages % 2);
    request(chunk + kFloorStages);
  }
#endif
}

}  // namespace

void fill_random_on_gpu(uint16_t* values, int64_t count, const Device& device) {
  const FillParams params{values, count};
  cuda::launch(reinterpret_cast<const void*>(fill_random), {1024, 256}, &params, device);
}

void read_floor(const void* data, size_t bytes, const Device& device) {
  const FloorParams params{static_cast<const char*>(data), static_cast<int64_t>(bytes / 128)};
  cuda::launch(reinterpret_cast<const void*>(read_only),
               {.blocks = cuda::gpu(device.cuda_index).sms,
                .threads = 32,
                .shared_bytes = kFloorStages * kFloorStageBytes,
                .overlap = true},
               &params, device);
}

}  // namespace nybble::bench
