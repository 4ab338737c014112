#include "bench/bench.h"

#include <algorithm>

#include "bench/harness.h"
#include "cuda/plan/gpu.h"
#include "ops/backends.h"
#include "support/fail.h"
#if NYBBLE_CUDA
#include "cuda/runtime/blas.h"
#endif

namespace nybble::bench {
namespace {

class LayerBench {
 public:
  LayerBench(const Request& request, const Device& device, const Sink& sink)
      : request_(request),
        sink_(sink),
        watch_(device),
        x_(random_bf16(largest(&Projection::cols), watch_.device())),
        y_(largest(&Projection::rows) * 2, watch_.device()) {}

  void run_subject(Subject subject) const {
    const auto [format, mode] = subject;
    std::array<PackedWeight, 4> packed;
    std::vector<ColdCopies> weights;
    weights.reserve(4);
    for (int i = 0; i < 4; ++i) {
      weights.push_back(random_weight({format, shape(i).rows, shape(i).cols}, watch_.device(), packed[i]));
    }
    for (const int64_t tokens : request_.tokens) {
      std::vector<LinearArgs> args;
      size_t workspace_bytes = 0;
      for (int i = 0; i < 4; ++i) {
        args.push_back({.weight = packed[i],
                        .x = {x_.data(), DType::bf16, tokens, shape(i).cols},
                        .y = {y_.data(), DType::bf16, tokens, shape(i).rows},
                        .device = watch_.device(),
                        .kernel = request_.kernel,
                        .activations = {mode}});
        workspace_bytes = std::max(workspace_bytes, plan_linear(args[i]).workspace_bytes);
      }
      Buffer workspace(workspace_bytes, watch_.device());
      const auto measure_as = [&](std::string_view label) {
        measure(label, name(plan_linear(args[0]).kernel), tokens, weights, [&](int i, const void* weight) {
          args[i].weight.data = weight;
          linear(args[i], workspace.span());
        });
      };
      if (mode == Activations::automatic) {
        measure_as(name(format));
        continue;
      }
      measure_as(formatted("{}:{}", name(format), name(mode)));
      if (has_tensor_scale(mode)) {  // As a calibrated checkpoint has it.
        for (LinearArgs& call : args) call.activations.scale = 4 / scaled_range(mode);
        measure_as(formatted("{}:{}:stored", name(format), name(mode)));
      }
      std::vector<Buffer> inputs;
      for (LinearArgs& call : args) {
        inputs.emplace_back(quantized_input_bytes(call.x, mode, call.device), call.device);
        call.quantized = quantize_input(call.x, call.activations, inputs.back().data(), call.device);
        workspace = Buffer(std::max(workspace.size(), plan_linear(call).workspace_bytes), call.device);
      }
      measure_as(formatted("{}:{}:product", name(format), name(mode)));
    }
    if (mode != Activations::automatic) return;
    if constexpr (NYBBLE_CUDA) {
      if (!watch_.device().is_cuda() || !cuda::gpu(watch_.device().cuda_index).is_hopper()) return;
      measure(formatted("floor_{}", name(format)), "read_only", 0, weights,
              [&](int i, const void* weight) { read_floor(weight, weights[i].bytes(), watch_.device()); });
    }
  }

#if NYBBLE_CUDA
  /// FP8 is timed as a product alone, on activations that are already quantised.
  void run_cublas(bool fp8) const {
    const auto operand = [&](int64_t rows, int64_t cols) {
      Buffer dense = random_bf16(rows * cols, watch_.device());
      if (!fp8) return dense;
      Buffer codes(rows * cols, watch_.device());
      const Buffer scales(rows * 4, watch_.device());
      std::ignore =
          quantize({dense.data(), DType::bf16, rows, cols},
                   {{Format::fp8_tensor, rows, cols}, codes.data(), nullptr, scales.data()}, watch_.device());
      return codes;
    };
    std::vector<ColdCopies> weights;
    weights.reserve(4);
    for (int i = 0; i < 4; ++i) weights.emplace_back(operand(shape(i).rows, shape(i).cols), watch_.device());
    const Buffer x = operand(1, largest(&Projection::cols)), workspace(32 << 20, watch_.device());
    for (const int64_t tokens : request_.tokens) {
      measure(fp8 ? "cublas_fp8" : "cublas_bf16", "cublaslt", tokens, weights,
              [&](int i, const void* weight) {
                const auto [label, rows, cols] = shape(i);
                cuda::gemm({fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF, CUDA_R_16BF, tokens, rows, cols, weight, cols,
                            x.data(), cols, y_.data(), rows},
                           workspace.span(), watch_.device());
              });
    }
  }
#endif

 private:
  const Projection& shape(int i) const { return request_.layer.projections[i]; }

  /// The elements of the largest activation matrix.
  int64_t largest(int64_t Projection::* side) const {
    return std::ranges::max(request_.layer.projections, {}, side).*side * std::ranges::max(request_.tokens);
  }

  void measure(std::string_view subject, std::string_view kernel, int64_t tokens,
               const std::vector<ColdCopies>& weights,
               const std::function<void(int, const void*)>& call) const {
    // A GPU needs enough calls to hide the launch of the graph. A CPU needs cold weights only while it is
    // bound by memory, and is slow after that.
    const bool gpu = watch_.device().is_cuda(), slow = !gpu && tokens > 16;
    Result result{std::string(subject), std::string(kernel), tokens, 0, {}, 0};
    for (int i = 0; i < 4; ++i) {
      const int calls = slow ? 1 : std::max(weights[i].size(), gpu ? 16 : 0);
      result.bytes += static_cast<double>(weights[i].bytes());
      result.alone[i] = watch_.time(calls, [&](int n) { call(i, weights[i][n]); });
    }
    result.chain = watch_.time(slow ? 1 : 12, [&](int n) {
      for (int i = 0; i < 4; ++i) call(i, weights[i][n]);
    });
    sink_(result);
  }

  const Request& request_;
  const Sink& sink_;
  Stopwatch watch_;
  Buffer x_, y_;
};

}  // namespace

Subject parse_subject(std::string_view text) {
  const size_t colon = text.find(':');
  return {parse_format(text.substr(0, colon)), colon == std::string_view::npos
                                                   ? Activations::automatic
                                                   : parse_activations(text.substr(colon + 1))};
}

std::string describe(const Device& device) { return backend_of(device).describe(device); }

void run(const Request& request, const Device& device, const Sink& sink) {
  const LayerBench bench(request, device, sink);
  for (const Subject subject : request.subjects) bench.run_subject(subject);
#if NYBBLE_CUDA
  if (!device.is_cuda()) return;
  bench.run_cublas(false);
  if (cuda::gpu(device.cuda_index).compute >= 89) bench.run_cublas(true);
#endif
}

}  // namespace nybble::bench
