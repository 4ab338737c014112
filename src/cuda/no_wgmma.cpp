// Stands for the wgmma kernels in a build that leaves Hopper out.
#include "cuda/experts/experts.h"
#include "cuda/linear/prefill/prefill.h"
#include "cuda/mixers/launch.h"

namespace nybble::cuda {
namespace {

[[noreturn]] void refuse_hopper() {
  throw Error("expected a GPU that this nybble was built for, found sm_90");
}

}  // namespace

#define NYBBLE_WITHOUT_WGMMA(format)                                \
  template <>                                                       \
  const void* prefill_kernel<Format::format>(DType, int) {          \
    refuse_hopper();                                                \
  }                                                                 \
  template <>                                                       \
  const void* prefill_fp8_kernel<Format::format>(int) {             \
    refuse_hopper();                                                \
  }                                                                 \
  template <>                                                       \
  const void* prefill_experts_kernel<Format::format>(DType, Loop) { \
    refuse_hopper();                                                \
  }

NYBBLE_WITHOUT_WGMMA(nvfp4)
NYBBLE_WITHOUT_WGMMA(mxfp4)
NYBBLE_WITHOUT_WGMMA(mxfp8)
NYBBLE_WITHOUT_WGMMA(fp8)
NYBBLE_WITHOUT_WGMMA(fp8_block)

void attend_in_tiles(const AttentionJob& /*job*/, const Device& /*device*/) { refuse_hopper(); }

}  // namespace nybble::cuda
