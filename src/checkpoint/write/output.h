// Assembles a new checkpoint and writes it: shards, config, manifest and companion files.
#pragma once

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/layers/storage.h"
#include "checkpoint/read/companions.h"
#include "checkpoint/write/rewrite.h"

namespace nybble {

/// Makes the large tensors of a layer as they are written.
struct Maker {
  std::vector<Piece> pieces;
  size_t source_bytes;
  std::function<void(SafetensorsWriter&, const Piece&)> write;

  /// In place of `write`, where making a piece takes about as long as storing it. It returns the storing,
  /// which runs beside the making of the next piece.
  std::function<std::function<void(SafetensorsWriter&)>(const Piece&)> make;
};

class Output {
 public:
  /// `dialect` is null for plain weights. Refuses a destination that it may not write, before any work is
  /// done.
  Output(const Checkpoint& source, const fs::path& destination, const Dialect* dialect,
         const RewriteOptions& options);

  /// What the dialect calls one of the source's tensors or modules.
  std::string renamed(const std::string& name) const;

  void add(Tensor tensor);
  void add(const Layer& layer, Maker maker);
  /// Adds a layer, quantised or not, as a plain tensor. `rounding`, if not null, gathers what the type loses.
  void add_dense(const Layer& layer, DType dtype, Difference* rounding = nullptr);

  /// The same for several, and then `plain`. Separate experts among both are joined if the model's class
  /// reads only stacks.
  void add_dense(std::vector<Layer> layers, TensorMap plain, DType dtype);

  Draft& draft() { return draft_; }

  /// Lets the dialect complete the draft. Throws if it has no place for the KV cache's scales, unless they
  /// may be dropped.
  void describe(bool may_drop);

  RewriteSummary write(RewriteSummary summary);

 private:
  void drop_foreign_cache_tensors(bool may_drop);
  void write_weights(const fs::path& folder, RewriteSummary& summary);

  const Checkpoint& source_;
  const Dialect* dialect_;
  const RewriteOptions& options_;
  fs::path destination_;
  Companions companions_;
  Draft draft_;
  std::map<std::string, Maker> makers_;  // By the name of the codes, or of the dense tensor.
};

/// Copies a file as loaders need it: JSON without a byte order mark.
void copy_companion(const fs::path& from, const fs::path& to);

/// Throws unless a checkpoint from `source` could be written there. It is for asking before long work.
void check_destination(const Checkpoint& source, const fs::path& destination, bool overwrite);

/// The maxima that merged layers share. A group is measured when its first member's turn comes, so the others
/// are still in the page cache when theirs does.
class SharedMaxima {
 public:
  void add(const std::string& module, std::function<float()> measure);
  float of(const std::string& module);

 private:
  struct Group {
    std::vector<std::function<float()>> members;
    float maximum = 0;
  };
  std::map<std::string, Group> groups_;
};

}  // namespace nybble
