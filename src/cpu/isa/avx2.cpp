// The loops on AVX2, FMA and F16C.
#include <immintrin.h>

#include "cpu/isa/loops.h"

namespace nybble::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8, kTileTokens = 6;
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));

  static Words widen_bytes(const char* bytes) {
    return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
  }

  static Floats repeat4(const float* values) {
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(values));
  }

  /// Two byte look-ups give the halves of each value in BF16, and interleaving joins them. Interleaving works
  /// on 8 bytes at a time, so the words' halves are first parted to end up back in their own lanes.
  NYBBLE_HD static void e2m1(Words words, Floats (&out)[8]) {
    const __m256i high_bytes = twice(0x404040403F3F3F00, 0xC0C0C0C0BFBFBF80);
    const __m256i low_bytes = twice(0xC0804000C0800000, 0xC0804000C0800000);
    const auto parted = reinterpret_cast<Words>(
        _mm256_shuffle_epi8(reinterpret_cast<__m256i>(words), twice(0x0D0C090805040100, 0x0F0E0B0A07060302)));
    NYBBLE_UNROLL
    for (int nibble = 0; nibble < 2; ++nibble) {
      const auto codes = reinterpret_cast<__m256i>(parted >> 4 * nibble & 0x0F0F0F0F);
      const __m256i low = _mm256_shuffle_epi8(low_bytes, codes),
                    high = _mm256_shuffle_epi8(high_bytes, codes);
      const auto first = reinterpret_cast<Words>(_mm256_unpacklo_epi8(low, high));
      const auto second = reinterpret_cast<Words>(_mm256_unpackhi_epi8(low, high));
      out[nibble] = reinterpret_cast<Floats>(first << 16);
      out[nibble + 2] = reinterpret_cast<Floats>(first & 0xFFFF0000);
      out[nibble + 4] = reinterpret_cast<Floats>(second << 16);
      out[nibble + 6] = reinterpret_cast<Floats>(second & 0xFFFF0000);
    }
  }

  /// Through F16 (see formats/widen.h), whose conversion takes subnormals at full speed.
  NYBBLE_HD static void e4m3(Words words, Floats (&out)[4]) {
    const __m256i by_byte = _mm256_permutevar8x32_epi32(
        _mm256_shuffle_epi8(reinterpret_cast<__m256i>(words), twice(0x0D0905010C080400, 0x0F0B07030E0A0602)),
        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    NYBBLE_UNROLL
    for (int e = 0; e < 4; e += 2) {
      const __m128i bytes = e == 0 ? _mm256_castsi256_si128(by_byte) : _mm256_extracti128_si256(by_byte, 1);
      const auto halves =
          reinterpret_cast<__m256i>(reinterpret_cast<Words>(_mm256_cvtepi8_epi16(bytes)) << 7 & 0xBF80BF80);
      out[e] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      out[e + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    }
  }

  NYBBLE_HD static Words look_up(const ByteTable& table, Words words) {
    return reinterpret_cast<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                                       reinterpret_cast<__m256i>(words)));
  }

  NYBBLE_HD static Words negate(Words bytes) {
    return reinterpret_cast<Words>(_mm256_sub_epi8(__m256i{}, reinterpret_cast<__m256i>(bytes)));
  }

  NYBBLE_HD static Words mac(Words sums, Words u, Words s) {
    const __m256i pairs = _mm256_maddubs_epi16(reinterpret_cast<__m256i>(u), reinterpret_cast<__m256i>(s));
    sums = reinterpret_cast<Words>(_mm256_add_epi16(reinterpret_cast<__m256i>(sums), pairs));
    asm("" : "+x"(sums));  // Or GCC makes a tree of the additions, and spills it.
    return sums;
  }

  NYBBLE_HD static Floats total(Words sums) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(reinterpret_cast<__m256i>(sums), _mm256_set1_epi16(1)));
  }

  /// The same 16 bytes in both halves of a vector.
  NYBBLE_HD static __m256i twice(uint64_t low, uint64_t high) {
    using Quads = uint64_t __attribute__((vector_size(32)));
    return reinterpret_cast<__m256i>(Quads{low, high, low, high});
  }
};

}  // namespace

Loops avx2_loops(const Operands& operands) { return loops_for<Avx2>(operands); }

}  // namespace nybble::cpu
