// TUNE
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "bench/bench.h"
#include "bench/harness.h"
#include "ops/choose.h"

using namespace nybble;
using namespace nybble::bench;

int main() {
  const Stopwatch watch(Device::cuda());
  const auto& gpu = cuda::gpu(0);
  for (int i = 1; i <= 8; ++i) fmt::print(stderr, "{} ", gpu.clusters[i]);
  for (const Layer& layer : kLayers) {
    bench::run({layer, {Format::nvfp4, Format::mxfp8}, {1, 16}}, Device::cuda(), [&](const Result& r) {
      fmt::print(stderr, "{} {} {} {:.2f} {:.2f} {:.2f} {:.2f} sum {:.1f} chain {:.1f}\n", layer.name, r.subject, r.tokens, r.alone[0], r.alone[1], r.alone[2], r.alone[3], r.alone[0] + r.alone[1] + r.alone[2] + r.alone[3], r.chain);
    });
  }
  const Buffer x = random_bf16(16 * 32768, watch.device()), y(16 * 65536 * 2, watch.device());
  fmt::print("format,n,k,m,split,cols,tile,stages,lead,l2,xbulk,evict,us\n");
  for (const Format format : {Format::nvfp4, Format::mxfp8})
  for (const Layer& layer : kLayers)
    for (const auto& p : layer.projections) {
      PackedWeight packed;
      const ColdCopies w = random_weight({format, p.rows, p.cols}, watch.device(), packed);
      for (int m : {1, 16}) {
        if (format != Format::nvfp4 && m > 1) continue;
        LinearArgs args{packed, {x.data(), DType::bf16, m, p.cols}, {y.data(), DType::bf16, m, p.rows}, {}, watch.device()};
        auto time = [&](const cuda::DecodePlan& plan) {
          const double us = watch.time(std::max(w.size(), packed.shape.rows * p.cols > 2e8 ? 8 : 16), [&](int i) { args.weight.data = w[i]; cuda::decode_linear(args, plan); });
          fmt::print("{},{},{},{},{},{},{},{},{},{},{},{},{:.2f}\n", name(format), p.rows, p.cols, m, plan.split, plan.step_columns, plan.tile_strips, plan.stages, plan.trigger_lead, plan.l2_steps, plan.x_bulk, plan.evict_first, us);
          return us;
        };
        std::set<std::array<int, 3>> seen;
        std::vector<std::pair<double, cuda::DecodePlan>> all;
        for (int split : {1, 2, 3, 4, 8}) for (int cols : {2, 4, 8}) for (int tile : {16, 10, 5, 3}) {
          auto plan = lay_out_decode({packed.shape, m, true}, {split, cols, tile}, gpu);
          if (!plan || !seen.insert({split, cols, plan->tile_strips}).second) continue;
          if (cols == 2 && plan->tile_strips < 6) continue;
          double best = 1e9;
          for (int lead : {-1, 1}) for (int xb : {0, 1}) { plan->trigger_lead = lead; plan->x_bulk = xb; best = std::min(best, time(*plan)); }
          all.push_back({best, *plan});
        }
        std::ranges::sort(all, {}, [](auto& a) { return a.first; });
        for (int b = 0; b < 2; ++b) {
          auto plan = all[b].second;
          for (int lead : {-1, 0, 2, 4, 1000}) for (int xb : {0, 1}) for (int l2 : {0, 3}) { plan.trigger_lead = lead; plan.x_bulk = xb; plan.l2_steps = l2; time(plan); }
          plan.evict_first = 0; plan.l2_steps = 0;
          for (int lead : {-1, 0}) { plan.trigger_lead = lead; time(plan); }
        }
        fflush(stdout);
      }
    }
}
