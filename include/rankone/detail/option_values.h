#pragma once

#include <ATen/core/ivalue.h>
#include <rankone/orthogonalize.h>
#include <rankone/potential.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

namespace rankone::detail {

using Values = std::map<std::string, c10::IValue, std::less<>>;

/// What the option structs store. Values are kept by name, so that an option that was never set
/// can be told from one that was set to its default.
struct OptionValues {
  enum class Stage : uint8_t {
    Given,     ///< As the user wrote them.
    Defaults,  ///< An optimizer's own.
    Routed,    ///< A group's, with every option filled in.
  };

  explicit OptionValues(std::string_view name) : optimizer(name) {}

  /// The value that was set, or else the optimizer's default.
  const c10::IValue& find(std::string_view key) const;

  template <class T>
  T get(std::string_view key) const {
    return find(key).to<T>();
  }

  template <class T>
  void set(const std::string& key, T value) {
    given[key] = c10::IValue(std::move(value));
  }

  std::string optimizer;
  Stage stage = Stage::Given;
  Values given;
  Values adamw;      ///< The user's overrides for AdamW.
  Values adam_part;  ///< Where a fused weight mixes two rules, what differs for its Adam parts.
  std::shared_ptr<const Potential> potential;
};

template <>
NewtonSchulzCoefficients OptionValues::get(std::string_view key) const;

template <>
void OptionValues::set(const std::string& key, NewtonSchulzCoefficients value);

}  // namespace rankone::detail
