#pragma once

#include <functional>

#include "presets/table.h"

// A complete group's settings: their checks, and what they mean to the engine.
namespace rankone::presets {

using Rules = std::vector<std::string>;

Values overlay(Values below, const Values& above);

bool uses(const Rules& rules, const Rule& rule);

/// "lr" for "head.lr", and for "lr".
std::string without_role(const std::string& key);

routing::SplitAttention split_attention_of(const Settings& settings);

/// Throws c10::ValueError, with its name and value, for a setting that is out of its range.
void check_ranges(const Settings& settings);

/// The group in the engine's terms, with no weights yet. Throws on a bad setting.
engine::Group to_engine(const Settings& settings);

/// Throws if a vector is about to step in place of the matrices that the group was made of.
void check_not_flattened(const engine::Group& group,
                         const std::function<bool(const engine::Weight&)>& was_a_vector);

/// One setting a line, for ranks to compare.
std::string describe(const Settings& group);

/// Throws if a checkpoint's group lacks a setting that every format holds.
void check_saved(const Settings& group);

}  // namespace rankone::presets
