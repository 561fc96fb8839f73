#pragma once

#include <torch/csrc/utils/pybind.h>

namespace rankone::bindings {

/// The class Groups: an optimizer's groups, weights and state in the engine's terms.
void define_groups(py::module_& module);

}  // namespace rankone::bindings
