// Attention over a part of the keys, and how the CTAs that have those parts join their results.
// A mailbox holds each thread's sum, and then each thread's top and total.
#pragma once

#include "cuda/device/mail.cuh"
#include "cuda/plan/attention.h"

namespace nybble::cuda {

constexpr int kMailboxQuads = kMailboxBytes / sizeof(float4);

/// A softmax over some keys: four channels of its weighted sum, in units of 2^top, and the sum of the
/// weights.
struct Partial {
  float4 sum;
  float top, total;

  /// All at once, since adding one at a time would be a chain of exponentials.
  template <int kCount>
  NYBBLE_DEVICE static Partial of(const Partial (&parts)[kCount]) {
    Partial all{{}, parts[0].top, 0};
#pragma unroll
    for (int i = 1; i < kCount; ++i) all.top = fmaxf(all.top, parts[i].top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [sum, top, total] = parts[i];
      const float share = ptx::exp2_flushing(top - all.top);
      all.sum = {fmaf(share, sum.x, all.sum.x), fmaf(share, sum.y, all.sum.y), fmaf(share, sum.z, all.sum.z),
                 fmaf(share, sum.w, all.sum.w)};
      all.total = fmaf(share, total, all.total);
    }
    return all;
  }

  NYBBLE_DEVICE void send(float4* mailboxes, int sender) const {
    ptx::store_relaxed(mailboxes + sender * kMailboxQuads, sum);
    ptx::store_relaxed(mailboxes + sender * kMailboxQuads + kAttentionThreads, {top, total, 0, 0});
  }

  /// Adds what the first `senders` have sent, and empties their mailboxes. Polling is on every block's
  /// critical path, so its addresses must be constant offsets.
  NYBBLE_DEVICE void collect(float4* mailboxes, int senders) {
    constexpr int kAtOnce = 8;
    const auto mailbox = [&](int64_t split) { return mailboxes + split * kMailboxQuads; };
#pragma unroll 1
    for (int first = 0; first < senders; first += kAtOnce) {
      Partial mail[kAtOnce + 1];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) mail[i] = {{}, -INFINITY, 0};
      for (bool waiting = true; waiting;) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (first + i >= senders) continue;
          const float4 weights = ptx::load_relaxed(mailbox(first + i) + kAttentionThreads);
          mail[i] = {ptx::load_relaxed(mailbox(first + i)), weights.x, weights.y};
        }
        uint32_t highest = 0;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto [sum, top, total] = mail[i];
          highest = max(max(highest, max(bits_of(top), bits_of(total))), highest_bits(sum));
        }
        waiting = highest == kNoMail;
      }
      mail[kAtOnce] = *this, *this = of(mail);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= senders) break;
        mailbox(first + i)[0] = mailbox(first + i)[kAttentionThreads] = no_mail();
      }
    }
  }
};

}  // namespace nybble::cuda
