#include "checkpoint/dialects/common.h"

#include <cmath>

#include "checkpoint/models/names.h"

namespace nybble::dialect {
namespace {

bool holds_exponents(const Tensor& tensor) { return tensor.dtype == "U8" || tensor.dtype == "F8_E8M0"; }

Format format_of(const Tensor& codes, const Tensor& scale, Layout layout) {
  if (codes.shape.size() != 2)
    fail("expected a matrix of codes in {}, found {}", codes.name, codes.type_and_shape());
  if (codes.dtype == "U8" && holds_exponents(scale)) return Format::mxfp4;
  if (codes.dtype == "U8" && scale.dtype == "F8_E4M3") return Format::nvfp4;
  if (codes.dtype != "F8_E4M3" || (!scale.float_type() && !holds_exponents(scale))) {
    fail("expected U8 or F8_E4M3 codes with scales to match, found {} and {}", codes.type_and_shape(),
         scale.type_and_shape());
  }
  const bool turned = layout == Layout::transposed;
  const int64_t rows = codes.shape[turned], cols = codes.shape[!turned];
  if (holds_exponents(scale)) {
    const bool tiles = scale.shape == Shape{ceil_div(rows, kScaleTile), ceil_div(cols, kScaleTile)};
    return tiles && scale.elements() * 32 != codes.elements() ? Format::fp8_block : Format::mxfp8;
  }
  if (scale.shape.size() < 2 && scale.elements() == 1) return Format::fp8_tensor;
  return scale.shape == Shape{rows} || scale.shape == Shape{rows, 1} ? Format::fp8 : Format::fp8_block;
}

Shape stacked(const Layer& layer, Shape each) {
  if (layer.experts > 0) each.insert(each.begin(), layer.experts);
  return each;
}

}  // namespace

std::vector<std::string> stems(const Contents& checkpoint, std::string_view ending) {
  std::vector<std::string> found;
  for (const auto& [name, tensor] : checkpoint.plain) {
    if (name.ends_with(ending)) found.push_back(name.substr(0, name.size() - ending.size()));
  }
  return found;
}

std::vector<std::string> packed_weight_modules(const Contents& checkpoint) {
  std::vector<std::string> modules = stems(checkpoint, ".weight");
  std::erase_if(modules, [&](const std::string& module) {
    const std::string& dtype = checkpoint.plain.at(module + ".weight").dtype;
    return dtype != "U8" && dtype != "I8" && !dtype.starts_with("F8");
  });
  return modules;
}

std::vector<std::string> plain_linear_modules(const Contents& checkpoint) {
  std::vector<std::string> modules = stems(checkpoint, ".weight");
  std::erase_if(modules, [&](const std::string& module) {
    return checkpoint.plain.at(module + ".weight").shape.size() != 2 || is_embedding(module);
  });
  return modules;
}

std::string quant_method(const Contents& checkpoint) {
  return text_in(checkpoint.quantization(), "quant_method");
}

void with_json(const Contents& checkpoint, const char* name, const std::function<void(const Json&)>& work) {
  const Json json = read_json_object(checkpoint.folder / name);
  naming(name, [&] { work(json); });
}

bool LayerReader::take(Part part, const std::string& suffix) {
  auto node = tensors_.extract(module + suffix);
  if (node) parts[part] = std::move(node.mapped());
  return !node.empty();
}

Tensor& LayerReader::require(Part part, const std::string& suffix) {
  if (!take(part, suffix)) fail("expected a tensor {}{}, found none", module, suffix);
  return parts.at(part);
}

std::string LayerReader::suffix_among(std::initializer_list<std::string> suffixes) const {
  const auto* found =
      std::ranges::find_if(suffixes, [&](const std::string& suffix) { return has_tensor(suffix); });
  return *(found != suffixes.end() ? found : suffixes.begin());
}

void LayerReader::take_weight(const std::string& codes, const std::string& scales, Layout layout) {
  for (const std::string& suffix : {codes, scales}) {
    if (!has_tensor(suffix)) require(Part::codes, suffix);
  }
  const Format format = format_of(tensors_.at(module + codes), tensors_.at(module + scales), layout);
  take_codes(format, codes, layout);
  if (scale_rows(shape) == 0) {
    require(Part::row_scales, scales);
  } else {
    take_block_scales(scales, Layout::linear, {scale_rows(shape), scale_cols(shape)});
  }
}

void LayerReader::take_codes(Format format, const std::string& suffix, Layout layout) {
  const Tensor& codes = require(Part::codes, suffix);
  const char* dtype = is_fp4(format) ? "U8" : int8 ? "I8" : e5m2 ? "F8_E5M2" : "F8_E4M3";
  const size_t rank = codes.shape.size();
  if (codes.dtype != dtype || rank < 2 || rank > 3 || codes.elements() == 0) {
    fail("expected a matrix of {} codes in {}, found {}", dtype, codes.name, codes.type_and_shape());
  }
  const bool turned = layout == Layout::transposed;
  experts = rank == 3 ? codes.shape[0] : 0, code_layout = layout;
  shape = {format, codes.shape[rank - (turned ? 1 : 2)],
           codes.shape[rank - (turned ? 2 : 1)] * (is_fp4(format) ? 2 : 1)};
  weight_sizes(shape);  // Throws if the format cannot hold it.
}

void LayerReader::take_block_scales(const std::string& suffix, Layout layout, const Shape& expected) {
  const Tensor& scales = require(Part::block_scales, suffix);
  const bool typed =
      layout == Layout::k_major ? scales.dtype == "I32"
      : shape.format == Format::nvfp4
          ? scales.dtype == "F8_E4M3" || scales.dtype == "U8"
          : holds_exponents(scales) || (shape.format == Format::fp8_block && scales.float_type());
  if (!typed || scales.shape != stacked(*this, expected)) {
    fail("expected block scales of shape {} for {}, found {} in {}", stacked(*this, expected),
         name(shape.format), scales.type_and_shape(), scales.name);
  }
  scale_layout = layout;
}

void LayerReader::take_tensor_scale(const std::string& suffix) {
  const Tensor& scale = require(Part::row_scales, suffix);
  if (!scale.float_type() || (scale.elements() != 1 && scale.elements() != matrices())) {
    fail("expected one float{} in {}, found {}", experts > 0 ? ", or one an expert," : "", scale.name,
         scale.type_and_shape());
  }
}

void read_each(Contents& checkpoint, const std::vector<std::string>& modules,
               const std::function<void(LayerReader&)>& read) {
  for (const std::string& module : modules) {
    LayerReader layer(checkpoint, module);
    naming(module, [&] { read(layer); });
    if (layer.experts == 0 && !layer.has(Part::bias)) layer.take(Part::bias, ".bias");
    checkpoint.layers.push_back(std::move(layer));
  }
}

void compare_with_exclusions(Contents& checkpoint, const std::vector<std::string>& entries,
                             bool covers_the_rest) {
  const Patterns excluded(entries);
  std::vector<std::string> packed, plain;
  for (const Layer& layer : checkpoint.layers) {
    if (excluded.mentions(layer.module)) packed.push_back(layer.module);
  }
  for (const std::string& module : plain_linear_modules(checkpoint)) {
    if (covers_the_rest && reservation_of(module, checkpoint.family).role.empty() &&
        !excluded.mentions(module))
      plain.push_back(module);
  }

  checkpoint.warn("packed, although the config excludes them", packed);
  checkpoint.warn("not packed, although the config does not exclude them", plain);
  checkpoint.warn("patterns in the config that nybble cannot evaluate", excluded.unreadable());
}

void take_kv_scales(Contents& checkpoint) {
  // An ending, and the caches that it scales. The longer of two that overlap comes first.
  constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {{".k_proj.k_scale", "k"},
                                                                          {".v_proj.v_scale", "v"},
                                                                          {".qkv_proj.k_scale", "k"},
                                                                          {".qkv_proj.v_scale", "v"},
                                                                          {".k_proj.output_scale", "k"},
                                                                          {".v_proj.output_scale", "v"},
                                                                          {".k_cache.scale", "k"},
                                                                          {".v_cache.scale", "v"},
                                                                          {".k_scale", "k"},
                                                                          {".v_scale", "v"},
                                                                          {".kv_scale", "kv"}};
  for (const auto& [ending, caches] : kSpellings) {
    for (const std::string& attention : stems(checkpoint, ending)) {
      const auto found = checkpoint.plain.find(attention + std::string(ending));
      const Tensor& scale = found->second;
      if (!scale.float_type() || scale.elements() != 1 || !std::isfinite(scale.floats()[0])) continue;
      for (const char cache : caches)
        checkpoint.settings["kv_scales"][attention + "." + cache] = scale.floats()[0];
      checkpoint.plain.erase(found);
      checkpoint.settings.emplace("kv_cache", "FP8");
    }
  }
}

void put_kv_scales(Draft& draft, const std::string& k_suffix, const std::string& v_suffix,
                   const Shape& shape) {
  for (const auto& item : object_in(draft.settings, "kv_scales").items()) {
    const std::string& key = item.key();
    if (!item.value().is_number() || !(key.ends_with(".k") || key.ends_with(".v")))
      fail("expected a KV-cache scale, found {} for {}", brief(item.value()), key);
    const std::string name = key.substr(0, key.size() - 2) + (key.ends_with(".k") ? k_suffix : v_suffix);
    draft.plain.push_back(Tensor::of({name, "F32", shape}, std::vector{item.value().get<float>()}));
  }
  draft.settings.erase("kv_scales"), draft.settings.erase("kv_cache");
}

LayerWriter::LayerWriter(const Layer& source, int allowed)
    : Fit{{source.module, source.shape, source.experts, source.e5m2}}, source_(source) {
  dense_form = source.dense_form;
  if (experts > 0 && (allowed & kStacks) == 0) refuse("expected one matrix, found a stack of experts");
  if (experts == 0 && (allowed & kMatrices) == 0) refuse("expected a stack of experts, found one matrix");
  if (e5m2 && (allowed & kE5m2) == 0) refuse("expected E4M3 codes, found E5M2");
  if (source.int8) refuse("expected float codes, found INT8");
  scale_type = source.scale_type;
  keep(Part::bias, ".bias");
}

void LayerWriter::put(Part part, const std::string& suffix, const std::string& dtype, Shape each) {
  parts[part] = {{module + suffix, dtype, stacked(*this, std::move(each))}};
}

void LayerWriter::put_codes(const std::string& suffix, Layout layout) {
  Shape each{shape.rows, code_bytes(shape.format, shape.cols)};
  if (layout == Layout::transposed) std::swap(each[0], each[1]);
  put(Part::codes, suffix, is_fp4(shape.format) ? "U8" : e5m2 ? "F8_E5M2" : "F8_E4M3", each);
  code_layout = layout;
}

void LayerWriter::put_block_scales(const std::string& suffix, Layout layout) {
  Shape each{scale_rows(shape), scale_cols(shape)};
  if (layout == Layout::per_32) each[1] /= 2;
  if (layout == Layout::transposed) std::swap(each[0], each[1]);
  if (layout == Layout::swizzled) each = {round_up(each[0], 128), round_up(each[1], 4)};
  put(Part::block_scales, suffix,
      shape.format == Format::nvfp4 ? "F8_E4M3"
      : is_mx(shape.format)         ? "U8"
                                    : "F32",
      each);
  scale_layout = layout;
}

void LayerWriter::put_scale(Part part, const std::string& suffix, const Shape& single) {
  const bool each = experts > 1 && source_.has(part) && source_[part].elements() == experts;
  parts[part] = {{module + suffix, "F32", each ? Shape{experts} : single}};
}

void LayerWriter::keep(Part part, const std::string& suffix, const std::string& dtype) {
  if (source_.has(part))
    parts[part] = {{module + suffix, dtype.empty() ? source_[part].dtype : dtype, source_[part].shape}};
}

void LayerWriter::expect_multiples(int64_t rows, int64_t cols) {
  if (shape.rows % rows == 0 && shape.cols % cols == 0) return;
  refuse("expected multiples of {} x {} for {}, found {} x {}", rows, cols, name(shape.format), shape.rows,
         shape.cols);
}

void LayerWriter::give_fp8_experts_activations() {
  if (activations != Activations::automatic || has_byte_scales(shape.format) || !is_expert(module)) return;
  // Its one scheme for a scale per tensor needs a calibrated one for the input too.
  if (shape.format == Format::fp8_tensor)
    refuse("expected an input scale for fp8_tensor experts, found none");
  activations = mode_like(shape.format);
}

void take_qdata_nvfp4(LayerReader& layer) {
  layer.take_codes(Format::nvfp4, ".qdata", Layout::high_nibble_first);
  layer.take_block_scales(".weight_block_scale", Layout::swizzled,
                          {round_up(layer.shape.rows, 128), round_up(scale_cols(layer.shape), 4)});
  layer.take_tensor_scale(".weight_scale");
  layer.activations = Activations::nvfp4;
}

void put_qdata_nvfp4(LayerWriter& layer) {
  layer.expect_multiples(128, 64);
  layer.put_codes(".qdata", Layout::high_nibble_first);
  layer.put_block_scales(".weight_block_scale", Layout::swizzled);
  layer.put_scale(Part::row_scales, ".weight_scale");
  layer.activations = Activations::nvfp4;
}

}  // namespace nybble::dialect
