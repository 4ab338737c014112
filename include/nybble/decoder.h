// A stack of pre-norm decoder blocks with grouped-query attention, rotary positions and SwiGLU.
#pragma once

#include <functional>
#include <vector>

#include "nybble/fused.h"

namespace nybble {

/// h = x + out(attention(qkv(attention_norm(x)))), then h + down(SwiGLU(gate_up(mlp_norm(h)))).
struct DecoderBlock {
  Norm attention_norm;
  std::vector<Projection> qkv;  ///< Together their rows are the queries, the keys and the values.
  Norm query_norm{};            ///< These two are for each head, before it is turned.
  Norm key_norm{};
  Projection out;
  Norm mlp_norm;
  Projection gate_up[2];
  Projection down;
  void* keys = nullptr;  ///< Both are [sequences][kv_heads][capacity][head_dim], in the input's type.
  void* values = nullptr;
  int64_t window = 0;  ///< If not zero, a token sees only this many, itself included.
};

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  ///< A multiple of 16, up to 128.
  int sequences = 0;
  int capacity = 0;                ///< Tokens of a sequence.
  const float* cosines = nullptr;  ///< Both are [capacity][head_dim / 2], aligned to 16 bytes.
  const float* sines = nullptr;
  bool adjacent_pairs = false;  ///< Channel 2 i turns with 2 i + 1, not i with i + head_dim / 2.
  float scale = 0;              ///< Of the scores. Zero is 1 / sqrt(head_dim).
};

/// For prompts, whose tokens see each other. The caller brings the attention.
struct Prompt {
  const int32_t* sequences = nullptr;  ///< Of each token, on the device.
  MutableMatrix queries{};             ///< [tokens, heads x head_dim]
  /// Called once the block's queries and cache are enqueued. It returns a matrix shaped like `queries`.
  std::function<Matrix(size_t block)> attend{};
};

struct DecoderArgs {
  std::span<const DecoderBlock> blocks;
  AttentionShape attention;
  Matrix x;  ///< Without `prompt`, row i is the next token of sequence i.
  MutableMatrix y;
  /// Of each token, on the device. One that is outside the cache stores nothing, and gets NaN.
  const int32_t* positions = nullptr;
  Norm final_norm{};
  Device device{};
  Prompt prompt{};
  bool batch_invariant = false;
};

size_t workspace_bytes(const DecoderArgs& args);

/// Appends each token to the caches. On a GPU the call only enqueues work, and can be captured in a graph.
void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace);

}  // namespace nybble
