// Policies and reports for Python, and its share of `nybble quantize`.
#include "checkpoint/jobs/quantize.h"

#include <nanobind/stl/map.h>

#include "checkpoint/layers/names.h"
#include "cli/cli.h"
#include "layers.h"

namespace nybble::python {
namespace {

/// As _policy.Recipe, with empty names for what is absent.
using RecipeTuple = std::tuple<std::string, std::string, int64_t, double, int64_t, int64_t, int64_t, int64_t>;
using ReportTuple =
    std::tuple<std::string, std::string, int64_t, size_t, double, double, std::optional<int64_t>>;

RecipeTuple tuple_of(const Recipe& r) {
  return {std::string(r.format ? name(*r.format) : ""),
          std::string(r.activations ? name(*r.activations) : ""),
          r.exact_tokens,
          r.clip,
          r.hadamard,
          r.rotations,
          r.low_rank,
          r.sparse_channels};
}

Recipe recipe_of(const RecipeTuple& tuple) {
  const auto& [format, activations, exact_tokens, clip, hadamard, rotations, low_rank, sparse_channels] =
      tuple;
  return {format.empty() ? std::nullopt : std::optional(parse_format(format)),
          activations.empty() ? std::nullopt : std::optional(parse_activations(activations)),
          exact_tokens,
          clip,
          hadamard,
          rotations,
          low_rank,
          sparse_channels};
}

std::vector<LayerReport> reports_of(const std::vector<ReportTuple>& tuples) {
  std::vector<LayerReport> reports;
  reports.reserve(tuples.size());
  for (const ReportTuple& tuple : tuples)
    reports.push_back(std::apply([](const auto&... fields) { return LayerReport{fields...}; }, tuple));
  return reports;
}

/// The policy is a name, or JSON, or with neither just the defaults. Returns the recipes and the budget.
auto assign(const std::optional<std::string>& name, const std::optional<std::string>& json,
            const RecipeTuple& defaults, const std::vector<std::tuple<std::string, bool>>& modules) {
  const Recipe recipe = recipe_of(defaults);
  const Policy policy = name   ? Policy::load(*name, recipe)
                        : json ? Policy(parse_json_object(*json), recipe, "the policy")
                               : Policy(recipe);
  std::vector<Policy::Candidate> candidates;
  candidates.reserve(modules.size());
  for (const auto& [module, reserved] : modules) candidates.push_back({name_for_policy(module), reserved});
  std::vector<std::optional<RecipeTuple>> recipes;
  for (const auto& found : policy.assign(candidates))
    recipes.push_back(found ? std::optional(tuple_of(*found)) : std::nullopt);
  return std::tuple(recipes, policy.budget());
}

}  // namespace

Prepared prepare(const nb::callable& function, const cli::QuantizeRequest& r, Plan& plan) {
  std::map<std::string, RecipeTuple> asked;
  for (const PlannedLayer& layer : plan.layers) asked[layer.form.module] = tuple_of(layer.recipe);
  const auto result =
      std::make_shared<nb::object>(call_for_cli(function, r.source, asked, r.method, r.budget, r.text,
                                                r.tokens, r.device, r.scaling_report, r.learned_rounding));
  const auto [recipes, layers, changed, reports, notes] =
      nb::cast<std::tuple<std::map<std::string, RecipeTuple>, std::vector<LayerTuple>,
                          std::vector<TensorTuple>, std::vector<ReportTuple>, std::vector<std::string>>>(
          *result);
  for (PlannedLayer& layer : plan.layers) layer.recipe = recipe_of(recipes.at(layer.form.module));
  Prepared prepared{.reports = reports_of(reports), .notes = notes, .owner = result};
  for (const LayerTuple& tuple : layers) {
    Layer& layer = prepared.layers[std::get<0>(tuple)] = layer_of(tuple);
    // With no name, a dialect that has no place for the scale goes without.
    if (layer.has(Part::input_scale)) layer.parts[Part::input_scale].name.clear();
  }
  for (const auto& [name, dtype, shape, tensor] : changed) {
    const TensorSpec spec{name, dtype, shape};
    prepared.changed.push_back({spec, static_cast<const char*>(host_bytes(tensor, "a norm", spec.bytes()))});
  }
  return prepared;
}

void bind_quantize(nb::module_& m) {
  using namespace nanobind::literals;
  m.def("assign", assign, "name"_a.none(), "json"_a.none(), "defaults"_a, "modules"_a);
  m.def("check_recipe", [](const RecipeTuple& recipe, int64_t rows, int64_t cols, bool of_experts) {
    check_recipe(recipe_of(recipe), rows, cols, of_experts);
  });
  m.def("tensors_in", [](const std::string& path) {
    const auto file = std::make_shared<MappedFile>(path);
    std::vector<Tensor> tensors = naming(path, [&] { return parse_safetensors(file->bytes()).tensors; });
    for (Tensor& tensor : tensors) tensor.owner = file;
    return tensors;
  });
  m.def("fusion_key", fusion_key);
  m.def("name_for_policy", name_for_policy);
  m.def("probe_input", [](int64_t cols) { return bytes_of(probe_input(cols)); });
  m.def("describe_reports", [](const std::vector<ReportTuple>& layers,
                               const std::map<std::string, std::vector<std::string>>& kept) {
    return describe_reports(reports_of(layers), kept).dump();
  });
}

}  // namespace nybble::python
