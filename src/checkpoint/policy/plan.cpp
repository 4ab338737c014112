#include "checkpoint/policy/plan.h"

#include "checkpoint/dialects/fit.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/views.h"
#include "checkpoint/models/names.h"
#include "checkpoint/policy/selection.h"
#include "checkpoint/read/merged.h"
#include "formats/format.h"

namespace nybble {
namespace {

/// Why no policy could quantise a plain tensor. `layer` is what plain_layer() makes of it.
std::string why_not_linear(const TensorMap& tensors, const Tensor& tensor,
                           const std::optional<Layer>& layer) {
  if (!layer) {
    const bool is_weight =
        (tensor.shape.size() == 2 && tensor.name.ends_with(".weight")) || stack_form(tensors, tensor);
    return is_weight ? "empty, or not F32, F16 or BF16" : "not the weight of a linear layer";
  }
  if (layer->experts > 0) return "";
  const std::string& module = layer->module;
  if (is_embedding(module)) return "an embedding";
  TensorMap own(tensors.lower_bound(module + "."), tensors.lower_bound(module + "/"));  // "/" follows ".".
  own.erase(tensor.name);
  const auto bias = own.extract(module + ".bias");
  const bool is_linear =
      stray_tensor(own, module) == nullptr &&
      (!bias || (bias.mapped().float_type() && bias.mapped().shape == Shape{layer->shape.rows}));
  return is_linear ? "" : "its module has more than a weight and a bias";
}

/// The layers that a policy may take. All else goes into the plan, and its name into `others`.
std::vector<Layer> linear_layers(const Checkpoint& source, Plan& plan, std::vector<std::string>& others) {
  std::vector<Layer> layers;
  for (const auto& [name, tensor] : source.plain) {
    const std::optional<Layer> layer = plain_layer(source.plain, tensor, source.family);
    const std::string reason = why_not_linear(source.plain, tensor, layer);
    if (reason.empty()) {
      layers.push_back(layer.value());
      continue;
    }
    others.push_back(name.ends_with(".weight") ? parent_of(name) : name);
    if (tensor.shape.size() >= 2 && tensor.float_type() && !name.ends_with("bias"))
      plan.kept[reason].push_back(others.back());
  }
  for (const Layer& layer : source.layers) {
    const bool is_table = is_embedding(layer.module);
    if (!is_table && (layer.experts == 0 || (expert_place(layer) && is_expert(layer.module)))) {
      layers.push_back(layer);
      continue;
    }
    others.push_back(layer.module), plan.carried.push_back(layer);
    plan.kept[is_table ? "an embedding" : "not the weight of a linear layer"].push_back(layer.module);
  }
  std::ranges::sort(layers, {}, &Layer::module);
  return layers;
}

Candidate candidate_for(const Layer& layer, const PlanOptions& options) {
  Candidate candidate{{layer.module}, layer.shape.rows, layer.shape.cols};
  if (is_expert(layer.module)) candidate.names.push_back(name_for_policy(layer.module));
  for (const std::string& name : candidate.names) {
    if (options.unsupported.contains(name)) candidate.why_unsupported = options.unsupported.at(name);
  }
  return candidate;
}

/// Takes its tensors out of the plan's plain ones.
void add_layer(Plan& plan, Layer layer, const Recipe& recipe, const Family& family) {
  if (layer.unquantized) plan.plain.erase(layer.unquantized->name);
  if (auto bias = plan.plain.extract(layer.module + ".bias"))
    layer.parts[Part::bias] = std::move(bias.mapped());
  if (layer.is_packed()) layer = unquantized_view(layer);
  for (Layer& part : split_experts(layer, plan.plain, family))
    plan.layers.push_back({std::move(part), recipe});
}

/// A plain `--format mxfp4` gives gpt-oss the form in which it was released, and `--format nvfp4` Naive.
bool is_for_experts_only(const Checkpoint& source, const Policy& policy, const std::string& dialect) {
  const Recipe* recipe = policy.only_recipe();
  if (source.family.has_own_runtime && (dialect.empty() || dialect == dialect::kModelOpt.name))
    return recipe != nullptr && recipe->format == Format::nvfp4;
  if (!dialect.empty()) return dialect == dialect::kGptOss.name;
  return source.family.dialects[0] == dialect::kGptOss.name && recipe != nullptr &&
         *recipe == Recipe{Format::mxfp4};
}

void check_plan(const Plan& plan, const Checkpoint& source, const std::string& dialect_name) {
  if (plan.layers.empty()) {
    std::vector<std::string> reasons;
    for (const auto& [reason, modules] : plan.kept)
      reasons.push_back(formatted("; {}: {}", reason, some_of(modules)));
    fail("{}: expected linear layers to quantise, found none{}", source.path.string(),
         fmt::join(reasons, ""));
  }
  const Dialect& dialect = dialect_name.empty() ? dialect::kNybble : find_dialect(dialect_name);
  std::vector<Layer> outlines;
  for (const PlannedLayer& layer : plan.layers) outlines.push_back(layer.outline());
  TensorMap plain = plan.plain;
  arrange_experts(outlines, plain, dialect, source.family);
  for (Layer& outline : outlines) outline = fit_new(outline, dialect);
  outlines.insert(outlines.end(), plan.carried.begin(), plan.carried.end());
  if (dialect_name.empty() || dialect.merged_by_engines)
    refuse_merge_conflicts(outlines, plain, source.family);
}

}  // namespace

Layer PlannedLayer::outline() const {
  Layer layer = source;
  const auto [unused, rows, cols] = source.shape;
  layer.shape.format = recipe.format.value();
  layer.row_scales_divide = layer.shape.format == Format::nvfp4;
  const Activations mode = recipe.activations.value_or(Activations::automatic);
  layer.activations = as_stored(mode);
  layer.exact_tokens = recipe.exact_tokens, layer.input_blocks.size = recipe.hadamard;
  const auto add = [&](Part part, const char* dtype, const Shape& shape) {
    const TensorSpec spec{formatted("its {}", name(part)), dtype, shape};
    if (spec.elements() > 0) layer.parts[part] = Tensor::of(spec, std::string(spec.bytes(), 0));
  };
  add(Part::channel_scales, "F16", {recipe.rotations > 0 ? cols : 0});
  add(Part::rotation_pairs, "I16", {recipe.rotations, cols});
  add(Part::rotation_angles, "F16", {recipe.rotations, cols / 2});
  add(Part::low_rank_down, "BF16", {recipe.low_rank, cols});
  add(Part::low_rank_up, "BF16", {rows, recipe.low_rank});
  add(Part::sparse_indices, "I64", {recipe.sparse_channels});
  add(Part::sparse_weight, "BF16", {rows, recipe.sparse_channels});
  return layer;
}

size_t PlannedLayer::stored_bytes() const {
  Layer layer = outline();
  const WeightSizes sizes = weight_sizes(layer.shape);
  const RowScale row_scale = traits_of(layer.shape.format).row_scale;
  const size_t row_scales = row_scale == RowScale::per_row      ? sizes.row_scales
                            : row_scale == RowScale::per_tensor ? sizeof(float)
                                                                : 0;
  return layer.matrices() * (sizes.codes + sizes.block_scales + row_scales) + layer.bytes();
}

Plan plan_quantization(const Checkpoint& source, const Policy& policy, const PlanOptions& options) {
  Plan plan{.plain = source.plain};
  std::vector<std::string> others;
  const std::vector<Layer> layers = linear_layers(source, plan, others);
  const bool experts_only = is_for_experts_only(source, policy, options.dialect);
  std::vector<Candidate> candidates;
  for (const Layer& layer : layers) {
    candidates.push_back(candidate_for(layer, options));
    if (experts_only && !is_expert(layer.module))
      candidates.back().why_unsupported = "this layout quantises only experts";
  }
  const std::vector<Choice> choices =
      select_layers(candidates, policy, options.ignore, source.family, others);
  for (size_t i = 0; i < layers.size(); ++i) {
    if (choices[i].why_kept.empty()) {
      add_layer(plan, layers[i], choices[i].recipe, source.family);
      continue;
    }
    plan.kept[choices[i].why_kept].push_back(layers[i].module);
    if (layers[i].is_packed()) plan.carried.push_back(layers[i]);
  }
  check_plan(plan, source, options.dialect);
  return plan;
}

}  // namespace nybble
