// MLPs and mixtures of experts, from the stream and back into it.
#pragma once

#include "decoder/stream.h"

namespace nybble {

class FeedForward {
 public:
  FeedForward(const DecoderArgs& args, ResidualStream& stream, const Norm& norm, const Ending& ending)
      : args_(args), backend_(backend_of(args.device)), stream_(stream), norm_(norm), ending_(ending) {}

  void run(const Mlp& mlp, Arena arena);

  /// `logits` is in F32, has a column for each expert and one more, and is kept until the stream is next
  /// read.
  void run(const Moe& moe, const MutableMatrix& logits, Arena arena);

 private:
  /// The input of down, and what is still to be done to it.
  struct Inner {
    Matrix x;
    Producer producer;
  };

  /// It reads `normed` if that is given, and otherwise the stream through `norm`.
  Inner gate_and_up(const Mlp& mlp, const Norm& norm, const Matrix& normed, Arena& arena);

  /// Returns the stream through the sublayer's norm.
  Matrix score(const Moe& moe, const MutableMatrix& logits, Arena& arena);

  MutableMatrix matrix(int64_t cols, Arena& arena) const {
    return arena.matrix(args_.x.dtype, args_.x.rows, cols);
  }

  const DecoderArgs& args_;
  const Backend& backend_;
  ResidualStream& stream_;
  const Norm& norm_;
  const Ending& ending_;
};

}  // namespace nybble
