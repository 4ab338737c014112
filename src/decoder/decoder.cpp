// The decoder as a chain of fused layers and attention.
//
// A step is five launches a block where decode kernels finish their own work: qkv, attention, out, gate and
// up, down. Elsewhere a residual add or a SwiGLU is left to the next layer's producer, which reads that data
// anyway.
#include "nybble/decoder.h"

#include <cmath>

#include "formats/slices.h"
#include "ops/buffer.h"
#include "cuda/plan/kernels.h"
#include "ops/fused.h"
#include "ops/validate.h"
#include "backend/attention.h"

namespace nybble {
namespace {

void check_attention(const DecoderArgs& args) {
  const AttentionShape& a = args.attention;
  if (a.kv_heads < 1 || a.heads < 1 || a.heads > 1 << 16 || a.heads % a.kv_heads != 0) {
    fail("expected the same number of query heads for each KV head, found {} and {}", a.heads, a.kv_heads);
  }
  if (a.head_dim < 16 || a.head_dim > kMostHeadDim || a.head_dim % 16 != 0) {
    fail("expected heads of 16 to {} channels in steps of 16, found {}", kMostHeadDim, a.head_dim);
  }
  if (a.capacity < 1 || a.capacity > kMaxDimension || a.sequences < (args.prompt.attend ? 1 : args.x.rows)) {
    fail("expected a cache with room for {} tokens, found {} sequences of {}", args.x.rows, a.sequences,
         a.capacity);
  }
  if (!std::isfinite(a.scale)) fail("expected a finite scale for the scores, found {}", a.scale);
  check_pointer("the cosines", a.cosines, 16);
  check_pointer("the sines", a.sines, 16);
  check_pointer("the positions", args.positions, 4);
  if (!args.prompt.attend) return;
  check_pointer("the tokens' sequences", args.prompt.sequences, 4);
  check_matrix("the queries", args.prompt.queries, args.x.rows, int64_t{a.heads} * a.head_dim, args.x.dtype);
  if (!cuda::suits_copy_engine(args.prompt.queries))
    fail("expected each row of the queries to be aligned to 16 bytes");
}

void check_cache(const DecoderBlock& block, const DecoderArgs& args) {
  check_pointer("the keys", block.keys, 16);
  check_pointer("the values", block.values, 16);
  if (block.window < 0) fail("expected a window of 0 or more, found {}", block.window);
  for (const Norm& norm : {block.query_norm, block.key_norm}) {
    if (!is_given(norm.weight)) continue;
    check_norm("a head's norm", norm, args.attention.head_dim, args.x.dtype);
    check_pointer("a head's norm", norm.weight.data, 16);
  }
}

class Chain {
 public:
  Chain(const DecoderArgs& args, Arena arena) : args_(args), arena_(arena), stream_(args.x) {
    const AttentionShape& a = args.attention;
    for (MutableMatrix* buffer : {&streams_[0], &streams_[1], &update_}) *buffer = matrix(args.x.cols);
    qkv_ = matrix(int64_t{a.heads + 2 * a.kv_heads} * a.head_dim);
    attended_ = args.prompt.attend ? args.prompt.queries : matrix(int64_t{a.heads} * a.head_dim);
    if constexpr (cuda::kBuilt) {
      if (!args.device.is_cuda() || args.prompt.attend) return;
      plan_ = plan_attention(a, args.x.rows, args.batch_invariant, cuda::gpu(args.device.cuda_index));
      mailboxes_ = arena_.take(plan_.mailbox_bytes);
      // No kernel starts before this, so attention may also read the positions and the cache early.
      if (arena_.is_live()) fill_bytes(mailboxes_, 0xFF, plan_.mailbox_bytes, args.device);
    }
  }

  void run() {
    for (size_t i = 0; i < args_.blocks.size(); ++i) naming(formatted("block {}", i), [&] { run_block(i); });
    const bool normalises = is_given(args_.final_norm.weight);
    Production last{stream_, take_update(normalises ? ProducerKind::rms_norm : ProducerKind::none), args_.y};
    if (normalises) last.producer.norm = args_.final_norm, last.producer.sum = {};
    run_production(last, arena_, args_.device);
  }

 private:
  /// What `update_` holds.
  enum class Update : uint8_t { nothing, addend, weighted_stream };

  MutableMatrix matrix(int64_t cols) { return arena_.matrix(args_.x.dtype, args_.x.rows, cols); }
  const MutableMatrix& spare_stream() const { return streams_[stream_.data == streams_[0].data]; }

  FusedArgs call(std::span<const Projection> parts, const Matrix& x, const MutableMatrix& y,
                 const Producer& producer) const {
    return {.parts = parts,
            .x = x,
            .y = y,
            .device = args_.device,
            .producer = producer,
            .batch_invariant = args_.batch_invariant};
  }

  /// A producer on the stream, which adds what is still owed to it.
  Producer take_update(ProducerKind kind) const {
    if (state_ != Update::addend) return {kind};
    return kind == ProducerKind::none ? Producer{ProducerKind::add, update_}
                                      : Producer{kind, update_, {}, spare_stream()};
  }

  /// The layer that reads `stream` through a norm. With SwiGLU, y has room for both parts.
  FusedLayer reader(std::span<const Projection> parts, const Matrix& stream, const Producer& norm,
                    MutableMatrix y, bool swiglu) const {
    FusedArgs args = call(parts, stream, y, norm);
    FusedLayer layer(args);
    if (!swiglu || !layer.finishes_in_kernel()) return layer;
    args.swiglu = true, args.y.cols /= 2;
    return FusedLayer(args);
  }

  /// Returns whether the kernel finished its own work.
  bool read_stream(std::span<const Projection> parts, const Norm& norm, const MutableMatrix& y,
                   bool swiglu = false) {
    Producer producer = take_update(ProducerKind::rms_norm);
    producer.norm = norm;
    FusedLayer layer = reader(parts, stream_, producer, y, swiglu);
    if (state_ == Update::weighted_stream) layer.finish_norm(update_);
    layer.run(arena_);
    if (state_ == Update::addend) stream_ = producer.sum;
    state_ = Update::nothing;
    return layer.finishes_in_kernel();
  }

  bool takes_split_norm(std::span<const Projection> parts, const Norm& norm, const MutableMatrix& y) const {
    try {
      return !parts.empty() &&
             reader(parts, stream_, {ProducerKind::rms_norm, {}, norm}, y, false).takes_split_norm();
    } catch (const Error&) {
      return false;  // It is thrown again, under the right name, when that layer's turn comes.
    }
  }

  /// `next` are the parts that will read the result, through `norm`.
  void add_to_stream(const Projection& part, const Matrix& x, const Producer& producer,
                     std::span<const Projection> next, const Norm& norm, const MutableMatrix& next_y) {
    FusedArgs args = call({&part, 1}, x, update_, producer);
    if (const FusedLayer alone(args); !alone.finishes_in_kernel()) {
      alone.run(arena_);
      state_ = Update::addend;
      return;
    }
    args.residual = stream_, args.y = spare_stream();
    FusedLayer layer(args);
    stream_ = args.y;
    if (takes_split_norm(next, norm, next_y)) {
      layer.start_norm(norm, update_);
      state_ = Update::weighted_stream;
    }
    layer.run(arena_);
  }

  Matrix attend(size_t index) const {
    const DecoderBlock& block = args_.blocks[index];
    const bool is_step = !args_.prompt.attend;
    check_cache(block, args_);
    if (!arena_.is_live()) return attended_;
    Attention a{args_.attention,
                qkv_,
                attended_,
                block.query_norm,
                block.key_norm,
                block.keys,
                block.values,
                args_.positions,
                is_step ? nullptr : args_.prompt.sequences};
    a.window = static_cast<int>(block.window > 0 ? std::min<int64_t>(block.window, a.capacity) : a.capacity);
    if (a.scale == 0) a.scale = 1 / std::sqrt(static_cast<float>(a.head_dim));
    if (!args_.device.is_cuda()) {
      is_step ? cpu::attend(a) : cpu::append_to_cache(a);
    } else if constexpr (cuda::kBuilt) {
      is_step ? cuda::attend(a, plan_, mailboxes_, args_.device) : cuda::append_to_cache(a, args_.device);
    }
    return is_step ? attended_ : args_.prompt.attend(index);
  }

  void run_block(size_t index) {
    const DecoderBlock& block = args_.blocks[index];
    const Arena before = arena_;
    const int64_t width = outputs_of(block.gate_up[0]);
    if (width != outputs_of(block.gate_up[1])) {
      fail("expected gate and up of equal height, found {} and {}", width, outputs_of(block.gate_up[1]));
    }
    const MutableMatrix both = matrix(2 * width);

    naming("qkv", [&] { read_stream(block.qkv, block.attention_norm, qkv_); });
    const Matrix attended = attend(index);
    naming("out", [&] { add_to_stream(block.out, attended, {}, block.gate_up, block.mlp_norm, both); });
    const bool gated =
        naming("gate and up", [&] { return read_stream(block.gate_up, block.mlp_norm, both, true); });
    const Producer swiglu =
        gated ? Producer{} : Producer{ProducerKind::silu_product, column_slice(both, width, width)};
    const DecoderBlock& next = args_.blocks[std::min(index + 1, args_.blocks.size() - 1)];
    naming("down", [&] {
      add_to_stream(block.down, column_slice(both, 0, width), swiglu,
                    &next == &block ? std::span<const Projection>() : next.qkv, next.attention_norm, qkv_);
    });
    arena_ = before;
  }

  const DecoderArgs& args_;
  Arena arena_;
  Matrix stream_;  // The residual stream: the caller's input at first, and then our two buffers in turn.
  MutableMatrix streams_[2], update_, qkv_, attended_;
  Update state_ = Update::nothing;
  cuda::AttentionPlan plan_{};
  std::byte* mailboxes_ = nullptr;
};

void run(const DecoderArgs& args, Arena arena) {
  const Matrix& x = args.x;
  require_usable(args.device);
  check_input(x, args.device);
  check_matrix("the input", x, x.rows, x.cols, x.dtype);
  check_matrix("the output", args.y, x.rows, x.cols, x.dtype);
  check_apart("the output", args.y, x, {});
  if (is_given(args.final_norm.weight))
    check_norm("the final norm's weight", args.final_norm, x.cols, x.dtype);
  if (x.rows == 0) return;
  check_attention(args);
  Chain(args, arena).run();
}

}  // namespace

size_t workspace_bytes(const DecoderArgs& args) {
  return Arena::measure([&](Arena arena) { run(args, arena); });
}

void run_decoder(const DecoderArgs& args, std::span<std::byte> workspace) {
  Arena::run(workspace, [&](Arena arena) { run(args, arena); });
}

}  // namespace nybble
