// nybble._core. Python allocates every tensor; this only checks and fills them. _core.pyi has the signatures.
#include "module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/jobs/quantize.h"
#include "formats/format.h"
#include "nybble/nybble.h"
#include "ops/buffer.h"
#include "ops/weights/comfy_rule.h"
#include "quant/search.h"
#include "support/fail.h"

using namespace nanobind::literals;

namespace nybble::python {
namespace {

MutableWeight weight_beside(const TensorView& other, const ShapeTuple& shape, const Arrays& arrays,
                            bool divide = false) {
  const WeightSizes sizes = weight_sizes(shape_of(shape));
  return {shape_of(shape), bytes_beside(other, std::get<0>(arrays), "the codes", sizes.codes),
          bytes_beside(other, std::get<1>(arrays), "the block scales", sizes.block_scales),
          bytes_beside(other, std::get<2>(arrays), "the row scales", sizes.row_scales), divide};
}

template <class Work>
auto without_gil(const TensorView& on, Work work) {
  const Device device = on.device();
  const nb::gil_scoped_release released;
  return work(device);
}

/// With no `x`, the call can only read its quantised input.
LinearArgs call_of(nb::handle x, nb::handle packed, nb::handle bias, const TensorView& output,
                   const ShapeTuple& shape, int scale_spread, const Rounding& rounding) {
  const WeightShape weight = shape_of(shape);
  const MutableMatrix y = output.matrix();
  LinearArgs args{.x = {nullptr, y.dtype, y.rows, weight.cols},
                  .y = y,
                  .device = output.device(),
                  .activations = options_of(rounding),
                  .batch_invariant = batch_invariant};
  if (!x.is_none()) {
    const TensorView input(x, "the input");
    output.expect_device_of(input);
    args.x = input.matrix();
  }
  args.weight = {weight, bytes_beside(output, packed, "the weight", weight_sizes(weight).packed),
                 scale_spread};
  if (!bias.is_none()) {
    const TensorView view(bias, "the bias");
    view.expect_device_of(output);
    args.bias = view.matrix();
  }
  return args;
}

/// Returns 0, or the bytes of workspace that a GPU call needs and did not get. Most calls need none, and this
/// way they cross from Python once.
size_t run_linear(nb::handle x, nb::handle packed, nb::handle bias, nb::handle y, const ShapeTuple& shape,
                  int scale_spread, const Rounding& rounding, nb::handle quantized, nb::handle workspace) {
  const TensorView output(y, "the input");  // Python makes it where the input is, and in its type.
  LinearArgs args = call_of(x, packed, bias, output, shape, scale_spread, rounding);
  if (!quantized.is_none()) {
    const auto [mode, scale, exact_tokens] = args.activations;
    const size_t size = quantized_input_bytes(args.x, mode, args.device);
    args.quantized = {mode,        scale,       args.x.dtype,
                      args.x.rows, args.x.cols, bytes_beside(output, quantized, "the quantised input", size)};
  }
  const size_t bytes = plan_linear(args).workspace_bytes;
  if (!args.device.is_cuda()) {
    const nb::gil_scoped_release released;
    linear(args, Buffer(bytes, args.device).span());
    return 0;
  }
  if (bytes > 0 && workspace.is_none()) return bytes;
  void* memory = bytes > 0 ? bytes_beside(output, workspace, "the workspace", bytes) : nullptr;
  const nb::gil_scoped_release released;  // A launch blocks when the GPU's queue is full.
  linear(args, {static_cast<std::byte*>(memory), bytes});
  return 0;
}

std::optional<std::pair<double, double>> run_check(nb::handle x, nb::handle packed, nb::handle bias,
                                                   nb::handle y, const ShapeTuple& shape, int scale_spread,
                                                   const Rounding& rounding) {
  const LinearArgs args =
      call_of(x, packed, bias, TensorView(y, "the output"), shape, scale_spread, rounding);
  const nb::gil_scoped_release released;
  const std::optional<LinearError> error = check_linear(args);
  return error ? std::optional(std::pair(error->kernel, error->total)) : std::nullopt;
}

void run_quantize_input(nb::handle x, const Rounding& rounding, nb::handle out) {
  const TensorView input(x, "the input");
  const ActivationOptions options = options_of(rounding);
  const Matrix matrix = input.matrix();
  const size_t bytes = quantized_input_bytes(matrix, options.mode, input.device());
  void* memory = bytes_beside(input, out, "the quantised input", bytes);
  without_gil(input, [&](const Device& device) { return quantize_input(matrix, options, memory, device); });
}

std::string_view kernel_for(nb::handle x, const ShapeTuple& shape, int scale_spread,
                            const Rounding& rounding) {
  const TensorView view(x, "the input");
  const Matrix input = view.matrix();
  const MutableMatrix output{nullptr, input.dtype, input.rows, std::get<1>(shape)};
  return name(plan_linear({.weight = {shape_of(shape), nullptr, scale_spread},
                           .x = input,
                           .y = output,
                           .device = view.device(),
                           .activations = options_of(rounding),
                           .batch_invariant = batch_invariant})
                  .kernel);
}

void bind_weights(nb::module_& m) {
  m.def("block_size", [](std::string_view format) { return block_size(parse_format(format)); });
  m.def("packed_bytes", [](const ShapeTuple& shape) { return weight_sizes(shape_of(shape)).packed; });
  m.def("array_shapes", [](const ShapeTuple& tuple) {
    const WeightShape shape = shape_of(tuple);
    return std::tuple(std::tuple(shape.rows, code_bytes(shape.format, shape.cols)),
                      std::tuple(scale_rows(shape), scale_cols(shape)));
  });
  m.def("max_abs", [](nb::handle source) {
    const TensorView view(source, "the weight");
    return without_gil(view, [&](const Device& device) { return max_abs(view.matrix(), device); });
  });
  m.def("quantize",
        [](nb::handle source, const ShapeTuple& shape, const Arrays& arrays, float tensor_max, bool search) {
          const TensorView view(source, "the weight");
          const MutableWeight out = weight_beside(view, shape, arrays);
          return without_gil(view, [&](const Device& device) {
            return quantize(view.matrix(), out, device, {tensor_max, search}).row_scales_divide;
          });
        });
  m.def("quantize_as_comfy", [](nb::handle source, const Arrays& arrays, float tensor_scale) {
    const TensorView view(source, "the weight");
    const Matrix values = view.matrix();
    if (view.device().is_cuda()) fail("expected the weight in host memory");
    quantize_as_comfy(values, weight_beside(view, {"nvfp4", values.rows, values.cols}, arrays), tensor_scale);
  });
  m.def("round_with_feedback", [](nb::handle values, nb::handle factor, nb::handle order,
                                  const ShapeTuple& shape, const Arrays& arrays) {
    const TensorView view(values, "the values");
    const MutableWeight out = weight_beside(view, shape, arrays);
    const int64_t cols = view.matrix().cols;
    const FeedbackPanel panel{static_cast<float*>(view.bytes(4 * out.shape.rows * cols)),
                              static_cast<float*>(bytes_beside(view, factor, "the factor", 4 * cols * cols)),
                              static_cast<int32_t*>(bytes_beside(view, order, "the order", 4 * cols)),
                              static_cast<int>(cols)};
    without_gil(view, [&](const Device& device) { round_with_feedback(panel, out, device); });
  });
  m.def("dequantize", [](const ShapeTuple& shape, const Arrays& arrays, bool divide, nb::handle out) {
    const TensorView view(out, "the output");
    const Weight weight = weight_beside(view, shape, arrays, divide);
    without_gil(view, [&](const Device& device) { dequantize(weight, view.matrix(), device); });
  });
  m.def("pack", [](const ShapeTuple& shape, const Arrays& arrays, bool divide, nb::handle packed) {
    const TensorView view(packed, "the packed weight");
    const Weight weight = weight_beside(view, shape, arrays, divide);
    void* out = view.bytes(weight_sizes(weight.shape).packed);
    return without_gil(view, [&](const Device& device) { return pack(weight, out, device).scale_spread; });
  });
  m.def("unpack", [](nb::handle packed, const ShapeTuple& shape, const Arrays& arrays) {
    const TensorView view(packed, "the packed weight");
    const MutableWeight out = weight_beside(view, shape, arrays);
    const PackedWeight weight{out.shape, view.bytes(weight_sizes(out.shape).packed)};
    return without_gil(view,
                       [&](const Device& device) { return unpack(weight, out, device).row_scales_divide; });
  });
}

int run_cli(std::vector<std::string> arguments, const nb::callable& resolve_source,
            const nb::callable& generate, const nb::callable& evaluate) {
  return cli::run(
      std::move(arguments),
      {[&](const std::string& source) { return nb::cast<std::string>(call_for_cli(resolve_source, source)); },
       [](const cli::QuantizeRequest& request, Plan& plan) {
         return prepare(nb::cast<nb::callable>(nb::module_::import_("nybble._cli").attr("prepare")), request,
                        plan);
       },
       [&](const cli::GenerateRequest& r) {
         call_for_cli(generate, r.model, r.prompt, r.device, r.max_new_tokens, r.raw);
       },
       [&](const cli::EvalRequest& r) {
         call_for_cli(evaluate, r.model, r.original, r.text, r.device, r.activations, r.plot, r.tokens,
                      r.context, r.by_layer, r.json);
       }});
}

}  // namespace
}  // namespace nybble::python

NB_MODULE(_core, m) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature.
  using namespace nybble::python;
  const nb::exception<nybble::Error> error(m, "Error", PyExc_ValueError);
  m.attr("version") = NYBBLE_VERSION;
  m.def("cuda_device_count", nybble::cuda_device_count);
  m.def("attach_torch", attach_torch);
  m.def("linear", run_linear, "x"_a.none(), "packed"_a, "bias"_a.none(), "y"_a, "shape"_a, "scale_spread"_a,
        "rounding"_a, "quantized"_a.none(), "workspace"_a.none());
  m.def("check_linear", run_check, "x"_a, "packed"_a, "bias"_a.none(), "y"_a, "shape"_a, "scale_spread"_a,
        "rounding"_a);
  m.def("quantize_input", run_quantize_input);
  m.def("check_activations", [](std::string_view mode) { nybble::parse_activations(mode); });
  m.def(
      "set_batch_invariant", [](bool on) { return std::exchange(batch_invariant, on); }, "on"_a,
      "Gives a token the same bits in any batch, from now on. Returns the previous setting.");
  m.def("kernel_for", kernel_for);
  m.def("run_cli", run_cli);
  bind_weights(m);
  bind_checkpoints(m);
  bind_fused(m);
  bind_quantize(m);
}
