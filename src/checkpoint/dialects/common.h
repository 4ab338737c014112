// What the dialects share: taking a layer's tensors by name, and giving them names again.
#pragma once

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/models/patterns.h"
#include "formats/format.h"
#include "formats/input.h"

namespace nybble::dialect {

/// The names of the plain tensors that end so, without the ending.
std::vector<std::string> stems(const Contents& checkpoint, std::string_view ending);

/// Those whose `.weight` is U8, I8 or F8.
std::vector<std::string> packed_weight_modules(const Contents& checkpoint);

/// Those whose `.weight` is a matrix that is multiplied.
std::vector<std::string> plain_linear_modules(const Contents& checkpoint);

std::string quant_method(const Contents& checkpoint);

/// Runs `work` on a JSON file of the checkpoint, and names that file in any error.
void with_json(const Contents& checkpoint, const char* name, const std::function<void(const Json&)>& work);

/// Builds a layer out of a checkpoint's plain tensors. Suffixes follow the module's name directly.
class LayerReader : public Layer {
 public:
  LayerReader(Contents& checkpoint, const std::string& name) : Layer{name}, tensors_(checkpoint.plain) {}

  bool has_tensor(const std::string& suffix) const { return tensors_.contains(module + suffix); }
  bool take(Part part, const std::string& suffix);
  Tensor& require(Part part, const std::string& suffix);

  /// The first of these under which it has a tensor, or else the first.
  std::string suffix_among(std::initializer_list<std::string> suffixes) const;

  /// Takes [N, K] codes, or with `Layout::transposed` [K, N], and their scales in linear order. Their types
  /// and shapes decide the format.
  void take_weight(const std::string& codes, const std::string& scales, Layout layout = Layout::linear);

  /// Takes the codes of a known format, in a stack if they have three dimensions.
  void take_codes(Format format, const std::string& suffix, Layout layout = Layout::linear);

  /// Takes byte scales, which must have this shape in each expert.
  void take_block_scales(const std::string& suffix, Layout layout, const Shape& expected);

  void take_tensor_scale(const std::string& suffix);

 private:
  TensorMap& tensors_;
};

/// Adds a layer for each module, as `read` builds it. A bias is taken unless `read` has found one.
void read_each(Contents& checkpoint, const std::vector<std::string>& modules,
               const std::function<void(LayerReader&)>& read);

/// Warns where the tensors and a list of unquantised modules disagree. Only a config that claims to cover
/// every other linear layer can be contradicted by a plain one.
void compare_with_exclusions(Contents& checkpoint, const std::vector<std::string>& entries,
                             bool covers_the_rest);

/// Moves single KV-cache scales into the settings, under whichever producer's names they stand.
void take_kv_scales(Contents& checkpoint);

/// And back, as `<attention><k_suffix>` and `<attention><v_suffix>`.
void put_kv_scales(Draft& draft, const std::string& k_suffix, const std::string& v_suffix,
                   const Shape& shape);

/// Builds what lay_out() returns. It starts with a bias, and otherwise no part, transform or activation
/// setting.
class LayerWriter : public Fit {
 public:
  enum Allowed : uint8_t { kMatrices = 1, kStacks = 2, kE5m2 = 4 };
  explicit LayerWriter(const Layer& source, int allowed = kMatrices);

  /// A leading dimension is added for a stack.
  void put(Part part, const std::string& suffix, const std::string& dtype, Shape each);

  void put_codes(const std::string& suffix, Layout layout = Layout::linear);
  void put_block_scales(const std::string& suffix, Layout layout = Layout::linear);

  /// F32, in `single` shape unless a stack has one for each expert.
  void put_scale(Part part, const std::string& suffix, const Shape& single = {});

  /// If the source has the part: in its own shape, and in its own type unless one is given.
  void keep(Part part, const std::string& suffix, const std::string& dtype = "");

  /// Whether the source's activations are of this mode, with a stored scale.
  bool is_static(Activations mode) const {
    return source_.activations == mode && source_.has(Part::input_scale);
  }

  void expect_multiples(int64_t rows, int64_t cols);

  /// vLLM has no weight-only FP8 experts, so these ask for activations that are scaled on each call.
  void give_fp8_experts_activations();

 private:
  const Layer& source_;
};

/// comfy-kitchen's NVFP4 without padding, under the names that Mage-VL and S2-Pro give it.
void take_qdata_nvfp4(LayerReader& layer);
void put_qdata_nvfp4(LayerWriter& layer);

}  // namespace nybble::dialect
