#pragma once

#include "presets/table.h"

// A complete group's settings: their checks, and what they mean to the engine.
namespace rankone::presets {

using Rules = std::vector<std::string>;

Values overlay(Values below, const Values& above);

bool uses(const Rules& rules, const Rule& rule);

/// Throws c10::ValueError, with its name and value, for a setting that is out of its range.
void check_ranges(const Settings& settings);

/// The group in the engine's terms, with no weights yet. Throws on a bad setting.
engine::Group to_engine(const Settings& settings);

/// One setting a line, for ranks to compare.
std::string describe(const Settings& group);

/// Throws if a checkpoint's group lacks a setting that every format holds.
void check_saved(const Settings& group);

}  // namespace rankone::presets
