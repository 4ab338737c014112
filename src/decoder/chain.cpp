#include "decoder/chain.h"

#include <cmath>

#include "backend/attention.h"
#include "formats/slices.h"
#include "ops/validate.h"

namespace nybble {
namespace {

void check_attention(const DecoderArgs& args, bool is_prompt) {
  const AttentionShape& a = args.attention;
  if (a.kv_heads < 1 || a.heads < 1 || a.heads > 1 << 16 || a.heads % a.kv_heads != 0) {
    fail("expected the same number of query heads for each KV head, found {} and {}", a.heads, a.kv_heads);
  }
  if (a.head_dim < 16 || a.head_dim > kMaxHeadDim || a.head_dim % 16 != 0) {
    fail("expected heads of 16 to {} channels in steps of 16, found {}", kMaxHeadDim, a.head_dim);
  }
  if (a.capacity < 1 || a.capacity > kMaxDimension || a.sequences < (is_prompt ? 1 : args.x.rows)) {
    fail("expected a cache with room for {} tokens, found {} sequences of {}", args.x.rows, a.sequences,
         a.capacity);
  }
  if (!std::isfinite(a.scale)) fail("expected a finite scale for the scores, found {}", a.scale);
  check_pointer("the cosines", a.cosines, 16);
  check_pointer("the sines", a.sines, 16);
  check_pointer("the positions", args.positions, 4);
  if (!is_prompt) return;
  check_pointer("the tokens' sequences", args.prompt.sequences, 4);
  check_matrix("the queries", args.prompt.queries, args.x.rows, int64_t{a.heads} * a.head_dim, args.x.dtype);
  if (!has_aligned_rows(args.prompt.queries))
    fail("expected each row of the queries to be aligned to 16 bytes");
}

void check_cache(const DecoderBlock& block, const DecoderArgs& args) {
  check_pointer("the keys", block.keys, 16);
  check_pointer("the values", block.values, 16);
  if (block.window < 0) fail("expected a window of 0 or more, found {}", block.window);
  for (const Norm& norm : {block.query_norm, block.key_norm}) {
    if (!is_given(norm.weight)) continue;
    check_norm("a head's norm", norm, args.attention.head_dim, args.x.dtype);
    // On the CPU a weight may lie in a mapped file, at any multiple of its type's size.
    if (args.device.is_cuda()) check_pointer("a head's norm", norm.weight.data, 16);
  }
}

template <class Work>
decltype(auto) in_block(size_t index, const char* layer, const Work& work) {
  return naming(formatted("block {}{}{}", index, *layer != 0 ? ": " : "", layer), work);
}

}  // namespace

Chain::Chain(const DecoderArgs& args, Arena arena)
    : args_(args), backend_(backend_of(args.device)), arena_(arena), stream_(args.x) {
  const Matrix& x = args.x;
  const AttentionShape& a = args.attention;
  check_input(x, args.device);
  check_matrix("the input", x, x.rows, x.cols, x.dtype);
  check_matrix("the output", args.y, x.rows, x.cols, x.dtype);
  check_apart("the output", args.y, x, {});
  if (is_given(args.final_norm.weight))
    check_norm("the final norm's weight", args.final_norm, x.cols, x.dtype);
  if (x.rows == 0) return;
  check_attention(args, is_prompt());

  for (MutableMatrix* buffer : {&streams_[0], &streams_[1], &update_}) *buffer = matrix(x.cols);
  qkv_ = matrix(int64_t{a.heads + 2 * a.kv_heads} * a.head_dim);
  attended_ = is_prompt() ? args.prompt.queries : matrix(int64_t{a.heads} * a.head_dim);
  if (!is_prompt())
    attention_scratch_ = backend_.begin_step(a, x.rows, args.batch_invariant, arena_, args.device);
}

Matrix Chain::begin_block(size_t index) {
  const DecoderBlock& block = args_.blocks[index];
  in_block(index, "qkv", [&] { read_stream(block.qkv, block.attention_norm, qkv_); });
  in_block(index, "", [&] { attend(block); });
  return attended_;
}

void Chain::end_block(size_t index, const Matrix& attended) {
  const DecoderBlock& block = args_.blocks[index];
  const int64_t width = outputs_of(block.gate_up[0]);
  if (width != outputs_of(block.gate_up[1])) {
    fail("block {}: expected gate and up of equal height, found {} and {}", index, width,
         outputs_of(block.gate_up[1]));
  }
  const Arena before = arena_;
  const MutableMatrix both = matrix(2 * width);

  const Norm* split =
      in_block(index, "gate and up", [&] { return to_split(block.gate_up, block.mlp_norm, both); });
  in_block(index, "out", [&] { add_to_stream(block.out, attended, {}, split); });
  const bool gated =
      in_block(index, "gate and up", [&] { return read_stream(block.gate_up, block.mlp_norm, both, true); });

  split = nullptr;
  if (index + 1 < args_.blocks.size()) {
    const DecoderBlock& next = args_.blocks[index + 1];
    split = in_block(index + 1, "qkv", [&] { return to_split(next.qkv, next.attention_norm, qkv_); });
  }
  const Producer swiglu =
      gated ? Producer{} : Producer{ProducerKind::silu_product, column_slice(both, width, width)};
  in_block(index, "down", [&] { add_to_stream(block.down, column_slice(both, 0, width), swiglu, split); });
  arena_ = before;
}

void Chain::finish() {
  const bool normalises = is_given(args_.final_norm.weight);
  Prologue last{stream_, take_update(normalises ? ProducerKind::rms_norm : ProducerKind::none), args_.y};
  if (normalises) last.producer.norm = args_.final_norm, last.producer.sum = {};
  backend_.run_prologue(last, arena_, args_.device);
}

FusedArgs Chain::call(std::span<const Projection> parts, const Matrix& x, const MutableMatrix& y,
                      const Producer& producer) const {
  return {.parts = parts,
          .x = x,
          .y = y,
          .device = args_.device,
          .producer = producer,
          .batch_invariant = args_.batch_invariant};
}

Producer Chain::take_update(ProducerKind kind) const {
  if (state_ != Update::addend) return {kind};
  return kind == ProducerKind::none ? Producer{ProducerKind::add, update_}
                                    : Producer{kind, update_, {}, spare_stream()};
}

bool Chain::read_stream(std::span<const Projection> parts, const Norm& norm, const MutableMatrix& y,
                        bool swiglu) {
  Producer producer = take_update(ProducerKind::rms_norm);
  producer.norm = norm;
  FusedArgs args = call(parts, stream_, y, producer);
  FusedLayer layer(args);
  if (swiglu && layer.finishes_in_kernel()) {
    args.swiglu = true, args.y.cols /= 2;
    layer = FusedLayer(args);
  }
  if (state_ == Update::weighted_stream) layer.finish_norm(update_);
  layer.run(arena_);
  if (state_ == Update::addend) stream_ = producer.sum;
  state_ = Update::nothing;
  return layer.finishes_in_kernel();
}

const Norm* Chain::to_split(std::span<const Projection> parts, const Norm& norm,
                            const MutableMatrix& y) const {
  return FusedLayer(call(parts, spare_stream(), y, {ProducerKind::rms_norm, {}, norm})).takes_split_norm()
             ? &norm
             : nullptr;
}

void Chain::add_to_stream(const Projection& part, const Matrix& x, const Producer& producer,
                          const Norm* split_norm) {
  FusedArgs args = call({&part, 1}, x, update_, producer);
  if (const FusedLayer alone(args); !alone.finishes_in_kernel()) {
    alone.run(arena_);
    state_ = Update::addend;
    return;
  }
  args.residual = stream_, args.y = spare_stream();
  FusedLayer layer(args);
  stream_ = args.y;
  if (split_norm != nullptr) {
    layer.start_norm(*split_norm, update_);
    state_ = Update::weighted_stream;
  }
  layer.run(arena_);
}

void Chain::attend(const DecoderBlock& block) const {
  check_cache(block, args_);
  if (!arena_.is_live()) return;
  Attention a{args_.attention,
              qkv_,
              attended_,
              block.query_norm,
              block.key_norm,
              block.keys,
              block.values,
              args_.positions,
              is_prompt() ? args_.prompt.sequences : nullptr};
  a.window = static_cast<int>(block.window > 0 ? std::min<int64_t>(block.window, a.capacity) : a.capacity);
  if (a.scale == 0) a.scale = 1 / std::sqrt(static_cast<float>(a.head_dim));
  if (is_prompt()) return backend_.append_to_cache(a, args_.device);
  backend_.attend(a, args_.batch_invariant, attention_scratch_, args_.device);
}

}  // namespace nybble
