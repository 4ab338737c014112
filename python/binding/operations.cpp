// Linear layers, producers, fused layers and experts. Python makes the outputs.
#include <utility>

#include "call.h"
#include "formats/input.h"
#include "formats/names.h"
#include "ops/fused.h"

namespace nybble::python {

Norm norm_beside(const Place& other, const std::optional<NormValue>& norm) {
  return norm ? Norm{matrix_beside(other, norm->weight, "the norm's weight"), norm->epsilon, norm->style}
              : Norm{};
}

namespace {

using MaybeTransform = std::optional<TransformValue>;

Transform transform_beside(const Place& other, const MaybeTransform& transform) {
  return transform ? transform->beside(other) : Transform{};
}

void make_projection(ProjectionValue* self, const PackedWeightValue& weight, const MaybeTensor& bias,
                     const std::optional<ActivationOptions>& activations, const MaybeTransform& transform,
                     const MaybeTensor& down, const MaybeTensor& up, const MaybeTransform& output_transform) {
  const TensorView view(weight.data, "the weight");
  const Place& place = view.place();
  const auto held = [](const MaybeTensor& tensor) { return tensor ? nb::object(*tensor) : nb::object(); };
  new (self) ProjectionValue{
      {.weight = {weight.shape, view.bytes(weight_sizes(weight.shape).packed), weight.spread},
       .bias = matrix_beside(place, bias, "the bias"),
       .activations = activations.value_or(ActivationOptions{}),
       .transform = transform_beside(place, transform),
       .down = matrix_beside(place, down, "the correction"),
       .up = matrix_beside(place, up, "the correction"),
       .output_transform = transform_beside(place, output_transform)},
      place,
      {weight.data, held(bias), held(down), held(up), transform ? nb::object(transform->data) : nb::object(),
       output_transform ? nb::object(output_transform->data) : nb::object()}};
}

ProjectionValue dense_projection(const TorchTensor& weight, const MaybeTensor& bias) {
  const TensorView view(weight, "the weight", Strides::matrix);
  return {{.dense = view.matrix(), .bias = matrix_beside(view.place(), bias, "the bias")},
          view.place(),
          {weight, bias ? nb::object(*bias) : nb::object()}};
}

ProjectionValue with_correction(ProjectionValue value, const TorchTensor& down, const TorchTensor& up) {
  Projection& part = value.projection;
  if (part.down.data != nullptr || part.output_transform.data != nullptr)
    fail("expected an adapter on a layer without a correction or an output transform of its own");
  part.down = matrix_beside(value.place, down, "the correction");
  part.up = matrix_beside(value.place, up, "the correction");
  value.tensors[2] = down, value.tensors[3] = up;
  return value;
}

const Projection& part_of(const Call& call, const ProjectionValue& value) {
  value.place.expect_beside(call.place());
  call.reads(value.projection.weight, value.projection.activations);
  return value.projection;
}

/// With no `x`, the call can only read its quantised input. Python makes y where the input is, and in its
/// type.
LinearArgs linear_args(const Call& call, const MaybeTensor& x, const Projection& part) {
  const MutableMatrix y = call.input();
  return {
      .weight = part.weight,
      .x = x ? Matrix(call.matrix(x, "the input")) : Matrix{nullptr, y.dtype, y.rows, part.weight.shape.cols},
      .y = y,
      .bias = part.bias,
      .device = call.device(),
      .activations = part.activations,
      .batch_invariant = batch_invariant};
}

void run_linear(const MaybeTensor& x, const TorchTensor& y, const ProjectionValue& projection,
                const MaybeTensor& quantized) {
  Call call(y);
  LinearArgs args = linear_args(call, x, part_of(call, projection));
  if (quantized) {
    const auto [mode, scale, exact_tokens] = args.activations;
    const size_t bytes = quantized_input_bytes(args.x, mode, args.device);
    args.quantized = {mode,        scale,       args.x.dtype,
                      args.x.rows, args.x.cols, call.array(*quantized, "the quantised input", bytes)};
  }
  const std::span<std::byte> workspace = call.workspace(plan_linear(args).workspace_bytes);
  const nb::gil_scoped_release released;
  linear(args, workspace);
}

std::optional<LinearError> run_check(const TorchTensor& x, const TorchTensor& y,
                                     const ProjectionValue& projection) {
  const Call call(y);
  const LinearArgs args = linear_args(call, x, part_of(call, projection));
  const nb::gil_scoped_release released;
  return check_linear(args);
}

std::string_view kernel_for(const TorchTensor& x, const PackedWeightValue& weight,
                            const ActivationOptions& activations) {
  const Call call(x);
  const Matrix input = call.input();
  return name(plan_linear({.weight = {weight.shape, nullptr, weight.spread},
                           .x = input,
                           .y = {nullptr, input.dtype, input.rows, weight.shape.rows},
                           .device = call.device(),
                           .activations = activations,
                           .batch_invariant = batch_invariant})
                  .kernel);
}

TorchTensor room_for_quantized(const Call& call, const TorchTensor& x, Activations mode) {
  return empty({static_cast<int64_t>(quantized_input_bytes(call.input(), mode, call.device()))},
               torch_type("U8"), x.attr("device"));
}

void* data_of(const TorchTensor& tensor) {
  const TensorView view(tensor, "the quantised input");
  return view.bytes(view.size_in_bytes());
}

TorchTensor run_quantize_input(const TorchTensor& x, const ActivationOptions& activations) {
  const Call call(x);
  TorchTensor out = room_for_quantized(call, x, activations.mode);
  void* memory = data_of(out);
  {
    const nb::gil_scoped_release released;
    std::ignore = quantize_input(call.input(), activations, memory, call.device());
  }
  return out;
}

/// Returns the quantised result, unless the mode is "auto".
MaybeTensor run_produce(std::string_view kind, const TorchTensor& x, const MaybeTensor& other,
                        const std::optional<NormValue>& norm, const MaybeTensor& sum,
                        const MaybeTransform& transform, const ActivationOptions& activations,
                        const MaybeTensor& y) {
  Call call(x);
  MaybeTensor quantized;
  if (activations.mode != Activations::automatic) quantized = room_for_quantized(call, x, activations.mode);
  call.run(produce,
           ProduceArgs{.x = call.input(),
                       .producer = {parse_producer_kind(kind), call.matrix(other, "the second input"),
                                    norm_beside(call.place(), norm), call.matrix(sum, "the sum")},
                       .transform = transform_beside(call.place(), transform),
                       .y = call.matrix(y, "the output"),
                       .activations = activations,
                       .quantized = quantized ? data_of(*quantized) : nullptr,
                       .device = call.device(),
                       .batch_invariant = batch_invariant});
  return quantized;
}

void run_fused(const TorchTensor& x, const TorchTensor& y, const std::vector<ProjectionValue>& values,
               bool swiglu, const MaybeTensor& residual, const std::optional<NormValue>& norm,
               int draft_tokens) {
  Call call(x);
  std::vector<Projection> parts;
  for (const ProjectionValue& value : values) parts.push_back(part_of(call, value));
  const Producer producer{
      norm ? ProducerKind::rms_norm : ProducerKind::none, {}, norm_beside(call.place(), norm)};
  call.run(fused_linear,
           FusedArgs{parts, call.input(), call.matrix(y, "the output"), call.device(), producer, swiglu,
                     call.matrix(residual, "the residual"), batch_invariant, draft_tokens});
}

void run_mixture(const TorchTensor& x, const TorchTensor& y, const TorchTensor& ids,
                 const TorchTensor& weights, int64_t first_expert, const ExpertsValue& layer) {
  const auto& [gate, up, down, gating, activations, input_scales] = layer;
  Call call(x);
  const int64_t experts = TensorView(up.weight.data, "the experts").shape().at(0);
  const auto stack = [&](const StackValue& value) {
    const PackedWeight weight = value.weight.beside(call.place(), experts);
    call.reads(weight, layer.activations);
    return ExpertStack{weight, call.matrix(value.bias, "the bias")};
  };
  const Matrix choices = call.matrix(weights, "the routing weights");
  const int64_t pairs = choices.rows * choices.cols;
  const int id_bytes = std::cmp_equal(TensorView(ids, "the ids").size_in_bytes(), 4 * pairs) ? 4 : 8;
  call.run(run_experts, ExpertsArgs{.experts = experts,
                                    .gate = gate ? stack(*gate) : ExpertStack{},
                                    .up = stack(up),
                                    .down = stack(down),
                                    .gating = gating,
                                    .x = call.input(),
                                    .routing = {call.array(ids, "the ids", pairs * id_bytes), id_bytes,
                                                choices, first_expert},
                                    .y = call.matrix(y, "the output"),
                                    .device = call.device(),
                                    .activations = activations,
                                    .input_scales = layer.scales_beside(call.place(), experts),
                                    .batch_invariant = batch_invariant});
}

void bind_operands(nb::module_& m) {
  nb::class_<ActivationOptions>(m, "ActivationOptions")
      .def(
          "__init__",
          [](ActivationOptions* self, std::string_view mode, float scale, int64_t exact_tokens) {
            new (self) ActivationOptions{parse_activations(mode), scale, exact_tokens};
          },
          "mode"_a = "auto", "scale"_a = 0.F, "exact_tokens"_a = 0)
      .def_prop_ro("mode", [](const ActivationOptions& options) { return name(options.mode); })
      .def_ro("scale", &ActivationOptions::scale)
      .def_ro("exact_tokens", &ActivationOptions::exact_tokens);
  nb::class_<TransformValue>(m, "Transform")
      .def(
          "__init__",
          [](TransformValue* self, const TorchTensor& data, int64_t cols, int64_t block, int has_matrix,
             int rotation_layers) {
            new (self) TransformValue{data, {nullptr, cols, block, has_matrix != 0, rotation_layers}};
          },
          "data"_a, "cols"_a, "block"_a, "has_matrix"_a, "rotation_layers"_a)
      .def_ro("data", &TransformValue::data)
      .def_prop_ro(
          "geometry",
          [](const TransformValue& t) {
            return std::vector<int64_t>{t.geometry.cols, t.geometry.block, t.geometry.has_matrix,
                                        t.geometry.rotation_layers};
          },
          "The constructor's other arguments.");
  nb::class_<NormValue>(m, "Norm").def(
      "__init__",
      [](NormValue* self, const TorchTensor& weight, float eps, std::string_view style) {
        new (self) NormValue{weight, eps, parse_norm_style(style)};
      },
      "weight"_a, "eps"_a, "style"_a);
  nb::class_<Gating>(m, "Gating")
      .def(
          "__init__",
          [](Gating* self, std::string_view function, float alpha, float limit, float shift) {
            new (self) Gating{parse_gate_function(function), alpha, limit, shift};
          },
          "function"_a, "alpha"_a, "limit"_a, "shift"_a);
  nb::class_<StackValue>(m, "ExpertStack")
      .def(nb::init<PackedWeightValue, MaybeTensor>(), "weight"_a, "bias"_a.none());
  nb::class_<ExpertsValue>(m, "ExpertsLayer")
      .def(nb::init<std::optional<StackValue>, StackValue, StackValue, Gating, ActivationOptions,
                    MaybeTensor>(),
           "gate"_a.none(), "up"_a, "down"_a, "gating"_a, "activations"_a, "input_scales"_a.none());
  nb::class_<ProjectionValue>(m, "Projection",
                              "A layer as the kernels take it. Its tensors must keep their memory.")
      .def("__init__", make_projection, "weight"_a, "bias"_a = nb::none(), "activations"_a = nb::none(),
           "transform"_a = nb::none(), "down"_a = nb::none(), "up"_a = nb::none(),
           "output_transform"_a = nb::none())
      .def_static("dense", dense_projection, "weight"_a, "bias"_a.none())
      .def_prop_ro("outputs", [](const ProjectionValue& value) { return outputs_of(value.projection); })
      .def_prop_ro("signature",
                   [](const ProjectionValue& value) {
                     std::string signature;
                     sign(signature, value.projection);
                     return nb::bytes(signature.data(), signature.size());
                   })
      .def("with_correction", with_correction, "down"_a, "up"_a)
      .def("without_bias", [](ProjectionValue value) { return value.projection.bias = {}, value; });
  nb::class_<LinearError>(m, "LinearError")
      .def_ro("kernel", &LinearError::kernel)
      .def_ro("total", &LinearError::total);
}

}  // namespace

void bind_operations(nb::module_& m) {
  bind_operands(m);
  m.def("linear", run_linear, "x"_a.none(), "y"_a, "projection"_a, "quantized"_a = nb::none(),
        "Only the product: no transform or correction.");
  m.def("check_linear", run_check, "x"_a, "y"_a, "projection"_a);
  m.def("kernel_for", kernel_for, "x"_a, "weight"_a, "activations"_a);
  m.def("quantize_input", run_quantize_input, "x"_a, "activations"_a);
  m.def("produce", run_produce, "kind"_a, "x"_a, "other"_a.none(), "norm"_a.none(), "sum"_a.none(),
        "transform"_a.none(), "activations"_a, "y"_a.none());
  m.def("fused_linear", run_fused, "x"_a, "y"_a, "parts"_a, "swiglu"_a = false, "residual"_a = nb::none(),
        "norm"_a = nb::none(), "draft_tokens"_a = 1);
  m.def("experts", run_mixture, "x"_a, "y"_a, "ids"_a, "weights"_a, "first_expert"_a, "layer"_a);
  m.def(
      "watch_graphs", [](bool on) { return std::exchange(watches_graphs, on); }, "on"_a,
      "Whether what this thread captures from now on counts for captured_spread(). Returns the previous "
      "setting.");
  m.def("is_batch_invariant", [] { return batch_invariant; });
  m.def("captured_spread", captured_spread, "packed"_a);
  m.def(
      "mode_for",
      [](std::string_view mode, std::string_view format) {
        return name(mode_for(parse_activations(mode), parse_format(format)));
      },
      "mode"_a, "format"_a);
  m.def(
      "scaled_range", [](std::string_view mode) { return scaled_range(parse_activations(mode)); }, "mode"_a);
  m.def(
      "rounds_to_four_bits", [](std::string_view mode) { return is_fp4(parse_activations(mode)); }, "mode"_a);
  m.def(
      "set_batch_invariant", [](bool on) { return std::exchange(batch_invariant, on); }, "on"_a,
      "Gives a token the same bits in any batch, from now on. Returns the previous setting.");
}

}  // namespace nybble::python
