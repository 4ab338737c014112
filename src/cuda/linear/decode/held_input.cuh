// A small input that a decode CTA prepares for itself, and holds in shared memory from start to end. That
// saves a launch between two products, which would cost 2 us and keep the ring from filling early.
#pragma once

#include "cuda/device/rounding.cuh"
#include "cuda/linear/decode/decode.h"

namespace nybble::cuda {

/// One multiplying warp's part. A row has 1, 2, 4 or 8 warps.
template <DType kType>
class HeldInput {
 public:
  /// It holds these atom columns, and the rest of the pieces that they cut.
  NYBBLE_DEVICE HeldInput(const DecodePlan& plan, uint32_t shared, int warp, int rows, Range columns)
      : plan_(plan),
        start_(shared + plan.x_offset),
        warp_(warp),
        rows_(rows),
        shift_(rows > 4   ? 0
               : rows > 2 ? 1
                          : 4 - rows),
        first_column_(columns.begin),
        cols_{columns.begin / 2 * kInputPiece, (columns.end + 1) / 2 * kInputPiece} {}

  /// A warp without a row of its own has the last, and stores nothing.
  NYBBLE_DEVICE int row() const { return min(warp_ >> shift_, rows_ - 1); }
  NYBBLE_DEVICE bool is_first_of_row() const { return warp_ == row() << shift_; }

  /// Room for a float for each row.
  NYBBLE_DEVICE uint32_t scales() const { return start_ - kHeldHeaderBytes / 2; }

  /// What DecodeLoop adds to the plan's x_offset.
  NYBBLE_DEVICE uint32_t origin() const {
    return start_ - plan_.x_offset + first_column_ % 2 * kAtomCols * 2;
  }

  /// Called by all those warps, before the previous kernel has ended. It waits for that, and calls
  /// meanwhile() while the input is on its way.
  ///
  /// Every CTA rounds all that it holds. The warps must agree on whether some row's scale `is_measured`. A
  /// scale over the whole input spans all rows if they are `joined`. Returns the scale of this warp's row.
  template <class Meanwhile>
  NYBBLE_DEVICE float round(InputQuantizer q, bool is_measured, bool joined,
                            const Meanwhile& meanwhile) const {
    const InputToken<kType> input(q.x, row());
    const Team team{static_cast<int>(threadIdx.x) & ((32 << shift_) - 1), 32 << shift_};
    const Range cols{cols_.begin, warp_ >> shift_ < rows_ ? cols_.end : 0};
    const auto first = input.template first_chunks<3>(cols, team);
    meanwhile();
    float top = 0;
    if (is_measured)
      top = largest(input.template measure<5>(team, cols, first).warp_max, joined && q.measures_input());
    const uint32_t channel_0 = start_ + row() * plan_.x_pitch - 2 * cols_.begin;
    const float scale = with_mode(q.layout.mode, [&](auto mode) {
      q.x.dtype = kType, q.layout.form = InputForm::wide, q.layout.mode = decltype(mode)::value;
      const float outer = q.scale_for(top);
      input.write(q, cols, team, first, 1, outer, &ptx::shared<std::byte>(channel_0));
      return outer;
    });
    ptx::sync_group<kDecodeWarps * 32>();
    return scale;
  }

 private:
  NYBBLE_DEVICE float largest(float of_warp, bool of_all_rows) const {
    const uint32_t maxima = start_ - kHeldHeaderBytes;
    const int other = ptx::lane_index() % kDecodeWarps;
    ptx::store_shared_if(ptx::lane_index() == 0, maxima + 4 * warp_, of_warp);
    ptx::sync_group<kDecodeWarps * 32>();
    const bool counts = of_all_rows || other >> shift_ == warp_ >> shift_;
    return float_of(__reduce_max_sync(~0U, counts ? ptx::shared<uint32_t>(maxima + 4 * other) : 0));
  }

  const DecodePlan& plan_;
  uint32_t start_;
  int warp_, rows_, shift_, first_column_;
  Range cols_;
};

}  // namespace nybble::cuda
