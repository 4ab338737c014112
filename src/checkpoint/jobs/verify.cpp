#include "checkpoint/jobs/verify.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/layers/dense.h"
#include "checkpoint/layers/experts.h"
#include "checkpoint/layers/views.h"
#include "checkpoint/models/names.h"
#include "checkpoint/read/merged.h"
#include "formats/format.h"

namespace nybble {
namespace {

// NVFP4's tensor scale is about the largest weight over 2688. No trained weight is near 2688, so a multiplier
// above 1 has most likely been inverted.
constexpr float kLargestLikelyMultiplier = 1;
constexpr double kUnrelated = 0.5;  // Rounding to FP4 costs about 0.1.

/// With its stacks split, as far as `other` has nothing of their names.
Contents split_like(const Contents& checkpoint, const Contents& other) {
  std::set<std::string> names;
  for (const Layer& layer : other.layers) names.insert({layer.module, layer.dense_spec({}).name});
  for (const auto& [name, tensor] : other.plain) names.insert(name);
  Contents result = checkpoint;
  std::vector<Layer> layers = std::exchange(result.layers, {});
  for (const auto& [name, tensor] : checkpoint.plain) {
    if (tensor.shape.size() != 3 || names.contains(name)) continue;
    if (const auto stack = plain_layer(checkpoint.plain, tensor, checkpoint.family))
      layers.push_back(*stack), result.plain.erase(name);
  }
  for (const Layer& layer : layers) {
    if (!expert_place(layer) || (layer.experts == 0 && expert_place(layer)->layer != ExpertLayer::gate_up) ||
        names.contains(layer.module) || names.contains(layer.dense_spec({}).name)) {
      result.layers.push_back(layer);
    } else {
      std::ranges::move(split_experts(unquantized_view(layer), result.plain, checkpoint.family),
                        std::back_inserter(result.layers));
    }
  }
  return result;
}

/// The weights of an original, as layers' pieces.
class Original {
 public:
  explicit Original(const Contents& checkpoint) {
    const auto short_name = dialect::kS2Pro.rename;
    for (const auto& [name, tensor] : checkpoint.plain) plain_[short_name(name)] = &tensor;
    for (const Layer& layer : checkpoint.layers) {
      layers_[short_name(layer.module)] = &layer;
      if (layer.has(Part::bias)) plain_[short_name(layer.module + ".bias")] = &layer[Part::bias];
    }
  }

  /// Null if it has none of that name.
  const Tensor* plain(const std::string& name) const { return find(plain_, name); }

  bool has_layer(const std::string& weight) const {
    return find(layers_, weight) != nullptr ||
           (weight.ends_with(".weight") && find(layers_, weight.substr(0, weight.rfind('.'))) != nullptr);
  }

  /// The layer that decides where pieces may be cut.
  Layer coarser(const Layer& layer) const {
    const Layer* other = find(layers_, layer.module);
    const bool fits = other != nullptr && other->elements() == layer.elements() &&
                      other->shape.rows == layer.shape.rows && other->experts == layer.experts;
    return fits && other->output_blocks.size > layer.output_blocks.size ? *other : layer;
  }

  std::vector<float> read(const Layer& layer, const Piece& piece) const {
    const auto [format, rows, cols] = layer.shape;
    if (const Layer* other = find(layers_, layer.module)) {
      if (other->shape.rows != rows || other->shape.cols != cols || other->experts != layer.experts) {
        fail("expected {} in the original, found {}", layer.dense_spec({}).shape,
             other->dense_spec({}).shape);
      }
      if (piece.rows % std::max<int64_t>(other->output_blocks.size, 1) != 0)
        fail("expected output transforms of which one divides the other");
      return read_dense(*other, piece);
    }
    const TensorSpec spec = layer.dense_spec({});
    const Tensor* tensor = find(plain_, spec.name);
    if (tensor == nullptr) fail("expected {} in the original, found none", spec.name);
    if (tensor->shape != spec.shape || !tensor->float_type())
      fail("expected floats of shape {} in the original, found {}", spec.shape, tensor->type_and_shape());

    std::vector<uint8_t> turned;
    std::vector<float> values(piece.rows * cols);
    read_floats(read_dense_piece(*tensor, layer, piece, turned), 0, 0, std::ssize(values), values.data());
    naming("in the original", [&] { max_abs({values.data(), DType::f32, piece.rows, cols}); });
    return values;
  }

 private:
  template <class T>
  static const T* find(const std::map<std::string, const T*>& map, const std::string& name) {
    const auto found = map.find(dialect::kS2Pro.rename(name));
    return found != map.end() ? found->second : nullptr;
  }

  std::map<std::string, const Tensor*> plain_;
  std::map<std::string, const Layer*> layers_;
};

/// Empty if the tensor is the original's, or that in another float type.
std::optional<Difference> change_in(const Tensor& tensor, const Tensor& original) {
  constexpr int64_t kPiece = 1 << 20;
  constexpr double kCast = 0x1p-8;
  const bool same_type = tensor.dtype == original.dtype, same_shape = tensor.shape == original.shape;
  if (same_shape && same_type && std::equal(tensor.data, tensor.data + tensor.bytes(), original.data))
    return {};
  if (!same_shape || !tensor.float_type() || !original.float_type())
    return Difference{.expected_squares = 1, .error_squares = 1};
  Difference difference;
  for (int64_t first = 0; first < tensor.elements(); first += kPiece) {
    const int64_t count = std::min(kPiece, tensor.elements() - first);
    difference.add(difference_of(floats_at(tensor, first, count), floats_at(original, first, count)));
  }
  if (!same_type && !(difference.relative_error() > kCast)) return {};
  return difference;
}

/// Smoothing changes norms and biases, and rotating a model changes every matrix. Anything else is damage.
void compare_plain(const Contents& checkpoint, const Contents& original_checkpoint, bool is_rotated,
                   Verdict& verdict) {
  const Original original(original_checkpoint), ours(checkpoint);
  std::vector<std::string> added, changed, lost;
  const auto compare = [&](const std::string& name, const Tensor& tensor) {
    const Tensor* theirs = original.plain(name);
    if (theirs == nullptr && !original.has_layer(name)) added.push_back(name);
    const std::optional<Difference> change = theirs != nullptr ? change_in(tensor, *theirs) : std::nullopt;
    if (!change) return;
    if (change->found_squares > 0 && (is_rotated || tensor.shape.size() < 2)) return changed.push_back(name);
    verdict.faults.push_back(
        formatted("{}: expected the original's {}, found {} with a relative error of {:.3g}", name,
                  theirs->type_and_shape(), tensor.type_and_shape(), change->relative_error()));
  };
  for (const auto& [name, tensor] : checkpoint.plain) compare(name, tensor);
  for (const Layer& layer : checkpoint.layers) {
    if (layer.has(Part::bias)) compare(layer.module + ".bias", layer[Part::bias]);
  }
  for (const auto& [name, tensor] : original_checkpoint.plain) {
    if (ours.plain(name) == nullptr && !ours.has_layer(name)) lost.push_back(name);
  }
  for (const auto& [names, text] :
       {std::pair{&changed, "changed, as only smoothing or rotating the model explains"},
        {&added, "not in the original"},
        {&lost, "only in the original"}}) {
    if (!names->empty()) verdict.warnings.push_back(formatted("{}: {}", text, some_of(*names)));
  }
}

}  // namespace

std::vector<std::string> suspicions(const Checkpoint& checkpoint) {
  std::map<std::string, std::vector<std::string>> found;
  for (const Layer& layer : checkpoint.layers) {
    const auto note = [&](bool applies, const char* text) {
      if (applies) found[text].push_back(layer.module);
    };
    note(layer.has(Part::input_scale) && layer.usable_input_scale() == 0,
         "an input scale that is zero, subnormal or not finite");
    if (!layer.has(Part::row_scales)) continue;
    std::vector<float> scales = layer[Part::row_scales].floats();
    if (layer.row_scales_divide)
      std::ranges::transform(scales, scales.begin(), [](float scale) { return 1 / scale; });
    const bool valid =
        std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale) && scale >= 0; });
    note(!valid, "a tensor or row scale that is negative or not finite");
    if (!valid || layer.shape.format != Format::nvfp4) continue;
    note(std::ranges::max(scales) > kLargestLikelyMultiplier,
         "a tensor scale so large that it may be inverted");
  }
  std::vector<std::string> lines = checkpoint.warnings;
  for (const auto& [text, modules] : found) lines.push_back(formatted("{}: {}", text, some_of(modules)));
  if (checkpoint.dialect == "plain" || !find_dialect(checkpoint.dialect).merged_by_engines) return lines;
  if (const auto conflicts = merge_conflicts(checkpoint.layers, checkpoint.plain, checkpoint.family);
      !conflicts.empty()) {
    lines.push_back(
        formatted("{} groups of layers that engines fuse disagree, so vLLM refuses them or changes their "
                  "weights (nybble does neither): {}",
                  conflicts.size(), conflicts[0].description));
  }
  return lines;
}

Verdict verify(const Checkpoint& given, const Checkpoint* given_original, const RewriteOptions& options) {
  if (!given.checksums.empty()) options.progress("checking sums", 0, 1);
  Verdict verdict{failed_checksums(given.checksums), suspicions(given), {}, engines_for(given)};
  const Contents checkpoint =
      given_original != nullptr ? split_like(given, *given_original) : Contents(given);
  const std::optional<Contents> original =
      given_original != nullptr ? std::optional(split_like(*given_original, given)) : std::nullopt;
  const std::optional<Original> reference = original ? std::optional<Original>(*original) : std::nullopt;
  if (reference && checkpoint.layers.empty())
    verdict.faults.emplace_back("expected quantised layers to compare, found none");

  size_t total = 0, done = 0;
  for (const Layer& layer : checkpoint.layers) total += source_bytes(layer);
  for (const auto& [name, tensor] : checkpoint.plain) total += tensor.bytes();
  const auto check = [&](size_t bytes, const auto& work) {
    try {
      work();
    } catch (const Error& error) {
      verdict.faults.emplace_back(error.what());
    }
    options.progress("reading", done += bytes, total);
  };
  for (const auto& entry : checkpoint.plain)
    check(entry.second.bytes(), [&] { entry.second.check_no_nan(); });

  std::vector<std::string> unrelated;
  for (const Layer& layer : checkpoint.layers) {
    check(source_bytes(layer), [&] {
      for (const auto& [part, tensor] : layer.parts) {
        if (part == Part::bias || part > Part::input_scale) tensor.check_no_nan();
      }
      Difference difference;
      for (const Piece& piece :
           pieces_of(reference ? reference->coarser(layer) : layer, options.piece_elements)) {
        naming_piece(layer.module, layer, piece, [&] {
          if (piece.rows % std::max<int64_t>(layer.output_blocks.size, 1) != 0)
            fail("expected output transforms of which one divides the other");
          const std::vector<float> values = read_dense(layer, piece);
          if (reference) difference.add(difference_of(values, reference->read(layer, piece)));
        });
      }
      if (reference)
        verdict.layers.push_back({layer.module, difference.relative_error(), difference.cosine()});
      if (difference.relative_error() > kUnrelated) unrelated.push_back(layer.module);
    });
  }
  if (!unrelated.empty()) {
    verdict.warnings.push_back(
        "further from the original than rounding explains, unless the model was smoothed or rotated: " +
        some_of(unrelated));
  }
  if (original)
    compare_plain(checkpoint, *original, 2 * unrelated.size() > checkpoint.layers.size(), verdict);
  sort_worst_first(verdict.layers);
  return verdict;
}

void sort_worst_first(std::vector<LayerError>& layers) {
  std::ranges::sort(layers, {}, [](const LayerError& layer) {
    return std::pair(-layer.relative_error, std::string_view(layer.module));
  });
}

}  // namespace nybble
