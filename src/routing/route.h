#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "routing/facts.h"

// Decides each weight's rule, and how it is read as matrices, from plain facts.
namespace rankone::routing {

/// Which weights an optimizer's own rule takes. The others get its Adam.
enum class Takes : uint8_t { HiddenMatrices, QueryAndKey, Everything };

enum class SplitAttention : uint8_t { No, Qkv, Heads };

/// The front end, in whose words a warning says what to pass.
enum class Language : uint8_t { Python, Cpp };

/// An optimizer, and the keys of one of the user's groups that bear on routing.
struct Request {
  Takes takes = Takes::HiddenMatrices;
  std::string own_rule;
  std::string adam_rule;
  std::vector<std::string> rules;  ///< Empty leaves the choice to routing.
  std::optional<std::string> layout;
  std::optional<bool> transposed;
  std::vector<int64_t> split;
  SplitAttention split_attention = SplitAttention::No;
  bool separates_undecayed = false;   ///< Adam's weights that should not decay get their own group.
  std::vector<Role> separated_roles;  ///< These have settings, and so groups, of their own.
  Language language = Language::Python;
};

/// What the weights of one group have in common.
struct Treatment {
  std::vector<std::string> rules;  ///< One, or one for each part of `split`.
  std::optional<std::string> layout;
  bool transposed = false;
  std::vector<int64_t> split;
  /// Empty, or for each part of `split` the outputs of the projection that it is a head of.
  std::vector<int64_t> split_of;
  bool is_undecayed = false;
  std::optional<Role> role;  ///< One of the separated roles.

  bool operator==(const Treatment&) const = default;
};

struct Member {
  size_t position;  ///< Among the facts that were given.
  std::string reason;
  bool is_bare = false;  ///< It has no name.
};

struct Group {
  Treatment treatment;
  std::vector<Member> members;
};

struct Routes {
  /// Never empty, and the first stands for the user's group. The order keys the random streams.
  std::vector<Group> groups;
  std::vector<std::string> doubts;  ///< Warnings, each to follow the optimizer's name.
  bool has_attention = false;       ///< Found, or split by the user.
};

/// Routes one of the user's groups, whose weights are listed once each.
Routes route(std::span<const Facts> facts, const Request& request);

/// Joins groups of one weight each: matrix rules in order of first appearance, then Adam, then Adam
/// without decay, then the same for each separated role. Stored checkpoints depend on that order.
std::vector<Group> merge_groups(std::vector<Group> alone, const Request& request);

/// Warnings that need all of a new optimizer's groups, such as that no weight got its own rule.
std::vector<std::string> doubts_of_optimizer(std::span<const Routes> routes,
                                             const Request& request);

}  // namespace rankone::routing
