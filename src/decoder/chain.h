// The decoder as a chain of fused layers and attention.
//
// A step is five launches a block where decode kernels finish their own work: qkv, attention, out, gate and
// up, down. Elsewhere a residual add or a SwiGLU is left to the next layer's producer, which reads that data
// anyway.
#pragma once

#include "nybble/decoder.h"
#include "ops/fused.h"

namespace nybble {

/// One call of the decoder. It stops at each block's attention, so that for a prompt the caller can bring its
/// own: begin_block() and end_block() for each block in turn, and then finish().
class Chain {
 public:
  /// Throws unless the call is right. `args.prompt.attend` marks a prompt, but is never called.
  Chain(const DecoderArgs& args, Arena arena);

  /// Returns the result of a step's attention, or a prompt's queries.
  Matrix begin_block(size_t index);
  void end_block(size_t index, const Matrix& attended);
  void finish();

 private:
  /// What `update_` holds.
  enum class Update : uint8_t { nothing, addend, weighted_stream };

  bool is_prompt() const { return args_.prompt.attend != nullptr; }
  MutableMatrix matrix(int64_t cols) { return arena_.matrix(args_.x.dtype, args_.x.rows, cols); }
  const MutableMatrix& spare_stream() const { return streams_[stream_.data == streams_[0].data]; }

  FusedArgs call(std::span<const Projection> parts, const Matrix& x, const MutableMatrix& y,
                 const Producer& producer) const;

  /// A producer on the stream, which adds what is still owed to it.
  Producer take_update(ProducerKind kind) const;

  /// Runs the layer that reads the stream through a norm. With SwiGLU, y has room for both parts. Returns
  /// whether the kernel finished its own work.
  bool read_stream(std::span<const Projection> parts, const Norm& norm, const MutableMatrix& y,
                   bool swiglu = false);

  /// `norm` if the layer that reads the stream through it can do its second half, and otherwise null.
  const Norm* to_split(std::span<const Projection> parts, const Norm& norm, const MutableMatrix& y) const;

  void add_to_stream(const Projection& part, const Matrix& x, const Producer& producer,
                     const Norm* split_norm);
  void attend(const DecoderBlock& block) const;

  const DecoderArgs& args_;
  const Backend& backend_;
  Arena arena_;
  Matrix stream_;  // The residual stream: the caller's input at first, and then our two buffers in turn.
  MutableMatrix streams_[2], update_, qkv_, attended_;
  Update state_ = Update::nothing;
  std::byte* attention_scratch_ = nullptr;
};

}  // namespace nybble
