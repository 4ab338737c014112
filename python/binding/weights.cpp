// Formats, and the load-time operations on weights. Results are made on the device of their source.
#include "formats/format.h"
#include "formats/transform.h"
#include "ops/weights/comfy_rule.h"
#include "ops/weights/weight.h"
#include "quant/search.h"
#include "values.h"

namespace nybble::python {

WeightValue WeightValue::empty(const WeightShape& shape, nb::handle device) {
  const TorchType bytes = torch_type("U8"), floats = torch_type("F32");
  weight_sizes(shape);  // Throws if the format cannot hold it.
  return {shape, python::empty({shape.rows, code_bytes(shape.format, shape.cols)}, bytes, device),
          python::empty({scale_rows(shape), scale_cols(shape)},
                        traits_of(shape.format).block_scale == BlockScale::f32 ? floats : bytes, device),
          python::empty({shape.rows}, floats, device)};
}

MutableWeight WeightValue::beside(const Place& other) const {
  const WeightSizes sizes = weight_sizes(shape);
  return {shape, bytes_beside(other, codes, "the codes", sizes.codes),
          bytes_beside(other, block_scales, "the block scales", sizes.block_scales),
          bytes_beside(other, row_scales, "the row scales", sizes.row_scales), divide};
}

PackedWeight PackedWeightValue::beside(const Place& other, int64_t matrices) const {
  return {shape, bytes_beside(other, data, "the weight", matrices * weight_sizes(shape).packed), spread};
}

Transform TransformValue::beside(const Place& other) const {
  Transform transform = geometry;
  transform.data = bytes_beside(other, data, "the transform", TransformLayout(geometry).bytes());
  return transform;
}

namespace {

template <class Work>
auto without_gil(const TensorView& on, Work work) {
  const Device device = on.device();
  const nb::gil_scoped_release released;
  return work(device);
}

template <class Round>
WeightValue rounded(const TorchTensor& given, Format format, Round round) {
  const TorchTensor source = contiguous(given);
  const TensorView view(source, "the weight");
  const Matrix values = view.matrix();
  WeightValue weight = WeightValue::empty({format, values.rows, values.cols}, source.attr("device"));
  const MutableWeight out = weight.beside(view.place());
  weight.divide = without_gil(view, [&](const Device& device) { return round(values, out, device); });
  return weight;
}

PackedWeightValue pack_weight(const WeightValue& weight, const MaybeTensor& into) {
  const size_t bytes = weight_sizes(weight.shape).packed;
  const TorchTensor data =
      into ? *into : empty({static_cast<int64_t>(bytes)}, torch_type("U8"), weight.codes.attr("device"));
  const TensorView view(data, "the packed weight");
  const Weight portable = weight.beside(view.place());
  void* out = view.bytes(bytes);
  return {weight.shape, data,
          without_gil(view, [&](const Device& device) { return pack(portable, out, device).scale_spread; })};
}

WeightValue unpack_weight(const PackedWeightValue& packed) {
  const TensorView view(packed.data, "the packed weight");
  WeightValue weight = WeightValue::empty(packed.shape, packed.data.attr("device"));
  const PackedWeight from = packed.beside(view.place());
  const MutableWeight out = weight.beside(view.place());
  weight.divide =
      without_gil(view, [&](const Device& device) { return unpack(from, out, device).row_scales_divide; });
  return weight;
}

TorchTensor dequantize_weight(const WeightValue& weight, const TorchType& dtype) {
  TorchTensor dense = empty({weight.shape.rows, weight.shape.cols}, dtype, weight.codes.attr("device"));
  const TensorView view(dense, "the output");
  const Weight portable = weight.beside(view.place());
  without_gil(view, [&](const Device& device) { dequantize(portable, view.matrix(), device); });
  return dense;
}

void round_panel(const TorchTensor& values, const TorchTensor& factor, const TorchTensor& order,
                 const WeightValue& weight) {
  const TensorView view(values, "the values");
  const MutableWeight out = weight.beside(view.place());
  const int64_t cols = view.matrix().cols;
  const FeedbackPanel panel{
      static_cast<float*>(view.bytes(4 * out.shape.rows * cols)),
      static_cast<float*>(bytes_beside(view.place(), factor, "the factor", 4 * cols * cols)),
      static_cast<int32_t*>(bytes_beside(view.place(), order, "the order", 4 * cols)),
      static_cast<int>(cols)};
  without_gil(view, [&](const Device& device) { round_with_feedback(panel, out, device); });
}

void add_comparison(Fidelity& sums, const TorchTensor& found, const TorchTensor& expected) {
  const TorchTensor ours = contiguous(found), theirs = contiguous(expected);
  const TensorView view(ours, "the weight");
  const Matrix original = matrix_beside(view.place(), theirs, "the original");
  sums.add(without_gil(view, [&](const Device& device) { return compare(view.matrix(), original, device); }));
}

/// What Python needs to know of a format.
struct FormatValue {
  Format format;
};

void bind_shapes(nb::module_& m) {
  nb::class_<FormatValue>(m, "Format")
      .def(
          "__init__",
          [](FormatValue* self, std::string_view name) { new (self) FormatValue{parse_format(name)}; },
          "name"_a)
      .def_prop_ro("element_bits", [](FormatValue f) { return traits_of(f.format).element_bits; })
      .def_prop_ro(
          "scale_tile",
          [](FormatValue f) {
            return std::pair(traits_of(f.format).block_rows, traits_of(f.format).block_cols);
          },
          "The rows and columns that share a block scale; 1 and 1 if there are none.")
      .def_prop_ro(
          "block_size", [](FormatValue f) { return block_size(f.format); },
          "A row's length must be a multiple of this.")
      .def_prop_ro("has_tensor_scale", [](FormatValue f) { return has_tensor_scale(f.format); });
  nb::class_<WeightShape>(m, "WeightShape")
      .def(
          "__init__",
          [](WeightShape* self, std::string_view format, int64_t rows, int64_t cols) {
            new (self) WeightShape{parse_format(format), rows, cols};
          },
          "format"_a, "rows"_a, "cols"_a)
      .def_prop_ro("format", [](const WeightShape& shape) { return name(shape.format); })
      .def_ro("rows", &WeightShape::rows)
      .def_ro("cols", &WeightShape::cols)
      .def_prop_ro("packed_bytes", [](const WeightShape& shape) { return weight_sizes(shape).packed; })
      .def("__str__",
           [](const WeightShape& s) { return formatted("{} [{}, {}]", name(s.format), s.rows, s.cols); })
      .def(
          "matches",
          [](const WeightShape& a, const WeightShape& b) {
            return a.format == b.format && a.rows == b.rows && a.cols == b.cols;
          },
          "other"_a);
}

}  // namespace

void bind_weights(nb::module_& m) {
  bind_shapes(m);
  nb::class_<WeightValue>(m, "Weight", "The portable form of a weight; docs/formats.md has its layout.")
      .def(nb::init<WeightShape, TorchTensor, TorchTensor, TorchTensor, bool>(), "shape"_a, "codes"_a,
           "block_scales"_a, "row_scales"_a, "divide"_a)
      .def_static(
          "empty",
          [](const WeightShape& shape, const TorchDevice& device) {
            return WeightValue::empty(shape, device);
          },
          "shape"_a, "device"_a)
      .def_ro("shape", &WeightValue::shape)
      .def_ro("codes", &WeightValue::codes)
      .def_ro("block_scales", &WeightValue::block_scales)
      .def_ro("row_scales", &WeightValue::row_scales)
      .def_ro("divide", &WeightValue::divide)
      .def("pack", pack_weight, "into"_a = nb::none())
      .def("dequantize", dequantize_weight, "dtype"_a);
  nb::class_<PackedWeightValue>(m, "PackedWeight", "The kernels' form of a weight. It is never stored.")
      .def(nb::init<WeightShape, TorchTensor, int>(), "shape"_a, "data"_a, "spread"_a)
      .def_ro("shape", &PackedWeightValue::shape)
      .def_ro("data", &PackedWeightValue::data)
      .def_ro("spread", &PackedWeightValue::spread)
      .def("unpack", unpack_weight);
  nb::class_<Fidelity>(m, "Fidelity", "What rounding has cost a layer, added up over its matrices.")
      .def(nb::init<>())
      .def("add", add_comparison, "found"_a, "expected"_a)
      .def_prop_ro("relative_error", [](const Fidelity& sums) { return sums.weights.relative_error(); })
      .def_prop_ro("probe_cosine", [](const Fidelity& sums) { return sums.probed.cosine(); });

  m.def(
      "max_abs",
      [](const TorchTensor& given) {
        const TorchTensor source = contiguous(given);
        const TensorView view(source, "the weight");
        return without_gil(view, [&](const Device& device) { return max_abs(view.matrix(), device); });
      },
      "source"_a);
  m.def(
      "quantize",
      [](const TorchTensor& source, std::string_view format, float tensor_max, bool search) {
        return rounded(source, parse_format(format),
                       [&](const Matrix& values, const MutableWeight& out, const Device& device) {
                         return quantize(values, out, device, {tensor_max, search}).row_scales_divide;
                       });
      },
      "source"_a, "format"_a, "tensor_max"_a = 0.F, "search"_a = false);
  m.def(
      "quantize_as_comfy",
      [](const TorchTensor& source, float tensor_scale) {
        return rounded(source, Format::nvfp4,
                       [&](const Matrix& values, const MutableWeight& out, const Device& device) {
                         if (device.is_cuda()) fail("expected the weight in host memory");
                         quantize_as_comfy(values, out, tensor_scale);
                         return false;
                       });
      },
      "source"_a, "tensor_scale"_a = 0.F);
  m.def("round_with_feedback", round_panel, "values"_a, "factor"_a, "order"_a, "weight"_a);
}

}  // namespace nybble::python
