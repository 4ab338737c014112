// A small input that a decode CTA prepares for itself, and holds in shared memory from start to end. That
// saves a launch between two products, which would cost 2 to 3 us and keep the ring from filling early.
#pragma once

#include "cuda/device/mail.cuh"
#include "cuda/device/rounding.cuh"
#include "cuda/device/table.cuh"
#include "cuda/linear/decode/decode.h"

namespace nybble::cuda {

/// One multiplying warp's part. A row has 1, 2, 4 or 8 warps.
///
/// round() and transform() are called by all those warps, before the previous kernel has ended. They wait for
/// it, and call meanwhile() while the input is on its way.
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

  /// Every CTA rounds all that it holds. The warps must agree on whether some row's scale `is_measured`. A
  /// scale over the whole input spans all rows if they are `joined`. Returns the scale of this warp's row.
  template <class Meanwhile>
  NYBBLE_DEVICE float round(const InputQuantizer& q, const SplitNorm& norm, bool is_measured, bool joined,
                            const Meanwhile& meanwhile) const {
    const InputToken<kType> input(q.x, row(), norm);
    const Range cols = own_cols();
    ptx::wait_for_previous_kernel();
    const auto first = input.first_half_run(cols, team());
    meanwhile();
    const float inverse_rms = input.inverse_rms();
    float top = 0;
    if (is_measured) {
      const bool has_all = cols.begin == 0 && q.x.cols <= kHalfRun * team().threads;
      top = has_all ? input.warp_max(first, inverse_rms) : input.warp_max(team(), inverse_rms);
      top = largest(top, joined && q.measures_input());
    }
    const float scale = q.scale_for(top);
    input.write(q, cols, team(), first, inverse_rms, scale, &ptx::shared<std::byte>(own_row()));
    ptx::sync_group<kDecodeWarps * 32>();
    return scale;
  }

  /// By one warp, before the ring's loads fill the memory's queues.
  NYBBLE_DEVICE static void prefetch_table(const MailedTransforms& job) {
    const int part = static_cast<int>(blockIdx.x) / job.layouts[0].groups,
              group = static_cast<int>(blockIdx.x) % job.layouts[0].groups;
    if (part >= job.count) return;
    const auto* tables = static_cast<const char*>(job.tables[part]);
    prefetch_range(tables + group * kTransformGroup * 4, kTransformGroup * 4);
    prefetch_range(tables + job.layouts[part].table(group), job.layouts[part].table_bytes());
  }

  /// A transform's tables are larger than a CTA's weights. So each group of channels has one warp in the
  /// whole grid, which mails its results to all. The rows that are held start at `first_row` of the mail.
  template <class Meanwhile>
  NYBBLE_DEVICE void transform(const MailedTransforms& job, const TurnOfMail& mail, int first_row,
                               const Meanwhile& meanwhile) const {
    const int ctas = static_cast<int>(gridDim.x), groups = job.layouts[0].groups;
    const auto* row_mail = static_cast<const uint16_t*>(mail.own) + (first_row + row()) * job.x.cols;
    int first = static_cast<int>(blockIdx.x) + warp_ * ctas, step = kDecodeWarps * ctas;
#pragma unroll 1
    for (;; first = 0, step = 1) {  // A sender may lack room on the GPU. Then this warp does it all.
#pragma unroll 1
      for (int item = first; item < job.count * groups; item += step)
        send(job, mail, item / groups, item % groups);
      ptx::wait_for_previous_kernel();
      meanwhile();
      if (collect(row_mail)) break;
    }
    ptx::sync_group<kDecodeWarps * 32>();
  }

 private:
  NYBBLE_DEVICE Team team() const {
    return {static_cast<int>(threadIdx.x) & ((32 << shift_) - 1), 32 << shift_};
  }
  NYBBLE_DEVICE Range own_cols() const { return {cols_.begin, warp_ >> shift_ < rows_ ? cols_.end : 0}; }

  /// Where its channel 0 would be.
  NYBBLE_DEVICE uint32_t own_row() const { return start_ + row() * plan_.x_pitch - 2 * cols_.begin; }

  NYBBLE_DEVICE float largest(float of_warp, bool of_all_rows) const {
    const uint32_t maxima = start_ - kHeldHeaderBytes;
    const int other = ptx::lane_index() % kDecodeWarps;
    ptx::store_shared_if(ptx::lane_index() == 0, maxima + 4 * warp_, of_warp);
    ptx::sync_group<kDecodeWarps * 32>();
    const bool counts = of_all_rows || other >> shift_ == warp_ >> shift_;
    return float_of(__reduce_max_sync(~0U, counts ? ptx::shared<uint32_t>(maxima + 4 * other) : 0));
  }

  /// The mail is [part][token][channel].
  NYBBLE_DEVICE static void send(const MailedTransforms& job, const TurnOfMail& mail, int part, int group) {
    const HeldTable table(job.tables[part], job.layouts[part], group);
    const int first = group * kTransformGroup, tokens = static_cast<int>(job.x.rows);
    const auto* from = static_cast<const uint16_t*>(job.x.data) + first + 4 * ptx::lane_index();
    volatile uint16_t* to = static_cast<uint16_t*>(mail.own) + part * tokens * job.x.cols + first;
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int token = 0; token < tokens; ++token, from += job.x.stride, to += job.x.cols) {
      const uint2 words = __ldcg(reinterpret_cast<const uint2*>(from));
      table.apply<kType>({{{words.x, words.y}}}, to);
    }
  }

  /// False if it has waited for about a millisecond.
  NYBBLE_DEVICE bool collect(const uint16_t* mail) const {
    constexpr int kLoads = 3, kMostPolls = 2000;
    const int end = own_cols().end, step = 8 * team().threads;
    int polls = 0;
#pragma unroll 1
    for (int col = cols_.begin + 8 * team().thread; col - 8 * ptx::lane_index() < end;) {
      uint4 chunks[kLoads];
      bool has_all = true;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        chunks[i] = ptx::load_relaxed_if(col + i * step < end, mail + col + i * step);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        has_all &= has_all_halves(chunks[i]);
        if (col + i * step < end) ptx::shared<uint4>(own_row() + 2 * (col + i * step)) = chunks[i];
      }
      if (__all_sync(~0U, has_all)) {
        col += kLoads * step;
      } else if (++polls == kMostPolls) {
        return false;
      }
    }
    return true;
  }

  const DecodePlan& plan_;
  uint32_t start_;
  int warp_, rows_, shift_, first_column_;
  Range cols_;
};

}  // namespace nybble::cuda
