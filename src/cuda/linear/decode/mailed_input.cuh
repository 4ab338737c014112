// Fills a held input with the transform of x. A transform's tables are larger than a CTA's weights. So each
// group of channels has one warp in the whole grid, which mails its results to all.
#pragma once

#include "cuda/device/mail.cuh"
#include "cuda/device/table.cuh"
#include "cuda/linear/decode/held_input.cuh"

namespace nybble::cuda {

template <DType kType>
class MailedInput {
 public:
  NYBBLE_DEVICE MailedInput(const HeldInput<kType>& held, int warp) : held_(held), warp_(warp) {}

  /// By one warp, before the ring's loads fill the memory's queues.
  NYBBLE_DEVICE static void prefetch_table(const MailedTransforms& job) {
    const int part = static_cast<int>(blockIdx.x) / job.layouts[0].groups,
              group = static_cast<int>(blockIdx.x) % job.layouts[0].groups;
    if (part >= job.count) return;
    const auto* tables = static_cast<const char*>(job.tables[part]);
    prefetch_range(tables + group * kTransformGroup * 4, kTransformGroup * 4);
    prefetch_range(tables + job.layouts[part].table(group), job.layouts[part].table_bytes());
  }

  /// Called as HeldInput::round() is. The rows that are held start at `first_row` of the mail.
  template <class Meanwhile>
  NYBBLE_DEVICE void transform(const MailedTransforms& job, const TurnOfMail& mail, int first_row,
                               const Meanwhile& meanwhile) const {
    const int ctas = static_cast<int>(gridDim.x), groups = job.layouts[0].groups;
    const auto* row_mail = static_cast<const uint16_t*>(mail.own) + (first_row + held_.row()) * job.x.cols;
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
    const int end = held_.own_cols().end, step = 8 * held_.team().threads;
    int polls = 0;
#pragma unroll 1
    for (int col = held_.own_cols().begin + 8 * held_.team().thread; col - 8 * ptx::lane_index() < end;) {
      uint4 chunks[kLoads];
      bool has_all = true;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        chunks[i] = ptx::load_relaxed_if(col + i * step < end, mail + col + i * step);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        has_all &= has_all_halves(chunks[i]);
        if (col + i * step < end) ptx::shared<uint4>(held_.own_row() + 2 * (col + i * step)) = chunks[i];
      }
      if (__all_sync(~0U, has_all)) {
        col += kLoads * step;
      } else if (++polls == kMostPolls) {
        return false;
      }
    }
    return true;
  }

  const HeldInput<kType>& held_;
  int warp_;
};

}  // namespace nybble::cuda
