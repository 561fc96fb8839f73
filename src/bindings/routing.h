#pragma once

#include <pybind11/pybind11.h>

namespace rankone::bindings {

void define_routing(pybind11::module_& module);

}  // namespace rankone::bindings
