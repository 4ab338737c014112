// The linear operation: validate, choose, launch.
#include "nybble/linear.h"

#include <tuple>

#include "backend/trace.h"
#include "ops/input.h"
#include "ops/linear.h"
#include "ops/staged_operands.h"
#include "ops/validate.h"

namespace nybble {
namespace {

void check_shapes(const LinearArgs& args) {
  const WeightShape& shape = args.weight.shape;
  check_shape(shape);
  check_layout("the input", args.x, args.x.rows, shape.cols);
  check_layout("the output", args.y, args.x.rows, shape.rows);
  if (is_given(args.bias)) check_layout("the bias", args.bias, 1, shape.rows);
  if (args.y.dtype != args.x.dtype) {
    fail("expected the output in the input's type, {}; found {}", name(args.x.dtype), name(args.y.dtype));
  }
}

void check_activations(const LinearArgs& args) {
  const ActivationOptions& options = args.activations;
  const std::string_view mode = name(options.mode);
  if (args.batch_invariant) check_batch_invariant(options);
  check_activation_options(options, args.device);
  if (options.mode == Activations::w8a8 && args.weight.shape.format != Format::nvfp4) {
    fail("activations w8a8 expect a weight in nvfp4, found {}, for which fp8 is as fast",
         name(args.weight.shape.format));
  }
  const QuantizedInput& given = args.quantized;
  if (given.mode == Activations::automatic) return;
  if (std::tie(given.mode, given.scale, given.dtype, given.rows, given.cols) !=
      std::tie(options.mode, options.scale, args.x.dtype, args.x.rows, args.x.cols)) {
    fail(
        "expected an input of {} [{}, {}] quantised as {} with scale {}, found {} [{}, {}] as {} with scale "
        "{}",
        name(args.x.dtype), args.x.rows, args.x.cols, mode, options.scale, name(given.dtype), given.rows,
        given.cols, name(given.mode), given.scale);
  }
}

void check_pointers(const LinearArgs& args) {
  check_pointer("the packed weight", args.weight.data, 16);
  if (quantizes(args) && args.quantized.mode != Activations::automatic) {
    check_pointer("the quantised input", args.quantized.data, backend_of(args.device).input_alignment());
  } else {
    check_pointer("the input", args.x.data, size_of(args.x.dtype));
  }
  check_pointer("the output", args.y.data, size_of(args.y.dtype));
  if (is_given(args.bias)) check_pointer("the bias", args.bias.data, size_of(args.bias.dtype));
  if (args.x.data == args.y.data) fail("expected the input and the output in different memory");
}

size_t workspace_for(const LinearArgs& args, const KernelTraits& kernel) {
  const size_t bytes = backend_of(args.device).workspace_bytes(std::array{Product{args}}, kernel.id) +
                       StagedOperands(args, kernel).bytes();
  return bytes > 0 ? bytes + kWorkspaceAlignment : 0;
}

}  // namespace

const KernelTraits& checked_kernel(const LinearArgs& args) {
  check_shapes(args);
  check_activations(args);
  return backend_of(args.device).choose_kernel(args);
}

void multiply(Products parts, const KernelTraits& kernel, std::byte* workspace, Epilogue epilogue,
              const Fusion& fusion) {
  if (is_traced()) {
    std::vector<int64_t> rows;
    for (const Product& part : parts) rows.push_back(part.weight.shape.rows);
    trace(parts[0], formatted("{}", fmt::join(rows, " + ")), kernel.id);
  }
  backend_of(parts[0].device).multiply(parts, kernel.id, workspace, epilogue, fusion);
}

LinearPlan plan_linear(const LinearArgs& args) {
  const KernelTraits& kernel = checked_kernel(args);
  return {kernel.id, workspace_for(args, kernel)};
}

void linear(const LinearArgs& args, std::span<std::byte> workspace) {
  const KernelTraits& kernel = checked_kernel(args);
  if (args.x.rows == 0) return;
  check_pointers(args);
  if (const size_t bytes = workspace_for(args, kernel); workspace.size() < bytes) {
    fail("kernel {} expects a workspace of {} bytes, found {}", name(kernel.id), bytes, workspace.size());
  }
  std::byte* aligned =
      workspace.data() + -reinterpret_cast<uintptr_t>(workspace.data()) % kWorkspaceAlignment;
  const StagedOperands staged(args, kernel);
  multiply(std::array{staged.prepare(args, aligned)}, kernel, aligned + staged.bytes());
  check_if_asked(args);
}

}  // namespace nybble
