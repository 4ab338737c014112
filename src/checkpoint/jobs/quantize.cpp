// From plain weights to a quantised checkpoint.
#include "checkpoint/jobs/quantize.h"

#include <list>

#include "checkpoint/dialects/fit.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/write/output.h"
#include "formats/format.h"
#include "ops/weights/weight.h"
#include "quant/activations.h"

namespace nybble {
namespace {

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

/// What the dialect would change or refuse, or empty.
std::string loss_in(const Dialect& dialect, const Layer& layer, bool activations_matter) {
  const Fit target = fit(layer, dialect);
  if (!target) return layer.experts > 0 ? "has no stacks of experts" : "cannot hold it: " + target.refusal;
  if (activations_matter && target.activations != layer.activations) {
    return formatted("has no {} activations{}",
                     layer.activations == Activations::automatic ? "16-bit" : name(layer.activations),
                     has_tensor_scale(layer.activations) ? " without a calibrated scale" : " there");
  }
  return target.exact_tokens != layer.exact_tokens ? "has no threshold for small batches" : "";
}

class Quantizer {
 public:
  Quantizer(const Checkpoint& source, const Plan& plan, const Prepared& prepared,
            const RewriteOptions& options)
      : source_(source), prepared_(prepared), options_(options), plain_(source.plain) {
    summary_ = {.kept = plan.kept, .notes = prepared.notes, .reports = prepared.reports};
    for (const Tensor& tensor : prepared.changed) replace(tensor);
    for (PlannedLayer planned : plan.layers) {
      if (const auto found = prepared.recipes.find(planned.form.module); found != prepared.recipes.end())
        planned.recipe = found->second;
      take(planned);
    }
  }

  RewriteSummary write(const fs::path& destination) {
    const Dialect& dialect = options_.dialect.empty() ? default_dialect() : find_dialect(options_.dialect);
    Output output(source_, destination, &dialect, options_);
    std::map<std::string, std::vector<std::string>> losses;
    for (Job& job : jobs_) {
      Layer layer = job.layer;
      layer.module = output.renamed(layer.module);
      job.target = fit_new(layer, dialect);
      layer.shape = job.target.shape;
      if (const std::string loss = loss_in(dialect, layer, job.names_activations); !loss.empty())
        losses[loss].push_back(layer.module);
      output.add(job.target, maker_for(job));
      summary_.formats.insert(job.layer.shape.format);
    }
    for (const auto& [name, tensor] : plain_) output.add(tensor);
    output.describe(true);
    auto written = output.draft().layers.begin();
    for (const Job& job : jobs_) {
      const Layer& layer = *written++;
      if (job.layer.activations == Activations::automatic && layer.activations != Activations::automatic)
        losses[formatted("has no weight-only form of these, so they ask engines for {} activations",
                         name(layer.activations))]
            .push_back(layer.module);
    }
    for (const auto& [loss, modules] : losses)
      summary_.notes.push_back(formatted("{} {}: {}", dialect.name, loss, some_of(modules)));
    summary_.layers = jobs_.size();
    RewriteSummary summary = output.write(summary_);
    for (const Job& job : jobs_) {
      if (job.weight != nullptr && options_.reports) summary.reports.push_back(report_on(job));
    }
    return summary;
  }

 private:
  struct Job {
    Layer layer, target;
    const Tensor* weight;  // Null if the layer has been rounded already.
    bool names_activations;
    Fidelity fidelity;
  };

  void replace(const Tensor& tensor) {
    Tensor& old = plain_.at(tensor.name);
    old = Tensor::of(old, tensor.floats());
  }

  void take(const PlannedLayer& planned) {
    const std::string& module = planned.form.module;
    if (!planned.recipe.format) return summary_.kept["the budget leaves room for it"].push_back(module);
    const auto ready = prepared_.layers.find(module);
    const bool is_ready = ready != prepared_.layers.end();
    if (!is_ready && planned.recipe.has_options())
      fail("{}: expected a layer that the Python package can apply its rule's options to", module);
    const Tensor& weight = source_.plain.at(planned.form.dense_spec(DType::f32).name);
    Job& job = jobs_.emplace_back(is_ready ? ready->second : planned.outline(), Layer{},
                                  is_ready ? nullptr : &weight, planned.recipe.activations.has_value());
    job.layer.dense_form = planned.form.dense_form;
    if (job.layer.dense_spec(DType::f32).shape != weight.shape)
      fail("{}: expected the model's weight in the file's shape, {}", module, weight.type_and_shape());
    plain_.erase(weight.name);
    if (auto bias = plain_.extract(module + ".bias")) job.layer.parts[Part::bias] = std::move(bias.mapped());
    if (is_ready || job.layer.experts > 0 || !has_tensor_scale(job.layer.shape.format)) return;
    maxima_.add(module, [&weight] { return naming(weight.name, [&] { return max_abs(weight.matrix()); }); });
  }

  /// The most widely read that loses nothing.
  const Dialect& default_dialect() {
    const auto first_loss = [&](const Dialect& dialect) -> std::string {
      for (const Job& job : jobs_) {
        const std::string loss = loss_in(dialect, job.layer, job.names_activations);
        if (!loss.empty()) return formatted("{} {} ({})", dialect.name, loss, job.layer.module);
      }
      return "";
    };
    const std::string loss = first_loss(dialect::kCompressedTensors);
    if (loss.empty()) return dialect::kCompressedTensors;
    const auto is_rotated = [](const Job& job) { return job.layer.has(Part::rotation_pairs); };
    if (std::ranges::any_of(jobs_, is_rotated) && first_loss(dialect::kParoQuant).empty()) {
      summary_.notes.emplace_back("written as ParoQuant-MXFP4");
      return dialect::kParoQuant;
    }
    summary_.notes.push_back("written in nybble's own dialect, because " + loss);
    return dialect::kNybble;
  }

  Maker maker_for(Job& job) {
    const auto make = [this, &job](const Piece& piece) {
      const auto owned = std::make_shared<OwnedWeight>(job.weight == nullptr ? read_piece(job.layer, piece)
                                                                             : rounded(job, piece));
      return [&job, piece, owned](SafetensorsWriter& writer) {
        write_piece(writer, job.target, piece, owned->view);
      };
    };
    return {.pieces = pieces_of(job.layer, options_.piece_elements),
            .source_bytes = source_.plain.at(job.layer.dense_spec(DType::f32).name).bytes(),
            .make = make};
  }

  OwnedWeight rounded(Job& job, const Piece& piece) {
    const Layer& layer = job.layer;
    const Tensor& weight = *job.weight;
    QuantizeOptions settings{.search = options_.search};
    if (has_tensor_scale(layer.shape.format)) {
      settings.tensor_max =
          layer.experts > 0 ? expert_maximum_.of(weight, layer, piece.expert) : maxima_.of(layer.module);
    }
    OwnedWeight owned;
    const MutableWeight out = owned.allocate({layer.shape.format, piece.rows, layer.shape.cols});
    naming_piece(weight.name, layer, piece, [&] {
      std::vector<uint8_t> turned;
      const Matrix values = read_dense_piece(weight, layer, piece, turned);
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
  const Prepared& prepared_;
  const RewriteOptions& options_;
  TensorMap plain_;
  std::list<Job> jobs_;
  SharedMaxima maxima_;
  ExpertMaximum expert_maximum_;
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
  return quantize_checkpoint(source, destination, plan_quantization(source, policy, ignore, options.dialect),
                             {}, options);
}

}  // namespace nybble
