#include "checkpoint/policy/plan.h"

#include "checkpoint/dialects/fit.h"
#include "checkpoint/models/names.h"
#include "checkpoint/policy/selection.h"
#include "checkpoint/read/merged.h"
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
  if (is_embedding(module) && reserved_role(module).empty()) return "an embedding";
  if (!tensor.float_type() || tensor.elements() == 0) return "empty, or not F32, F16 or BF16";
  return is_just_linear(tensors, module) ? "" : "its module has more than a weight and a bias";
}

Candidate candidate_for(const Layer& form, const TensorMap& tensors) {
  if (form.experts == 0)
    return {.names = {form.module},
            .rows = form.shape.rows,
            .cols = form.shape.cols,
            .is_expert = name_for_policy(form.module) != form.module};
  const std::string parent = parent_of(form.module), gate_up = parent + ".gate_up_proj",
                    down = parent + ".down_proj";
  const auto is_usable = [&](const std::string& name) {
    return tensors.at(name).float_type() && tensors.at(name).elements() > 0;
  };
  const WeightShape shape = as_stack(tensors, down).value().shape;
  return {.names = {form.module, gate_up, down, parent},
          .rows = shape.rows,
          .cols = shape.cols,
          .stacking = form.dense_form == DenseForm::bare ? Stacking::halves : Stacking::interleaved,
          .is_expert = true,
          .why_unsupported = is_usable(gate_up) && is_usable(down) ? "" : "empty, or not F32, F16 or BF16"};
}

/// Some dialects are for stacks alone, and most have none.
std::string why_not_in(const Dialect& dialect, const PlannedLayer& layer) {
  if (layer.form.experts == 0) return &dialect == &dialect::kGptOss ? "gpt-oss quantises only experts" : "";
  return dialect.lay_out(layer.outline())
             ? ""
             : formatted("{} has no such stacks of experts; --dialect nybble has", dialect.name);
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

size_t PlannedLayer::stored_bytes() const {
  Layer layer = outline();
  layer.parts.erase(Part::row_scales);
  const WeightSizes sizes = weight_sizes(layer.shape);
  const RowScale row_scale = traits_of(layer.shape.format).row_scale;
  const size_t row_scales = row_scale == RowScale::per_row      ? sizes.row_scales
                            : row_scale == RowScale::per_tensor ? sizeof(float)
                                                                : 0;
  return layer.matrices() * (sizes.codes + sizes.block_scales + row_scales) + layer.bytes();
}

Plan plan_quantization(const Checkpoint& source, const Policy& policy, const std::vector<std::string>& ignore,
                       const std::string& dialect_name) {
  check_can_quantize(source);
  const Dialect& dialect = dialect_name.empty() ? dialect::kNybble : find_dialect(dialect_name);
  Plan plan;
  std::vector<Layer> forms, outlines;
  std::vector<Candidate> candidates;
  std::vector<std::string> others;
  for (const auto& [name, tensor] : source.plain) {
    const std::string module = name.ends_with(".weight") ? parent_of(name) : name;
    const std::optional<Layer> stack = as_stack(source.plain, name);
    if (const std::string reason = stack ? "" : why_not_linear(source.plain, tensor, module);
        !reason.empty()) {
      if (tensor.shape.size() >= 2 && tensor.float_type()) plan.kept[reason].push_back(module);
      others.push_back(module);
      continue;
    }
    forms.push_back(stack ? *stack : Layer{module, {{}, tensor.shape[0], tensor.shape[1]}});
    candidates.push_back(candidate_for(forms.back(), source.plain));
  }

  const std::vector<Choice> choices = select_layers(candidates, policy, ignore, others);
  TensorMap left = source.plain;
  for (size_t i = 0; i < forms.size(); ++i) {
    const PlannedLayer layer{forms[i], choices[i].recipe};
    if (const std::string reason =
            choices[i].why_kept.empty() ? why_not_in(dialect, layer) : choices[i].why_kept;
        !reason.empty()) {
      plan.kept[reason].push_back(layer.form.module);
      continue;
    }
    plan.layers.push_back(layer);
    outlines.push_back(fit_new(layer.outline(), dialect));
    left.erase(layer.form.module + ".weight");
  }
  if (plan.layers.empty()) {
    std::vector<std::string> reasons;
    for (const auto& [reason, modules] : plan.kept)
      reasons.push_back(formatted("; {}: {}", reason, some_of(modules)));
    fail("{}: expected linear layers to quantise, found none{}", source.path.string(),
         fmt::join(reasons, ""));
  }
  if (dialect_name.empty() || dialect.merged_by_engines) refuse_merge_conflicts(outlines, left);
  return plan;
}

}  // namespace nybble
