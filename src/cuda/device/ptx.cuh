// PTX in named wrappers. Shared memory is addressed by its 32-bit window offset throughout.
// The second half needs sm_90, and is only instantiated for it.
#pragma once

#include <cstdint>

#include "nybble/types.h"

#define NYBBLE_DEVICE __device__ __forceinline__

namespace nybble::ptx {

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Tells the compiler that all lanes hold this value, so that it goes into a uniform register.
template <class T>
NYBBLE_DEVICE T uniform(T value) {
  return __shfl_sync(~0U, value, 0);
}

NYBBLE_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }
NYBBLE_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// Hides how a value was made. Otherwise the compiler saves a register by recomputing it in the inner loop.
template <class T>
NYBBLE_DEVICE T pinned(T value) {
  return __shfl_sync(~0U, value, lane_index());
}

template <class T>
NYBBLE_DEVICE T& shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Zeros unless `wanted`, without a branch.
NYBBLE_DEVICE float4 load_shared_if(bool wanted, uint32_t address) {
  float4 v = {};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];}"
               : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
               : "r"(address), "r"(uint32_t{wanted})
               : "memory");
  return v;
}

NYBBLE_DEVICE float2 load_pair_if(bool wanted, uint32_t address) {
  float2 v = {};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.shared.v2.f32 {%0, %1}, [%2];}"
               : "+f"(v.x), "+f"(v.y)
               : "r"(address), "r"(uint32_t{wanted})
               : "memory");
  return v;
}

NYBBLE_DEVICE void store_shared_if(bool wanted, uint32_t address, float value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.shared.f32 [%0], %1;}" ::"r"(address), "f"(value),
               "r"(uint32_t{wanted})
               : "memory");
}

NYBBLE_DEVICE uint32_t load_global_if(bool wanted, const uint16_t* address, uint32_t value = 0) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.u16 %0, [%1];}"
               : "+r"(value)
               : "l"(address), "r"(uint32_t{wanted})
               : "memory");
  return value;
}

/// Zeros unless it is wanted.
NYBBLE_DEVICE void load_global_if(bool wanted, const uint16_t* address, uint32_t (&words)[4]) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(address), "r"(static_cast<uint32_t>(wanted))
               : "memory");
}

NYBBLE_DEVICE void store_global_if(bool wanted, uint16_t* address, uint16_t value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1;}" ::"l"(address), "h"(value),
               "r"(uint32_t{wanted})
               : "memory");
}

NYBBLE_DEVICE void store_global_if(bool wanted, float* address, float value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(address), "f"(value),
               "r"(uint32_t{wanted})
               : "memory");
}

NYBBLE_DEVICE void store_global_if(bool wanted, uint16_t* address, uint4 v) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(address),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(uint32_t{wanted})
      : "memory");
}

NYBBLE_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Subnormals count as zero.
NYBBLE_DEVICE float add_flushing(float a, float b) {
  float sum;
  asm("add.ftz.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
  return sum;
}

NYBBLE_DEVICE float exp2_flushing(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

/// Barrier 0 is that of __syncthreads(), 1 this one's, and the next ones are for warpgroups.
template <int kThreads>
NYBBLE_DEVICE void sync_group() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// For a CTA that has no warpgroups.
template <int kThreads>
NYBBLE_DEVICE void sync_second_group() {
  asm volatile("bar.sync 2, %0;" ::"n"(kThreads) : "memory");
}

/// For each kWarps neighbouring warps.
template <int kWarps>
NYBBLE_DEVICE void sync_warps(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 2), "n"(32 * kWarps) : "memory");
}

/// Counts towards such a barrier, and goes on.
template <int kWarps>
NYBBLE_DEVICE void arrive_at_warps(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(group + 2), "n"(32 * kWarps) : "memory");
}

NYBBLE_DEVICE void sync_warpgroup(int group) { sync_warps<4>(group); }

/// A flag between CTAs: whoever reads the value also sees what was written before it.
NYBBLE_DEVICE void store_release_if(bool wanted, uint64_t* flag, uint64_t value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.release.gpu.global.u64 [%0], %1;}" ::"l"(flag),
               "l"(value), "r"(uint32_t{wanted})
               : "memory");
}

NYBBLE_DEVICE uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

/// For words that another CTA is waiting for, and that need no flag: each says by its value that it has come.
NYBBLE_DEVICE void store_relaxed(float4* to, float4 v) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w)
               : "memory");
}

NYBBLE_DEVICE float4 load_relaxed(const float4* from) {
  float4 v;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

NYBBLE_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

NYBBLE_DEVICE void barrier_arrive_if(bool wanted, uint32_t barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(barrier),
               "r"(uint32_t{wanted})
               : "memory");
}

/// Whether the phase with this parity is over. A new barrier counts as having finished parity 1.
NYBBLE_DEVICE bool barrier_test(uint32_t barrier, int parity) {
  uint32_t over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(over)
               : "r"(barrier), "r"(parity)
               : "memory");
  return over != 0;
}

NYBBLE_DEVICE void barrier_wait(uint32_t barrier, int parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  while (!barrier_test(barrier, parity)) {
  }
#endif
}

NYBBLE_DEVICE void copy_16_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Through L1, for what many threads of an SM want. In L2 they would all queue at one line.
NYBBLE_DEVICE void copy_16_cached(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

/// Only `bytes` are read, and zeros make up the rest.
NYBBLE_DEVICE void copy_16_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

NYBBLE_DEVICE void copy_4_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// Closes a group of those copies.
NYBBLE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Returns once all but this thread's newest `pending` groups have landed. PTX takes only a constant.
template <int kMaxPending>
NYBBLE_DEVICE void wait_for_copies(int pending) {
  if constexpr (kMaxPending > 0) {
    if (pending < kMaxPending) return wait_for_copies<kMaxPending - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMaxPending) : "memory");
}

/// Four 8 x 8 matrices of 16-bit values; lane 8 i + r gives the address of row r of matrix i.
NYBBLE_DEVICE void load_matrices(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

NYBBLE_DEVICE void load_matrices_transposed(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

/// c += a b, with a of 16 x 16 and b of 16 x 8.
template <DType kType>
NYBBLE_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NYBBLE_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::bf16) {  // NOLINT(bugprone-branch-clone): it cannot see into asm.
    NYBBLE_MMA("bf16");
  } else {
    NYBBLE_MMA("f16");
  }
#undef NYBBLE_MMA
}

/// The same on signed bytes, with 32 k.
NYBBLE_DEVICE void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- sm_90 ----

NYBBLE_DEVICE uint2 e4m3_to_f16(uint32_t codes) {
  uint2 pairs;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

NYBBLE_DEVICE uint32_t f16_to_e4m3(uint2 pairs) {
  uint32_t codes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %1; cvt.rn.satfinite.e4m3x2.f16x2 h, %2;"
      "mov.b32 %0, {l, h};}"
      : "=r"(codes)
      : "r"(pairs.x), "r"(pairs.y));
  return codes;
}

/// True in one lane of the warp. Unlike `lane == 0`, it lets the compiler keep bulk copies in uniform
/// registers.
NYBBLE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Arrives, and keeps the phase open until `bytes` more have been written by copies that name the barrier.
NYBBLE_DEVICE void barrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// Like barrier_wait, for data that other CTAs of the cluster wrote.
NYBBLE_DEVICE void barrier_wait_cluster(uint32_t barrier, int parity) {
  asm volatile(
      "{.reg .pred p; L: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], %1; @!p bra L;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

constexpr uint64_t kEvictFirst = 0x12F0000000000000;  // What createpolicy gives, at fraction 1.

constexpr uint64_t kEvictNormal = 0x1000000000000000;

/// Data that is read once is the first to leave L2.
template <bool kReadOnce = true>
NYBBLE_DEVICE void copy_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(kReadOnce ? kEvictFirst : kEvictNormal)
      : "memory");
}

NYBBLE_DEVICE void prefetch_bulk(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

/// A box of a tensor map, by its corner. What lies outside the tensor arrives as zeros.
NYBBLE_DEVICE void copy_box(uint32_t to, const void* map, int i, int j, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(map), "r"(i), "r"(j), "r"(barrier)
      : "memory");
}

NYBBLE_DEVICE void copy_box(uint32_t to, const void* map, int i, int j, int k, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(map), "r"(i), "r"(j), "r"(k), "r"(barrier)
      : "memory");
}

NYBBLE_DEVICE void copy_box(uint32_t to, const void* map, int i, int j, int k, int l, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(i), "r"(j), "r"(k), "r"(l), "r"(barrier)
      : "memory");
}

/// For data that is read once.
NYBBLE_DEVICE void stream_box(uint32_t to, const void* map, int i, int j, int k, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(i), "r"(j), "r"(k), "r"(barrier), "l"(kEvictFirst)
      : "memory");
}

NYBBLE_DEVICE void store_box(const void* map, int i, int j, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; "
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(i), "r"(j), "r"(from)
      : "memory");
}

/// Returns once all but this thread's newest kPending store_box calls have read their shared memory.
template <int kPending = 0>
NYBBLE_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// The inverse of load_matrices.
NYBBLE_DEVICE void store_matrices(uint32_t address, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(in[0]),
               "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

/// The same, with each matrix transposed.
NYBBLE_DEVICE void store_matrices_transposed(uint32_t address, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

NYBBLE_DEVICE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Orders this thread's shared-memory stores before later bulk copies to the same place.
NYBBLE_DEVICE void fence_bulk_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Makes initialised barriers visible to the copy engine and to the cluster.
NYBBLE_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

NYBBLE_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
NYBBLE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Unlike the two above, this also makes store_in() visible.
NYBBLE_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

NYBBLE_DEVICE void store_in(int rank, uint32_t address, float value) {
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; st.shared::cluster.f32 [a], %2;}" ::"r"(address),
      "r"(rank), "f"(value)
      : "memory");
}

/// Stores into the shared memory of CTA `rank`, and counts the 8 bytes on that CTA's barrier.
NYBBLE_DEVICE void send_if(bool wanted, int rank, uint32_t address, float2 value, uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; .reg .b32 a, b; setp.ne.u32 p, %5, 0;"
      "mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
      "@p st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [a], {%3, %4}, [b];}" ::"r"(address),
      "r"(barrier), "r"(rank), "f"(value.x), "f"(value.y), "r"(uint32_t{wanted})
      : "memory");
}

NYBBLE_DEVICE void send_if(bool wanted, int rank, uint32_t address, float4 value, uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; .reg .b32 a, b; setp.ne.u32 p, %7, 0;"
      "mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
      "@p st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [a], {%3, %4, %5, %6}, [b];}" ::"r"(
          address),
      "r"(barrier), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(uint32_t{wanted})
      : "memory");
}

/// Lets the stream's next kernel start, once every CTA has said so or ended.
NYBBLE_DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

/// Returns once the stream's previous kernel has ended and its writes are visible.
NYBBLE_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace nybble::ptx
