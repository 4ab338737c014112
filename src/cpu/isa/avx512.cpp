// The loops on AVX-512, and with AMX.
#include <immintrin.h>

#include "cpu/isa/loops.h"
#include "cpu/isa/tile_products.h"

namespace nybble::cpu {
namespace {

struct Avx512 {
  static constexpr int kLanes = 16, kTileTokens = 12;
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));

  static Words widen_bytes(const char* bytes) {
    return reinterpret_cast<Words>(_mm512_cvtepu8_epi32(load<__m128i>(bytes)));
  }

  static Floats repeat4(const float* values) { return _mm512_broadcast_f32x4(_mm_loadu_ps(values)); }

  /// A vector is exactly the table of E2M1 values, and the permute ignores all but an index's low 4 bits.
  NYBBLE_HD static void e2m1(Words words, Floats (&out)[8]) {
    const Floats table{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.F, -0.5, -1, -1.5, -2, -3, -4, -6};
    NYBBLE_UNROLL
    for (int e = 0; e < 8; ++e) {
      out[e] = _mm512_permutexvar_ps(reinterpret_cast<__m512i>(words >> 4 * e), table);
    }
  }

  /// Through F16 (see formats/widen.h), whose conversion takes subnormals at full speed.
  NYBBLE_HD static void e4m3(Words words, Floats (&out)[4]) {
    using Shorts = int16_t __attribute__((vector_size(64)));
    const Shorts evens_then_odds{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    const auto parted = reinterpret_cast<Shorts>(_mm512_permutexvar_epi16(
        reinterpret_cast<__m512i>(evens_then_odds), reinterpret_cast<__m512i>(words)));
    NYBBLE_UNROLL
    for (int byte = 0; byte < 2; ++byte) {
      const Shorts on_top = byte == 0 ? parted << 8 : parted;
      const auto halves = reinterpret_cast<__m512i>(reinterpret_cast<Words>(on_top >> 1) & 0xBF80BF80);
      out[byte] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
      out[byte + 2] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
    }
  }

  NYBBLE_HD static Words look_up(const ByteTable& table, Words words) {
    return reinterpret_cast<Words>(
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), reinterpret_cast<__m512i>(words)));
  }

  NYBBLE_HD static Words negate(Words bytes) {
    return reinterpret_cast<Words>(_mm512_sub_epi8(__m512i{}, reinterpret_cast<__m512i>(bytes)));
  }

  NYBBLE_HD static Words mac(Words sums, Words u, Words s) {
    const __m512i pairs = _mm512_maddubs_epi16(reinterpret_cast<__m512i>(u), reinterpret_cast<__m512i>(s));
    sums = reinterpret_cast<Words>(_mm512_add_epi16(reinterpret_cast<__m512i>(sums), pairs));
    asm("" : "+v"(sums));  // Or GCC makes a tree of the additions, and spills it.
    return sums;
  }

  NYBBLE_HD static Floats total(Words sums) {
    return _mm512_cvtepi32_ps(_mm512_madd_epi16(reinterpret_cast<__m512i>(sums), _mm512_set1_epi16(1)));
  }
};

struct Avx512Vnni : Avx512 {
  /// Spelled out, so that the compiler cannot use VNNI in the loops that run without.
  NYBBLE_HD static Words mac(Words sums, Words u, Words s) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(u), "v"(s));
    return sums;
  }

  NYBBLE_HD static Floats total(Words sums) { return _mm512_cvtepi32_ps(reinterpret_cast<__m512i>(sums)); }
};

template <Format kFormat>
BlockLoop tile_loop() {
  static constexpr BlockLoop kBare = LoopsOf<Avx512, kFormat, TileProducts>::block_loop();
  BlockLoop loop = kBare;
  loop.multiply = [](auto... arguments) {
    const Tiles tiles;
    kBare.multiply(arguments...);
  };
  return loop;
}

}  // namespace

Loops avx512_loops(const Operands& operands) {
  return __builtin_cpu_supports("avx512vnni") ? loops_for<Avx512, Avx512Vnni>(operands)
                                              : loops_for<Avx512>(operands);
}

Loops amx_loops(const Operands& operands) {
  Loops loops = avx512_loops(operands);
  with_format(operands.format, [&](auto format) {
    if constexpr (format() != Format::fp8_block) {  // Its unit weights need F32.
      if (operands.fit_bf16) loops.blocks = tile_loop<format()>();
    }
  });
  return loops;
}

}  // namespace nybble::cpu
