// One call of the decoder, as a chain of launches.
//
// In a step, attention and an MLP are five launches: qkv, attention, out, gate and up, down. A mixture adds
// one for its router, and a post-norm one for itself.
#pragma once

#include "decoder/mixers.h"
#include "decoder/stream.h"

namespace nybble {

class Chain {
 public:
  /// Throws unless the call is right.
  Chain(const DecoderArgs& args, Arena arena);

  void run();

 private:
  void run_sublayer();
  void run(const Attention& attention);
  void run(const GatedDelta& delta);

  const Sublayer& sublayer() const { return args_.sublayers[next_]; }
  Ending ending() const;

  MutableMatrix matrix(int64_t cols) { return scratch_.matrix(args_.x.dtype, args_.x.rows, cols); }

  const DecoderArgs& args_;
  const Backend& backend_;
  Arena arena_, scratch_;  // The second is the current sublayer's.
  ResidualStream stream_;
  MutableMatrix logits_;
  std::byte* mixer_scratch_ = nullptr;
  size_t next_ = 0;
};

}  // namespace nybble
