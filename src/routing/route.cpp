#include "routing/route.h"

#include <utility>

#include "routing/attention.h"

namespace rankone::routing {
namespace {

using Rules = std::vector<std::string>;

constexpr const char* kRuleGiven = "rule given";
constexpr const char* kUnknownParts = "fused attention whose parts are in an unknown order";

struct Choice {
  Treatment treatment;
  std::string reason;
};

bool is_adam(const Treatment& treatment, const Request& request) {
  return treatment.rules == Rules{request.adam_rule};
}

/// The user's group keys, over what was inferred about the weight.
Treatment treatment_of(const Weight& weight, Rules rules, const Request& request) {
  return {std::move(rules), request.layout ? request.layout : weight.layout,
          request.transposed.value_or(weight.transposed), request.split};
}

Choice choose_for_attention(const Weight& weight, const Request& request) {
  const std::string &own = request.own_rule, &adam = request.adam_rule;
  const bool is_matrix = weight.role == Role::Matrix;
  if (is_matrix && (weight.named == NameRole::Query || weight.named == NameRole::Key)) {
    return {treatment_of(weight, {own}, request), weight.named == NameRole::Key ? "key" : "query"};
  }
  if (is_matrix && request.split.size() == 3 && (is_fused(weight) || weight.name.empty())) {
    return {treatment_of(weight, {own, own, adam}, request), "query, key and value"};
  }
  if (!is_matrix || !is_fused(weight)) return {{{adam}}, "neither query nor key"};
  Treatment treatment{{}, weight.layout, request.transposed.value_or(is_stored_transposed(weight))};
  for (const Part& part : fused_parts(weight, treatment.transposed)) {
    treatment.rules.push_back(part.is_query_or_key ? own : adam);
    treatment.split.push_back(part.outputs);
  }
  const size_t count = treatment.split.size();
  if (count == 0) return {{{adam}}, kUnknownParts};
  if (count == 2) return {treatment, "key and value"};
  return {treatment, count == 3 ? "query, key and value" : "interleaved by head"};
}

Choice choose(const Weight& weight, const Request& request) {
  // An entrywise rule has no use for a layout, which would only divide its group.
  const bool takes_all = request.takes == Takes::Everything;
  if (const Rules& rules = request.rules; !rules.empty()) {
    const bool is_entrywise = rules.size() == 1 && (takes_all || rules[0] == request.adam_rule);
    return {treatment_of(is_entrywise ? Weight() : weight, rules, request), kRuleGiven};
  }
  if (takes_all) return {treatment_of({}, {request.own_rule}, request), "takes every parameter"};
  if (request.takes == Takes::QueryAndKey) return choose_for_attention(weight, request);
  if (weight.role != Role::Matrix) return {{{request.adam_rule}}, weight.reason};
  return {treatment_of(weight, {request.own_rule}, request), weight.reason};
}

/// Flattening changes nothing for a matrix, so the two can share a group.
bool can_share_a_group(Treatment first, Treatment second) {
  for (auto* layout : {&first.layout, &second.layout}) *layout = layout->value_or("flatten");
  return first == second;
}

bool got_bare_model(std::span<const Routes> routes, const Request& request) {
  bool has_matrix = false;
  bool has_vector = false;
  for (const Routes& each : routes) {
    for (const auto& [treatment, members] : each.groups) {
      for (const Member& member : members) {
        if (!member.is_bare || member.reason == kRuleGiven) continue;
        (is_adam(treatment, request) ? has_vector : has_matrix) = true;
      }
    }
  }
  return has_matrix && has_vector && request.takes == Takes::HiddenMatrices;
}

std::string bare_model_doubt(const Request& request) {
  return "got bare matrices and vectors, which is probably a whole model. Its embeddings and "
         "output head cannot be told from hidden weights, and get rule \"" +
         request.own_rule +
         "\" instead of AdamW. Pass the module itself, or give each group a `rule`.";
}

}  // namespace

std::vector<Group> merge_groups(std::vector<Group> alone, const Request& request) {
  std::vector<Group> groups;
  for (Group& one : alone) {
    const Treatment& treatment = one.treatment;
    auto group = std::ranges::find_if(
        groups, [&](const Group& other) { return can_share_a_group(other.treatment, treatment); });
    if (group == groups.end()) group = groups.insert(group, {treatment, {}});
    if (treatment.layout) group->treatment.layout = treatment.layout;
    group->members.push_back(std::move(one.members.front()));
  }
  std::ranges::stable_sort(groups, {}, [&](const Group& group) {
    return std::pair(is_adam(group.treatment, request), group.treatment.is_undecayed);
  });
  if (groups.empty()) {
    const Rules rules = request.rules.empty() ? Rules{request.own_rule} : request.rules;
    groups.push_back({treatment_of({}, rules, request), {}});
  }
  return groups;
}

Routes route(std::span<const Facts> facts, const Request& request) {
  std::vector<Group> alone;
  std::vector<std::string> unknown;
  for (const Weight& weight : read_weights(facts, request.layout.has_value())) {
    const size_t position = alone.size();
    Choice choice = choose(weight, request);
    Treatment& treatment = choice.treatment;
    treatment.is_undecayed =
        request.separates_undecayed && is_adam(treatment, request) && weight.shape.size() < 2;
    if (choice.reason == kUnknownParts && facts[position].trainable) unknown.push_back(weight.name);
    alone.push_back({std::move(treatment), {{position, choice.reason, weight.name.empty()}}});
  }
  Routes routes{merge_groups(std::move(alone), request)};
  if (!unknown.empty()) {
    routes.doubts.push_back("cannot tell where query, key and value lie in " + unknown.front() +
                            " (" + std::to_string(unknown.size()) +
                            " such weights), so they get Adam. Pass them in a group with `split` "
                            "and one `rule` a part.");
  }
  if (got_bare_model({&routes, 1}, request)) routes.doubts.push_back(bare_model_doubt(request));
  return routes;
}

std::vector<std::string> doubts_of_optimizer(std::span<const Routes> routes,
                                             const Request& request) {
  bool chose_any = false;
  bool only_adam = true;
  for (const Routes& each : routes) {
    if (!each.doubts.empty()) return {};
    for (const auto& [treatment, members] : each.groups) {
      only_adam = only_adam && (members.empty() || is_adam(treatment, request));
      chose_any = chose_any || (!members.empty() && members.front().reason != kRuleGiven);
    }
  }
  if (got_bare_model(routes, request)) return {bare_model_doubt(request)};
  if (!chose_any || !only_adam) return {};
  const bool is_python = request.language == Language::Python;
  const std::string rule =
      (is_python ? "rule=\"" : "rule(\"") + request.own_rule + (is_python ? "\"." : "\").");
  if (request.takes == Takes::QueryAndKey) {
    return {
        "found no query or key weight, so every parameter gets Adam. Pass the module or its "
        "named parameters, or put those weights in a group with " +
        rule};
  }
  return {
      "found no hidden weight matrix, so every parameter gets AdamW. Pass the module, or put "
      "its matrices in a group with " +
      rule + (is_python ? " FSDP1 flattens weights into vectors and cannot be used." : "")};
}

}  // namespace rankone::routing
