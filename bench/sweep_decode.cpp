// Times every candidate decode plan, with early and late triggers, on the shapes of several models.
// The constants in src/cuda/plan/decode.cpp come from its output: CSV, with the chosen plan marked.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "bench/bench.h"
#include "bench/harness.h"
#include "cuda/linear/launch.h"
#include "cuda/plan/kernels.h"

namespace nybble::bench {
namespace {

constexpr std::array<Layer, 3> kOtherLayers{{
    {"8B", {{{"qkv", 6144, 4096}, {"o", 4096, 4096}, {"gate_up", 28672, 4096}, {"down", 4096, 14336}}}},
    {"1B", {{{"qkv", 3072, 2048}, {"o", 2048, 2048}, {"gate_up", 16384, 2048}, {"down", 2048, 8192}}}},
    {"odd", {{{"short", 1024, 8192}, {"tiny", 576, 1536}, {"ragged", 5120, 2880}, {"long", 3584, 18944}}}},
}};

void sweep(const WeightShape& shape, const Stopwatch& watch) {
  const cuda::Gpu& gpu = cuda::gpu(watch.device().cuda_index);
  PackedWeight packed;
  const ColdCopies weights = random_weight(shape, watch.device(), packed);
  for (const int tokens : {1, 4, 8, 16}) {
    const Buffer x = random_bf16(tokens * shape.cols, watch.device()),
                 y(tokens * shape.rows * 2, watch.device());
    LinearArgs args{packed,
                    {x.data(), DType::bf16, tokens, shape.cols},
                    {y.data(), DType::bf16, tokens, shape.rows},
                    {},
                    watch.device()};
    const cuda::DecodeProblem problem{shape, tokens, gpu.is_hopper()};
    const cuda::DecodePlan chosen = plan_decode(problem, gpu);
    for (cuda::DecodePlan plan : decode_candidates(problem, gpu)) {
      for (const int lead : std::set{plan.trigger_lead, cuda::kTriggerAtOnce, 2, 5}) {
        plan.trigger_lead = lead;
        const double microseconds = watch.time(std::max(weights.size(), 16), [&](int call) {
          args.weight.data = weights[call];
          cuda::decode_linear(std::array{Product{args}}, plan);
        });
        fmt::print("{},{},{},{},{},{},{},{},{},{:.2f},{}\n", name(shape.format), shape.rows, shape.cols,
                   tokens, plan.split, plan.step_columns, plan.tile_strips, plan.stages, lead, microseconds,
                   plan == chosen);
      }
    }
  }
}

void sweep(const Layer& layer, const Stopwatch& watch) {
  for (const Format format : {Format::nvfp4, Format::mxfp8}) {
    for (const Projection& projection : layer.projections) {
      sweep(WeightShape{format, projection.rows, projection.cols}, watch);
    }
  }
}

}  // namespace
}  // namespace nybble::bench

int main() try {
  using namespace nybble::bench;
  const Stopwatch watch(nybble::Device::cuda());
  fmt::print(
      "format,rows,cols,tokens,split,step_columns,tile_strips,stages,trigger_lead,microseconds,chosen\n");
  for (const Layer& layer : kLayers) sweep(layer, watch);
  for (const Layer& layer : kOtherLayers) sweep(layer, watch);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
