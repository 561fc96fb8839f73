#pragma once

#include <torch/csrc/utils/pybind.h>

namespace rankone::bindings {

/// The classes Ranks and Sharding.
void define_distributed(py::module_& module);

}  // namespace rankone::bindings
