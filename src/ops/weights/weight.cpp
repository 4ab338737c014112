// The load-time operations: check the arguments, run passes on the device, and turn their faults into errors.
#include "nybble/weight.h"

#include <random>
#include "ops/buffer.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "ops/weights/weight.h"
#include "quant/pack.h"
#include "quant/search.h"

namespace nybble {
namespace {

/// The passes of one operation. They share a zeroed report and, after it, `maxima` zeroed words.
class Job {
 public:
  explicit Job(const Device& device, int64_t maxima = 0)
      : device_(device), scratch_(sizeof(PassReport) + maxima * sizeof(uint64_t), device) {
    scratch_.fill(0);
  }

  PassReport* report() const { return reinterpret_cast<PassReport*>(scratch_.data()); }
  uint64_t* maxima() const { return reinterpret_cast<uint64_t*>(report() + 1); }

  template <class Pass>
  void run(const Pass& pass, int64_t rows, int64_t pieces) const {
    run_pass(pass, rows, pieces, device_);
  }

  /// Waits for the passes. Returns the report's maximum, or throws its first fault.
  uint64_t finish() const {
    PassReport report{};
    scratch_.copy_to(&report, sizeof report);
    const int64_t row = report.row(), col = report.col();
    switch (report.fault()) {
      case Fault::none: break;
      case Fault::source_value:
        fail("expected finite values below 2^127, found NaN, Inf or a larger one at [{}, {}]", row, col);
      case Fault::nan_code: fail("expected finite E4M3 codes, found NaN at [{}, {}]", row, col);
      case Fault::block_scale:
        fail("expected finite, non-negative block scales, found NaN, Inf or a negative one at [{}, {}]", row,
             col);
      case Fault::row_scale:
        fail("expected a finite tensor or row scale that is not negative (nor zero, if it divides) in row {}",
             row);
      case Fault::scale_spread:
        fail("expected a row's block scales to lie within 2^{} of each other, found more in row {}",
             kMaxScaleSpread, row);
      case Fault::overflow:
        fail("the scaled value at [{}, {}] is too large for the type that holds it", row, col);
    }
    return report.maximum;
  }

 private:
  Device device_;
  Buffer scratch_;
};

void check_weight(const Weight& weight) {
  check_shape(weight.shape);
  check_pointer("the codes", weight.codes);
  check_pointer("the row scales", weight.row_scales);
  if (scale_rows(weight.shape) > 0) check_pointer("the block scales", weight.block_scales);
}

void check_dense(const char* what, const Matrix& matrix, const WeightShape& shape) {
  check_layout(what, matrix, shape.rows, shape.cols);
  check_pointer(what, matrix.data);
}

Weight with_dividing(const MutableWeight& weight, bool divides) {
  return {weight.shape, weight.codes, weight.block_scales, weight.row_scales, divides};
}

}  // namespace

float max_abs(const Matrix& source, const Device& device) {
  const WeightShape shape{Format::fp8_tensor, source.rows, source.cols};
  check_shape(shape);
  check_dense("the source", source, shape);
  const Job job(device);
  job.run(MeasurePass{source, shape, &job.report()->maximum, job.report()}, shape.rows,
          ceil_div(shape.cols, MeasurePass::kPiece));
  return float_of(static_cast<uint32_t>(job.finish()));
}

Weight quantize(const Matrix& source, const MutableWeight& out, const Device& device,
                const QuantizeOptions& options) {
  const WeightShape& shape = out.shape;
  check_weight(out);
  check_dense("the source", source, shape);
  if (!is_valid_scale(options.tensor_max) || (options.tensor_max > 0 && !has_tensor_scale(shape.format))) {
    fail(
        "expected tensor_max to be finite, not negative, and given only for a format with a tensor scale; "
        "found {} for {}",
        options.tensor_max, name(shape.format));
  }
  const bool measure = !is_mx(shape.format) && options.tensor_max == 0;
  const int64_t runs = ceil_div(shape.cols, kRun);
  const Job job(device, measure ? maximum_index(shape, shape.rows - 1, shape.cols - 1) + 1 : 0);
  if (measure)
    job.run(MeasurePass{source, shape, job.maxima(), job.report()}, shape.rows,
            ceil_div(shape.cols, MeasurePass::kPiece));
  job.run(QuantizePass{source, out, measure ? job.maxima() : nullptr, options.tensor_max, job.report()},
          shape.rows, runs);
  if (options.search && shape.format == Format::nvfp4)
    job.run(SearchPass<Format::nvfp4>{source, out}, shape.rows, scale_cols(shape));
  if (options.search && shape.format == Format::mxfp4)
    job.run(SearchPass<Format::mxfp4>{source, out}, shape.rows, scale_cols(shape));
  job.finish();
  return with_dividing(out, shape.format == Format::nvfp4);
}

void round_with_feedback(const FeedbackPanel& panel, const MutableWeight& out, const Device& device) {
  check_weight(out);
  if (panel.cols > FeedbackPanel::kMaxCols || panel.cols % block_size(out.shape.format) != 0)
    fail("expected whole blocks of at most {} columns, found {}", FeedbackPanel::kMaxCols, panel.cols);
  with_format(out.shape.format,
              [&](auto format) { run_pass(FeedbackPass<format()>{panel, out}, out.shape.rows, 1, device); });
}

void dequantize(const Weight& weight, const MutableMatrix& out, const Device& device) {
  check_weight(weight);
  check_dense("the output", out, weight.shape);
  const Job job(device);
  job.run(DequantizePass{weight, out, job.report()}, out.rows, ceil_div(out.cols, DequantizePass::kPiece));
  job.finish();
}

PackedWeight pack(const Weight& weight, void* buffer, const Device& device) {
  check_weight(weight);
  check_pointer("the packed weight", buffer, 16);
  const PackedLayout layout(weight.shape);
  auto* bytes = static_cast<char*>(buffer);
  const Job job(device);
  job.run(PackRowsPass{weight, bytes, job.report()}, layout.rows(), 1);
  with_format(weight.shape.format, [&](auto format) {
    job.run(PackAtomsPass<format()>{weight, bytes, job.report()}, layout.rows(), layout.columns);
  });
  return {weight.shape, buffer, static_cast<int>(job.finish())};
}

Fidelity compare(const Matrix& found, const Matrix& expected, const Device& device) {
  const WeightShape shape{Format::fp8, found.rows, found.cols};
  check_shape(shape);
  check_dense("the weight", found, shape), check_dense("the original", expected, shape);
  std::mt19937 bits(0);  // NOLINT(bugprone-random-generator-seed): reports must repeat.
  std::vector<float> signs(shape.cols * kProbeTokens);
  for (float& sign : signs) sign = bits() % 2 == 0 ? 1 : -1;
  std::vector<Fidelity> rows(shape.rows);
  Buffer probe(signs.size() * sizeof(float), device), sums(rows.size() * sizeof(Fidelity), device);
  probe.copy_from(signs.data());
  run_pass(ComparePass{found, expected, reinterpret_cast<float*>(probe.data()),
                       reinterpret_cast<Fidelity*>(sums.data())},
           shape.rows, 1, device);
  sums.copy_to(rows.data(), sums.size());
  Fidelity total;
  for (const Fidelity& row : rows) total.add(row);
  return total;
}

Buffer quantize_and_pack(const Matrix& source, Format format, const Device& device, PackedWeight& packed) {
  const WeightShape shape{format, source.rows, source.cols};
  const WeightSizes sizes = weight_sizes(shape);
  const Buffer codes(sizes.codes, device), block_scales(sizes.block_scales, device);
  const Buffer row_scales(sizes.row_scales, device);
  Buffer buffer(sizes.packed, device);
  const Weight weight =
      quantize(source, {shape, codes.data(), block_scales.data(), row_scales.data()}, device);
  packed = pack(weight, buffer.data(), device);
  return buffer;
}

Weight unpack(const PackedWeight& packed, const MutableWeight& out, const Device& device) {
  const WeightShape &from = packed.shape, &to = out.shape;
  check_weight(out);
  check_pointer("the packed weight", packed.data, 16);
  if (from.format != to.format || from.rows != to.rows || from.cols != to.cols) {
    fail("expected room for {} {} x {}, found {} {} x {}", name(from.format), from.rows, from.cols,
         name(to.format), to.rows, to.cols);
  }
  const Job job(device);
  with_format(to.format, [&](auto format) {
    job.run(UnpackPass<format()>{static_cast<const char*>(packed.data), out, job.report()}, to.rows,
            PackedLayout(to).columns);
  });
  return with_dividing(out, job.finish() != 0);
}

}  // namespace nybble
