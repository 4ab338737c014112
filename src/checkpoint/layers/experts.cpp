#include "checkpoint/layers/experts.h"

#include <algorithm>

#include "checkpoint/layers/views.h"
#include "support/fail.h"

namespace nybble {
namespace {

constexpr std::string_view kWeight = ".weight";

std::string module_of(const Tensor& tensor) {
  return tensor.name.ends_with(kWeight) ? parent_of(tensor.name) : tensor.name;
}

/// A block's separate layers, by projection and expert.
using ExpertBlock = std::map<ExpertLayer, std::map<int64_t, std::shared_ptr<const Layer>>>;

/// The layers of a block's first product, and then those of its second. Empty unless every expert has them
/// all.
std::vector<std::pair<ExpertLayer, Runs>> products_of(const ExpertBlock& block, bool interleaved) {
  using enum ExpertLayer;
  if (!block.contains(down)) return {};
  const auto experts = std::ssize(block.at(down));
  for (const auto& [projection, layers] : block) {
    if (std::ssize(layers) != experts || layers.rbegin()->first != experts - 1) return {};
  }
  Runs first(experts), second(experts);
  for (const auto& [projection, layers] : block) {
    for (const auto& [expert, layer] : layers)
      (projection == down ? second : first)[expert].push_back(run_of(layer));
  }
  const bool has_gate = block.contains(gate) || block.contains(gate_up);
  if (block.size() != (block.contains(gate) ? 3 : 2) || block.contains(up) == block.contains(gate_up))
    return {};
  for (std::vector<Run>& runs : first) runs = one_after_another(runs, interleaved);
  return {{has_gate ? gate_up : up, first}, {down, second}};
}

/// Empty if the block has to stay as it is.
std::vector<Layer> joined(const std::string& owner, const ExpertBlock& block, const Family& family,
                          Joining joining) {
  std::vector<Layer> layers;
  for (const auto& [projection, runs] : products_of(block, family.interleaved)) {
    if (joining != Joining::values && !why_no_view(runs).empty()) return {};
    if (joining == Joining::gate_and_up) {
      for (int64_t expert = 0; expert < std::ssize(runs); ++expert)
        layers.push_back(view_of(expert_module({owner, expert, projection}, family), {runs[expert]}, false));
      continue;
    }
    const auto make = joining == Joining::values ? values_of : view_of;
    layers.push_back(make(expert_module({owner, -1, projection}, family), runs, true));
    layers.back().dense_form = family.stacks.value_or(DenseForm::bare);
  }
  return layers;
}

}  // namespace

std::optional<DenseForm> stack_form(const TensorMap& tensors, const Tensor& tensor) {
  const std::string module = module_of(tensor);
  const auto place = expert_place(module, true);
  if (!place || tensor.shape.size() != 3 || tensor.elements() == 0) return {};
  const std::string parent = parent_of(module), suffix = tensor.name.substr(module.size());
  std::map<ExpertLayer, Shape> shapes;
  for (auto at = tensors.lower_bound(parent + ".");
       at != tensors.end() && at->first.starts_with(parent + "."); ++at) {
    const auto other = at->first.ends_with(suffix) ? expert_place(module_of(at->second), true) : std::nullopt;
    if (other && other->owner == place->owner) shapes[other->layer] = at->second.shape;
  }
  const Shape down = shapes[ExpertLayer::down];
  if (down.size() != 3) return {};
  if (shapes[ExpertLayer::gate_up] == Shape{down[0], down[2], 2 * down[1]})
    return suffix.empty() ? std::optional(DenseForm::bare_transposed) : std::nullopt;
  if (shapes[ExpertLayer::gate_up] != Shape{down[0], 2 * down[2], down[1]} &&
      shapes[ExpertLayer::up] != Shape{down[0], down[2], down[1]})
    return {};
  return suffix.empty() ? DenseForm::bare : DenseForm::weight;
}

std::optional<Layer> plain_layer(const TensorMap& tensors, const Tensor& tensor, const Family& family) {
  const std::string module = module_of(tensor);
  const bool is_matrix = tensor.shape.size() == 2 && module != tensor.name;
  const std::optional<DenseForm> form = is_matrix           ? family.form_of(module)
                                        : is_expert(module) ? stack_form(tensors, tensor)
                                                            : std::nullopt;
  if (!form || !tensor.float_type() || tensor.elements() == 0) return {};
  Layer layer{.module = module,
              .shape = {{}, tensor.shape.end()[-2], tensor.shape.back()},
              .experts = is_matrix ? 0 : tensor.shape[0],
              .dense_form = *form,
              .unquantized = tensor};
  if (is_transposed(*form)) std::swap(layer.shape.rows, layer.shape.cols);
  return layer;
}

std::optional<ExpertPlace> expert_place(const Layer& layer) {
  return expert_place(layer.module, layer.experts > 0);
}

std::vector<Layer> split_experts(const Layer& layer, TensorMap& plain, const Family& family) {
  const std::optional<ExpertPlace> place = expert_place(layer);
  if (!place || (layer.experts == 0 && place->layer != ExpertLayer::gate_up)) return {layer};
  const auto source = std::make_shared<Layer>(layer);
  if (auto node = plain.extract(layer.experts > 0 ? stack_bias_name(layer) : "")) {
    const Tensor& bias = source->parts[Part::bias] = std::move(node.mapped());
    if (!bias.float_type() || bias.shape != Shape{layer.experts, layer.shape.rows})
      fail("{}: expected floats of shape [{}, {}], found {}", bias.name, layer.experts, layer.shape.rows,
           bias.type_and_shape());
  }
  std::vector<Layer> layers;
  for (int64_t expert = 0; expert < layer.matrices(); ++expert) {
    const auto add = [&](ExpertLayer projection, const Run& run) {
      const int64_t index = layer.experts > 0 ? expert : place->index;
      layers.push_back(view_of(expert_module({place->owner, index, projection}, family), {{run}}, false));
    };
    const Run whole = run_of(source, expert);
    if (place->layer != ExpertLayer::gate_up) {
      add(place->layer, whole);
      continue;
    }
    add(ExpertLayer::gate, half_of(whole, 0, family.interleaved));
    add(ExpertLayer::up, half_of(whole, 1, family.interleaved));
  }
  return layers;
}

void join_experts(std::vector<Layer>& layers, TensorMap& plain, const Family& family, Joining joining,
                  const std::function<bool(const Layer&)>& accepts) {
  std::map<std::string, ExpertBlock> blocks;
  std::vector<Layer> result;
  for (Layer& layer : layers) {
    if (const auto place = expert_place(layer); place && place->index >= 0 && is_expert(layer.module) &&
                                                !blocks[place->owner][place->layer].contains(place->index)) {
      blocks[place->owner][place->layer][place->index] = std::make_shared<Layer>(std::move(layer));
    } else {
      result.push_back(std::move(layer));
    }
  }
  for (const auto& [owner, block] : blocks) {
    std::vector<Layer> whole = joined(owner, block, family, joining);
    if (whole.empty() || !std::ranges::all_of(whole, accepts)) {
      for (const auto& [projection, of_experts] : block) {
        for (const auto& [expert, layer] : of_experts) result.push_back(*layer);
      }
      continue;
    }
    for (Layer& layer : whole) {
      if (layer.experts > 0 && layer.has(Part::bias))
        plain[stack_bias_name(layer)] = layer.parts.extract(Part::bias).mapped();
      result.push_back(std::move(layer));
    }
  }
  std::ranges::sort(result, {}, &Layer::module);
  layers = std::move(result);
}

}  // namespace nybble
