// Blackwell's path without a Blackwell: its operands are read as the cuBLAS manual says that cuBLASLt reads
// them.
#include <numeric>

#include "../support/products.h"
#include "cuda/plan/expand.h"
#include "cuda/plan/kernels.h"
#include "ops/passes.h"
#include "ops/staged_operands.h"

namespace nybble::test {
namespace {

Bytes on_host(const std::byte* data, int64_t size, const Device& device) {
  Buffer copy(size, device);
  copy.copy_from(data);
  return download(copy);
}

/// Scales come in tiles of 128 rows and 4 blocks. A tile is 32 lines, and a line has four rows that are 32
/// apart.
std::vector<float> read_operand(Format format, const std::byte* codes, const std::byte* scales, int64_t rows,
                                int64_t cols, const Device& device) {
  EXPECT_EQ((reinterpret_cast<uintptr_t>(codes) | reinterpret_cast<uintptr_t>(scales)) % 16, 0U);
  const int64_t blocks = cols / block_size(format), padded = round_up(rows, 128);
  const Bytes elements = on_host(codes, code_bytes(format, rows * cols), device),
              tiles = on_host(scales, padded * blocks, device);
  Bytes in_rows(tiles.size());
  for (int64_t i = 0; i < padded * blocks; ++i) {
    const int64_t tile = i / 512, row = tile / (blocks / 4) * 128 + i % 512 / 16 + i % 16 / 4 * 32;
    in_rows[row * blocks + tile % (blocks / 4) * 4 + i % 4] = tiles[i];
    EXPECT_TRUE(row < rows || tiles[i] == 0) << "padding";
  }
  const Weight portable{{format, rows, cols}, elements.data(), in_rows.data()};
  std::vector<float> values(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i)
    values[i] = element_at(portable, i / cols, i % cols) * block_scale_at(portable, i / cols, i % cols);
  return values;
}

/// Does what native_cublaslt does, with the product and its finish on the host. Returns the count of pieces.
int simulate(const LinearArgs& args, Dense& y) {
  const Format format = args.weight.shape.format;
  const StagedOperands staged(args, cuda::row_of(Kernel::native_cublaslt));
  Buffer workspace(staged.bytes() + cuda::plan_native(args.weight.shape, args.x.rows).workspace_bytes(),
                   args.device);
  workspace.fill(0xFF);
  const Product product = staged.prepare(args, workspace.data());
  const Bytes factors =
      on_host(reinterpret_cast<const std::byte*>(row_factors(args.weight)), 4 * y.cols, args.device);
  const Bytes scales =
      on_host(reinterpret_cast<const std::byte*>(product.token_scales), 4 * y.rows, args.device);
  int pieces = 0;
  for (const cuda::NativeGemm& piece : cuda::native_pieces(product, workspace.data() + staged.bytes())) {
    ++pieces;
    if (piece.first_token == 0)
      backend_of(args.device)
          .run_pass(native_copy(args.weight, piece), piece.rows, piece.cols / kAtomCols, args.device);
    EXPECT_TRUE(piece.cols % 32 == 0 && piece.rows % 16 == 0);
    EXPECT_LE(reinterpret_cast<std::byte*>(piece.sums + piece.tokens * piece.rows), piece.workspace.data());
    EXPECT_LE(piece.w_scales + piece.rows * piece.cols / block_size(format),
              reinterpret_cast<std::byte*>(piece.sums));
    const std::vector<float> w =
        read_operand(format, piece.w, piece.w_scales, piece.rows, piece.cols, args.device);
    const std::vector<float> x =
        read_operand(format, piece.x, piece.x_scales, piece.tokens, piece.cols, args.device);
    for (int64_t t = 0; t < piece.tokens; ++t) {
      for (int64_t r = 0; r < std::min(piece.rows, y.cols - piece.first_row); ++r) {
        const int64_t token = piece.first_token + t, row = piece.first_row + r;
        const double sum =
            std::inner_product(&w[r * piece.cols], &w[r * piece.cols] + piece.cols, &x[t * piece.cols], 0.0);
        y.set(token, row,
              static_cast<float>(sum * piece.alpha * load<float>(scales.data(), token) *
                                 load<float>(factors.data(), row)));
      }
    }
  }
  return pieces;
}

class Native : public OnEitherDevice {
 protected:
  static LinearArgs like(Format format) {
    return {.weight = {{format, 40, 160}},
            .x = {nullptr, DType::bf16},
            .device = device(),
            .activations = {mode_like(format)}};
  }
};

INSTANTIATE_TEST_SUITE_P(Device, Native, testing::Bool(), device_name);

TEST_P(Native, TheOperandsHoldTheExactProduct) {
  Rng rng(1);
  for (const auto& [format, rows, cols, tokens, pieces] : {std::tuple{Format::nvfp4, 200, 208, 131, 1},
                                                           {Format::mxfp8, 130, 416, 140, 1},
                                                           {Format::mxfp8, 8300, 32, 3, 2},
                                                           {Format::nvfp4, 8190, 16, 2100, 2}}) {
    HostWeight weight = HostWeight({format, rows, cols}).randomize(rng);
    for (int i = 0; i < 100 && format == Format::nvfp4; ++i)
      weight.block_scales[i] = static_cast<uint8_t>(i * 37 % 0x7F);
    const OwnedPacked packed = pack_on(device(), weight);
    const Dense x = Dense(DType::bf16, tokens, cols).randomize(rng);
    const Buffer memory = upload(x.bytes, device());
    LinearArgs args = like(format);
    args.weight = packed.weight, args.x = x.view_of(memory.data());
    Dense y(DType::f32, tokens, rows);
    EXPECT_EQ(simulate(args, y), pieces);
    EXPECT_TRUE(matches(y, reference_linear(weight.view(), rounded(x, args.activations).view(), {})))
        << name(format) << " " << rows;
  }
}

}  // namespace
}  // namespace nybble::test
