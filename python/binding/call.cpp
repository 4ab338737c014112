#include "call.h"

#include <map>

#include "ops/backends.h"

namespace nybble::python {
namespace {

/// For each graph, the widest spread that it takes at each address. The GIL guards it.
using CapturedWeights = std::map<std::weak_ptr<const void>, std::map<const void*, int>, std::owner_less<>>;

CapturedWeights& living_graphs() {
  static CapturedWeights graphs;
  std::erase_if(graphs, [](const auto& entry) { return entry.first.expired(); });
  return graphs;
}

}  // namespace

Call::Call(nb::handle input)
    : tensor_(nb::borrow(input)),
      view_(input, "the input", Strides::matrix),
      input_(view_.matrix()),
      device_(view_.device()),
      capture_(device_.stream != nullptr && watches_graphs ? backend_of(device_).capture(device_) : nullptr) {
}

void Call::reads(const PackedWeight& weight, const ActivationOptions& activations) const {
  if (!capture_ || weight.data == nullptr) return;
  const int widest = backend_of(device_).widest_spread(
      {.weight = weight, .x = input_, .device = device_, .activations = activations});
  int& known = living_graphs()[capture_].try_emplace(weight.data, widest).first->second;
  known = std::min(known, widest);
}

std::span<std::byte> Call::workspace(size_t bytes) {
  if (bytes == 0) return {};
  if (!device_.is_cuda()) return host_memory_.emplace(bytes, device_).span();
  device_memory_ = tensor_.attr("new_empty")(bytes, "dtype"_a = torch_type("U8"));
  return {array(device_memory_, "the workspace", bytes), bytes};
}

std::optional<int> captured_spread(const TorchTensor& packed) {
  const TensorView view(packed, "the weight");
  const void* address = view.bytes(view.size_in_bytes());
  std::optional<int> widest;
  for (const auto& [graph, weights] : living_graphs()) {
    if (const auto found = weights.find(address); found != weights.end())
      widest = std::min(widest.value_or(found->second), found->second);
  }
  return widest;
}

}  // namespace nybble::python
