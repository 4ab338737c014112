#include "decoder/mixers.h"

#include <cmath>

#include "decoder/stream.h"
#include "ops/validate.h"

namespace nybble {
namespace {

constexpr int kMaxHeads = 1 << 12;
constexpr double kMaxCacheElements = 0x1p35;  // Kernels count them by eights, in 32 bits.

Tokens tokens_of(const DecoderArgs& args) {
  const auto rows = static_cast<int>(args.x.rows);
  return {args.batch.starts != nullptr ? args.batch : Batch{rows}, args.cache.lengths, rows,
          args.cache.sequences, args.cache.capacity};
}

template <class Layer>
const Layer& layer_of(std::span<const Layer> layers, int index) {
  if (index < 0 || index >= std::ssize(layers))
    fail("expected cache {}, found {} of them", index, layers.size());
  return layers[index];
}

/// On the CPU a weight may lie in a mapped file, at any multiple of its type's size.
void check_head_norm(const Norm& norm, int dim, const DecoderArgs& args) {
  check_norm("a head's norm", norm, dim, args.x.dtype);
  if (args.device.is_cuda()) check_pointer("a head's norm", norm.weight.data, 16);
}

void check_inputs(Projections parts, int expected) {
  if (outputs_of(parts) != expected)
    fail("expected input projections with {} outputs in all, found {}", expected, outputs_of(parts));
}

void check_heads(const AttentionHeads& a, const DecoderArgs& args) {
  if (a.kv_heads < 1 || a.heads < 1 || a.heads > kMaxHeads || a.heads % a.kv_heads != 0) {
    fail("expected the same number of query heads for each KV head, found {} and {}", a.heads, a.kv_heads);
  }
  if (a.head_dim < 16 || a.head_dim > kMaxHeadDim || a.head_dim % 16 != 0) {
    fail("expected heads of 16 to {} channels in steps of 16, found {}", kMaxHeadDim, a.head_dim);
  }
  const Rotary& rotary = a.rotary;
  if (rotary.pairs < 0 || rotary.pairs > a.head_dim / 2 || rotary.pairs % 8 != 0) {
    fail("expected up to {} rotary pairs in steps of 8, found {}", a.head_dim / 2, rotary.pairs);
  }
  if (rotary.sequence_stride < 0 || rotary.sequence_stride % 4 != 0) {
    fail("expected rotary tables a multiple of 4 apart, found {}", rotary.sequence_stride);
  }
  if (rotary.pairs > 0)
    check_pointer("the cosines", rotary.cosines, 16), check_pointer("the sines", rotary.sines, 16);
  if (!std::isfinite(a.scale)) fail("expected a finite scale for the scores, found {}", a.scale);
  if (a.window < 0) fail("expected a window of 0 or more, found {}", a.window);
  if (a.source > KeysAndValues::cached)
    fail("expected a source of keys and values, found {}", static_cast<int>(a.source));
  if (is_given(a.sinks)) check_matrix("the sinks", a.sinks, 1, a.heads, a.sinks.dtype);
  for (const Norm& norm : {a.query_norm, a.key_norm}) {
    if (is_given(norm.weight)) check_head_norm(norm, a.head_dim, args);
  }
}

void check_pages(const AttentionJob& job, const Cache& all) {
  const KvCache& cache = job.cache;
  check_pointer("the keys", cache.keys, 16);
  check_pointer("the values", cache.values, 16);
  const int step = job.is_fp8() ? 16 : 8;
  for (const int64_t stride : {cache.page_stride, cache.head_stride, cache.token_stride}) {
    if (stride < 0 || stride % step != 0)
      fail("expected a cache with strides in steps of {}, found {}", step, stride);
  }
  const auto reach = [](int count, int64_t stride) { return (count - 1.0) * static_cast<double>(stride); };
  const double elements = reach(cache.pages, cache.page_stride) + reach(job.kv_heads, cache.head_stride) +
                          reach(cache.page_tokens, cache.token_stride) + job.head_dim;
  if (elements > kMaxCacheElements)
    fail("expected a layer's keys to span at most 2^35 elements, found {}", elements);
  if (cache.page_tokens < 1 || cache.page_tokens % kPageTokens != 0) {
    fail("expected pages of a multiple of {} tokens, found {}", kPageTokens, cache.page_tokens);
  }
  if (job.is_fp8()) check_pointer("the cache's scales", cache.scales, 4);
  if (cache.page_table != nullptr) check_pointer("the page table", cache.page_table, 4);
  if (cache.page_table == nullptr ? cache.table_width != 1 || cache.pages < all.sequences : cache.pages < 1) {
    fail("expected a page table or a page for each of {} sequences, found {} pages", all.sequences,
         cache.pages);
  }
  const int64_t slots = int64_t{cache.table_width} * cache.page_tokens;
  if (slots < job.window || slots > kMaxDimension) {
    fail("expected {} to {} slots for each sequence, found {}", job.window, kMaxDimension, slots);
  }
}

/// A slot has so many elements of each kind.
void check_pool(const DeltaJob& job, int64_t states, int64_t inputs, DType dtype) {
  const auto& [table, slots, state_stride, input_stride, state_type] = job.cache.pool;
  check_pointer("the table of slots", table, 4);
  if (!job.tokens.is_step()) fail("expected a step for a pool of states, found a batch of runs");
  if (slots < 1 || job.cache.history != 1)
    fail("expected a pool with slots and a history of 1, found {} and {}", slots, job.cache.history);
  if (state_stride < states || input_stride < inputs || (state_stride | input_stride) % 8 != 0) {
    fail("expected slots at least {} and {} elements apart in steps of 8, found {} and {}", states, inputs,
         state_stride, input_stride);
  }
  if (state_type != DType::f32 && state_type != dtype)
    fail("expected states in f32 or {}, found {}", name(dtype), name(state_type));
}

}  // namespace

void check_cache(const DecoderArgs& args) {
  const auto& [runs, starts, sequences] = args.batch;
  const Cache& cache = args.cache;
  if (starts != nullptr || sequences != nullptr || runs != 0) {
    if (runs < 1) fail("expected a batch of 1 or more runs, found {}", runs);
    check_pointer("the runs' starts", starts, 4);
    check_pointer("the runs' sequences", sequences, 4);
  }
  const int64_t needed = starts != nullptr ? runs : args.x.rows;
  if (cache.capacity < 1 || cache.capacity > kMaxDimension || cache.sequences < needed) {
    fail("expected a cache with room for {} sequences, found {} of {} tokens", needed, cache.sequences,
         cache.capacity);
  }
  check_pointer("the lengths", cache.lengths, 4);
}

AttentionJob attention_job(const Attention& attention, const DecoderArgs& args) {
  check_heads(attention, args);
  AttentionJob job{attention, tokens_of(args), layer_of(args.cache.attention, attention.cache)};
  job.window = job.window > 0 ? std::min(job.window, args.cache.capacity) : args.cache.capacity;
  if (job.scale == 0) job.scale = 1 / std::sqrt(static_cast<float>(job.head_dim));
  check_pages(job, args.cache);
  check_inputs(attention.qkv, job.inputs());
  return job;
}

DeltaJob delta_job(const GatedDelta& delta, const DecoderArgs& args) {
  if (delta.key_heads < 1 || delta.value_heads < 1 || delta.value_heads > kMaxHeads ||
      delta.value_heads % delta.key_heads != 0) {
    fail("expected the same number of value heads for each key head, found {} and {}", delta.value_heads,
         delta.key_heads);
  }
  for (const int dim : {delta.key_dim, delta.value_dim}) {
    if (dim < 8 || dim > kMaxDeltaDim || dim % 8 != 0)
      fail("expected heads of 8 to {} channels in steps of 8, found {}", kMaxDeltaDim, dim);
  }
  DeltaJob job{delta, tokens_of(args), layer_of(args.cache.delta, delta.cache),
               delta.value_heads / delta.key_heads};
  check_matrix("the convolution", job.convolution, job.channels(), kConvolutionTaps, args.x.dtype);
  check_matrix("the rates", job.log_rates, 1, job.value_heads, job.log_rates.dtype);
  check_matrix("the time bias", job.time_bias, 1, job.value_heads, job.time_bias.dtype);
  check_head_norm(job.norm, job.value_dim, args);
  check_pointer("the states", job.cache.states, 16);
  check_pointer("the convolution's inputs", job.cache.inputs, 16);
  if (job.cache.history < 1 || job.cache.history > kMaxDimension)
    fail("expected a history of 1 to {} tokens, found {}", kMaxDimension, job.cache.history);
  const int64_t states = int64_t{job.cache.history} * job.value_heads * job.value_dim * job.key_dim;
  const int64_t inputs = int64_t{job.kept_rows()} * job.channels();
  if (job.is_pooled()) {
    check_pool(job, states, inputs, args.x.dtype);
  } else {
    job.cache.pool = {.state_stride = states, .input_stride = inputs};
  }
  check_inputs(delta.in, job.inputs());
  return job;
}

}  // namespace nybble
