// Compiled once for each format, so that the build runs in parallel.
#include "cuda/linear/prefill/prefill_block.cuh"

namespace nybble::cuda {

template <Format kFormat>
const void* prefill_fp8_kernel(int tiling) {
  return with_tiling(tiling, [](auto index) -> const void* {
    constexpr int kIndex = decltype(index)::value;
    constexpr Tiling kTiling = kTilings[kIndex];
    if constexpr (kTiling.loop != Loop::wide && is_compiled(kTiling.loop, kFormat) &&
                  kTiling.suits(kFormat)) {
      using Tiled = DenseTiling<kIndex>;
      using MainLoop = std::conditional_t<kTiling.by_tokens, BlockLoop<Tiled>, Fp8Loop<kFormat, Tiled>>;
      void (*const kernel)(PrefillParams) = prefill<kFormat, kIndex, MainLoop>;
      return reinterpret_cast<const void*>(kernel);
    } else {
      return nullptr;
    }
  });
}

template const void* prefill_fp8_kernel<Format::NYBBLE_FORMAT>(int);

}  // namespace nybble::cuda
