#include "quant/recast.h"

#include <algorithm>
#include <cmath>

#include "quant/pack.h"

namespace nybble {
namespace {

/// The columns under one step.
int64_t step_cols(const WeightShape& shape) {
  return has_byte_scales(shape.format)       ? block_size(shape.format)
         : shape.format == Format::fp8_block ? kScaleTile
                                             : shape.cols;
}

float step_at(const Weight& weight, int64_t row, int64_t col) {
  const float block_scale = block_scale_at(weight, row, col), row_scale = load<float>(weight.row_scales, row);
  return weight.row_scales_divide ? block_scale / row_scale : block_scale * row_scale;
}

StepRange steps_in(const Weight& weight, int64_t first_row, int64_t rows, int64_t first_col, int64_t cols) {
  const WeightShape& shape = weight.shape;
  const int64_t width = std::min(step_cols(shape), cols), end = std::min(first_col + cols, shape.cols);
  StepRange range;
  for (int64_t row = first_row; row < std::min(first_row + rows, shape.rows); ++row) {
    for (int64_t col = first_col; col < end; col += width) {
      const auto* codes =
          static_cast<const uint8_t*>(weight.codes) + code_bytes(shape.format, row * shape.cols + col);
      if (codes_are_zero(shape.format, codes, code_bytes(shape.format, std::min(width, end - col)))) continue;
      const float step = step_at(weight, row, col);
      range.add(StepRange{step, step});
    }
  }
  return range;
}

/// Stores the scale of `to` that comes nearest to giving this step at (row, col).
void store_step(const MutableWeight& to, int64_t row, int64_t col, float step, float tensor_scale) {
  const int64_t index = scale_index(to.shape, row, col);
  switch (to.shape.format) {
    case Format::nvfp4:
      return store(to.block_scales, index,
                   static_cast<uint8_t>(greater(encode_e4m3(step / tensor_scale), 1U)));
    case Format::fp8_block: return store(to.block_scales, index, step);
    case Format::fp8: return store(to.row_scales, row, step);
    case Format::fp8_tensor: return;
    case Format::mxfp4:
    case Format::mxfp8:
      return store(to.block_scales, index, static_cast<uint8_t>(lesser(bits_of(step) >> 23, 254U)));
  }
}

}  // namespace

void StepRange::add(const StepRange& other) {
  least = std::min(least, other.least), most = std::max(most, other.most);
}

void StepRange::add(const Weight& weight) {
  float low = least, high = most;
#pragma omp parallel for reduction(min : low) reduction(max : high)
  for (int64_t row = 0; row < weight.shape.rows; ++row) {
    const StepRange range = steps_in(weight, row, 1, 0, weight.shape.cols);
    low = std::min(low, range.least), high = std::max(high, range.most);
  }
  least = low, most = high;
}

float tensor_scale_for(Format format, const StepRange& range) {
  if (range.most == 0) return 1;
  return format == Format::nvfp4 ? pow2(std::clamp(std::ilogb(range.most) - 8, -126, 126)) : range.most;
}

bool recast(const Weight& from, const MutableWeight& to, float tensor_scale) {
  const WeightShape& shape = to.shape;
  const int64_t rows = shape.format == Format::fp8_block ? kScaleTile : 1, cols = step_cols(shape);
  std::fill_n(static_cast<float*>(to.row_scales), shape.rows,
              has_tensor_scale(shape.format) ? tensor_scale : 1);
  bool exact = true;
#pragma omp parallel for reduction(&& : exact)
  for (int64_t row = 0; row < shape.rows; row += rows) {
    for (int64_t col = 0; col < shape.cols && exact; col += cols) {
      const StepRange range = steps_in(from, row, rows, col, cols);
      const bool all_zero = range.most < range.least;
      store_step(to, row, col, all_zero ? step_at(from, row, col) : range.most, tensor_scale);
      exact = all_zero || (range.least == range.most && step_at(to, row, col) == range.most);
    }
  }
  return exact;
}

void narrow_to_nvfp4(const Weight& from, const MutableWeight& to, float tensor_scale) {
  const WeightShape& shape = to.shape;
  std::fill_n(static_cast<float*>(to.row_scales), shape.rows, tensor_scale);
#pragma omp parallel for
  for (int64_t row = 0; row < shape.rows; ++row) {
    for (int64_t col = 0; col < shape.cols; col += 16) {
      const float step = step_at(from, row, col);
      store_step(to, row, col, step, tensor_scale);
      const float ratio = lesser(step / step_at(to, row, col), kE4m3Max);
      for (int64_t i = (row * shape.cols + col) / 2, end = i + 8; i < end; ++i) {
        const uint32_t pair = load<uint8_t>(from.codes, i);
        const auto rounded = [&](uint32_t code) { return encode_e2m1(decode_e2m1(code) * ratio); };
        store(to.codes, i, static_cast<uint8_t>(ratio == 1 ? pair : rounded(pair) | rounded(pair >> 4) << 4));
      }
    }
  }
}

}  // namespace nybble
