#include "formats/shape.h"

#include "formats/packed.h"
#include "support/fail.h"

namespace nybble {

void check_shape(const WeightShape& shape) {
  const std::string_view format = name(shape.format);
  if (shape.rows < 1 || shape.cols < 1 || shape.rows > kMaxDimension || shape.cols > kMaxDimension) {
    fail("expected a weight with 1 to {} rows and columns, found {} x {}", kMaxDimension, shape.rows,
         shape.cols);
  }
  if (shape.cols % block_size(shape.format) != 0) {
    fail("{} expects a multiple of {} columns, found {}", format, block_size(shape.format), shape.cols);
  }
}

WeightSizes weight_sizes(const WeightShape& shape) {
  check_shape(shape);
  const int64_t scale_bytes = traits_of(shape.format).block_scale == BlockScale::f32 ? 4 : 1;
  return {.codes = static_cast<size_t>(code_bytes(shape.format, shape.rows * shape.cols)),
          .block_scales = static_cast<size_t>(scale_rows(shape) * scale_cols(shape) * scale_bytes),
          .row_scales = shape.rows * sizeof(float),
          .packed = static_cast<size_t>(PackedLayout(shape).bytes())};
}

}  // namespace nybble
