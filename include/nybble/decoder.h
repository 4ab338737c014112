// Runs a model of model.h on any number of new tokens for each sequence, over a cache that the caller owns.
#pragma once

#include <functional>

#include "nybble/model.h"

namespace nybble {

constexpr int kPageTokens = 16;  ///< Pages are multiples of this, so that a tile of keys lies in one.

/// Keys and values in pages, in the model's type or in FP8. Strides count elements, and are multiples of 8,
/// or in FP8 of 16.
///
/// A sequence with fewer slots than the cache's capacity uses them as a ring. That needs a window, and
/// window + n - 1 slots for a call that brings n tokens.
struct KvCache {
  void* keys = nullptr;
  void* values = nullptr;
  int64_t page_stride = 0, head_stride = 0, token_stride = 0;
  int pages = 0;
  int page_tokens = 0;                  ///< A multiple of 16.
  const int32_t* page_table = nullptr;  ///< [sequences][table_width]. If null, sequence i has page i alone.
  int table_width = 1;
  /// If given, an element is the E4M3 code of its value over a scale, and saturates. They are [2][kv_heads]
  /// on the device, the keys' first, and positive.
  const float* scales = nullptr;
};

constexpr int kPastInputs = kConvolutionTaps - 1;

/// A serving engine keeps its delta states in a pool of slots. Strides count elements, and are multiples
/// of 8.
struct DeltaPool {
  const int32_t* table = nullptr;  ///< [sequences]: the slot of each, all different.
  int slots = 0;
  int64_t state_stride = 0, input_stride = 0;
  DType state_type = DType::f32;  ///< Or the model's type.
};

/// The states of a gated delta net after a sequence's latest `history` tokens. So it can be cut back by fewer
/// tokens than that. A sequence of length zero reads neither array.
struct DeltaCache {
  void* states = nullptr;  ///< [sequences][history][value_heads][value_dim][key_dim], in F32.
  void* inputs = nullptr;  ///< [sequences][history + 3][the convolution's channels], in the model's type.
  int history = 1;
  /// With a table, each slot has one state and the last 3 inputs, oldest first. Such a cache takes only
  /// steps.
  DeltaPool pool{};
};

struct Cache {
  std::span<const KvCache> attention{};
  std::span<const DeltaCache> delta{};
  int sequences = 0;
  int capacity = 0;  ///< Tokens of a sequence.
  /// Of each sequence, on the device. A call only reads them: the caller adds the new tokens afterwards, and
  /// lowers a length to cut its sequence back.
  const int32_t* lengths = nullptr;
};

/// Whose tokens the rows of the input are. Left empty, it is a step: row i is the next token of sequence i.
struct Batch {
  int runs = 0;
  const int32_t* starts = nullptr;     ///< [runs + 1] on the device, rising from 0 to the input's rows.
  const int32_t* sequences = nullptr;  ///< [runs] on the device, all different.
};

/// Attention that is left to the caller, once its queries and the cache are enqueued.
struct PendingAttention {
  size_t sublayer;
  Matrix queries;  ///< [tokens, heads x head_dim]
};

struct DecoderArgs {
  std::span<const Sublayer> sublayers;
  Norm final_norm{};
  Cache cache{};
  Batch batch{};
  Matrix x;
  Matrix side{};    ///< A row for each token, if an Mlp has a `side_column`.
  MutableMatrix y;  ///< Like x. A token that does not fit the cache stores nothing, and gets NaN.
  Device device{};
  bool batch_invariant = false;
  /// Unless attends_long_prompts(), ours is made for a few tokens of each sequence. So the caller may bring
  /// the attention, with its scale, window and sinks. It returns a matrix shaped like the queries.
  std::function<Matrix(const PendingAttention&)> attend{};
  /// For tensor parallelism, where the sublayers are one rank's shards. It gets each operation's result, and
  /// returns the sum over all ranks, which has to last until it is next called.
  std::function<Matrix(const Matrix&)> all_reduce{};
};

/// Whether the device has a kernel for prompts for all these sublayers' heads. Batch invariance rules it out.
bool attends_long_prompts(std::span<const Sublayer> sublayers, const Device& device);

size_t workspace_bytes(const DecoderArgs& args);

/// On a GPU the call only enqueues work, and can be captured in a graph.
void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace);

/// The same with the workspace that allocate(bytes) returns, which spares going through the model once more.
void run_decoder_with(const DecoderArgs& args, const std::function<std::span<std::byte>(size_t)>& allocate);

}  // namespace nybble
