// Times the candidate prefill plans, and checks each against expand-then-cuBLASLt. The constants in
// src/cuda/plan/prefill.cpp come from its output: CSV on stdout, the chosen plan marked.
//
//   sweep_prefill FORMAT ACTIVATIONS TOKENS,... ROWSxCOLS...
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>

#include "bench/harness.h"
#include "cuda/linear/launch.h"
#include "cuda/plan/kernels.h"
#include "ops/staged_operands.h"

namespace nybble::bench {
namespace {

std::vector<int64_t> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == ',' || c == 'x'; }, ' ');
  std::istringstream words(text);
  return {std::istream_iterator<int64_t>(words), {}};
}

/// The last million values, which cover the tiles that are shared.
std::vector<uint16_t> tail_of(const Buffer& y, const Device& device) {
  std::vector<uint16_t> values(std::min<size_t>(y.size() / 2, 1 << 20));
  copy_bytes(values.data(), y.data() + y.size() - 2 * values.size(), 2 * values.size(), device);
  return values;
}

bool agree(const std::vector<uint16_t>& found, const std::vector<uint16_t>& expected) {
  float largest = 0;
  for (const uint16_t value : expected) largest = std::max(largest, std::abs(decode_bf16(value)));
  return std::ranges::equal(found, expected, [&](uint16_t a, uint16_t b) {
    return std::abs(decode_bf16(a) - decode_bf16(b)) <= largest / 128;
  });
}

void sweep(const WeightShape& shape, Activations mode, const std::vector<int64_t>& all_tokens,
           const Stopwatch& watch) {
  const Device& device = watch.device();
  const cuda::Gpu& gpu = cuda::gpu(device.cuda_index);
  PackedWeight packed;
  const ColdCopies weights = random_weight(shape, device, packed);
  const Buffer workspace(1 << 30, device);
  packed.data = weights[0];
  for (const int64_t tokens : all_tokens) {
    const Buffer x =
        random_bf16(tokens * shape.cols + 128, device);  // Shifted, or it would equal the weight.
    Buffer y(tokens * shape.rows * 2, device);
    LinearArgs args{packed,
                    {x.data() + 256, DType::bf16, tokens, shape.cols},
                    {y.data(), DType::bf16, tokens, shape.rows},
                    {},
                    device,
                    Kernel::expand_cublaslt,
                    {mode}};
    linear(args, workspace.span());
    const std::vector<uint16_t> expected = tail_of(y, device);
    args.kernel = mode == Activations::automatic ? Kernel::prefill_sm90 : Kernel::prefill_fp8;
    const StagedOperands staged(args, cuda::row_of(args.kernel));
    Product product = staged.prepare(args, workspace.data());
    const cuda::PrefillProblem problem = cuda::prefill_problem(args, args.kernel);
    const cuda::PrefillPlan chosen = plan_prefill(problem, gpu);
    for (const cuda::PrefillPlan& plan : prefill_candidates(problem, gpu)) {
      const cuda::Tiling& tiling = cuda::kTilings[plan.tiling];
      const bool sensible = round_up(tokens, tiling.tokens) < 1.2 * tokens + 32 &&
                            tiling.tokens >= std::min<int64_t>(tokens / 4, 128);
      if (!sensible && plan != chosen) continue;
      y.fill(0xFF);
      const int calls = tokens > 512 ? std::min(weights.size(), 8) : std::max(weights.size(), 8);
      const double microseconds = watch.time(calls, [&](int call) {
        product.weight.data = weights[call];
        cuda::prefill_linear({&product, 1}, plan, workspace.data() + staged.bytes());
      });
      fmt::print("{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{:.2f},{},{}\n", name(shape.format),
                 shape.rows, shape.cols, tokens, tiling.groups, tiling.tokens, tiling.columns, tiling.per_sm,
                 plan.workers, plan.stages, plan.steps, plan.row_tiles * plan.token_tiles, plan.whole_tiles,
                 plan.share, plan.span, microseconds, plan == chosen, agree(tail_of(y, device), expected));
      std::fflush(stdout);
    }
  }
}

}  // namespace
}  // namespace nybble::bench

int main(int argc, char** argv) try {
  using namespace nybble::bench;
  if (argc < 5) throw nybble::Error("expected FORMAT ACTIVATIONS TOKENS,... ROWSxCOLS...");
  const Stopwatch watch(nybble::Device::cuda());
  fmt::print(
      "format,rows,cols,tokens,groups,width,columns,per_sm,workers,stages,steps,tiles,whole_tiles,share,span,"
      "microseconds,chosen,right\n");
  for (int i = 4; i < argc; ++i) {
    const std::vector<int64_t> sizes = numbers_in(argv[i]);
    sweep({nybble::parse_format(argv[1]), sizes.at(0), sizes.at(1)}, nybble::parse_activations(argv[2]),
          numbers_in(argv[3]), watch);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
