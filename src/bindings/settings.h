#pragma once

#include <torch/csrc/utils/pybind.h>

#include "engine/group.h"
#include "presets/settings.h"

// Reads Python's dicts of settings. A value of the wrong type raises a TypeError with its key.
namespace rankone::bindings {

/// From ns_steps, ns_coefficients, eps, ns_dtype and fused.
NewtonSchulzOptions read_newton_schulz(const py::dict& settings);

/// The built-in potential with this class name, from its constructor's arguments.
std::shared_ptr<Potential> read_potential(std::string_view kind, const py::dict& settings);

/// A group with no slots.
engine::Group read_group(const py::dict& settings, const py::sequence& rules);

}  // namespace rankone::bindings
