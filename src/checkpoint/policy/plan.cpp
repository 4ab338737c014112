#include "checkpoint/policy/plan.h"

#include <set>

#include "checkpoint/dialects/fit.h"
#include "checkpoint/layers/names.h"
#include "formats/format.h"

namespace nybble {
namespace {

std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// Transformers keeps a block's experts in two bare tensors, and their shapes together tell which way round.
std::optional<Layer> as_stack(const TensorMap& tensors, const std::string& name) {
  const std::string parent = name.substr(0, name.rfind('.') + 1);
  const auto first = tensors.find(parent + "gate_up_proj"), second = tensors.find(parent + "down_proj");
  if (!parent.ends_with("experts.") || first == tensors.end() || second == tensors.end()) return {};
  if (name != first->first && name != second->first) return {};
  const Shape &gate_up = first->second.shape, &down = second->second.shape, &own = tensors.at(name).shape;
  if (down.size() != 3 || down[0] == 0) return {};
  if (gate_up == Shape{down[0], 2 * down[2], down[1]})
    return Layer{
        .module = name, .shape = {{}, own[1], own[2]}, .experts = own[0], .dense_form = DenseForm::bare};
  if (gate_up != Shape{down[0], down[2], 2 * down[1]}) return {};
  return Layer{.module = name,
               .shape = {{}, own[2], own[1]},
               .experts = own[0],
               .dense_form = DenseForm::bare_transposed};
}

bool is_just_linear(const TensorMap& tensors, const std::string& module) {
  TensorMap own(tensors.lower_bound(module + "."), tensors.lower_bound(module + "/"));  // "/" follows ".".
  const Shape outputs{own.extract(module + ".weight").mapped().shape[0]};
  const auto bias = own.extract(module + ".bias");
  return stray_tensor(own, module) == nullptr &&
         (!bias || (bias.mapped().float_type() && bias.mapped().shape == outputs));
}

void check_can_quantize(const Checkpoint& source) {
  if (!source.layers.empty()) {
    fail("{}: expected plain weights, found {} quantised layers; `convert --to bf16` undoes them",
         source.path.string(), source.layers.size());
  }
  const Json type = source.config.value("model_type", Json());
  for (const char* transposed : {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}) {
    if (type != transposed) continue;
    fail("{}: expected Linear layers, found model type {}, whose Conv1D weights are transposed",
         source.path.string(), type.dump());
  }
}

/// Why no policy could quantise it.
std::string why_not_linear(const TensorMap& tensors, const Tensor& tensor, const std::string& module) {
  if (tensor.shape.size() != 2 || !tensor.name.ends_with(".weight"))
    return "not the weight of a linear layer";
  if (is_embedding(module) && reason_to_keep(module, {}).empty()) return "an embedding";
  if (!tensor.float_type() || tensor.elements() == 0) return "empty, or not F32, F16 or BF16";
  return is_just_linear(tensors, module) ? "" : "its module has more than a weight and a bias";
}

std::string why_not_in(Format format, int64_t width) {
  if (width % block_size(format) == 0) return "";
  return formatted("its width is not a multiple of {}", block_size(format));
}

/// A block's two stacks run as one operation, so they are quantised or left together.
std::string why_not_as_stack(const Layer& stack, const TensorMap& tensors, const Dialect& dialect,
                             const std::vector<std::string>& ignore) {
  const std::string parent = parent_of(stack.module);
  for (const std::string& module : {parent + ".gate_up_proj", parent + ".down_proj"}) {
    if (matches_any(ignore, module) || matches_any(ignore, parent)) return "ignored by request";
    const Tensor& tensor = tensors.at(module);
    if (!tensor.float_type() || tensor.elements() == 0) return "empty, or not F32, F16 or BF16";
  }
  const Layer down = as_stack(tensors, parent + ".down_proj").value();
  for (const int64_t width : {down.shape.rows, down.shape.cols}) {
    if (std::string reason = why_not_in(stack.shape.format, width); !reason.empty()) return reason;
  }
  if (stack.shape.format == Format::fp8_block &&
      (down.shape.cols % kScaleTile != 0 || down.dense_form != DenseForm::bare))
    return "gate and up would share tiles of scales";
  try {
    dialect.lay_out(stack);
  } catch (const Error&) {
    return formatted("{} has no such stacks of experts; --dialect nybble has", dialect.name);
  }
  return "";
}

std::string why_kept(const Layer& form, const std::optional<Recipe>& recipe, const TensorMap& tensors,
                     const Dialect& dialect, const std::vector<std::string>& ignore) {
  if (!recipe) {
    const std::string reason = reason_to_keep(form.module, ignore);
    return reason.empty() ? "no rule of the policy matches it" : reason;
  }
  if (!recipe->format) return "kept by the policy";
  Layer layer = form;
  layer.shape.format = *recipe->format;
  if (form.experts > 0) return why_not_as_stack(layer, tensors, dialect, ignore);
  if (matches_any(ignore, form.module)) return "ignored by request";
  if (&dialect == &dialect::kGptOss) return "gpt-oss quantises only experts";
  return why_not_in(*recipe->format, form.shape.cols);
}

}  // namespace

Layer PlannedLayer::outline() const {
  Layer layer = form;
  const auto [unused, rows, cols] = form.shape;
  layer.shape.format = recipe.format.value();
  layer.row_scales_divide = layer.shape.format == Format::nvfp4;
  const Activations mode = recipe.activations.value_or(Activations::automatic);
  layer.activations = as_stored(mode);
  layer.exact_tokens = recipe.exact_tokens, layer.input_blocks.size = recipe.hadamard;
  const auto add = [&](Part part, const char* dtype, const Shape& shape) {
    const TensorSpec spec{formatted("its {}", name(part)), dtype, shape};
    if (spec.elements() > 0) layer.parts[part] = Tensor::of(spec, std::string(spec.bytes(), 0));
  };
  // Each expert has a tensor scale of its own.
  if (layer.experts > 0 && has_tensor_scale(layer.shape.format)) {
    layer.parts[Part::row_scales] =
        Tensor::of({layer.module, "F32", {layer.experts}}, std::vector<float>(layer.experts, 1));
  }
  add(Part::channel_scales, "F16", {recipe.rotations > 0 ? cols : 0});
  add(Part::rotation_pairs, "I16", {recipe.rotations, cols});
  add(Part::rotation_angles, "F16", {recipe.rotations, cols / 2});
  add(Part::low_rank_down, "BF16", {recipe.low_rank, cols});
  add(Part::low_rank_up, "BF16", {rows, recipe.low_rank});
  add(Part::sparse_indices, "I64", {recipe.sparse_channels});
  add(Part::sparse_weight, "BF16", {rows, recipe.sparse_channels});
  return layer;
}

Plan plan_quantization(const Checkpoint& source, const Policy& policy, const std::vector<std::string>& ignore,
                       const std::string& dialect_name) {
  check_can_quantize(source);
  const Dialect& dialect = dialect_name.empty() ? dialect::kNybble : find_dialect(dialect_name);
  Plan plan;
  std::vector<Layer> forms;
  std::vector<Policy::Candidate> candidates;
  std::set<std::string> unmatched(ignore.begin(), ignore.end());
  for (const auto& entry : source.plain) {
    const auto& [name, tensor] = entry;
    const std::string module = name.ends_with(".weight") ? parent_of(name) : name;
    const std::optional<Layer> stack = as_stack(source.plain, name);
    std::erase_if(unmatched, [&](const std::string& pattern) {
      return matches(pattern, module) || (stack && matches(pattern, parent_of(module)));
    });
    if (const std::string reason = stack ? "" : why_not_linear(source.plain, tensor, module);
        !reason.empty()) {
      if (tensor.shape.size() >= 2 && tensor.float_type()) plan.kept[reason].push_back(module);
      continue;
    }
    forms.push_back(stack ? *stack : Layer{module, {{}, tensor.shape[0], tensor.shape[1]}});
    candidates.push_back({name_for_policy(module), !reason_to_keep(module, {}).empty()});
  }
  if (!unmatched.empty())
    fail("{}: no module matches the pattern '{}'", source.path.string(), *unmatched.begin());

  const std::vector<std::optional<Recipe>> recipes = policy.assign(candidates);
  for (size_t i = 0; i < forms.size(); ++i) {
    const Layer& form = forms[i];
    if (const std::string reason = why_kept(form, recipes[i], source.plain, dialect, ignore);
        !reason.empty()) {
      plan.kept[reason].push_back(form.module);
      continue;
    }
    const PlannedLayer& layer = plan.layers.emplace_back(form, recipes[i].value_or(Recipe{}));
    naming(form.module, [&] {
      check_recipe(layer.recipe, form.shape.rows, form.shape.cols, candidates[i].module != form.module);
    });
    fit_new(layer.outline(), dialect);
  }
  if (plan.layers.empty()) {
    std::vector<std::string> reasons;
    for (const auto& [reason, modules] : plan.kept)
      reasons.push_back(formatted("\n  {}: {}", reason, some_of(modules)));
    fail("{}: expected linear layers to quantise, found none{}", source.path.string(),
         fmt::join(reasons, ""));
  }
  return plan;
}

Layer fit_new(Layer layer, const Dialect& dialect) {
  try {
    return fit(layer, dialect);
  } catch (const Error& error) {
    if (layer.shape.format == Format::fp8_tensor && std::ranges::count(dialect.formats, Format::fp8) > 0) {
      layer.shape.format = Format::fp8;
      return fit(layer, dialect);
    }
    fail("{}: {} cannot hold it: {}", layer.module, dialect.name, error.what());
  }
}

}  // namespace nybble
