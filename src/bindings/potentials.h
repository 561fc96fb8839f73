#pragma once

#include <torch/csrc/utils/pybind.h>

namespace rankone::bindings {

/// `Potential`, which holds a C++ potential, and `python_potential`, which makes one of Python's.
void define_potentials(py::module_& module);

}  // namespace rankone::bindings
