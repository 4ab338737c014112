#include "cpu/backend.h"

#include <omp.h>

#include <cstdlib>

#include "backend/choose/team.h"
#include "backend/prologue.h"
#include "cpu/crew.h"
#include "cpu/operations.h"
#include "formats/slices.h"

namespace nybble::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  std::string describe(const Device& /*device*/) const override {
    return formatted("CPU, {} threads", omp_get_max_threads());
  }

  std::shared_ptr<std::byte> allocate(size_t bytes, const Device& /*device*/) const override {
    void* memory = nullptr;
    if (posix_memalign(&memory, 256, bytes) != 0) fail("could not allocate {} bytes", bytes);
    return {static_cast<std::byte*>(memory), std::free};
  }

  void fill(void* data, int byte, size_t bytes, const Device& /*device*/) const override {
    std::memset(data, byte, bytes);
  }

  void copy(void* to, const void* from, size_t bytes, const Device& /*device*/) const override {
    std::memcpy(to, from, bytes);
  }

  void copy_rows(const MutableMatrix& to, const Matrix& from, const Device& /*device*/) const override {
    for (int64_t row = 0; row < from.rows; ++row)
      std::memcpy(element_address(to, row, 0), element_address(from, row, 0),
                  from.cols * size_of(from.dtype));
  }

  void run_pass(const AnyPass& pass, int64_t rows, int64_t pieces, const Device& /*device*/) const override {
    cpu::run_pass(pass, rows, pieces);
  }

  size_t input_alignment() const override { return 16; }

  void quantize_input(const InputQuantizer& quantizer, const Device& device) const override {
    clear_for(quantizer, device);
    cpu::quantize_input(quantizer);
  }

  /// The values are stored first, and then quantised.
  void run_prologue(const Prologue& given, Arena arena, const Device& device) const override {
    Prologue job = given;
    std::vector<InputQuantizer> quantizers;
    for (Target& target : std::span(job.targets, job.count)) {
      if (!target.is_quantized()) continue;
      MutableMatrix& values = job.values_of(target);
      if (values.data == nullptr) values = arena.matrix(job.x.dtype, job.x.rows, job.x.cols);
      quantizers.emplace_back(std::exchange(target.quantizer, {})).x = values;
    }
    if (!arena.is_live()) return;
    produce(job);
    for (const InputQuantizer& quantizer : quantizers) quantize_input(quantizer, device);
  }

  const KernelTraits& choose_kernel(const LinearArgs& args) const override {
    return cpu::choose_kernel(args.kernel, features());
  }

  size_t workspace_bytes(Products parts, Kernel /*kernel*/) const override {
    return cpu::workspace_bytes(parts[0]);
  }

  /// No CPU kernel has an epilogue.
  void multiply(Products parts, Kernel kernel, std::byte* workspace, Epilogue /*epilogue*/,
                const Fusion& /*fusion*/) const override {
    linear(parts, cpu::choose_kernel(kernel, features()), reinterpret_cast<float*>(workspace));
  }

  void multiply_dense(const DenseProduct& product, Arena arena, const Device& /*device*/) const override {
    if (arena.is_live()) add_dense_product(product.x, product.weight, product.addend, product.y);
  }

  void join(const Join& job, const Device& /*device*/) const override { cpu::join(job); }

  void choose_experts(const ExpertChoice& choice, const Chosen& chosen,
                      const Device& /*device*/) const override {
    cpu::choose_experts(choice, chosen);
  }

  bool can_screen(const Matrix& /*head*/, const Device& /*device*/) const override { return true; }
  void make_screen(const Screen& screen, const Device& /*device*/) const override {
    cpu::make_screen(screen);
  }

  void multiply_screened(const ScreenedProduct& job, const Device& /*device*/) const override {
    with_crew([&] { cpu::multiply_screened(job); });
  }

  void run_teams(const TeamJob& teams, const Device& /*device*/) const override {
    const auto run = [&]<class Job>(const Job& job) {
      const bool is_long = teams.rows > 1 && (std::is_same_v<Job, Ranking> || std::is_same_v<Job, Sampling>);
      share_out(teams.rows, is_long ? kSharedWork : 0, [&](int64_t first, int64_t end) {
        Solo team;
        typename Job::Memory memory;
        for (int64_t row = first; row < end; ++row) job(static_cast<int>(row), team, memory);
      });
    };
    std::visit(run, teams.job);
  }

  void argmax(const Argmax& job, const Device& /*device*/) const override {
    for (int64_t row = 0; row < job.x.rows; ++row) {
      uint64_t best = 0;
      for (int col = 0; col < job.x.cols; ++col)
        best = std::max(best, ranked_index(rank_of(float_at(job.x, row, col)), col));
      job.indices[row] = index_of(best), job.values[row] = float_at(job.x, row, index_of(best));
    }
  }

  void run_step(const std::function<void()>& step) const override { with_crew(step); }

  void append_to_cache(const AttentionJob& job, const Device& /*device*/) const override {
    cpu::append_to_cache(job);
  }

  void attend(const AttentionJob& job, bool /*batch_invariant*/, std::byte* /*scratch*/,
              const Device& /*device*/) const override {
    cpu::attend(job);
  }

  void run_delta(const DeltaJob& job, std::byte* /*scratch*/, const Device& /*device*/) const override {
    cpu::run_delta(job);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend kBackend;
  return kBackend;
}

}  // namespace nybble::cpu
