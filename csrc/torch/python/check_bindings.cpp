// The checks of torch/compat/, for `doctor` and for the install.
#include <filesystem>

#include "torch/compat/inherited_region.h"
#include "torch/compat/python_objects.h"
#include "torch/python/bindings.h"

#ifdef IPCRC_WITH_CUDA
#include "torch/compat/cuda_blas_lookup.h"
#include "torch/compat/cuda_blas_tables.h"
#include "torch/compat/cuda_interfaces.h"
#include "torch/compat/cuda_process_group.h"
#include "torch/compat/cuda_settings.h"
#include "torch/compat/cuda_stock.h"
#include "torch/compat/cuda_stream_calls.h"
#endif

namespace ipcrc {
namespace {

Check* const kChecks[] = {
    &tensor_building_check,     &inherited_region_check,
#ifdef IPCRC_WITH_CUDA
    &allocator_interface_check, &allocator_virtuals_check, &pinned_virtuals_check,
    &blas_tables_check,         &blas_lookup_check,        &stream_ids_check,
    &process_group_check,       &settings_hook_check,      &stream_calls_check,
#endif
};

}  // namespace

std::optional<std::string> install_obstacle() {
#ifdef IPCRC_WITH_CUDA
  return allocator_interface_check.failure();
#else
  return std::nullopt;
#endif
}

void bind_checks(py::module_& module) {
  // Its probe must run now, before the program has entered a mode.
  tensor_building_check.passes();
#ifdef IPCRC_WITH_CUDA
  const py::object torch_file = py::module_::import("torch").attr("__file__");
  const std::filesystem::path torch_init =
      py::module_::import("os").attr("fsencode")(torch_file).cast<std::string>();
  set_torch_include_folder(torch_init.parent_path() / "include");
#endif

  module.def("install_obstacle", &install_obstacle);
  module.def("compat_checks", [] {
    py::list rows;
    for (Check* check : kChecks) {
      // A reason may name a path, which need not be UTF-8.
      const Check::Failure& failure = check->failure();
      const py::object reason =
          failure ? checked_object(PyUnicode_DecodeFSDefault(failure->c_str())) : py::none();
      rows.append(py::make_tuple(check->subject, check->loss, reason));
    }
    return rows;
  });
  // For tests. A feature that has already started goes on.
  module.def("fail_compat_check", [](std::string_view subject, std::string reason) {
    const auto found = std::ranges::find(kChecks, subject, &Check::subject);
    if (found == std::end(kChecks)) throw py::value_error("no check has this subject");
    (*found)->fail(std::move(reason));
  });
}

}  // namespace ipcrc
