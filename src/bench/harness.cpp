#include "bench/harness.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "bench/random.h"
#include "ops/backends.h"
#include "ops/weights/weight.h"
#if NYBBLE_CUDA
#include "cuda/runtime/runtime.h"
#endif

namespace nybble::bench {
namespace {

constexpr size_t kColdBytes = 250'000'000;

double median_of_seven(const std::function<double()>& run) {
  run();
  std::array<double, 7> times{};
  std::ranges::generate(times, run);
  std::ranges::sort(times);
  return times[3];
}

#if NYBBLE_CUDA
constexpr std::chrono::milliseconds kLongestRest{100};

double time_graph(const Device& device, const std::function<void()>& work) {
  using cuda::check;
  const cuda::DeviceScope scope(device);
  cudaStream_t stream = cuda::stream_of(device);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  cudaEvent_t start = nullptr, stop = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "starting a capture");
  work();
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  check(cudaGraphInstantiate(&replay, graph), "instantiating a graph");
  check(cudaEventCreate(&start), "creating an event");
  check(cudaEventCreate(&stop), "creating an event");
  const auto begun = std::chrono::steady_clock::now();
  const double microseconds = median_of_seven([&] {
    float milliseconds = 0;
    check(cudaEventRecord(start, stream), "recording an event");
    check(cudaGraphLaunch(replay, stream), "replaying a graph");
    check(cudaEventRecord(stop, stream), "recording an event");
    check(cudaEventSynchronize(stop), "waiting for a replay");
    check(cudaEventElapsedTime(&milliseconds, start, stop), "reading events");
    return milliseconds * 1e3;
  });
  // Hard work lowers the clock for a while, which the next contender would pay for.
  std::this_thread::sleep_for(
      std::min<std::chrono::nanoseconds>(3 * (std::chrono::steady_clock::now() - begun), kLongestRest));
  cudaEventDestroy(start), cudaEventDestroy(stop), cudaGraphExecDestroy(replay), cudaGraphDestroy(graph);
  return microseconds;
}
#endif

}  // namespace

Buffer random_bf16(int64_t count, const Device& device) {
  Buffer buffer(count * 2, device);
  auto* values = reinterpret_cast<uint16_t*>(buffer.data());
#if NYBBLE_CUDA
  if (device.is_cuda()) {
    fill_random_on_gpu(values, count, device);
    return buffer;
  }
#endif
#pragma omp parallel for
  for (int64_t i = 0; i < count; ++i) values[i] = random_value(i);
  return buffer;
}

ColdCopies::ColdCopies(const Buffer& original, const Device& device) {
  for (size_t i = 0; i < kColdBytes / original.size() + 2; ++i) {
    copies_.emplace_back(original.size(), device).copy_from(original.data());
  }
}

ColdCopies random_weight(const WeightShape& shape, const Device& device, PackedWeight& packed) {
  const Buffer dense = random_bf16(shape.rows * shape.cols, device);
  const Buffer buffer =
      quantize_and_pack({dense.data(), DType::bf16, shape.rows, shape.cols}, shape.format, device, packed);
  packed.data = nullptr;
  return {buffer, device};
}

Stopwatch::Stopwatch(const Device& device) : device_(device) {
  backend_of(device);  // It refuses a device that cannot be used.
#if NYBBLE_CUDA
  if (!device.is_cuda()) return;
  const cuda::DeviceScope scope(device);
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreate(&stream), "creating a stream");
  device_.stream = stream;
#endif
}

Stopwatch::~Stopwatch() {
#if NYBBLE_CUDA
  if (device_.is_cuda()) cudaStreamDestroy(cuda::stream_of(device_));
#endif
}

double Stopwatch::time(int calls, const std::function<void(int)>& call) const {
  const auto work = [&] {
    for (int i = 0; i < calls; ++i) call(i);
  };
#if NYBBLE_CUDA
  if (device_.is_cuda()) {
    call(0);  // Loads code and libraries outside the capture.
    return time_graph(device_, work) / calls;
  }
#endif
  return median_of_seven([&] {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
           calls;
  });
}

}  // namespace nybble::bench
