#include "checkpoint/jobs/convert.h"

#include <algorithm>
#include <list>

#include "checkpoint/dialects/fit.h"
#include "checkpoint/jobs/verify.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/views.h"
#include "checkpoint/models/names.h"
#include "checkpoint/read/merged.h"
#include "checkpoint/write/output.h"
#include "formats/format.h"
#include "quant/recast.h"

namespace nybble {
namespace {

using PieceWriter = std::function<void(SafetensorsWriter&, const Piece&)>;

Maker maker_for(const Layer& source, const RewriteOptions& options, PieceWriter write) {
  return {pieces_of(source, options.piece_elements), source_bytes(source),
          [&source, write = std::move(write)](auto& writer, const Piece& piece) {
            naming_piece(source.module, source, piece, [&] { write(writer, piece); });
          }};
}

OwnedWeight read_checked(const Layer& layer, const Piece& piece) {
  OwnedWeight weight = read_piece(layer, piece);
  check_values(layer, weight.view);
  return weight;
}

void expect_layers(const Checkpoint& source) {
  if (source.layers.empty())
    fail("{}: expected quantised layers to convert, found none", source.path.string());
}

/// Finds each layer the least lossy way into the dialect:
///   1. as it is;  2. with its codes, under scales of another format;
///   and if the user allows, 3. either of those without its input scale;  4. rounded again;  5. in BF16.
class Converter {
 public:
  Converter(const Checkpoint& source, const fs::path& destination, const Conversion& conversion,
            const RewriteOptions& options)
      : source_(source),
        conversion_(conversion),
        options_(options),
        dialect_(find_dialect(options.dialect)),
        output_(source, destination, &dialect_, options),
        layers_(source.layers),
        plain_(source.plain) {
    for (Layer& layer : layers_) choose_scale_type(layer, source.config);
    arrange_experts(layers_, plain_, dialect_, source.family);
    for (Layer& layer : layers_) layer.module = output_.renamed(layer.module);
    for (const Layer& layer : layers_) {
      total_bytes_ += layer.bytes();
      if (layer.shape.format == Format::mxfp4)
        largest_steps_.add(layer.module, [this, &layer] { return steps_of(layer).most; });
    }
    if (!dialect_.merged_by_engines || !conversion.requantize) return;
    for (const MergeConflict& conflict : merge_conflicts(layers_, {}, source.family))
      at_odds_.insert(conflict.key);
  }

  /// Returns why the dialect cannot hold the layers, or nothing.
  std::string plan() {
    for (const auto& [name, tensor] : plain_) output_.add(tensor);
    for (const Layer& layer : layers_) {
      if (!place(layer))
        return formatted("{}: {} cannot hold it without loss: {}", layer.module, dialect_.name,
                         fmt::join(refusals_, "; "));
      planned_bytes_ += layer.bytes();
    }
    if (!steps_.empty()) options_.progress("comparing scales", total_bytes_, total_bytes_);
    return "";
  }

  RewriteSummary write() {
    output_.describe(conversion_.requantize);
    RewriteSummary summary = output_.write({.layers = layers_.size(), .notes = notes()});
    for (const Loss& loss : losses_)
      summary.requantised.push_back(
          {loss.module, loss.difference.relative_error(), loss.difference.cosine(), loss.change});
    sort_worst_first(summary.requantised);
    return summary;
  }

 private:
  struct Loss {
    std::string module, change;
    Difference difference;
  };

  /// The layer's own first, then those with the same elements.
  std::vector<Format> formats_for(const Layer& layer) const {
    if (conversion_.format) return {*conversion_.format};
    const Format own = layer.shape.format;
    std::vector<Format> formats{own};
    for (const bool fp4 : {is_fp4(own), !is_fp4(own)}) {
      std::ranges::copy_if(dialect_.formats, std::back_inserter(formats),
                           [&](Format f) { return f != own && is_fp4(f) == fp4; });
    }
    return formats;
  }

  /// Keeps the reason, if it is refused.
  Fit noting(Fit target) {
    if (!target) refuse(target.refusal);
    return target;
  }

  bool is_merged(const Layer& layer) const {
    return dialect_.merged_by_engines && merge_key(layer.module, &source_.family) != layer.module;
  }

  void refuse(const std::string& reason) {
    if (std::ranges::count(refusals_, reason) == 0) refusals_.push_back(reason);
  }

  bool place(const Layer& layer) {
    refusals_.clear();
    const bool may_stay = !at_odds_.contains(merge_key(layer.module, &source_.family));
    if (may_stay && place_exactly(layer, false)) return true;
    if (!conversion_.requantize) return false;
    if ((may_stay && place_exactly(layer, true)) || place_rounded(layer)) return true;
    output_.add_dense(layer, DType::bf16, &loss_of(layer, "bf16", layer.has_extras()));
    return true;
  }

  bool place_exactly(const Layer& layer, bool lossy) {
    for (const Format format : formats_for(layer)) {
      if (format == layer.shape.format) {
        const Fit target = noting(fit(layer, dialect_, lossy));
        if (!target) continue;
        add(layer, target, [&layer, target](auto& writer, const Piece& piece) {
          write_piece(writer, target, piece, read_checked(layer, piece).view);
        });
        return true;
      }
      if (is_fp4(format) != is_fp4(layer.shape.format) || layer.e5m2 || layer.int8) {
        if (conversion_.format)
          refuse(formatted("{} has other elements than {}", name(format),
                           layer.e5m2   ? "E5M2"
                           : layer.int8 ? "INT8"
                                        : name(layer.shape.format)));
        continue;
      }
      const Fit target = noting(fit_in_format(layer, format, dialect_, lossy));
      if (target && place_recast(layer, target)) return true;
    }
    return false;
  }

  float shared_scale(const Layer& layer) {
    return tensor_scale_for(Format::nvfp4, {0, largest_steps_.of(layer.module)});
  }

  bool place_recast(const Layer& layer, const Layer& target) {
    const Format format = target.shape.format;
    const StepRange steps = steps_of(layer);
    // Engines that fuse layers take one tensor scale for all of them, so that is tried first.
    std::vector<float> scales;
    if (format == Format::nvfp4) scales.push_back(shared_scale(layer));
    if (format != Format::nvfp4 || !is_merged(layer)) scales.push_back(tensor_scale_for(format, steps));
    for (const float scale : scales) {
      const auto recast_piece = [&layer, format, scale](const Piece& piece, const auto& use) {
        const OwnedWeight from = read_checked(layer, piece);
        OwnedWeight to;
        const bool exact =
            recast(from.view, to.allocate({format, piece.rows, layer.shape.cols}, from.view.codes), scale);
        if (exact) use(to.view);
        return exact;
      };
      const auto is_exact = [&](const Piece& piece) { return recast_piece(piece, [](const Weight&) {}); };
      if (!std::ranges::all_of(pieces_of(layer, options_.piece_elements), is_exact)) continue;
      add(layer, target, [=](auto& writer, const Piece& piece) {
        recast_piece(piece, [&](const Weight& weight) { write_piece(writer, target, piece, weight); });
      });
      changes_[formatted("{} is now {}, with the same codes and values", name(layer.shape.format),
                         name(format))]
          .push_back(layer.module);
      return true;
    }
    refuse(formatted("its scales, from {:g} to {:g}, are not exact in {}", steps.least, steps.most,
                     name(format)));
    return false;
  }

  bool place_rounded(const Layer& layer) {
    for (const Format format : formats_for(layer)) {
      for (const bool fold : {false, true}) {
        if (fold && !layer.has_extras()) continue;
        // An input scale was measured behind the transforms, and a bias stands before the one on the output.
        Layer wanted = fold ? layer.without_extras() : layer;
        if (fold) wanted.parts.erase(Part::input_scale);
        if (fold && layer.has(Part::bias)) wanted.parts[Part::bias] = dense_bias(layer);
        const Fit target = noting(fit_in_format(wanted, format, dialect_, true));
        if (!target) continue;
        add_rounded(layer, fold ? layer : stored_only_.emplace_back(layer.without_extras()), target);
        return true;
      }
    }
    return false;
  }

  /// Rounds the dense form of `values`, which is the layer with or without its extras.
  void add_rounded(const Layer& layer, const Layer& values, const Layer& target) {
    const Format format = target.shape.format;
    const bool narrows = !values.has_extras() && layer.shape.format == Format::mxfp4 &&
                         format == Format::nvfp4 &&
                         !at_odds_.contains(merge_key(layer.module, &source_.family));
    if (!narrows) maxima_.add(layer.module, [this, &values] { return largest_of_all(values); });
    Difference& difference = loss_of(layer, name(format), values.has_extras());
    add(layer, target, [=, this, &layer, &values, &difference](auto& writer, const Piece& piece) {
      const int64_t rows = piece.rows, cols = layer.shape.cols;
      const std::vector<float> before = read_dense(values, piece);
      OwnedWeight rounded;
      const MutableWeight out = rounded.allocate({format, rows, cols});
      if (narrows) {
        narrow_to_nvfp4(read_piece(layer, piece).view, out,
                        is_merged(layer) ? shared_scale(layer) : tensor_scale_for(format, steps_of(layer)));
      } else {
        rounded.view = quantize({before.data(), DType::f32, rows, cols}, out, {},
                                {.tensor_max = has_tensor_scale(format) ? maxima_.of(layer.module) : 0});
      }
      write_piece(writer, target, piece, rounded.view);
      std::vector<float> after(before.size());
      dequantize(rounded.view, {after.data(), DType::f32, rows, cols});
      difference.add(difference_of(after, before));
    });
  }

  void add(const Layer& layer, const Layer& target, PieceWriter write) {
    output_.add(target, maker_for(layer, options_, std::move(write)));
    placed_.push_back(&layer);
  }

  Difference& loss_of(const Layer& layer, std::string_view format, bool folded) {
    const std::string change =
        formatted("{}{} -> {}", name(layer.shape.format), folded ? ", folded," : "", format);
    return losses_.emplace_back(Loss{layer.module, change, {}}).difference;
  }

  const StepRange& steps_of(const Layer& layer) {
    if (const auto found = steps_.find(&layer); found != steps_.end()) return found->second;
    options_.progress("comparing scales", planned_bytes_, total_bytes_);
    StepRange steps;
    for (const Piece& piece : pieces_of(layer, options_.piece_elements)) {
      naming_piece(layer.module, layer, piece, [&] { steps.add(read_checked(layer, piece).view); });
    }
    source_.release_pages();
    return steps_[&layer] = steps;
  }

  float largest_of_all(const Layer& layer) const {
    float largest = 0;
    for (int64_t expert = 0; expert < layer.matrices(); ++expert)
      largest = std::max(largest, largest_value(layer, expert, options_.piece_elements));
    return largest;
  }

  /// Whatever differs between a layer and its completed target, short of the weight's values.
  std::vector<std::string> notes() {
    for (size_t i = 0; i < placed_.size(); ++i) {
      const Layer &from = *placed_[i], &to = output_.draft().layers[i];
      const auto note = [&](bool applies, const std::string& text) {
        if (applies) changes_[text].push_back(from.module);
      };
      note(from.shape.format == to.shape.format && from.row_scales_divide != to.row_scales_divide,
           "tensor scales are now their reciprocals, rounded to F32");
      note(from.has(Part::input_scale) && !from[Part::input_scale].name.empty() && !to.has(Part::input_scale),
           "input scales are dropped");
      note(from.has(Part::bias) && dense_bias(from).floats() != dense_bias(to).floats(),
           "biases are rounded");
      note(from.activations != to.activations,
           formatted("the checkpoint's activations were {} and are now {}", name(from.activations),
                     name(to.activations)));
      note(from.exact_tokens != to.exact_tokens,
           formatted("the small-M threshold was {} and is now {}", from.exact_tokens, to.exact_tokens));
    }
    std::vector<std::string> lines;
    for (const auto& [text, modules] : changes_) lines.push_back(formatted("{}: {}", text, some_of(modules)));
    return lines;
  }

  const Checkpoint& source_;
  const Conversion& conversion_;
  const RewriteOptions& options_;
  const Dialect& dialect_;
  Output output_;
  std::vector<Layer> layers_;
  TensorMap plain_;
  std::list<Layer> stored_only_;
  std::vector<const Layer*> placed_;  // The source of each of the draft's layers.
  std::map<const Layer*, StepRange> steps_;
  SharedMaxima largest_steps_, maxima_;
  std::set<std::string> at_odds_;  // Merged groups that have to be rounded again, to agree.
  std::list<Loss> losses_;
  std::vector<std::string> refusals_;
  std::map<std::string, std::vector<std::string>> changes_;
  size_t planned_bytes_ = 0, total_bytes_ = 0;
};

}  // namespace

RewriteSummary convert_checkpoint(const Checkpoint& source, const fs::path& destination,
                                  const Conversion& conversion, const RewriteOptions& options) {
  expect_layers(source);
  const std::vector<Format>& formats = find_dialect(options.dialect).formats;
  if (conversion.format && std::ranges::count(formats, *conversion.format) == 0) {
    fail("expected a format that {} has, found {}", options.dialect, name(*conversion.format));
  }
  std::vector<std::string_view> dialects{options.dialect};
  if (conversion.or_others) {
    std::ranges::copy(source.family.dialects, std::back_inserter(dialects));
    dialects.push_back(dialect::kNybble.name);
  }
  std::string refusal;
  for (const std::string_view dialect : dialects) {
    RewriteOptions own = options;
    own.dialect = dialect;
    Converter converter(source, destination, conversion, own);
    const std::string reason = converter.plan();
    if (reason.empty()) {
      RewriteSummary summary = converter.write();
      if (!refusal.empty() && dialect == dialect::kNybble.name)
        summary.notes.push_back("saved in nybble's own dialect, because " + refusal);
      return summary;
    }
    if (refusal.empty() || dialect == dialect::kNybble.name) refusal = reason;
  }
  fail("{}{}", refusal, conversion.or_others ? "" : ". --requantize allows the loss, and reports it");
}

RewriteSummary dequantize_checkpoint(const Checkpoint& source, const fs::path& destination, DType dtype,
                                     const RewriteOptions& options) {
  expect_layers(source);
  Output output(source, destination, nullptr, options);
  output.add_dense(source.layers, source.plain, dtype);
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (!source.config.contains(key)) continue;
    output.draft().config[key] = dtype == DType::f32   ? "float32"
                                 : dtype == DType::f16 ? "float16"
                                                       : "bfloat16";
  }
  output.describe(true);
  return output.write({.layers = source.layers.size()});
}

}  // namespace nybble
