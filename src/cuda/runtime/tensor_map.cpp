#include "cuda/runtime/tensor_map.h"

#include <algorithm>

#include "cuda/runtime/runtime.h"
#include "support/fail.h"

namespace nybble::cuda {

CUtensorMap tensor_map(const TensorBoxes& tensor) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking up cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[4], pitches[3];
  cuuint32_t box[4];
  const cuuint32_t steps[] = {1, 1, 1, 1};
  std::ranges::copy(tensor.sizes, sizes), std::ranges::copy(tensor.pitches, pitches),
      std::ranges::copy(tensor.box, box);
  CUtensorMap map;
  const CUresult status = encode(
      &map, tensor.element_bytes == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      4 - std::ranges::count(sizes, 0), const_cast<void*>(tensor.data), sizes, pitches, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      tensor.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      tensor.prefetches ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA failed with status {} while describing a tensor", int{status});
  return map;
}

}  // namespace nybble::cuda
