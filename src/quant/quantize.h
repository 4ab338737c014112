// Round-to-nearest quantisation and its inverse, as passes over runs of 32 columns.
#pragma once

#include "formats/format.h"
#include "quant/pass.h"

namespace nybble {

constexpr int kRun = 32;

/// Up to 32 source values, padded with zeros. Values that cannot be quantised are flagged.
struct SourceRun {
  float values[kRun] = {};
  float half_max[2];
  int count;

  NYBBLE_HD SourceRun(const Matrix& source, int64_t row, int64_t col, PassReport* report)
      : count(static_cast<int>(lesser<int64_t>(kRun, source.cols - col))) {
    if (count == kRun) {
      read_floats(source, row, col, kRun, values);  // A constant count keeps the values in registers.
    } else {
      read_floats(source, row, col, count, values);
    }
    constexpr uint32_t kLimit = 0x7F000000;  // From 2^127 up, a rounded value could overflow F32.
    for (int half = 0; half < 2; ++half) {
      uint32_t top = 0;  // As integers, magnitudes keep their order and NaN is the largest.
      for (int i = 0; i < 16; ++i) top = greater(top, magnitude_bits(values[16 * half + i]));
      half_max[half] = float_of(top);
      if (top < kLimit) continue;
      for (int i = 16 * half; i < 16 * half + 16; ++i) {
        if (magnitude_bits(values[i]) >= kLimit) report->flag(Fault::source_value, row, col + i);
      }
    }
  }

  NYBBLE_HD float max() const { return greater(half_max[0], half_max[1]); }
};

/// The formats with F32 scales need a maximum over more than a run: a row, a tile or the whole tensor.
NYBBLE_HD int64_t maximum_index(const WeightShape& shape, int64_t row, int64_t col) {
  return shape.format == Format::fp8         ? row
         : shape.format == Format::fp8_block ? scale_index(shape, row, col)
                                             : 0;
}

struct MeasurePass {
  Matrix source;
  WeightShape shape;
  uint64_t* maxima;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t run) const {
    const SourceRun in(source, row, run * kRun, report);
    raise_to(maxima + maximum_index(shape, row, run * kRun), bits_of(in.max()));
  }
};

/// The NVFP4 tensor scale, a divisor: it takes the largest block scale to 448.
NYBBLE_HD float nvfp4_divisor(float tensor_max) {
  return tensor_max == 0 ? 1 : lesser(1 / tensor_max * (kE2m1Max * kE4m3Max), pow2(126));
}

/// An FP8 scale, rounded up to a BF16 value: loaders that hold scales in the model's type then lose nothing,
/// and a floating-point element loses no precision by it.
NYBBLE_HD float fp8_scale(float max) {
  return max == 0 ? 1 : float_of((bits_of(greater(max / kE4m3Max, pow2(-126))) + 0xFFFF) & 0xFFFF0000);
}

struct QuantizePass {
  Matrix source;
  MutableWeight out;
  const uint64_t* maxima;  // From MeasurePass, or null to use tensor_max.
  float tensor_max;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t run) const {
    const WeightShape& shape = out.shape;
    const int64_t col = run * kRun, scale_at = scale_index(shape, row, col);
    const SourceRun in(source, row, col, report);
    const float wide_max =
        maxima ? float_of(static_cast<uint32_t>(maxima[maximum_index(shape, row, col)])) : tensor_max;

    float steps[2], row_scale = 1;  // A step is the value of element 1.0 in each half of the run.
    if (shape.format == Format::nvfp4) {
      row_scale = nvfp4_divisor(wide_max);
      for (int half = 0; half < 2; ++half) {
        const uint32_t scale = greater(encode_e4m3(row_scale * (in.half_max[half] / kE2m1Max)), 1U);
        steps[half] = decode_e4m3(scale) / row_scale;
        if (16 * half < in.count) store(out.block_scales, scale_at + half, static_cast<uint8_t>(scale));
      }
    } else if (is_mx(shape.format)) {
      const uint32_t scale = encode_e8m0_covering(in.max(), is_fp4(shape.format) ? kE2m1Max : kE4m3Max);
      steps[0] = steps[1] = decode_e8m0(scale);
      store(out.block_scales, scale_at, static_cast<uint8_t>(scale));
    } else {
      steps[0] = steps[1] = fp8_scale(wide_max);
      if (shape.format != Format::fp8_block) {
        row_scale = steps[0];
      } else if (row % kScaleTile == 0 && col % kScaleTile == 0) {
        store(out.block_scales, scale_at, steps[0]);
      }
    }
    if (run == 0) store(out.row_scales, row, row_scale);
    write_codes(in, steps, code_bytes(shape.format, row * shape.cols + col));
  }

 private:
  NYBBLE_HD void write_codes(const SourceRun& in, const float (&steps)[2], int64_t offset) const {
    float scaled[kRun];
    for (int i = 0; i < 16; ++i) scaled[i] = in.values[i] / steps[0];
    for (int i = 16; i < kRun; ++i) scaled[i] = in.values[i] / steps[1];
    uint8_t codes[kRun];
    uint8_t* to = static_cast<uint8_t*>(out.codes) + offset;
    if (is_fp4(out.shape.format)) {
      for (int i = 0; i < kRun; ++i) codes[i] = static_cast<uint8_t>(encode_e2m1(scaled[i]));
      for (int i = 0; i < in.count / 2; ++i) {
        to[i] = static_cast<uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
      }
    } else {
      for (int i = 0; i < kRun; ++i) codes[i] = static_cast<uint8_t>(encode_e4m3(scaled[i]));
      for (int i = 0; i < in.count; ++i) to[i] = codes[i];
    }
  }
};

NYBBLE_HD bool is_valid_scale(float scale) { return bits_of(scale) < kInfBits; }

NYBBLE_HD bool is_valid_row_scale(const Weight& weight, int64_t row) {
  const auto scale = load<float>(weight.row_scales, row);
  return is_valid_scale(scale) && (scale != 0 || !weight.row_scales_divide);
}

/// Its pieces are 16 columns, the longest run that shares a scale in every format.
struct DequantizePass {
  static constexpr int kPiece = 16;

  Weight weight;
  MutableMatrix out;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t piece) const {
    const int64_t col = piece * kPiece, count = lesser<int64_t>(kPiece, weight.shape.cols - col);
    const float block_scale = block_scale_at(weight, row, col),
                row_scale = load<float>(weight.row_scales, row);
    if (!is_valid_row_scale(weight, row)) return report->flag(Fault::row_scale, row, 0);
    if (!is_valid_scale(block_scale)) return report->flag(Fault::block_scale, row, col);

    const float step = weight.row_scales_divide ? block_scale / row_scale : block_scale * row_scale;
    const float limit =
        out.dtype == DType::f16 ? 65520.F : float_of(out.dtype == DType::bf16 ? 0x7F7F8000 : kInfBits);
    float values[kPiece];
    for (int i = 0; i < count; ++i) {
      const float element = element_at(weight, row, col + i);
      values[i] = element * step;
      if (magnitude_bits(values[i]) < bits_of(limit)) continue;
      report->flag(magnitude_bits(element) > kInfBits ? Fault::nan_code : Fault::overflow, row, col + i);
    }
    write_floats(out, row, col, count, values);
  }
};

}  // namespace nybble
