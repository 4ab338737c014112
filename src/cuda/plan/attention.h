// How a step's attention divides its work. Plain data: cuda/plan/groups.cpp fills it in.
#pragma once

#include <cstddef>

namespace nybble::cuda {

constexpr int kAttentionThreads = 256;
constexpr int kAttentionHeads = 8;  // Query heads in a CTA.
constexpr int kMailboxBytes = kAttentionThreads * 32;

struct AttentionPlan {
  int head_groups;  // Of each KV head.
  int splits;       // The most CTAs that share one group's keys. How many do depends on the position.
  int ctas;
  size_t mailbox_bytes;
};

}  // namespace nybble::cuda
