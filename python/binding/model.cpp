#include "model.h"

#include "formats/names.h"

namespace nybble::python {
namespace {

/// Whatever it returns has gone into the signature.
class ModelReader {
 public:
  ModelReader(ModelValue& model, const nb::dict& rotary, const nb::callable& convert)
      : model_(model), rotary_(rotary), convert_(convert) {}

  Sublayer sublayer(nb::handle spec) {
    const nb::object operation = spec.attr("operation");
    Sublayer result{.norm = norm(spec.attr("norm")),
                    .post_norm = norm(spec.attr("post_norm")),
                    .scale = matrix(spec, "scale")};
    const auto kind = nb::cast<std::string>(operation.type().attr("__name__"));
    model_.signature += kind;
    if (kind == "Attention") {
      result.operation = attention(operation);
    } else if (kind == "GatedDelta") {
      result.operation = delta(operation);
    } else if (kind == "Moe") {
      result.operation = moe(operation);
    } else {
      result.operation = mlp(operation);
    }
    return result;
  }

  Norm norm(nb::handle spec) {
    if (spec.is_none()) return noted(false), Norm{};
    return {matrix(spec, "weight"), number<float>(spec, "eps"), noted(parse_norm_style(text(spec, "style")))};
  }

 private:
  Attention attention(nb::handle spec) {
    const std::string source = text(spec, "source");
    return {{.heads = number<int>(spec, "heads"),
             .kv_heads = number<int>(spec, "kv_heads"),
             .head_dim = number<int>(spec, "head_dim"),
             .rotary = rotary(rotary_[spec.attr("kind")]),
             .query_norm = norm(spec.attr("query_norm")),
             .key_norm = norm(spec.attr("key_norm")),
             .normalises_values = number<bool>(spec, "normalises_values"),
             .source = noted(source == "keys"     ? KeysAndValues::keys
                             : source == "cached" ? KeysAndValues::cached
                                                  : KeysAndValues::both),
             .scale = number<float>(spec, "scale"),
             .window = number<int>(spec, "window"),
             .sinks = matrix(spec, "sinks"),
             .gated = number<bool>(spec, "gated")},
            projections(spec, "qkv"),
            projection(spec.attr("out")),
            number<int>(spec, "cache")};
  }

  /// The tables are [positions, pairs], or [sequences, positions, pairs].
  Rotary rotary(nb::handle spec) {
    const Matrix cosines = matrix(spec, "cos"), sines = matrix(spec, "sin");
    const std::vector<int64_t> sizes = TensorView(spec.attr("cos"), "the cosines").shape();
    if (sizes.size() < 2 || sizes != TensorView(spec.attr("sin"), "the sines").shape() ||
        cosines.dtype != DType::f32 || sines.dtype != DType::f32)
      fail("expected two rotary tables of one shape in float32, found one of {}", sizes);
    const int64_t positions = sizes[sizes.size() - 2];
    const auto by_row = number<bool>(spec, "by_row");
    int64_t& limit = by_row ? model_.rows : model_.positions;
    limit = std::min(limit, positions);
    if (sizes.size() > 2) model_.sequences = std::min(model_.sequences, sizes[0]);
    return {static_cast<const float*>(cosines.data),
            static_cast<const float*>(sines.data),
            static_cast<int>(cosines.cols),
            number<bool>(spec, "adjacent_pairs"),
            noted(sizes.size() > 2 ? positions * cosines.cols : 0),
            by_row};
  }

  GatedDelta delta(nb::handle spec) {
    return {{.key_heads = number<int>(spec, "key_heads"),
             .value_heads = number<int>(spec, "value_heads"),
             .key_dim = number<int>(spec, "key_dim"),
             .value_dim = number<int>(spec, "value_dim"),
             .grouped = number<bool>(spec, "grouped"),
             .convolution = matrix(spec, "convolution"),
             .log_rates = matrix(spec, "log_rates"),
             .time_bias = matrix(spec, "time_bias"),
             .norm = norm(spec.attr("norm"))},
            projections(spec, "inputs"),
            projection(spec.attr("out")),
            number<int>(spec, "cache")};
  }

  Mlp mlp(nb::handle spec) {
    const auto side_column = nb::cast<std::optional<int64_t>>(spec.attr("side_column"));
    noted(side_column.value_or(-1));
    return {projections(spec, "gate_up"), projection(spec.attr("down")),
            noted(parse_gate_function(text(spec, "function"))), side_column};
  }

  Router router(nb::handle spec) {
    return {{.choices = number<int>(spec, "choices"),
             .sigmoid = number<bool>(spec, "sigmoid"),
             .renormalises = number<bool>(spec, "renormalises"),
             .logit_scale = number<float>(spec, "logit_scale"),
             .weight_scale = number<float>(spec, "weight_scale"),
             .choice_bias = matrix(spec, "choice_bias"),
             .expert_scales = matrix(spec, "expert_scales")},
            matrix(spec, "weight"),
            matrix(spec, "bias"),
            norm(spec.attr("norm"))};
  }

  Moe moe(nb::handle spec) {
    Moe result{.router = router(spec.attr("router")), .post_norm = norm(spec.attr("post_norm"))};
    result.first_expert = number<int64_t>(spec.attr("experts"), "first_expert");
    const int64_t count = result.own_experts = number<int64_t>(spec.attr("experts"), "num_experts");
    const auto& experts = nb::cast<const ExpertsValue&>(hold(convert_(spec.attr("experts"))));
    const auto stack = [&](const StackValue& value) {
      const ExpertStack made{value.weight.beside(model_.place, count),
                             matrix_beside(model_.place, value.bias, "the bias")};
      model_.weights.emplace_back(made.weight, experts.activations);
      sign(model_.signature, made.weight, made.bias);
      return made;
    };
    if (experts.gate) result.gate = stack(*experts.gate);
    result.up = stack(experts.up), result.down = stack(experts.down);
    result.gating = experts.gating, result.activations = experts.activations;
    result.input_scales = noted(experts.scales_beside(model_.place, count));
    const auto [function, alpha, limit, shift] = experts.gating;
    sign(model_.signature, function, alpha, limit, shift, experts.activations);
    if (const nb::object shared = spec.attr("shared"); !shared.is_none()) {
      result.shared = {mlp(shared.attr("mlp")), matrix(shared, "gate"), norm(shared.attr("norm")),
                       norm(shared.attr("post_norm"))};
    }
    return result;
  }

  Projection projection(nb::handle layer) {
    const auto& value = nb::cast<const ProjectionValue&>(hold(convert_(layer)));
    value.place.expect_beside(model_.place);
    model_.weights.emplace_back(value.projection.weight, value.projection.activations);
    return noted(value.projection);
  }

  std::vector<Projection> projections(nb::handle spec, const char* name) {
    std::vector<Projection> parts;
    for (const nb::handle layer : spec.attr(name)) parts.push_back(projection(layer));
    return parts;
  }

  Matrix matrix(nb::handle spec, const char* name) {
    const auto tensor = nb::cast<MaybeTensor>(hold(spec.attr(name)));
    return noted(Matrix(matrix_beside(model_.place, tensor, name)));
  }

  template <class T>
  T number(nb::handle spec, const char* name) {
    T value{};
    if (!nb::try_cast(spec.attr(name), value))
      fail("expected a number for {}, found {}", name, nb::repr(spec.attr(name)).c_str());
    return noted(value);
  }

  static std::string text(nb::handle spec, const char* name) {
    return nb::cast<std::string>(spec.attr(name));
  }

  nb::handle hold(nb::object object) { return model_.held.emplace_back(std::move(object)); }

  template <class T>
  T noted(const T& value) {
    sign(model_.signature, value);
    return value;
  }

  ModelValue& model_;
  const nb::dict& rotary_;
  const nb::callable& convert_;
};

}  // namespace

ModelValue read_model(const nb::sequence& sublayers, nb::handle final_norm, const nb::dict& rotary,
                      const TorchTensor& like, const nb::callable& convert) {
  const TensorView view(like, "the model");
  ModelValue model{.place = view.place(), .dtype = view.matrix().dtype};
  ModelReader reader(model, rotary, convert);
  for (const nb::handle sublayer : sublayers) model.sublayers.push_back(reader.sublayer(sublayer));
  model.final_norm = reader.norm(final_norm);
  return model;
}

}  // namespace nybble::python
