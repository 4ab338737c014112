// The passes of quant/ as CUDA grids: a thread per piece.
#include <algorithm>

#include "cuda/runtime/runtime.h"
#include "backend/grouped.h"
#include "quant/repack.h"
#include "quant/search.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

template <class Pass>
struct Grid {
  Pass pass;
  int64_t rows, pieces;
};

template <class Pass>
__global__ void __launch_bounds__(kThreads) for_each_piece(const Grid<Pass> grid) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < grid.rows * grid.pieces; i += stride) {
    grid.pass(i / grid.pieces, i % grid.pieces);
  }
}

}  // namespace

template <class Pass>
void run_pass(const Pass& pass, int64_t rows, int64_t pieces, const Device& device) {
  const Grid<Pass> grid{pass, rows, pieces};
  const auto blocks = static_cast<int>(std::min<int64_t>(ceil_div(rows * pieces, kThreads), 1 << 16));
  launch(reinterpret_cast<const void*>(for_each_piece<Pass>), {blocks, kThreads}, &grid, device);
}

#define NYBBLE_PASS(Pass) template void run_pass(const Pass&, int64_t, int64_t, const Device&)
#define NYBBLE_FORMAT_PASSES(format)          \
  NYBBLE_PASS(PackAtomsPass<Format::format>); \
  NYBBLE_PASS(FeedbackPass<Format::format>);  \
  NYBBLE_PASS(UnpackPass<Format::format>)

NYBBLE_PASS(MeasurePass);
NYBBLE_PASS(QuantizePass);
NYBBLE_PASS(SearchPass<Format::nvfp4>);
NYBBLE_PASS(SearchPass<Format::mxfp4>);
NYBBLE_PASS(DequantizePass);
NYBBLE_PASS(PackRowsPass);
NYBBLE_PASS(WidenInputPass);
NYBBLE_PASS(RepeatRowPass);
NYBBLE_PASS(GatingPass);
NYBBLE_PASS(FoldWeightPass);
NYBBLE_PASS(NativeWeightPass<Format::nvfp4>);
NYBBLE_PASS(NativeWeightPass<Format::mxfp8>);
NYBBLE_FORMAT_PASSES(nvfp4);
NYBBLE_FORMAT_PASSES(mxfp4);
NYBBLE_FORMAT_PASSES(mxfp8);
NYBBLE_FORMAT_PASSES(fp8);
NYBBLE_FORMAT_PASSES(fp8_block);

}  // namespace nybble::cuda
