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
struct Argmax;
struct AttentionHeads;
struct AttentionJob;
struct ExpertChoice;
struct Chosen;
struct DeltaJob;
struct ExpertsArgs;
struct InputQuantizer;
struct Join;
struct PairIds;
struct Prologue;
struct Scoring;
struct Screen;
struct ScreenedProduct;
struct TeamJob;

/// y = addend + x W^T, with a weight that is not quantised. The weight and y are in the input's type, or F32.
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

  virtual void join(const Join& job, const Device& device) const = 0;

  // ---- Products ----

  /// Throws, with the reason, if `args` forces a kernel that cannot run the call. It only computes.
  virtual const KernelTraits& choose_kernel(const LinearArgs& args) const = 0;

  /// For a weight that is kPlain. Null if it is left to multiply_dense().
  virtual const KernelTraits* plain_kernel(const LinearArgs& /*args*/) const { return nullptr; }

  /// The widest PackedWeight::scale_spread for which every kernel that can run this call is still exact.
  virtual int widest_spread(const LinearArgs& /*args*/) const { return kMaxScaleSpread; }

  virtual size_t workspace_bytes(Products parts, Kernel kernel) const = 0;
  virtual void multiply(Products parts, Kernel kernel, std::byte* workspace, Epilogue epilogue,
                        const Fusion& fusion) const = 0;
  virtual void multiply_dense(const DenseProduct& product, Arena arena, const Device& device) const = 0;

  // ---- Mixtures ----

  /// False if no single launch can do it. It then takes a producer and dense products.
  virtual bool score_at_once(const Scoring& /*job*/, Arena /*arena*/, const Device& /*device*/) const {
    return false;
  }

  virtual void choose_experts(const ExpertChoice& choice, const Chosen& chosen,
                              const Device& device) const = 0;

  /// False if there are no kernels for experts. They then go through linear() in turn.
  virtual bool run_experts(const ExpertsArgs& /*args*/, const PairIds& /*ids*/, Arena /*arena*/) const {
    return false;
  }

  /// Whether the experts' own launches can make the choice, and add a residual. Only then does
  /// route_and_run_experts() exist. Of the call's routing, both use only the number of choices.
  virtual bool fuses_routing(const ExpertsArgs& /*args*/) const { return false; }
  virtual void route_and_run_experts(const ExpertsArgs& /*args*/, const ExpertChoice& /*choice*/,
                                     const Fusion& /*fusion*/, Arena /*arena*/) const {}

  // ---- A decoder's mixers ----

  /// Calls `step`, which makes all the calls of one.
  virtual void run_step(const std::function<void()>& step) const { step(); }

  /// The scratch memory of attend() and of run_delta(), which all their calls may share.
  virtual size_t delta_bytes(const DeltaJob& /*job*/, const Device& /*device*/) const { return 0; }
  virtual size_t attention_bytes(const AttentionJob& /*job*/, bool /*batch_invariant*/,
                                 const Device& /*device*/) const {
    return 0;
  }

  /// Comes before all other work of a decoder's call.
  virtual void begin_call(std::span<std::byte> /*scratch*/, const Device& /*device*/) const {}

  /// Whether attend() shares the reading of a key among many tokens, if a call has them.
  virtual bool attends_in_tiles(const AttentionHeads& /*heads*/, const Device& /*device*/) const {
    return false;
  }

  /// Both store the tokens' keys and values. The first then only leaves their queries and gates.
  virtual void append_to_cache(const AttentionJob& job, const Device& device) const = 0;
  virtual void attend(const AttentionJob& job, bool batch_invariant, std::byte* scratch,
                      const Device& device) const = 0;

  /// Whether run_delta() can do the products of the job's `gate_rows`, which are too few to be worth a
  /// launch.
  virtual bool takes_delta_gates(const DeltaJob& /*job*/, const Device& /*device*/) const { return false; }
  virtual void run_delta(const DeltaJob& job, std::byte* scratch, const Device& device) const = 0;

  // ---- Choosing tokens ----

  /// Whether multiply_screened() can repeat the bits of this head's full product.
  virtual bool can_screen(const Matrix& head, const Device& device) const = 0;
  virtual void make_screen(const Screen& screen, const Device& device) const = 0;
  virtual void multiply_screened(const ScreenedProduct& job, const Device& device) const = 0;

  virtual void argmax(const Argmax& job, const Device& device) const = 0;
  virtual void run_teams(const TeamJob& job, const Device& device) const = 0;

  /// Zeros what a quantiser's kernels take to be zero.
  void clear_for(const InputQuantizer& quantizer, const Device& device) const;
};

}  // namespace nybble
