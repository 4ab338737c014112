// Quantised weights: making them, reading them, and packing them for the kernels.
//
// These are load-time calls. On a GPU they run on the device's stream, wait for it, and may allocate a little
// scratch, so they cannot be captured in a graph. The CPU and the GPU write the same bytes.
#pragma once

#include "nybble/types.h"

namespace nybble {

/// `rows` outputs by `cols` inputs. NVFP4 and the MX formats need a whole number of blocks in a row.
struct WeightShape {
  Format format = Format::nvfp4;
  int64_t rows = 0;
  int64_t cols = 0;
};

/// The portable form of a weight, in the caller's memory. All three arrays are dense and row-major.
template <class Void>
struct BasicWeight {
  WeightShape shape;
  Void* codes = nullptr;         ///< E4M3 bytes, or E2M1 nibbles with the even column in the low one.
  Void* block_scales = nullptr;  ///< See Format. Unused by `fp8` and `fp8_tensor`.
  Void* row_scales = nullptr;  ///< One F32 per row: tensor scales, those of fused parts, or per-channel FP8.
  bool row_scales_divide = false;  ///< A divisor is kept as it is, because 1 / (1 / s) need not be s.

  template <std::same_as<const void> Const>
  operator BasicWeight<Const>() const {
    return {shape, codes, block_scales, row_scales, row_scales_divide};
  }
};
using Weight = BasicWeight<const void>;
using MutableWeight = BasicWeight<void>;

/// The kernels' form of a weight. The bytes are the same on every device and may be copied between them, but
/// their layout changes between releases: store the portable form.
struct PackedWeight {
  WeightShape shape;
  const void* data = nullptr;
  /// The largest ratio between two block scales of a row, as a power of two. It decides which kernels are
  /// exact for this weight, so keep what pack() returned.
  int scale_spread = 0;
};

struct WeightSizes {
  size_t codes, block_scales, row_scales, packed;
};

/// The bytes of each array. Throws if the format cannot hold the shape.
WeightSizes weight_sizes(const WeightShape& shape);

/// The largest magnitude in `source`. Throws on NaN and Inf.
float max_abs(const Matrix& source, const Device& device = {});

struct QuantizeOptions {
  /// For `nvfp4` and `fp8_tensor`: the magnitude that the tensor scale is fitted to; larger values saturate.
  /// Zero measures `source`. Give it to share a scale between layers, or to quantise a tensor in pieces.
  float tensor_max = 0;
  /// For `nvfp4` and `mxfp4`: each block tries several scales, and keeps the one of the least squared error.
  bool search = false;
};

/// Rounds `source` to nearest, ties to even, into the arrays of `out`. Throws on NaN and Inf.
/// Returns `out` with `row_scales_divide` set as the scales were written.
[[nodiscard]] Weight quantize(const Matrix& source, const MutableWeight& out, const Device& device = {},
                              const QuantizeOptions& options = {});

/// Writes element x (block scale x row scale), computed in F32 and rounded to the type of `out`.
void dequantize(const Weight& weight, const MutableMatrix& out, const Device& device = {});

/// Fills `buffer` (16-byte aligned, weight_sizes().packed bytes). Throws on NaN codes and on scales that are
/// negative or not finite.
[[nodiscard]] PackedWeight pack(const Weight& weight, void* buffer, const Device& device = {});

/// The inverse of pack(). Values and row scales come back exactly. So do codes and block scales, except in
/// blocks whose values are all zero. Returns `out` with `row_scales_divide` set as it was packed.
[[nodiscard]] Weight unpack(const PackedWeight& packed, const MutableWeight& out, const Device& device = {});

}  // namespace nybble
