// nybble._core. scripts/make-stubs writes its signatures to _core.pyi.
#include <filesystem>

#include "cli/cli.h"
#include "values.h"

NB_MODULE(_core, m) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature.
  using namespace nybble::python;
  const nb::exception<nybble::Error> error(m, "Error", PyExc_ValueError);
  const nb::exception<nybble::cli::UsageError> usage_error(m, "UsageError", error);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const std::filesystem::filesystem_error& failure) {
          PyErr_SetString(static_cast<PyObject*>(type), nybble::printable(failure.what()).c_str());
        }
      },
      error.ptr());

  m.attr("version") = NYBBLE_VERSION;
  m.def("cuda_device_count", nybble::cuda_device_count);
  m.def("allow_exchange_api", allow_exchange_api, "allowed"_a);
  m.def("printable", nybble::printable, "text"_a);
  m.def("some_of", nybble::some_of, "names"_a);
  bind_weights(m);
  bind_operations(m);
  bind_decoder(m);
  bind_choosing(m);
  bind_checkpoints(m);
  bind_policies(m);
  bind_commands(m);
}
