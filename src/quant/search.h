// Better than rounding to nearest: passes that redo the block scales and codes that QuantizePass wrote.
//
// Both try a block's candidate scales side by side, one in each lane of a vector. A lane's sums keep their
// order, so the CPU and the GPU make the same choices.
#pragma once

#include "quant/quantize.h"

namespace nybble {

/// nvcc would fuse a plain product into the sum that follows.
NYBBLE_HD float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// The scales that a block may take. The first is the one that rounding to nearest would.
template <Format kFormat>
struct Candidates {
  static constexpr int kBlock = block_size(kFormat);
  static constexpr int kLanes = kFormat == Format::nvfp4 ? 8 : kFormat == Format::mxfp4 ? 4 : 1;

  uint32_t scales[kLanes];
  float steps[kLanes];  // The value of element 1.0.

  /// NVFP4's put the largest value between 3.5 and 7.5: the grid is finer at 4 than at 6.
  NYBBLE_HD Candidates(const MutableWeight& weight, int64_t row, int64_t col, const float* values) {
    const float largest = float_of(largest_magnitude<kBlock>(values)),
                row_scale = load<float>(weight.row_scales, row);
    if constexpr (kFormat == Format::nvfp4) {
      const auto nearest = static_cast<int>(greater(encode_e4m3(row_scale * (largest / kE2m1Max)), 1U));
      NYBBLE_VECTOR_LOOP
      for (int i = 0; i < kLanes; ++i) {
        scales[i] = lesser(greater(nearest + (i < 7 ? i : -1), 1), 0x7E);
        steps[i] = decode_e4m3(scales[i]) / row_scale;
      }
    } else if constexpr (is_mx(kFormat)) {
      const auto covering =
          static_cast<int>(encode_e8m0_covering(largest, is_fp4(kFormat) ? kE2m1Max : kE4m3Max));
      for (int i = 0; i < kLanes; ++i) {
        scales[i] = greater(covering - i, 0);
        steps[i] = decode_e8m0(scales[i]);
      }
    } else {
      scales[0] = 0;
      steps[0] = block_scale_at({weight.shape, nullptr, weight.block_scales}, row, col) * row_scale;
    }
  }

  /// What rounding takes away from `value`, in steps.
  NYBBLE_HD static float remainder(float in_steps) {
    return in_steps - (is_fp4(kFormat) ? round_to_e2m1(in_steps) : round_to_e4m3(in_steps));
  }

  NYBBLE_HD static int cheapest(const float (&costs)[kLanes]) {
    int best = 0;
    for (int i = 1; i < kLanes; ++i) best = costs[i] < costs[best] ? i : best;
    return best;
  }

  NYBBLE_HD void store_scale(int lane, const MutableWeight& out, int64_t row, int64_t col) const {
    if (has_byte_scales(kFormat))
      store(out.block_scales, scale_index(out.shape, row, col), static_cast<uint8_t>(scales[lane]));
  }
};

/// Gives each block of an FP4 format the scale of the least squared error. A piece is a block.
template <Format kFormat>
struct SearchPass {
  using Scales = Candidates<kFormat>;

  Matrix source;
  MutableWeight out;

  NYBBLE_HD void operator()(int64_t row, int64_t block) const {
    const int64_t col = block * Scales::kBlock;
    const SourceRun<Scales::kBlock> in(source, row, col);
    const Scales scales(out, row, col, in.values);
    float costs[Scales::kLanes] = {};
    for (const float value : in.values) {
      NYBBLE_VECTOR_LOOP
      for (int lane = 0; lane < Scales::kLanes; ++lane) {
        const float left = Scales::remainder(value / scales.steps[lane]);
        costs[lane] += rounded_product(left, left);
      }
    }
    for (int lane = 0; lane < Scales::kLanes; ++lane) {
      const float ratio = scales.steps[lane] / scales.steps[0];  // A step's own square could overflow.
      costs[lane] *= ratio * ratio;
    }
    const int best = Scales::cheapest(costs);
    if (best == 0) return;
    scales.store_scale(best, out, row, col);
    uint8_t codes[Scales::kBlock / 2];
    NYBBLE_VECTOR_LOOP
    for (int i = 0; i < Scales::kBlock / 2; ++i) {
      const float step = scales.steps[best];
      codes[i] = static_cast<uint8_t>(encode_e2m1(in.values[2 * i] / step) |
                                      encode_e2m1(in.values[2 * i + 1] / step) << 4);
    }
    memcpy(static_cast<uint8_t*>(out.codes) + (row * out.shape.cols + col) / 2, codes, sizeof codes);
  }
};

/// Some columns of a weight whose rounding errors pass on to the later ones, as in GPTQ.
///
/// With H the input's second moments and U upper triangular with U^T U = H^-1, an error d in column j costs
/// (d / U[j][j])^2, once column k > j has made up for it by moving d U[j][k] / U[j][j] the other way.
struct FeedbackPanel {
  static constexpr int kMaxCols = 128;

  float* values;         // [rows, cols]. Each becomes its d / U[j][j].
  const float* factor;   // [cols, cols]: the panel's part of U.
  const int32_t* order;  // [cols]: which columns of the weight these are. Those of a block are neighbours.
  int cols;
};

/// A piece is a row. Each block takes the scale that costs least, feedback included.
template <Format kFormat>
struct FeedbackPass {
  using Scales = Candidates<kFormat>;

  FeedbackPanel panel;
  MutableWeight out;

  NYBBLE_HD void operator()(int64_t row, int64_t /*piece*/) const {
    constexpr int kBlock = Scales::kBlock, kLanes = Scales::kLanes;
    const int cols = panel.cols;
    float values[FeedbackPanel::kMaxCols];
    for (int j = 0; j < cols; ++j) values[j] = panel.values[row * cols + j];
    for (int first = 0; first < cols; first += kBlock) {
      const Scales scales(out, row, panel.order[first], values + first);
      float costs[kLanes] = {};
      if constexpr (kLanes > 1) try_out(scales, values + first, panel.factor + first * (cols + 1), costs);
      const int best = Scales::cheapest(costs);
      scales.store_scale(best, out, row, panel.order[first]);
      for (int j = first; j < first + kBlock; ++j) {
        const float* factor = panel.factor + j * cols;
        const float in_steps = values[j] / scales.steps[best];
        const float error = Scales::remainder(in_steps) * scales.steps[best] / factor[j];
        store_code(row * out.shape.cols + panel.order[j], in_steps);
        panel.values[row * cols + j] = error;
        for (int k = j + 1; k < cols; ++k) values[k] -= rounded_product(error, factor[k]);
      }
    }
  }

 private:
  NYBBLE_HD void try_out(const Scales& scales, const float* block, const float* factor,
                         float (&costs)[Scales::kLanes]) const {
    float values[Scales::kBlock][Scales::kLanes], errors[Scales::kLanes];
    for (int j = 0; j < Scales::kBlock; ++j) {
      for (float& value : values[j]) value = block[j];
    }
    for (int j = 0; j < Scales::kBlock; ++j, factor += panel.cols) {
      NYBBLE_VECTOR_LOOP
      for (int lane = 0; lane < Scales::kLanes; ++lane) {
        errors[lane] =
            Scales::remainder(values[j][lane] / scales.steps[lane]) * scales.steps[lane] / factor[j];
        costs[lane] += rounded_product(errors[lane], errors[lane]);
      }
      for (int k = j + 1; k < Scales::kBlock; ++k) {
        NYBBLE_VECTOR_LOOP
        for (int lane = 0; lane < Scales::kLanes; ++lane)
          values[k][lane] -= rounded_product(errors[lane], factor[k]);
      }
    }
  }

  NYBBLE_HD void store_code(int64_t index, float in_steps) const {
    if (!is_fp4(kFormat)) return store(out.codes, index, static_cast<uint8_t>(encode_e4m3(in_steps)));
    const int shift = index % 2 == 0 ? 0 : 4;
    const uint32_t other = load<uint8_t>(out.codes, index / 2) & 0xF0 >> shift;
    store(out.codes, index / 2, static_cast<uint8_t>(other | encode_e2m1(in_steps) << shift));
  }
};

/// `out` has been through quantize(), whose scales of rows and tiles stay. On a GPU it only enqueues the
/// work.
void round_with_feedback(const FeedbackPanel& panel, const MutableWeight& out, const Device& device);

}  // namespace nybble
