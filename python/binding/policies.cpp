// Recipes, policies, the choice of layers, and reports.
#include "checkpoint/layers/fidelity.h"
#include "checkpoint/models/names.h"
#include "checkpoint/policy/plan.h"
#include "checkpoint/policy/selection.h"
#include "values.h"

namespace nybble::python {
namespace {

using MaybeName = std::optional<std::string_view>;

void make_recipe(Recipe* self, MaybeName format, MaybeName activations, int64_t exact_tokens,
                 int64_t low_rank, int64_t sparse_channels) {
  new (self)
      Recipe{.format = format ? std::optional(parse_format(*format)) : std::nullopt,
             .activations = activations ? std::optional(parse_activations(*activations)) : std::nullopt,
             .exact_tokens = exact_tokens,
             .low_rank = low_rank,
             .sparse_channels = sparse_channels};
}

void bind_recipes(nb::module_& m) {
  nb::class_<Recipe>(m, "Recipe",
                     "With no format, the layer is kept. Its activations are None if nobody has chosen them.")
      .def("__init__", make_recipe, "format"_a.none(), "activations"_a = nb::none(), "exact_tokens"_a = 0,
           "low_rank"_a = 0, "sparse_channels"_a = 0)
      .def_prop_ro(
          "format", [](const Recipe& r) { return r.format ? name(*r.format) : ""; },
          "Empty if the layer is kept.")
      .def_prop_ro(
          "activations",
          [](const Recipe& r) { return r.activations ? MaybeName(name(*r.activations)) : std::nullopt; })
      .def_ro("exact_tokens", &Recipe::exact_tokens)
      .def_ro("clip", &Recipe::clip)
      .def_ro("hadamard", &Recipe::hadamard)
      .def_ro("rotations", &Recipe::rotations)
      .def_ro("low_rank", &Recipe::low_rank)
      .def_ro("sparse_channels", &Recipe::sparse_channels)
      .def_prop_ro("has_options", &Recipe::has_options)
      .def(
          "matches", [](const Recipe& a, const Recipe& b) { return a == b; }, "other"_a)
      .def(
          "stored_bytes",
          [](const Recipe& recipe, int64_t rows, int64_t cols) {
            return PlannedLayer{{.shape = {{}, rows, cols}}, recipe}.stored_bytes();
          },
          "rows"_a, "cols"_a);
  nb::class_<Policy>(m, "Policy")
      .def(nb::init<const Recipe&>(), "recipe"_a)
      .def_static("load", &Policy::load, "name"_a, "defaults"_a)
      .def_static(
          "from_json",
          [](const std::string& text, const Recipe& defaults) {
            return Policy(parse_json_object(text), defaults, "the policy");
          },
          "text"_a, "defaults"_a)
      .def_prop_ro("budget", &Policy::budget);
}

}  // namespace

void bind_policies(nb::module_& m) {
  bind_recipes(m);
  nb::class_<Candidate>(m, "Candidate")
      .def(nb::init<std::vector<std::string>, int64_t, int64_t, bool, std::string>(), "names"_a, "rows"_a,
           "cols"_a, "is_block"_a, "why_unsupported"_a);
  nb::class_<Choice>(m, "Choice").def_ro("recipe", &Choice::recipe).def_ro("why_kept", &Choice::why_kept);
  nb::class_<LayerReport>(m, "LayerReport")
      .def(nb::init<std::string, std::string, int64_t, size_t, double, double, std::optional<int64_t>>(),
           "name"_a, "format"_a, "weights"_a, "bytes"_a, "relative_error"_a, "probe_cosine"_a,
           "changed_weights"_a.none());
  m.def(
      "select_layers",
      [](const std::vector<Candidate>& candidates, const Policy& policy,
         const std::vector<std::string>& ignore, const std::optional<std::string>& config) {
        return select_layers(candidates, policy, ignore,
                             config ? std::optional(family_of(parse_json_object(*config))) : std::nullopt);
      },
      "candidates"_a, "policy"_a, "ignore"_a, "config"_a.none(), "Without a config, names reserve nothing.");
  m.def(
      "expert_modules",
      [](const std::string& owner, int64_t experts, const std::string& config) {
        const Family family = family_of(parse_json_object(config));
        std::vector<std::vector<std::string>> modules(3);
        for (const ExpertLayer layer : {ExpertLayer::gate, ExpertLayer::up, ExpertLayer::down}) {
          for (int64_t expert = 0; expert < experts; ++expert)
            modules[static_cast<int>(layer)].push_back(expert_module({owner, expert, layer}, family));
        }
        return modules;
      },
      "owner"_a, "experts"_a, "config"_a,
      "What the family's checkpoints call each gate, each up and each down.");
  m.def(
      "expert_place",
      [](const std::string& module) {
        const auto place = expert_place(module, false);
        return place ? std::optional(std::pair(static_cast<int>(place->layer), place->index)) : std::nullopt;
      },
      "module"_a, "Whether a separate layer is gate (0), up (1) or down (2), and of which expert.");
  m.def("is_head", is_head, "module"_a);
  m.def("is_router", is_router, "module"_a);
  m.def("unwrapped", [](const std::string& name) { return unwrapped(name); }, "name"_a);
  m.def("is_embedding", is_embedding, "module"_a);
  m.def("tested_model_types", tested_model_types);
  m.def("merge_key", [](const std::string& module) { return merge_key(module); }, "module"_a);
  m.def("name_for_policy", name_for_policy, "module"_a);
  m.def(
      "describe_reports",
      [](const std::vector<LayerReport>& layers,
         const std::map<std::string, std::vector<std::string>>& kept) {
        return describe_reports(layers, kept).dump();
      },
      "layers"_a, "kept"_a);
}

}  // namespace nybble::python
