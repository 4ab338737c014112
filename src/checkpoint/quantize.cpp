// From plain weights to a quantised checkpoint.
#include <set>

#include "checkpoint/dense.h"
#include "checkpoint/fit.h"
#include "checkpoint/output.h"
#include "checkpoint/selection.h"
#include "formats/format.h"

namespace nybble {
namespace {

Matrix rows_of(const Tensor& tensor, int64_t first, int64_t rows) {
  const DType dtype = tensor.float_type().value();
  return {tensor.data + first * tensor.shape[1] * size_of(dtype), dtype, rows, tensor.shape[1]};
}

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
  const Dialect& dialect = find_dialect(options.dialect);
  Output output(source, destination, &dialect, options);
  RewriteSummary summary;
  SharedMaxima maxima;
  TensorMap plain = source.plain;
  std::set<std::string> unmatched(ignore.begin(), ignore.end());
  for (const auto& entry : source.plain) {
    const auto& [name, tensor] = entry;
    const std::string module = name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
    std::erase_if(unmatched, [&](const std::string& pattern) { return matches(pattern, module); });
    std::string reason = why_not_quantised(module, tensor, format, ignore);
    if (reason.empty() && !is_just_linear(source.plain, module))
      reason = "its module has more than a weight and a bias";
    if (!reason.empty()) {
      if (tensor.shape.size() >= 2 && tensor.float_type()) summary.kept[reason].push_back(module);
      continue;
    }
    Layer layer{.module = output.renamed(module),
                .shape = {format, tensor.shape[0], tensor.shape[1]},
                .row_scales_divide = format == Format::nvfp4};
    plain.erase(name);
    if (auto bias = plain.extract(module + ".bias")) layer.parts[Part::bias] = std::move(bias.mapped());
    const Layer target = fit_new(layer, dialect);

    const Tensor& weight = entry.second;
    maxima.add(module, [&weight] {
      return naming(weight.name, [&] { return max_abs(rows_of(weight, 0, weight.shape[0])); });
    });
    const auto make = [=, &weight, &maxima](const Piece& piece) {
      const QuantizeOptions settings{.tensor_max = has_tensor_scale(format) ? maxima.of(module) : 0};
      const auto owned = std::make_shared<OwnedWeight>();
      const MutableWeight out = owned->allocate({format, piece.rows, target.shape.cols});
      naming_piece(weight.name, target, piece, [&] {
        owned->view = quantize(rows_of(weight, piece.first, piece.rows), out, {}, settings);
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
