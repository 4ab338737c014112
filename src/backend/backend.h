// What a kind of device has to provide. The operations check their arguments, and then call only this.
//
// Every call takes its Device, and only enqueues work on its stream unless it says otherwise. A call that
// takes an Arena comes twice: first to measure, when it must launch nothing.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/arena.h"
#include "backend/kernel.h"
#include "formats/packed.h"

namespace nybble {

struct AnyPass;
struct Attention;
struct AttentionShape;
struct ExpertsArgs;
struct InputQuantizer;
struct PairIds;
struct Prologue;

/// y = addend + x W^T, with a weight that is not quantised.
struct DenseProduct {
  Matrix x, weight;
  Matrix addend;  // y itself, one row for all tokens, or empty.
  MutableMatrix y;
  bool batch_invariant;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string describe(const Device& device) const = 0;

  /// Both throw for activations that the device does not take.
  virtual void check_type(DType /*dtype*/) const {}
  virtual void check_mode(Activations /*mode*/) const {}

  // ---- Memory ----

  /// Aligned to 256 bytes.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes, const Device& device) const = 0;
  virtual void fill(void* data, int byte, size_t bytes, const Device& device) const = 0;
  virtual void copy_rows(const MutableMatrix& to, const Matrix& from, const Device& device) const = 0;

  /// Either side may be on the host. Waits for the stream.
  virtual void copy(void* to, const void* from, size_t bytes, const Device& device) const = 0;

  /// Null unless the stream's work is being captured. Otherwise a token that lives as long as the graph does.
  virtual std::shared_ptr<const void> capture(const Device& /*device*/) const { return nullptr; }

  /// Calls pass(row, piece) over the grid.
  virtual void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces, const Device& device) const = 0;

  // ---- Before a product ----

  /// What the fastest kernel for a mode takes, and the alignment of its memory.
  virtual InputForm shared_form(Activations /*mode*/, const Device& /*device*/) const {
    return InputForm::wide;
  }
  virtual size_t input_alignment() const = 0;

  virtual void quantize_input(const InputQuantizer& quantizer, const Device& device) const = 0;
  virtual void run_prologue(const Prologue& job, Arena arena, const Device& device) const = 0;

  // ---- Products ----

  /// Throws, with the reason, if `args` forces a kernel that cannot run the call. It only computes.
  virtual const KernelTraits& choose_kernel(const LinearArgs& args) const = 0;

  /// The widest PackedWeight::scale_spread for which every kernel that can run this call is still exact.
  virtual int widest_spread(const LinearArgs& /*args*/) const { return kMaxScaleSpread; }

  virtual size_t workspace_bytes(Products parts, Kernel kernel) const = 0;
  virtual void multiply(Products parts, Kernel kernel, std::byte* workspace, Epilogue epilogue,
                        const Fusion& fusion) const = 0;
  virtual void multiply_dense(const DenseProduct& product, Arena arena, const Device& device) const = 0;

  /// False if there are no kernels for experts. They then go through linear() in turn.
  virtual bool run_experts(const ExpertsArgs& /*args*/, const PairIds& /*ids*/, Arena /*arena*/) const {
    return false;
  }

  // ---- Attention. Both calls store the tokens' keys and values. ----

  /// For prompts. It leaves their queries in `out`.
  virtual void append_to_cache(const Attention& attention, const Device& device) const = 0;

  /// Calls `step`, which makes all the calls of one.
  virtual void run_step(const std::function<void()>& step) const { step(); }

  /// Comes before all other work of a step, and returns the scratch memory that its calls of attend() share.
  virtual std::byte* begin_step(const AttentionShape& /*shape*/, int64_t /*tokens*/, bool /*batch_invariant*/,
                                Arena& /*arena*/, const Device& /*device*/) const {
    return nullptr;
  }
  virtual void attend(const Attention& attention, bool batch_invariant, std::byte* scratch,
                      const Device& device) const = 0;

  /// Zeros what a quantiser's kernels take to be zero.
  void clear_for(const InputQuantizer& quantizer, const Device& device) const;
};

}  // namespace nybble
