// A ring of shared-memory stages between loading warps and computing warps. Each stage has two barriers:
// `full` completes when every loader's data has landed, `empty` when every reader is done with it.
#pragma once

#include "cuda/device/ptx.cuh"

namespace nybble::cuda {

/// One warp's position in the ring. All warps visit the stages in the same order.
/// The barriers are the last 16 bytes before their stage, so one register addresses all three.
class Ring {
 public:
  NYBBLE_DEVICE Ring(uint32_t first_stage, int stages, int pitch)
      : begin_(first_stage), end_(first_stage + stages * pitch), pitch_(pitch), stage_(first_stage) {}

  /// Called by one warp, before the CTA synchronises. At most 32 stages.
  NYBBLE_DEVICE void init(int loaders, int readers) const {
    const uint32_t stage = begin_ + ptx::lane_index() * pitch_;
    if (stage >= end_) return;
    ptx::barrier_init(stage - 16, loaders);
    ptx::barrier_init(stage - 8, readers);
  }

  NYBBLE_DEVICE uint32_t stage() const { return stage_; }
  NYBBLE_DEVICE uint32_t full() const { return stage_ - 16; }
  NYBBLE_DEVICE void wait_until_full() const { ptx::barrier_wait(full(), parity_); }
  NYBBLE_DEVICE void wait_until_empty() const { ptx::barrier_wait(stage_ - 8, parity_ ^ 1); }
  NYBBLE_DEVICE bool is_empty() const { return ptx::barrier_test(stage_ - 8, parity_ ^ 1); }

  NYBBLE_DEVICE void advance() {
    stage_ += pitch_;
    if (stage_ == end_) stage_ = begin_, parity_ ^= 1;
  }

  /// A reading warp hands a stage back, if `done`. One lane could speak for all after a __syncwarp(), but
  /// racecheck cannot follow that.
  ///
  /// All that it loaded from there must have been used, or fenced. An arrival can overtake loads that queue
  /// behind another kernel's, and the copy engine then overwrites what they were to read.
  /// test_machine_code.py checks this.
  NYBBLE_DEVICE static void release(uint32_t stage, bool done = true) {
    ptx::barrier_arrive_if(done, stage - 8);
  }

 private:
  uint32_t begin_, end_, pitch_, stage_;
  int parity_ = 0;
};

/// `rows` runs of `bytes` each, from global to shared memory. Everything is a multiple of 16 bytes.
struct RowCopy {
  uint32_t to;
  int to_pitch;
  const char* from;
  int64_t from_pitch;
  int rows, bytes;
};

/// How many lanes of a loading warp arrive on `full`.
NYBBLE_DEVICE int arrivals(bool in_bulk) { return in_bulk ? 1 : 32; }

/// By the copy engine (sm_90). Called by one lane, which has told `full` what to expect.
NYBBLE_DEVICE void copy_rows_in_bulk(RowCopy c, uint32_t full) {
#pragma unroll 1
  for (int row = 0; row < c.rows; ++row, c.to += c.to_pitch, c.from += c.from_pitch) {
    ptx::copy_bulk(c.to, c.from, c.bytes, full);
  }
}

/// By one warp's 16-byte copies (sm_80).
NYBBLE_DEVICE void load_by_lanes(const RowCopy& c) {
#pragma unroll 1
  for (int at = 16 * ptx::lane_index(); at < c.bytes; at += 16 * 32) {
    uint32_t to = c.to + at;
    const char* from = c.from + at;
#pragma unroll 4
    for (int row = 0; row < c.rows; ++row, to += c.to_pitch, from += c.from_pitch)
      ptx::copy_16_async(to, from);
  }
}

/// Fills stages by 16-byte copies. A stage is announced a few stages after it was requested, so that several
/// are in flight. cp.async.mbarrier.arrive would do that for us, but racecheck cannot verify it.
class LaneLoader {
 public:
  NYBBLE_DEVICE LaneLoader(const Ring& ring, int stages)
      : landing_(ring), lag_(max(min(stages - 2, kMaxLag), 1)) {}

  NYBBLE_DEVICE void load(const RowCopy& c) { load_by_lanes(c), end_stage(); }

  NYBBLE_DEVICE void end_stage() {
    ptx::commit_copies();
    if (++in_flight_ > lag_) announce_oldest();
  }

  /// Rather than idle, it announces what it has requested.
  NYBBLE_DEVICE void wait_until_empty(const Ring& ring) {
    while (in_flight_ > 0 && !__all_sync(~0U, ring.is_empty())) announce_oldest();
    ring.wait_until_empty();
  }

  NYBBLE_DEVICE void finish() {
    while (in_flight_ > 0) announce_oldest();
  }

 private:
  static constexpr int kMaxLag = 6;

  NYBBLE_DEVICE void announce_oldest() {
    ptx::wait_for_copies<kMaxLag>(--in_flight_);
    ptx::barrier_arrive_if(true, landing_.full());
    landing_.advance();
  }

  Ring landing_;
  int lag_, in_flight_ = 0;
};

}  // namespace nybble::cuda
