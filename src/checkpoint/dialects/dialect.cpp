#include "checkpoint/dialects/dialect.h"

#include <algorithm>
#include <set>

namespace nybble {

std::vector<std::string> Draft::ignored() const {
  std::set<std::string> modules;
  // A tied head is in the model, but not in the file.
  if (std::ranges::none_of(packed(), is_head)) modules.insert("lm_head");
  const Family family = family_of(config);
  for (const Tensor& tensor : plain) {
    if (tensor.shape.size() < 2 || !tensor.float_type()) continue;
    const bool is_weight = tensor.name.ends_with(".weight");
    const std::string module = is_weight ? parent_of(tensor.name) : tensor.name;
    const auto stack = expert_place(module, true);
    if (stack && tensor.shape.size() == 3 && is_expert(module)) {
      modules.insert({module, stack->owner});
      for (const ExpertLayer layer : {ExpertLayer::gate, ExpertLayer::up, ExpertLayer::down})
        modules.insert(expert_module({stack->owner, 0, layer}, family));
    } else if (is_weight) {
      modules.insert(module);
    }
  }
  for (const Layer& layer : layers) modules.erase(layer.module);
  return {modules.begin(), modules.end()};
}

std::vector<std::string> Draft::packed() const {
  std::vector<std::string> modules;
  for (const Layer& layer : layers) modules.push_back(layer.module);
  return modules;
}

std::span<const Dialect* const> dialects() {
  using namespace dialect;
  static constexpr const Dialect* kAll[] = {
      &kCompressedTensors, &kModelOpt, &kComfyUi,  &kMageVl, &kS2Pro, &kQuark,
      &kParoQuant,         &kGptOss,   &kBlockFp8, &kNybble};
  return kAll;
}

const Dialect& find_dialect(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Dialect* dialect : dialects()) {
    if (dialect->name == name) return *dialect;
    names.push_back(dialect->name);
  }
  fail("expected a dialect out of {}; found '{}'", fmt::join(names, ", "), name);
}

}  // namespace nybble
