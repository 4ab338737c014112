#include "cuda/backend.h"

#include "backend/passes.h"
#include "cuda/choose/launch.h"
#include "cuda/experts/launch.h"
#include "cuda/linear/launch.h"
#include "cuda/mixers/launch.h"
#include "cuda/plan/kernels.h"
#include "cuda/produce/launch.h"
#include "cuda/produce/prologue.h"
#include "cuda/runtime/blas.h"
#include "cuda/runtime/runtime.h"

namespace nybble::cuda {
namespace {

const Gpu& gpu_of(const Device& device) { return gpu(device.cuda_index); }

class CudaBackend final : public Backend {
 public:
  std::string describe(const Device& device) const override { return gpu_of(device).name; }

  void check_type(DType dtype) const override { cuda::check_type(dtype); }

  void check_mode(Activations mode) const override {
    if (mode == Activations::int8) fail("activations int8 expect the CPU, found a GPU");
  }

  std::shared_ptr<std::byte> allocate(size_t bytes, const Device& device) const override {
    return {static_cast<std::byte*>(cuda::allocate(bytes, device)), release};
  }

  void fill(void* data, int byte, size_t bytes, const Device& device) const override {
    cuda::fill(data, byte, bytes, device);
  }

  void copy(void* to, const void* from, size_t bytes, const Device& device) const override {
    cuda::copy(to, from, bytes, device);
  }

  void copy_rows(const MutableMatrix& to, const Matrix& from, const Device& device) const override {
    cuda::copy_rows(to, from, device);
  }

  std::shared_ptr<const void> capture(const Device& device) const override { return cuda::capture(device); }

  void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces, const Device& device) const override {
    const auto* widening = std::get_if<WidenInputPass>(&pass.pass);
    if (widening != nullptr && widens_in_step(*widening)) return widen_in_step(*widening, device);
    cuda::run_pass(pass, rows, pieces, device);
  }

  InputForm shared_form(Activations mode, const Device& device) const override {
    return cuda::shared_form(mode, gpu_of(device));
  }

  size_t input_alignment() const override { return 256; }

  void quantize_input(const InputQuantizer& quantizer, const Device& device) const override {
    if (rounds_in_step(quantizer)) return round_in_step({quantizer}, device);
    clear_for(quantizer, device);
    cuda::quantize_input(quantizer, device);
  }

  void run_prologue(const Prologue& job, Arena arena, const Device& device) const override {
    cuda::run_prologue(*this, job, arena, device);
  }

  void join(const Join& job, const Device& device) const override { cuda::join(job, device); }

  const KernelTraits& choose_kernel(const LinearArgs& args) const override {
    return row_of(cuda::choose_kernel(args, gpu_of(args.device)));
  }

  const KernelTraits* plain_kernel(const LinearArgs& args) const override {
    return decodes_plain(args, gpu_of(args.device)) ? &row_of(Kernel::decode_sm90) : nullptr;
  }

  int widest_spread(const LinearArgs& args) const override {
    return cuda::widest_spread(args, gpu_of(args.device));
  }

  size_t workspace_bytes(Products parts, Kernel kernel) const override {
    return cuda::workspace_bytes(parts, kernel);
  }

  void multiply(Products parts, Kernel kernel, std::byte* workspace, Epilogue epilogue,
                const Fusion& fusion) const override {
    cuda::multiply(parts, kernel, workspace, epilogue, fusion);
  }

  void multiply_dense(const DenseProduct& product, Arena arena, const Device& device) const override {
    constexpr size_t kBlasBytes = 4 << 20;
    if (product.batch_invariant)
      fail("a dense weight or a correction cannot be batch-invariant on a GPU: cuBLASLt orders its own sums");
    const std::span workspace(arena.take(kBlasBytes), kBlasBytes);
    Matrix x = product.x;
    if (x.dtype != product.weight.dtype) {
      const MutableMatrix widened = arena.matrix(product.weight.dtype, x.rows, x.cols);
      if (arena.is_live()) cuda::run_pass({CopyPass{x, widened}}, x.rows, x.cols, device);
      x = widened;
    }
    if (arena.is_live()) add_dense_product(x, product.weight, product.addend, product.y, workspace, device);
  }

  bool score_at_once(const Scoring& job, Arena arena, const Device& device) const override {
    return cuda::score_at_once(job, arena.is_live(), device);
  }

  void choose_experts(const ExpertChoice& choice, const Chosen& chosen, const Device& device) const override {
    cuda::choose_experts(choice, chosen, device);
  }

  bool run_experts(const ExpertsArgs& args, const PairIds& ids, Arena arena) const override {
    cuda::run_experts(args, ids, arena);
    return true;
  }

  bool fuses_routing(const ExpertsArgs& args) const override { return takes_token_kernels(args); }

  void route_and_run_experts(const ExpertsArgs& args, const ExpertChoice& choice, const Fusion& fusion,
                             Arena arena) const override {
    run_token_experts(args, {.experts = choice.experts(), .pairs = choice.choices}, {{}, choice, fusion},
                      arena);
  }

  size_t attention_bytes(const AttentionJob& job, bool batch_invariant, const Device& device) const override {
    return plan_attention(job, batch_invariant, gpu_of(device)).mailbox_bytes;
  }

  /// No kernel starts before this ends, so they may read the lengths, the cache and any weight early.
  void begin_call(std::span<std::byte> mailboxes, const Device& device) const override {
    fill(mailboxes.data(), 0xFF, mailboxes.size(), device);
  }

  bool attends_in_tiles(const AttentionHeads& heads, const Device& device) const override {
    return can_tile(heads, gpu_of(device));
  }

  void append_to_cache(const AttentionJob& job, const Device& device) const override {
    cuda::append_to_cache(job, device);
  }

  void attend(const AttentionJob& job, bool batch_invariant, std::byte* scratch,
              const Device& device) const override {
    cuda::attend(job, plan_attention(job, batch_invariant, gpu_of(device)), scratch, device);
  }

  size_t delta_bytes(const DeltaJob& job, const Device& device) const override {
    return delta_mail_bytes(job, gpu_of(device));
  }

  bool takes_delta_gates(const DeltaJob& job, const Device& device) const override {
    return cuda::takes_delta_gates(job, gpu_of(device));
  }

  void run_delta(const DeltaJob& job, std::byte* scratch, const Device& device) const override {
    cuda::run_delta(job, scratch, device);
  }

  bool can_screen(const Matrix& head, const Device& device) const override {
    return head.dtype != DType::f32 &&
           decodes_plain({.weight = {{kPlain, head.rows, head.cols}, head.data}}, gpu_of(device));
  }

  void make_screen(const Screen& screen, const Device& device) const override {
    cuda::make_screen(screen, device);
  }

  void multiply_screened(const ScreenedProduct& job, const Device& device) const override {
    const Product full{{.weight = {{kPlain, job.y.cols, job.x.cols}}, .x = job.x, .device = device}};
    cuda::multiply_screened(
        job, decode_plan({&full, 1}, Kernel::decode_sm90, Epilogue::none, {.draft_tokens = job.draft_tokens}),
        device);
  }

  void argmax(const Argmax& job, const Device& device) const override { cuda::argmax(job, device); }
  void run_teams(const TeamJob& job, const Device& device) const override { cuda::run_teams(job, device); }
};

}  // namespace

int device_count() { return visible_devices(); }

const Backend& backend(int index) {
  static const CudaBackend kBackend;
  gpu(index);
  return kBackend;
}

}  // namespace nybble::cuda
