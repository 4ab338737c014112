#include "checkpoint/dialects/fit.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/layers/experts.h"
#include "formats/format.h"
#include "formats/input.h"

namespace nybble {
namespace {

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::equal(a, b, [](float x, float y) { return bits_of(x) == bits_of(y); });
}

/// Gives a part of `target` the values of `from`, under the name, type and shape that it has.
void carry(const Tensor& from, Fit& target, Part part, bool invert, bool may_round) {
  Tensor& to = target.parts[part];
  if (from.elements() != to.elements()) {
    target.refuse("{} has {} values, and its place takes {}", from.name, from.elements(), to.elements());
  } else if (from.dtype == to.dtype && !invert) {
    to.data = from.data, to.owner = from.owner;
  } else if (!to.float_type()) {
    to = Tensor::of(to, from.integers());  // Indices, which check_layer() has bounded.
  } else {
    std::vector<float> values = from.floats();
    for (float& value : values) {
      if (invert && !std::isnormal(1 / value))
        target.refuse("{} is {}, and its place takes the reciprocal", from.name, value);
      if (invert) value = 1 / value;
    }
    to = Tensor::of(to, values);
    if (!may_round && !same_bits(to.floats(), values))
      target.refuse("{} ({}) is not exact in {}", from.name, from.dtype, to.dtype);
  }
}

void check_row_scales(const Layer& layer, Fit& target) {
  const Tensor& scales = layer[Part::row_scales];
  if (!target.has(Part::row_scales) || target[Part::row_scales].elements() < scales.elements())
    target.refuse("there is no place for the {} scales of {}", scales.elements(), scales.name);
  if (layer.row_scales_divide == target.row_scales_divide) return;
  for (const float scale : scales.floats()) {
    if (!std::isnormal(1 / scale))
      target.refuse("{} is {}, and its place takes the reciprocal", scales.name, scale);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): a view may be of views, at most a few deep.
bool has_bf16_scales(const Layer& layer) {
  if (!layer.is_packed()) return true;
  for (const std::vector<Run>& runs : layer.runs) {
    for (const Run& run : runs) {
      if (!has_bf16_scales(*run.from)) return false;
    }
  }
  const Part part = layer.shape.format == Format::fp8_block ? Part::block_scales : Part::row_scales;
  const auto is_exact = [](float scale) { return (bits_of(scale) & 0xFFFF) == 0; };
  return !layer.runs.empty() || !layer.has(part) ||
         (!layer.row_scales_divide && std::ranges::all_of(layer[part].floats(), is_exact));
}

}  // namespace

Fit fit(const Layer& layer, const Dialect& dialect, bool lossy) {
  const auto [format, rows, cols] = layer.shape;
  if (std::ranges::count(dialect.formats, format) == 0) {
    std::vector<std::string_view> names;
    for (const Format other : dialect.formats) names.push_back(name(other));
    return Fit().refuse("expected {}, found {}", fmt::join(names, " or "), name(format));
  }
  if (cols % block_size(format) != 0)
    return Fit().refuse("its width, {}, is not a multiple of {}", cols, block_size(format));
  Fit target = dialect.lay_out(layer);
  if (lossy && layer.input_scale_divides != target.input_scale_divides && layer.has(Part::input_scale) &&
      layer.usable_input_scale() == 0) {
    Layer unscaled = layer;
    unscaled.parts.erase(Part::input_scale);
    target = dialect.lay_out(unscaled);
  }
  if (!target) return target;
  if (layer.has(Part::row_scales)) check_row_scales(layer, target);
  for (const auto& [part, tensor] : layer.parts) {
    if (part <= Part::row_scales) continue;
    const bool is_input_scale = part == Part::input_scale;
    if (target.has(part)) {
      carry(tensor, target, part, is_input_scale && layer.input_scale_divides != target.input_scale_divides,
            lossy && part == Part::bias);
    } else if (!is_input_scale || !(lossy || tensor.name.empty())) {
      target.refuse("there is no place for {}", tensor.name);
    }
  }
  if (target.input_blocks != layer.input_blocks || target.output_blocks != layer.output_blocks)
    target.refuse("there is no place for its Hadamard or block transform");
  return target;
}

Fit fit_in_format(const Layer& layer, Format format, const Dialect& dialect, bool lossy) {
  Layer changed = layer;
  changed.shape.format = format, changed.e5m2 = changed.int8 = changed.row_scales_divide = false;
  changed.scale_type = DType::f32;
  changed.code_layout = changed.scale_layout = Layout::linear;
  for (const Part part : {Part::codes, Part::block_scales, Part::row_scales}) changed.parts.erase(part);

  const bool suits_any =
      layer.activations == Activations::fp8 || layer.activations == Activations::fp8_tensor;
  if (format != layer.shape.format && !suits_any && layer.activations != mode_like(format)) {
    if (layer.has(Part::input_scale) && !lossy)
      return Fit().refuse("{} is of no use with {}", layer[Part::input_scale].name, name(format));
    changed.parts.erase(Part::input_scale);
    changed.activations = Activations::automatic, changed.input_scale_divides = false;
  }
  return fit(changed, dialect, lossy);
}

bool holds_rows(const Layer& layer, int64_t rows, const Dialect& dialect) {
  if (rows >= layer.shape.rows || layer.experts > 0) return rows == layer.shape.rows;
  Layer shorter = layer;
  shorter.shape.rows = rows;
  return dialect.lay_out(shorter)[Part::codes].shape[0] == layer.shape.rows;
}

bool lacks_input_scale(const Layer& layer, const Dialect& dialect) {
  if (!has_tensor_scale(layer.activations) || layer.usable_input_scale() > 0) return false;
  if (layer.has(Part::input_scale)) return true;
  const Fit unscaled = dialect.lay_out(layer);
  return !unscaled || unscaled.activations != layer.activations;
}

Layer fit_new(Layer layer, const Dialect& dialect) {
  Fit target = fit(layer, dialect);
  if (!target && layer.shape.format == Format::fp8_tensor &&
      std::ranges::count(dialect.formats, Format::fp8) > 0) {
    layer.shape.format = Format::fp8;
    target = fit(layer, dialect);
  }
  if (!target) fail("{}: {} cannot hold it: {}", layer.module, dialect.name, target.refusal);
  return target;
}

void arrange_experts(std::vector<Layer>& layers, TensorMap& plain, const Dialect& dialect,
                     const Family& family) {
  const bool is_modelopt = dialect.stacks == Stacks::transposed;
  const auto may_stay = [&](const Layer& layer) {
    if (layer.experts == 0) return dialect.stacks != Stacks::always;
    return is_modelopt ? is_transposed(layer.dense_form) && (family.modelopt_stacks || !family.stacks)
                       : dialect.stacks != Stacks::never;
  };
  std::vector<Layer> arranged;
  for (const Layer& layer : layers) {
    const bool stays =
        !is_expert(layer.module) || may_stay(layer) || (layer.experts == 0 && layer.has_extras());
    std::ranges::move(stays ? std::vector{layer} : split_experts(layer, plain, family),
                      std::back_inserter(arranged));
  }
  layers = std::move(arranged);

  const auto anything = [](const Layer&) { return true; };
  if (dialect.stacks == Stacks::always && family.stacks)
    join_experts(layers, plain, family, Joining::stacks, anything);
  if (is_modelopt && family.modelopt_stacks) {
    join_experts(layers, plain, family, Joining::stacks, [&](Layer stack) {
      stack.parts.erase(Part::bias);
      return static_cast<bool>(fit(stack, dialect));
    });
  }
  // Quark has gpt-oss so, and vLLM reads it in no other way.
  if (dialect.merged_by_engines && family.interleaved)
    join_experts(layers, plain, family, Joining::gate_and_up, anything);
}

void choose_scale_type(Layer& layer, const Json& config) {
  const Json& text =
      config.contains("dtype") || config.contains("torch_dtype") ? config : member(config, "text_config");
  if (has_byte_scales(layer.shape.format) ||
      (member(text, "dtype") != "bfloat16" && member(text, "torch_dtype") != "bfloat16"))
    return;
  if (has_bf16_scales(layer)) layer.scale_type = DType::bf16;
}

}  // namespace nybble
