// From plain weights to a quantised checkpoint.
#include <set>

#include "checkpoint/dense.h"
#include "checkpoint/fit.h"
#include "checkpoint/output.h"
#include "checkpoint/selection.h"
#include "formats/format.h"

namespace nybble {
namespace {

/// Transformers keeps a block's experts in two bare tensors, and their shapes together tell which way round.
std::optional<Layer> as_stack(const TensorMap& tensors, const std::string& name, Format format) {
  const std::string parent = name.substr(0, name.rfind('.') + 1);
  const auto first = tensors.find(parent + "gate_up_proj"), second = tensors.find(parent + "down_proj");
  if (!parent.ends_with("experts.") || first == tensors.end() || second == tensors.end()) return {};
  if (name != first->first && name != second->first) return {};
  const Shape &gate_up = first->second.shape, &down = second->second.shape, &own = tensors.at(name).shape;
  if (down.size() != 3 || down[0] == 0) return {};
  if (gate_up == Shape{down[0], 2 * down[2], down[1]})
    return Layer{
        .module = name, .shape = {format, own[1], own[2]}, .experts = own[0], .dense_form = DenseForm::bare};
  if (gate_up != Shape{down[0], down[2], 2 * down[1]}) return {};
  return Layer{.module = name,
               .shape = {format, own[2], own[1]},
               .experts = own[0],
               .dense_form = DenseForm::bare_transposed};
}

/// A block's two stacks run as one operation, so they are quantised or left together.
std::string why_not_as_stack(const Layer& stack, const TensorMap& tensors, const Dialect& dialect,
                             const std::vector<std::string>& ignore) {
  const std::string parent = stack.module.substr(0, stack.module.rfind('.'));
  const Format format = stack.shape.format;
  for (const std::string& module : {parent + ".gate_up_proj", parent + ".down_proj"}) {
    if (std::ranges::any_of(ignore,
                            [&](const std::string& p) { return matches(p, module) || matches(p, parent); }))
      return "ignored by request";
    const Tensor& tensor = tensors.at(module);
    if (!tensor.float_type() || tensor.elements() == 0) return "empty, or not F32, F16 or BF16";
  }
  const Layer down = as_stack(tensors, parent + ".down_proj", format).value();
  if (down.shape.rows % block_size(format) != 0 || down.shape.cols % block_size(format) != 0)
    return fmt::format("its width is not a multiple of {}", block_size(format));
  if (format == Format::fp8_block &&
      (down.shape.cols % kScaleTile != 0 || down.dense_form != DenseForm::bare))
    return "gate and up would share tiles of scales";
  try {
    dialect.lay_out(stack);
  } catch (const Error&) {
    return fmt::format("{} has no such stacks of experts; --dialect nybble has", dialect.name);
  }
  return "";
}

/// The last that was measured. An expert's pieces come one after another.
class ExpertMaximum {
 public:
  float of(const Tensor& weight, Layer layer, int64_t expert) {
    if (std::pair(&weight, expert) == measured_) return maximum_;
    std::vector<uint8_t> unused;
    layer.dense_form = DenseForm::bare;  // The order does not matter here.
    const Piece whole{expert, 0, layer.shape.rows};
    naming_piece(weight.name, layer, whole,
                 [&] { maximum_ = max_abs(read_dense_piece(weight, layer, whole, unused)); });
    measured_ = {&weight, expert};
    return maximum_;
  }

 private:
  std::pair<const Tensor*, int64_t> measured_{};
  float maximum_ = 0;
};

std::string why_not_quantised(const std::string& module, const Tensor& tensor, Format format,
                              const std::vector<std::string>& ignore) {
  if (tensor.shape.size() != 2 || !tensor.name.ends_with(".weight")) {
    return "not the weight of a linear layer";
  }
  if (std::string reason = reason_to_keep(module, ignore); !reason.empty()) return reason;
  if (is_embedding(module)) return "an embedding";
  if (!tensor.float_type() || tensor.elements() == 0) return "empty, or not F32, F16 or BF16";
  if (tensor.shape[1] % block_size(format) == 0) return "";
  return fmt::format("its width is not a multiple of {}", block_size(format));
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

/// In a dialect that has no place for `fp8_tensor`, the same weight is `fp8` with equal scales.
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

}  // namespace

RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination, Format format,
                                   const std::vector<std::string>& ignore, const RewriteOptions& options) {
  check_can_quantize(source);
  RewriteSummary summary;
  const bool needs_ours =
      options.dialect.empty() && std::ranges::any_of(source.plain, [&](const auto& entry) {
        const std::optional<Layer> stack = as_stack(source.plain, entry.first, format);
        return stack && why_not_as_stack(*stack, source.plain, dialect::kNybble, ignore).empty();
      });
  if (needs_ours)
    summary.notes.emplace_back(
        "written in nybble's own dialect, because compressed-tensors has no stacks of experts");
  const Dialect& dialect = needs_ours                ? dialect::kNybble
                           : options.dialect.empty() ? dialect::kCompressedTensors
                                                     : find_dialect(options.dialect);
  Output output(source, destination, &dialect, options);
  SharedMaxima maxima;
  ExpertMaximum expert_maximum;
  TensorMap plain = source.plain;
  std::set<std::string> unmatched(ignore.begin(), ignore.end());
  for (const auto& entry : source.plain) {
    const auto& [name, tensor] = entry;
    const std::string module = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
    const std::optional<Layer> stack = as_stack(source.plain, name, format);
    std::erase_if(unmatched, [&](const std::string& pattern) {
      return matches(pattern, module) || (stack && matches(pattern, name.substr(0, name.rfind('.'))));
    });
    std::string reason = stack ? why_not_as_stack(*stack, source.plain, dialect, ignore)
                               : why_not_quantised(module, tensor, format, ignore);
    if (reason.empty() && !stack && &dialect == &dialect::kGptOss) reason = "gpt-oss quantises only experts";
    if (reason.empty() && !stack && !is_just_linear(source.plain, module))
      reason = "its module has more than a weight and a bias";
    if (!reason.empty()) {
      if (tensor.shape.size() >= 2 && tensor.float_type()) summary.kept[reason].push_back(module);
      continue;
    }
    Layer layer = stack ? *stack : Layer{.shape = {format, tensor.shape[0], tensor.shape[1]}};
    layer.module = output.renamed(module), layer.row_scales_divide = format == Format::nvfp4;
    if (stack && has_tensor_scale(format)) {  // Only their number matters: each expert has its own.
      layer.parts[Part::row_scales] =
          Tensor::of({name, "F32", {layer.experts}}, std::vector<float>(layer.experts, 1));
    }
    plain.erase(name);
    if (auto bias = plain.extract(module + ".bias")) layer.parts[Part::bias] = std::move(bias.mapped());
    const Layer target = fit_new(layer, dialect);

    const Tensor& weight = entry.second;
    if (!stack) {
      maxima.add(module, [&weight] {
        const Matrix whole{weight.data, weight.float_type().value(), weight.shape[0], weight.shape[1]};
        return naming(weight.name, [&] { return max_abs(whole); });
      });
    }
    const auto make = [=, &weight, &maxima, &expert_maximum](const Piece& piece) {
      QuantizeOptions settings;
      if (has_tensor_scale(format))
        settings.tensor_max = stack ? expert_maximum.of(weight, layer, piece.expert) : maxima.of(module);
      const auto owned = std::make_shared<OwnedWeight>();
      const MutableWeight out = owned->allocate({format, piece.rows, target.shape.cols});
      naming_piece(weight.name, target, piece, [&] {
        std::vector<uint8_t> turned;
        owned->view = quantize(read_dense_piece(weight, layer, piece, turned), out, {}, settings);
      });
      return [=](SafetensorsWriter& writer) { write_piece(writer, target, piece, owned->view); };
    };
    output.add(
        target,
        {.pieces = pieces_of(layer, options.piece_elements), .source_bytes = weight.bytes(), .make = make});
    ++summary.layers;
  }
  if (!unmatched.empty())
    fail("{}: no module matches the pattern '{}'", source.path.string(), *unmatched.begin());
  if (summary.layers == 0)
    fail("{}: expected linear layers that {} can hold, found none", source.path.string(), name(format));
  for (const auto& [name, tensor] : plain) output.add(tensor);
  output.describe(true);
  return output.write(summary);
}

}  // namespace nybble
