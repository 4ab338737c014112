// The commands that work on files. Python drives them, and nothing here calls back into it.
#include "checkpoint/write/destination.h"
#include "cli/cli.h"
#include "layers.h"

namespace nybble::python {
namespace {

using cli::Command;
using cli::Quantization;

std::map<std::string, Recipe> recipes_of(const Quantization& job) {
  std::map<std::string, Recipe> recipes;
  for (const PlannedLayer& layer : job.plan().layers) recipes[layer.source.module] = layer.recipe;
  return recipes;
}

std::map<std::string, Layer> sources_of(const Quantization& job) {
  std::map<std::string, Layer> sources;
  for (const PlannedLayer& layer : job.plan().layers) sources[layer.source.module] = layer.source;
  return sources;
}

void finish(const Quantization& job, const std::map<std::string, Recipe>& recipes,
            const std::vector<Layer>& layers, const std::map<std::string, TorchTensor>& changed,
            const std::vector<LayerReport>& reports, const std::vector<std::string>& notes,
            const std::vector<std::string>& measurements, const std::vector<const Checkpoint*>& files) {
  Prepared prepared{
      .recipes = recipes, .reports = reports, .notes = notes, .measurements = measurements, .files = files};
  for (const Layer& given : layers) {
    Layer& layer = prepared.layers[given.module] = given;
    // With no name, a dialect that has no place for the scale goes without.
    if (layer.has(Part::input_scale)) layer.parts[Part::input_scale].name.clear();
  }
  for (const auto& [name, tensor] : changed) prepared.changed.push_back(stored_tensor(name, tensor));
  const nb::gil_scoped_release released;
  job.finish(prepared);
}

}  // namespace

void bind_commands(nb::module_& m) {
  nb::class_<Command>(m, "Command")
      .def_ro("name", &Command::name)
      .def_rw("source", &Command::source)
      .def_ro("revision", &Command::revision)
      .def_rw("original", &Command::original)
      .def_ro("original_revision", &Command::original_revision)
      .def_prop_ro("nibbles", [](const Command& c) { return c.reading.nibbles; })
      .def_ro("method", &Command::method)
      .def_ro("text", &Command::text)
      .def_ro("tokens", &Command::tokens)
      .def_ro("context", &Command::context)
      .def_ro("seed", &Command::seed)
      .def_prop_ro("progress_folder",
                   [](const Command& c) { return (fs::path(c.destination) / kProgressFolder).string(); })
      .def_ro("device", &Command::device)
      .def_ro("scaling_report", &Command::scaling_report)
      .def_ro("learned_rounding", &Command::learned_rounding)
      .def_ro("rotations", &Command::rotations)
      .def_ro("trust_remote_code", &Command::trust_remote_code)
      .def("run", cli::run, WithoutGil());
  nb::class_<Quantization>(m, "Quantization")
      .def(nb::init<Command>(), "command"_a, WithoutGil())
      .def_prop_ro("source", &Quantization::source, "Its tensors and layers last as long as the job.")
      .def_prop_ro("recipes", recipes_of, nb::rv_policy::move)
      .def_prop_ro("sources", sources_of, nb::rv_policy::move,
                   "The layers to be rounded. They last as long as the job.")
      .def_prop_ro("is_unchecked", &Quantization::is_unchecked)
      .def("leave", &Quantization::leave, "unsupported"_a)
      .def_prop_ro("budget", &Quantization::budget)
      .def_prop_ro("runs_model", &Quantization::runs_model)
      .def_prop_ro("needs_pytorch", &Quantization::needs_pytorch)
      .def("finish", finish, "recipes"_a, "layers"_a, "changed"_a, "reports"_a, "notes"_a, "measurements"_a,
           "files"_a, "`files` are those in which some of the layers lie.");
  m.def("parse_command", cli::parse, "arguments"_a,
        "After help or bad usage, which it prints, the result is the exit code.");
  m.def("prepare_process", cli::prepare_process);
}

}  // namespace nybble::python
