#include "checkpoint/jobs/quantize.h"

#include <list>

#include "checkpoint/dialects/fit.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/views.h"
#include "checkpoint/write/output.h"
#include "formats/format.h"
#include "ops/weights/weight.h"
#include "quant/activations.h"

namespace nybble {
namespace {

/// What the dialect would change or refuse, or empty.
std::string loss_in(const Dialect& dialect, Layer layer, bool activations_matter) {
  Fit target = fit(layer, dialect);
  if (!target && !layer.is_packed() && layer.shape.format == Format::fp8_tensor)
    layer.shape.format = Format::fp8, target = fit(layer, dialect);
  if (!target) return "cannot hold it: " + target.refusal;
  if (activations_matter && target.activations != layer.activations) {
    return formatted("has no {} activations{}",
                     layer.activations == Activations::automatic ? "16-bit" : name(layer.activations),
                     has_tensor_scale(layer.activations) ? " without a calibrated scale" : " there");
  }
  return target.exact_tokens != layer.exact_tokens ? "has no threshold for small batches" : "";
}

/// Layers and plain tensors, with experts in a dialect's form.
struct Arranged {
  std::vector<Layer> layers;
  TensorMap plain;
};

class Quantizer {
 public:
  Quantizer(const Checkpoint& source, const Plan& plan, const Prepared& prepared,
            const RewriteOptions& options)
      : source_(source), options_(options), carried_(plan.carried), plain_(plan.plain) {
    summary_ = {.kept = plan.kept, .notes = prepared.notes, .reports = prepared.reports};
    for (const Tensor& tensor : prepared.changed) changed_[tensor.name] = &tensor;
    for (auto& [name, tensor] : plain_) tensor = latest(tensor);
    for (PlannedLayer planned : plan.layers) {
      const std::string& module = planned.source.module;
      if (prepared.recipes.contains(module)) planned.recipe = prepared.recipes.at(module);
      take(planned, prepared.layers.contains(module) ? &prepared.layers.at(module) : nullptr);
    }
  }

  RewriteSummary write(const fs::path& destination) {
    const Dialect& dialect = options_.dialect.empty() ? default_dialect() : find_dialect(options_.dialect);
    Output output(source_, destination, &dialect, options_);
    auto [layers, plain] = arranged(layers_, plain_, dialect);
    std::map<std::string, std::vector<std::string>> losses;
    for (Layer& layer : layers) {
      const bool names_activations = with_activations_.contains(name_for_policy(layer.module));
      Job& job = add_job(output, layer, dialect);
      summary_.formats.insert(layer.shape.format);
      if (const std::string loss = loss_in(dialect, job.layer, names_activations); !loss.empty())
        losses[loss].push_back(job.layer.module);
    }
    summary_.layers = jobs_.size();
    add_the_rest(output, std::move(plain), dialect);
    output.describe(true);
    auto written = output.draft().layers.begin();
    for (const Job& job : jobs_) {
      const Layer& layer = *written++;
      if (job.layer.activations == Activations::automatic && layer.activations != Activations::automatic)
        losses[formatted("has no weight-only form of these that runs, so they ask engines for {} activations",
                         name(layer.activations))]
            .push_back(layer.module);
    }
    for (const auto& [loss, modules] : losses)
      summary_.notes.push_back(formatted("{} {}: {}", dialect.name, loss, some_of(modules)));
    RewriteSummary summary = output.write(summary_);
    for (const Job& job : jobs_) {
      if (!job.layer.is_packed() && options_.reports) summary.reports.push_back(report_on(job));
    }
    return summary;
  }

 private:
  struct Job {
    Layer layer, target;  // A layer that has codes is only copied.
    Fidelity fidelity;
    float maximum = 0;  // Of the stack's expert whose turn it is.
  };

  Tensor latest(const Tensor& tensor) const {
    const auto found = changed_.find(tensor.name);
    return found != changed_.end() ? Tensor::of(tensor, found->second->floats()) : tensor;
  }

  void take(const PlannedLayer& planned, const Layer* ready) {
    const Layer& source = planned.source;
    const std::string& module = source.module;
    if (ready != nullptr &&
        (ready->shape.rows != source.shape.rows || ready->shape.cols != source.shape.cols))
      fail("{}: expected the model's weight in the file's shape, {} x {}", module, source.shape.rows,
           source.shape.cols);
    if (ready == nullptr && planned.recipe.has_options())
      fail("{}: expected a layer that the Python package can apply its rule's options to", module);
    Layer layer = ready != nullptr ? *ready : planned.recipe.format ? planned.outline() : source;
    layer.dense_form = source.dense_form;
    if (source.has(Part::bias)) layer.parts[Part::bias] = latest(source[Part::bias]);
    if (!planned.recipe.format) {
      summary_.kept["the budget leaves room for it"].push_back(module);
      return leave_plain(std::move(layer));
    }
    if (planned.recipe.activations) with_activations_.insert(name_for_policy(module));
    choose_scale_type(layer, source_.config);
    layers_.push_back(std::move(layer));
  }

  void leave_plain(Layer layer) {
    if (!layer.unquantized) return expanded_.push_back(std::move(layer));
    plain_[layer.unquantized->name] = *layer.unquantized;
    if (layer.has(Part::bias)) plain_[layer[Part::bias].name] = layer[Part::bias];
  }

  Arranged arranged(std::vector<Layer> layers, TensorMap plain, const Dialect& dialect) const {
    arrange_experts(layers, plain, dialect, source_.family);
    for (Layer& layer : layers) {
      // Each expert of a stack is to have a tensor scale of its own.
      if (layer.is_packed() || layer.experts == 0 || !has_tensor_scale(layer.shape.format)) continue;
      layer.parts[Part::row_scales] =
          Tensor::of({layer.module, "F32", {layer.experts}}, std::vector<float>(layer.experts, 1));
    }
    return {std::move(layers), std::move(plain)};
  }

  /// The most widely read that loses nothing.
  const Dialect& default_dialect() {
    const auto first_loss = [&](const Dialect& dialect) -> std::string {
      for (const Layer& layer : arranged(layers_, {}, dialect).layers) {
        const std::string loss =
            loss_in(dialect, layer, with_activations_.contains(name_for_policy(layer.module)));
        if (!loss.empty()) return formatted("{} {} ({})", dialect.name, loss, layer.module);
      }
      return "";
    };
    std::string loss;
    for (const std::string_view name : source_.family.dialects) {
      loss = first_loss(find_dialect(name));
      if (loss.empty()) return find_dialect(name);
    }
    const auto is_rotated = [](const Layer& layer) { return layer.has(Part::rotation_pairs); };
    if (std::ranges::any_of(layers_, is_rotated) && first_loss(dialect::kParoQuant).empty()) {
      summary_.notes.emplace_back("written as ParoQuant-MXFP4");
      return dialect::kParoQuant;
    }
    summary_.notes.push_back("written in nybble's own dialect, because " + loss);
    return dialect::kNybble;
  }

  Job& add_job(Output& output, const Layer& layer, const Dialect& dialect) {
    Job& job = jobs_.emplace_back(layer);
    job.layer.module = output.renamed(layer.module);
    job.target = fit_new(job.layer, dialect);
    if (!layer.is_packed() && layer.experts == 0 && has_tensor_scale(layer.shape.format))
      maxima_.add(job.layer.module,
                  [this, &job] { return largest_value(job.layer, 0, options_.piece_elements); });
    const auto make = [this, &job](const Piece& piece) {
      const auto owned = std::make_shared<OwnedWeight>(job.layer.is_packed() ? copied(job.layer, piece)
                                                                             : rounded(job, piece));
      return [&job, piece, owned](SafetensorsWriter& writer) {
        write_piece(writer, job.target, piece, owned->view);
      };
    };
    output.add(job.target, {.pieces = pieces_of(layer, options_.piece_elements),
                            .source_bytes = size_in_source(layer),
                            .make = make});
    return job;
  }

  /// A layer that was rounded elsewhere no longer knows its source.
  size_t size_in_source(const Layer& layer) const {
    const auto found = source_.plain.find(layer.dense_spec({}).name);
    return found != source_.plain.end() ? found->second.bytes() : source_bytes(layer);
  }

  /// The source's quantised layers that no rule takes keep their codes, if engines could run them so.
  void add_the_rest(Output& output, TensorMap plain, const Dialect& dialect) {
    for (Layer& layer : carried_) choose_scale_type(layer, source_.config);
    auto [carried, rest] = arranged(carried_, std::move(plain), dialect);
    std::vector<std::string> expanded;
    for (const Layer& layer : carried) {
      if (!is_embedding(layer.module) && fit(layer, dialect)) {
        add_job(output, layer, dialect);
      } else {
        expanded.push_back(layer.module), expanded_.push_back(layer);
      }
    }
    if (!expanded.empty())
      summary_.notes.push_back("quantised in the source, and now BF16: " + some_of(expanded));
    output.add_dense(expanded_, std::move(rest), DType::bf16);
  }

  static OwnedWeight copied(const Layer& layer, const Piece& piece) {
    OwnedWeight weight = read_piece(layer, piece);
    naming_piece(layer.module, layer, piece, [&] { check_values(layer, weight.view); });
    return weight;
  }

  OwnedWeight rounded(Job& job, const Piece& piece) {
    const Layer& layer = job.layer;
    QuantizeOptions settings{.search = options_.search};
    if (has_tensor_scale(layer.shape.format)) {
      if (layer.experts > 0 && piece.first == 0)
        job.maximum = largest_value(layer, piece.expert, options_.piece_elements);
      settings.tensor_max = layer.experts > 0 ? job.maximum : maxima_.of(layer.module);
    }
    OwnedWeight owned;
    const MutableWeight out = owned.allocate({layer.shape.format, piece.rows, layer.shape.cols});
    naming_piece(layer.source_name(), layer, piece, [&] {
      const Matrix values = read_values(layer, piece, buffer_);
      owned.view = quantize(values, out, {}, settings);
      if (!options_.reports) return;
      std::vector<float> stored(values.rows * values.cols);
      const MutableMatrix found{stored.data(), DType::f32, values.rows, values.cols};
      dequantize(owned.view, found);
      job.fidelity.add(compare(found, values));
    });
    return owned;
  }

  static LayerReport report_on(const Job& job) {
    return {job.target.module,  std::string(name(job.target.shape.format)), job.layer.elements(),
            job.target.bytes(), job.fidelity.weights.relative_error(),      job.fidelity.probed.cosine()};
  }

  const Checkpoint& source_;
  const RewriteOptions& options_;
  std::vector<Layer> layers_, carried_, expanded_;
  TensorMap plain_;
  std::map<std::string, const Tensor*> changed_;
  std::set<std::string>
      with_activations_;  // Those for which somebody chose a mode, by their names for a policy.
  std::list<Job> jobs_;
  SharedMaxima maxima_;
  std::vector<uint8_t> buffer_;
  RewriteSummary summary_;
};

}  // namespace

RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination, const Plan& plan,
                                   const Prepared& prepared, const RewriteOptions& options) {
  return Quantizer(source, plan, prepared, options).write(destination);
}

RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination,
                                   const Policy& policy, const std::vector<std::string>& ignore,
                                   const RewriteOptions& options) {
  return quantize_checkpoint(source, destination,
                             plan_quantization(source, policy, {ignore, options.dialect}), {}, options);
}

}  // namespace nybble
