// Round-to-nearest quantisation and its inverse, as passes over runs of 32 columns.
#pragma once

#include "formats/format.h"
#include "quant/pass.h"

namespace nybble {

constexpr int kRun = 32;

/// From 2^127 up, a rounded value could overflow F32.
constexpr uint32_t kSourceLimit = 0x7F000000;

/// The bits of the largest magnitude. As integers, magnitudes keep their order and NaN is the largest.
template <int kCount>
NYBBLE_HD uint32_t largest_magnitude(const float* values) {
  int32_t top = 0;
  NYBBLE_VECTOR_LOOP
  for (int i = 0; i < kCount; ++i) top = greater(top, static_cast<int32_t>(magnitude_bits(values[i])));
  return top;
}

/// Up to kCount source values, padded with zeros.
template <int kCount>
struct SourceRun {
  float values[kCount];
  int count;

  NYBBLE_HD SourceRun(const Matrix& source, int64_t row, int64_t col)
      : count(static_cast<int>(lesser<int64_t>(kCount, source.cols - col))) {
    if (count == kCount) {
      read_floats(source, row, col, kCount, values);  // A constant count keeps the values in registers.
    } else {
      for (int i = count; i < kCount; ++i) values[i] = 0;
      read_floats(source, row, col, count, values);
    }
  }

  /// Flags the values that cannot be quantised, if `largest` says that there are any.
  NYBBLE_HD void check(uint32_t largest, int64_t row, int64_t col, PassReport* report) const {
    if (largest < kSourceLimit) return;
    for (int i = 0; i < kCount; ++i) {
      if (magnitude_bits(values[i]) >= kSourceLimit) report->flag(Fault::source_value, row, col + i);
    }
  }
};

/// The formats with F32 scales need a maximum over more than a run: a row, a tile or the whole tensor.
NYBBLE_HD int64_t maximum_index(const WeightShape& shape, int64_t row, int64_t col) {
  return shape.format == Format::fp8         ? row
         : shape.format == Format::fp8_block ? scale_index(shape, row, col)
                                             : 0;
}

struct MeasurePass {
  static constexpr int kPiece = kScaleTile;

  Matrix source;
  WeightShape shape;
  uint64_t* maxima;
  PassReport* report;

  NYBBLE_HD void operator()(int64_t row, int64_t piece) const {
    const SourceRun<kPiece> in(source, row, piece * kPiece);
    const uint32_t largest = largest_magnitude<kPiece>(in.values);
    in.check(largest, row, piece * kPiece, report);
    raise_to(maxima + maximum_index(shape, row, piece * kPiece), largest);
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
    const SourceRun<kRun> in(source, row, col);
    const uint32_t halves[] = {largest_magnitude<16>(in.values), largest_magnitude<16>(in.values + 16)};
    const uint32_t largest = greater(halves[0], halves[1]);
    in.check(largest, row, col, report);
    const float wide_max =
        maxima ? float_of(static_cast<uint32_t>(maxima[maximum_index(shape, row, col)])) : tensor_max;

    float steps[2], row_scale = 1;  // A step is the value of element 1.0 in each half of the run.
    if (shape.format == Format::nvfp4) {
      row_scale = nvfp4_divisor(wide_max);
      for (int half = 0; half < 2; ++half) {
        const uint32_t scale = greater(encode_e4m3(row_scale * (float_of(halves[half]) / kE2m1Max)), 1U);
        steps[half] = decode_e4m3(scale) / row_scale;
        if (16 * half < in.count) store(out.block_scales, scale_at + half, static_cast<uint8_t>(scale));
      }
    } else if (is_mx(shape.format)) {
      const uint32_t scale =
          encode_e8m0_covering(float_of(largest), is_fp4(shape.format) ? kE2m1Max : kE4m3Max);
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
  NYBBLE_HD void write_codes(const SourceRun<kRun>& in, const float (&steps)[2], int64_t offset) const {
    float scaled[kRun];
    for (int half = 0; half < 2; ++half) {
      NYBBLE_VECTOR_LOOP
      for (int i = 16 * half; i < 16 * half + 16; ++i) scaled[i] = in.values[i] / steps[half];
    }
    uint8_t codes[kRun];
    if (is_fp4(out.shape.format)) {
      NYBBLE_VECTOR_LOOP
      for (int i = 0; i < kRun / 2; ++i) {
        codes[i] = static_cast<uint8_t>(encode_e2m1(scaled[2 * i]) | encode_e2m1(scaled[2 * i + 1]) << 4);
      }
    } else {
      NYBBLE_VECTOR_LOOP
      for (int i = 0; i < kRun; ++i) codes[i] = static_cast<uint8_t>(encode_e4m3(scaled[i]));
    }
    uint8_t* to = static_cast<uint8_t*>(out.codes) + offset;
    const int64_t bytes = code_bytes(out.shape.format, in.count);
    bytes == kRun       ? memcpy(to, codes, kRun)
    : bytes == kRun / 2 ? memcpy(to, codes, kRun / 2)
                        : memcpy(to, codes, bytes);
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
    const int64_t offset = code_bytes(weight.shape.format, row * weight.shape.cols + col);
    uint8_t codes[kPiece] = {};
    const void* from = static_cast<const uint8_t*>(weight.codes) + offset;
    float values[kPiece];
    if (is_fp4(weight.shape.format)) {
      const auto nibbles = load<uint64_t>(from);
      for (int half = 0; half < 2; ++half) {
        const auto word = static_cast<uint32_t>(nibbles >> 32 * half);
        NYBBLE_VECTOR_LOOP
        for (int i = 0; i < 8; ++i) values[8 * half + i] = decode_e2m1(word >> 4 * i) * step;
      }
    } else {
      count == kPiece ? memcpy(codes, from, kPiece) : memcpy(codes, from, count);
      NYBBLE_VECTOR_LOOP
      for (int i = 0; i < kPiece; ++i) values[i] = decode_e4m3(codes[i]) * step;
    }
    if (largest_magnitude<kPiece>(values) >= bits_of(limit)) {
      for (int i = 0; i < count; ++i) {
        if (magnitude_bits(values[i]) < bits_of(limit)) continue;
        report->flag(is_nan_e4m3(codes[i]) ? Fault::nan_code : Fault::overflow, row, col + i);
      }
    }
    count == kPiece ? write_floats(out, row, col, kPiece, values)
                    : write_floats(out, row, col, count, values);
  }
};

}  // namespace nybble
