#include "checkpoint/dialects/compressed_transforms.h"

#include <bit>

#include "checkpoint/models/names.h"
#include "quant/transforms.h"

namespace nybble::dialect::compressed_tensors {
namespace {

constexpr int64_t kLargestWrittenSylvester = 4096;  // 64 MB. A reader can make any of them from its size.

struct Side {
  const char *location, *folded;
  BlockTransform Layer::* transform;
  Part matrix, permutation;
};

constexpr Side kSides[] = {
    {"input", "weight_input", &Layer::input_blocks, Part::input_matrix, Part::input_permutation},
    {"output", "weight_output", &Layer::output_blocks, Part::output_matrix, Part::output_permutation}};

bool is_sylvester(const Tensor& matrix) {
  const int64_t size = matrix.shape[0];
  if (!matrix.float_type() || matrix.shape != Shape{size, size} ||
      !std::has_single_bit(static_cast<uint64_t>(size)))
    return false;
  for (int64_t i = 0; i < size * size; ++i) {
    float value = 0;
    read_floats({matrix.data, *matrix.float_type(), size, size}, 0, i, 1, &value);
    if (value != sylvester(i / size, i % size)) return false;
  }
  return true;
}

/// The matrices or permutations of one scheme. Modules of equal size share theirs, and a file may hold only
/// one copy.
class TiedTensors {
 public:
  TiedTensors(Contents& checkpoint, const std::string& scheme, const char* leaf) {
    for (const Side& side : kSides) {
      const std::string suffix = formatted(".{}_{}.{}", scheme, side.location, leaf);
      for (const std::string& module : stems(checkpoint, suffix)) {
        const Tensor& tensor = tensors_[{module, &side}] = checkpoint.plain.extract(module + suffix).mapped();
        if (tensor.shape.empty()) fail("{}: expected an array, found a scalar", tensor.name);
      }
    }
  }

  /// The module's own, or else the one that those modules agree on for which `shares` holds.
  const Tensor* find(const std::string& module, const Side& side, int64_t size,
                     const std::function<bool(const std::string&, const Side&)>& shares) const {
    if (const auto own = tensors_.find({module, &side}); own != tensors_.end()) return &own->second;
    const Tensor* found = nullptr;
    for (const auto& [owner, tensor] : tensors_) {
      if (tensor.shape[0] != size || !shares(owner.first, *owner.second)) continue;
      if (found != nullptr &&
          std::string_view(found->data, found->bytes()) != std::string_view(tensor.data, tensor.bytes())) {
        fail("expected {} to share one tensor with others, found both {} and {}", module, found->name,
             tensor.name);
      }
      found = &tensor;
    }
    return found;
  }

 private:
  std::map<std::pair<std::string, const Side*>, Tensor> tensors_;
};

Patterns exact_patterns(const Json& use, const char* key) {
  Patterns patterns(texts_in(use, key));
  if (!patterns.unreadable().empty()) fail("cannot evaluate the pattern '{}'", patterns.unreadable()[0]);
  return patterns;
}

/// An entry of a scheme's `apply` that runs at inference.
struct Use {
  const Side* side;
  Patterns targets, ignored;
  bool inverse;

  bool covers(const std::string& module) const {
    return targets.match(module) != Patterns::Match::none && ignored.match(module) == Patterns::Match::none;
  }
};

/// The Hadamard types divide by sqrt(size) and invert by transposing. A random-matrix is used as it is
/// stored, its inverse too.
class Scheme {
 public:
  Scheme(Contents& checkpoint, const std::string& name, const Json& json)
      : json_(json),
        type_(text_in(json, "type")),
        matrices_(checkpoint, name, "weight"),
        permutations_(checkpoint, name, "perm") {
    for (const Json& use : member(json, "apply")) {
      const std::string location = text_in(use, "location");
      if (location.starts_with("weight_")) continue;
      if (location != "input" && location != "output")
        fail("expected a location at a layer's input or output, found '{}'", location);
      uses_.push_back({&kSides[location == "output" ? 1 : 0], exact_patterns(use, "targets"),
                       exact_patterns(use, "ignore"), flag_in(use, "inverse")});
    }
    if (!uses_.empty() && type_ != "hadamard" && type_ != "random-hadamard" && type_ != "random-matrix") {
      fail("expected type hadamard, random-hadamard or random-matrix, found '{}'", type_);
    }
  }

  void attach(Contents& checkpoint) {
    for (const Use& use : uses_) {
      for (const std::string& module : plain_linear_modules(checkpoint)) {
        if (use.covers(module)) fail("expected it on quantised layers only, found it on {}", module);
      }
      bool used = false;
      for (Layer& layer : checkpoint.layers) {
        if (use.covers(layer.module)) attach(use, layer), used = true;
      }
      if (!used)
        fail("expected the targets at the {} to name a quantised layer, found none", use.side->location);
    }
  }

 private:
  void attach(const Use& use, Layer& layer) {
    const Side& side = *use.side;
    BlockTransform& transform = layer.*side.transform;
    if (transform.size > 0)
      fail("expected one transform at the {} of {}, found two", side.location, layer.module);
    const int64_t size = count_in(json_, "head_dim", &side == kSides ? layer.shape.cols : layer.shape.rows);
    if (size == 0) fail("expected a head_dim above 0");

    const bool general = type_ == "random-matrix";
    const auto shares = [&](const std::string& module, const Side& other) {
      return !general || std::ranges::any_of(uses_, [&](const Use& u) {
        return u.side == &other && u.inverse == use.inverse && u.covers(module);
      });
    };
    const Tensor *matrix = matrices_.find(layer.module, side, size, shares),
                 *permutation = permutations_.find(layer.module, side, size, shares);
    if (matrix == nullptr && type_ != "hadamard")
      fail("expected a stored matrix of size {} for {}, found none", size, layer.module);
    if (permutation == nullptr && flag_in(json_, "randomize") && !general)
      fail("expected a stored permutation of size {} for {}, found none", size, layer.module);

    if (matrix != nullptr && !sylvester_.contains(matrix)) sylvester_[matrix] = is_sylvester(*matrix);
    if (matrix != nullptr && (general || !sylvester_[matrix] || matrix->shape[0] != size))
      layer.parts[side.matrix] = *matrix;
    if (permutation != nullptr) layer.parts[side.permutation] = *permutation;
    transform = {size, use.inverse && !general && layer.has(side.matrix),
                 general};  // Sylvester's is symmetric.
  }

  const Json& json_;
  std::string type_;
  TiedTensors matrices_, permutations_;
  std::vector<Use> uses_;
  std::map<const Tensor*, bool> sylvester_;
};

}  // namespace

void read_transforms(Contents& checkpoint, const Json& transform_config) {
  if (!transform_config.is_null() && !transform_config.is_object())
    fail("expected an object as transform_config, found {}", brief(transform_config));
  for (const auto& item : object_in(transform_config, "config_groups").items()) {
    naming("transform " + item.key(),
           [&] { Scheme(checkpoint, item.key(), item.value()).attach(checkpoint); });
  }
}

void lay_out_transforms(const Layer& source, LayerWriter& layer) {
  for (const Side& side : kSides) {
    const BlockTransform& transform = layer.*side.transform = source.*side.transform;
    if (transform.unnormalised &&
        (transform.transposed || source.has(side.permutation) || !source.has(side.matrix))) {
      layer.refuse("expected an unnormalised transform to be just a stored matrix");
    }
    for (const Part part : {side.matrix, side.permutation}) {
      if (source.has(part)) layer.parts[part] = source[part];
    }
  }
}

Json describe_transforms(Draft& draft) {
  Json schemes;
  std::map<std::tuple<const char*, int64_t, bool, bool, const char*, const char*>,
           std::pair<std::string, std::string>>
      known;
  for (Layer& layer : draft.layers) {
    for (const Side& side : kSides) {
      const auto [size, transposed, unnormalised] = layer.*side.transform;
      if (size == 0) continue;
      const auto data = [&](Part part) { return layer.has(part) ? layer[part].data : nullptr; };
      const std::string next = formatted("t{}", known.size());
      const auto [entry, is_new] = known.try_emplace(
          {side.location, size, transposed, unnormalised, data(side.matrix), data(side.permutation)}, next,
          formatted("{}.{}_{}", layer.module, next, side.location));
      const auto& [name, owner] = entry->second;
      Json& scheme = schemes[name];
      if (is_new) {
        const char* type = unnormalised             ? "random-matrix"
                           : layer.has(side.matrix) ? "random-hadamard"
                                                    : "hadamard";
        scheme = {{"type", type},
                  {"head_dim", size},
                  {"randomize", layer.has(side.permutation)},
                  {"apply",
                   {{{"location", side.location}, {"inverse", transposed}},
                    {{"location", side.folded}, {"inverse", !transposed}}}}};
        if (!layer.has(side.matrix) && size <= kLargestWrittenSylvester) {
          std::vector<float> values(size * size);
          for (int64_t i = 0; i < size * size; ++i) values[i] = sylvester(i / size, i % size);
          layer.parts[side.matrix] = Tensor::of({"", "F32", {size, size}}, values);
        }
      }
      for (Json& use : scheme["apply"]) use["targets"].push_back(layer.module);
      if (layer.has(side.matrix)) layer.parts[side.matrix].name = owner + ".weight";
      if (layer.has(side.permutation)) layer.parts[side.permutation].name = owner + ".perm";
    }
  }
  return schemes.is_null() ? schemes : Json{{"config_groups", schemes}};
}

}  // namespace nybble::dialect::compressed_tensors
