// The passes of quant/ as CUDA grids: a thread per piece.
#include <algorithm>

#include "backend/passes.h"
#include "cuda/runtime/runtime.h"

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

template <class Pass>
void launch_grid(const Pass& pass, int64_t rows, int64_t pieces, const Device& device) {
  const Grid<Pass> grid{pass, rows, pieces};
  const auto blocks = static_cast<int>(std::min<int64_t>(ceil_div(rows * pieces, kThreads), 1 << 16));
  launch(reinterpret_cast<const void*>(for_each_piece<Pass>), {blocks, kThreads}, &grid, device);
}

}  // namespace

void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces, const Device& device) {
  std::visit([&](const auto& one) { launch_grid(one, rows, pieces, device); }, pass.pass);
}

}  // namespace nybble::cuda
