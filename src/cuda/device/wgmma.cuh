// wgmma, whose B is in shared memory (sm_90a).
#pragma once

#include "cuda/device/ptx.cuh"

namespace nybble::ptx {

/// Must come between changing a register and a wgmma that uses it.
NYBBLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Returns once all but the newest kPending groups are done.
template <int kPending>
NYBBLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving arithmetic on these values across a fence or a wait.
template <int kCount>
NYBBLE_DEVICE void hold(float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value));
}

template <int kSteps>
NYBBLE_DEVICE void hold(uint32_t (&a)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
}

template <int kHalves>
NYBBLE_DEVICE void hold(uint32_t (&a)[kHalves][2][4]) {
#pragma unroll
  for (auto& half : a) hold(half);
}

/// For a kernel with several main loops. To ptxas, A operands that are in flight over a loop's back edge are
/// live from where they were last set, so each loop would keep its own through all the others. They must be
/// zeroed before a loop that may not run, and seem to be read after it: here, if `never`.
template <class Operands>
NYBBLE_DEVICE void end_life(const Operands& a, bool never) {
  if (!never) return;
#pragma unroll
  for (int i = 0; i < sizeof a / 4; ++i) shared<uint32_t>(4 * i) = reinterpret_cast<const uint32_t*>(&a)[i];
}

// The sums are an instruction's last operands, so that one list of names serves every width.
// clang-format off
#define NYBBLE_NAMES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define NYBBLE_NAMES_32 NYBBLE_NAMES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define NYBBLE_NAMES_64 NYBBLE_NAMES_32 ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37"
#define NYBBLE_NAMES_96 NYBBLE_NAMES_64 ",%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53"
#define NYBBLE_NAMES_112 NYBBLE_NAMES_96 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define NYBBLE_NAMES_128 NYBBLE_NAMES_112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define NYBBLE_NAMES_136 NYBBLE_NAMES_128 ",%70,%71,%72,%73"
#define NYBBLE_NAMES_144 NYBBLE_NAMES_136 ",%74,%75,%76,%77"
#define NYBBLE_NAMES_152 NYBBLE_NAMES_144 ",%78,%79,%80,%81"
#define NYBBLE_NAMES_160 NYBBLE_NAMES_152 ",%82,%83,%84,%85"
#define NYBBLE_NAMES_168 NYBBLE_NAMES_160 ",%86,%87,%88,%89"
#define NYBBLE_NAMES_176 NYBBLE_NAMES_168 ",%90,%91,%92,%93"
#define NYBBLE_NAMES_184 NYBBLE_NAMES_176 ",%94,%95,%96,%97"
#define NYBBLE_NAMES_192 NYBBLE_NAMES_184 ",%98,%99,%100,%101"
#define NYBBLE_NAMES_200 NYBBLE_NAMES_192 ",%102,%103,%104,%105"
#define NYBBLE_NAMES_208 NYBBLE_NAMES_200 ",%106,%107,%108,%109"
#define NYBBLE_NAMES_216 NYBBLE_NAMES_208 ",%110,%111,%112,%113"
#define NYBBLE_NAMES_224 NYBBLE_NAMES_216 ",%114,%115,%116,%117"
#define NYBBLE_NAMES_232 NYBBLE_NAMES_224 ",%118,%119,%120,%121"
#define NYBBLE_NAMES_240 NYBBLE_NAMES_232 ",%122,%123,%124,%125"
#define NYBBLE_NAMES_248 NYBBLE_NAMES_240 ",%126,%127,%128,%129"
#define NYBBLE_NAMES_256 NYBBLE_NAMES_248 ",%130,%131,%132,%133"
#define NYBBLE_4(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3])
#define NYBBLE_16(i) NYBBLE_4(i), NYBBLE_4((i) + 4), NYBBLE_4((i) + 8), NYBBLE_4((i) + 12)
#define NYBBLE_SUMS_16 NYBBLE_4(0), NYBBLE_4(4)
#define NYBBLE_SUMS_32 NYBBLE_16(0)
#define NYBBLE_SUMS_64 NYBBLE_SUMS_32, NYBBLE_16(16)
#define NYBBLE_SUMS_96 NYBBLE_SUMS_64, NYBBLE_16(32)
#define NYBBLE_SUMS_112 NYBBLE_SUMS_96, NYBBLE_4(48), NYBBLE_4(52)
#define NYBBLE_SUMS_128 NYBBLE_SUMS_96, NYBBLE_16(48)
#define NYBBLE_SUMS_136 NYBBLE_SUMS_128, NYBBLE_4(64)
#define NYBBLE_SUMS_144 NYBBLE_SUMS_136, NYBBLE_4(68)
#define NYBBLE_SUMS_152 NYBBLE_SUMS_144, NYBBLE_4(72)
#define NYBBLE_SUMS_160 NYBBLE_SUMS_152, NYBBLE_4(76)
#define NYBBLE_SUMS_168 NYBBLE_SUMS_160, NYBBLE_4(80)
#define NYBBLE_SUMS_176 NYBBLE_SUMS_168, NYBBLE_4(84)
#define NYBBLE_SUMS_184 NYBBLE_SUMS_176, NYBBLE_4(88)
#define NYBBLE_SUMS_192 NYBBLE_SUMS_184, NYBBLE_4(92)
#define NYBBLE_SUMS_200 NYBBLE_SUMS_192, NYBBLE_4(96)
#define NYBBLE_SUMS_208 NYBBLE_SUMS_200, NYBBLE_4(100)
#define NYBBLE_SUMS_216 NYBBLE_SUMS_208, NYBBLE_4(104)
#define NYBBLE_SUMS_224 NYBBLE_SUMS_216, NYBBLE_4(108)
#define NYBBLE_SUMS_232 NYBBLE_SUMS_224, NYBBLE_4(112)
#define NYBBLE_SUMS_240 NYBBLE_SUMS_232, NYBBLE_4(116)
#define NYBBLE_SUMS_248 NYBBLE_SUMS_240, NYBBLE_4(120)
#define NYBBLE_SUMS_256 NYBBLE_SUMS_248, NYBBLE_4(124)
#define NYBBLE_IN_REGISTERS "{%0, %1, %2, %3}"
#define NYBBLE_SWIZZLED "0x40000040"
#define NYBBLE_WGMMA_AS(n, a, layout, types, options)                               \
  if constexpr (2 * kSums == (n))                                                   \
    asm volatile("{.reg .b64 a, b; .reg .pred p;"                                   \
                 "mov.b64 a, {%0, 0x40000040}; mov.b64 b, {%4, " layout "};"        \
                 "setp.ne.u32 p, %5, 0; wgmma.mma_async.sync.aligned.m64n" #n types \
                 " {" NYBBLE_NAMES_##n "}, " a ", b, p, " options ";}"              \
                 : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+r"(b), "+r"(adds), NYBBLE_SUMS_##n)
#define NYBBLE_WGMMA(...)                                                                                  \
  static_assert(kSums % (kSums < 64 ? 8 : 4) == 0 && kSums <= 128 && kSums != 24 && kSums != 40);          \
  uint32_t a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];                                                     \
  NYBBLE_WGMMA_AS(16, __VA_ARGS__);  NYBBLE_WGMMA_AS(32, __VA_ARGS__);  NYBBLE_WGMMA_AS(64, __VA_ARGS__);  \
  NYBBLE_WGMMA_AS(96, __VA_ARGS__);  NYBBLE_WGMMA_AS(112, __VA_ARGS__); NYBBLE_WGMMA_AS(128, __VA_ARGS__); \
  NYBBLE_WGMMA_AS(136, __VA_ARGS__); NYBBLE_WGMMA_AS(144, __VA_ARGS__); NYBBLE_WGMMA_AS(152, __VA_ARGS__); \
  NYBBLE_WGMMA_AS(160, __VA_ARGS__); NYBBLE_WGMMA_AS(168, __VA_ARGS__); NYBBLE_WGMMA_AS(176, __VA_ARGS__); \
  NYBBLE_WGMMA_AS(184, __VA_ARGS__); NYBBLE_WGMMA_AS(192, __VA_ARGS__); NYBBLE_WGMMA_AS(200, __VA_ARGS__); \
  NYBBLE_WGMMA_AS(208, __VA_ARGS__); NYBBLE_WGMMA_AS(216, __VA_ARGS__); NYBBLE_WGMMA_AS(224, __VA_ARGS__); \
  NYBBLE_WGMMA_AS(232, __VA_ARGS__); NYBBLE_WGMMA_AS(240, __VA_ARGS__); NYBBLE_WGMMA_AS(248, __VA_ARGS__); \
  NYBBLE_WGMMA_AS(256, __VA_ARGS__)
// clang-format on

/// c += a b, with a of 64 x 16 over the warpgroup and b of 16 x (2 kSums). Each warp's a and each four sums
/// are laid out as for mma(). `b` is an address over 16, in rows of 128 bytes along k that have the copy
/// engine's swizzle; the upper word of the descriptor says so, and that eight rows take 1024 bytes.
template <DType kType, int kSums>
NYBBLE_DEVICE void wgmma(float (&c)[kSums], const uint32_t (&a)[4], uint32_t b, uint32_t adds = 1) {
  if constexpr (kType == DType::bf16) {  // NOLINT(bugprone-branch-clone): it cannot see into asm.
    NYBBLE_WGMMA(NYBBLE_IN_REGISTERS, NYBBLE_SWIZZLED, "k16.f32.bf16.bf16", "1, 1, 0");
  } else {
    NYBBLE_WGMMA(NYBBLE_IN_REGISTERS, NYBBLE_SWIZZLED, "k16.f32.f16.f16", "1, 1, 0");
  }
}

/// The same with a in shared memory, laid out like b.
template <DType kType, int kSums>
NYBBLE_DEVICE void wgmma_shared(float (&c)[kSums], uint32_t rows, uint32_t b, uint32_t adds) {
  const uint32_t a[4] = {rows};
  if constexpr (kType == DType::bf16) {  // NOLINT(bugprone-branch-clone)
    NYBBLE_WGMMA("a", NYBBLE_SWIZZLED, "k16.f32.bf16.bf16", "1, 1, 0, 0");
  } else {
    NYBBLE_WGMMA("a", NYBBLE_SWIZZLED, "k16.f32.f16.f16", "1, 1, 0, 0");
  }
}

/// The same with a row of b for each k. Every 64 columns are a panel, kPanelBytes after the last.
template <DType kType, int kPanelBytes, int kSums>
NYBBLE_DEVICE void wgmma_transposed(float (&c)[kSums], const uint32_t (&a)[4], uint32_t b) {
  uint32_t adds = 1;
  b += kPanelBytes / 16 << 16;
  if constexpr (kType == DType::bf16) {  // NOLINT(bugprone-branch-clone)
    NYBBLE_WGMMA(NYBBLE_IN_REGISTERS, NYBBLE_SWIZZLED, "k16.f32.bf16.bf16", "1, 1, 1");
  } else {
    NYBBLE_WGMMA(NYBBLE_IN_REGISTERS, NYBBLE_SWIZZLED, "k16.f32.f16.f16", "1, 1, 1");
  }
}

/// The same on E4M3, with 32 k. Unless it `adds`, c = a b.
template <int kSums>
NYBBLE_DEVICE void wgmma_e4m3(float (&c)[kSums], const uint32_t (&a)[4], uint32_t b, uint32_t adds) {
  NYBBLE_WGMMA(NYBBLE_IN_REGISTERS, NYBBLE_SWIZZLED, "k32.f32.e4m3.e4m3", "1, 1");
}

/// The same with a in shared memory, and b in core matrices of 8 rows x 16 bytes. Those follow each other
/// along k, and every 8 rows take 512 bytes.
template <int kSums>
NYBBLE_DEVICE void wgmma_e4m3_unswizzled(float (&c)[kSums], uint32_t rows, uint32_t b, uint32_t adds) {
  const uint32_t a[4] = {rows};
  b += 128 / 16 << 16;
  NYBBLE_WGMMA("a", "32", "k32.f32.e4m3.e4m3", "1, 1");
}

template <int kRegisters>
NYBBLE_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
NYBBLE_DEVICE void keep_only_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace nybble::ptx
