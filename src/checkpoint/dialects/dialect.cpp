#include "checkpoint/dialects/dialect.h"

#include <set>

namespace nybble {

std::vector<std::string> Draft::ignored() const {
  std::set<std::string> modules{"lm_head"};  // A tied head is in the model, but not in the file.
  for (const Tensor& tensor : plain) {
    if (tensor.shape.size() < 2 || !tensor.float_type() || !tensor.name.ends_with(".weight")) continue;
    modules.insert(tensor.name.substr(0, tensor.name.rfind('.')));
  }
  for (const Layer& layer : layers) modules.erase(layer.module);
  return {modules.begin(), modules.end()};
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
