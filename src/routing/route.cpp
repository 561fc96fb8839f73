#include "routing/route.h"

#include <tuple>
#include <utility>

#include "routing/attention.h"

namespace rankone::routing {
namespace {

using Rules = std::vector<std::string>;

constexpr const char* kRuleGiven = "rule given";

enum class Doubt : uint8_t { None, Parts, Heads, Layer };

struct Choice {
  Treatment treatment;
  std::string reason;
  Doubt doubt = Doubt::None;
};

bool is_adam(const Treatment& treatment, const Request& request) {
  return treatment.rules == Rules{request.adam_rule};
}

/// The user's group keys, over what was inferred about the weight.
Treatment treatment_of(const Weight& weight, Rules rules, const Request& request) {
  Treatment treatment{std::move(rules), request.layout ? request.layout : weight.layout,
                      request.transposed.value_or(weight.transposed), request.split};
  if (weight.flat_experts > 0 && treatment.split.empty() && !treatment.transposed &&
      treatment.rules.size() == 1) {
    treatment.split.assign(weight.flat_experts, weight.shape[0] / weight.flat_experts);
  }
  return treatment;
}

bool is_query_or_key(const Part& part) { return part.holds == 'q' || part.holds == 'k'; }

std::string describe(const Parts& parts) {
  if (parts.size() > 3) return "interleaved by head";
  if (parts.size() == 3) return "query, key and value";
  if (parts.size() == 1) {
    return parts[0].holds == 'q' ? "query" : parts[0].holds == 'k' ? "key" : "value";
  }
  if (parts[1].holds == 'v') return "key and value";
  return parts[0].holds == 'q' && parts[1].holds == 'k' ? "query and key"
                                                        : "query or key, and other outputs";
}

/// Cuts a projection as far as the request asks. OAM's Adam takes all but the queries and keys.
Choice divide(const Weight& weight, Parts parts, bool transposed, const Request& request) {
  Choice choice{{{}, weight.layout, transposed}, describe(parts)};
  bool keeps_whole_rate = request.split_attention != SplitAttention::No && parts.size() > 3 &&
                          request.takes != Takes::QueryAndKey;
  if (request.split_attention == SplitAttention::Heads && !weight.projection.is_first_factor) {
    if (Parts heads = heads_of(weight, parts); heads.empty()) {
      choice.reason += ", with heads of unknown size";
      choice.doubt = Doubt::Heads;
    } else {
      choice.reason += parts.size() > 3 ? "" : ", one matrix a head";
      parts = std::move(heads);
      keeps_whole_rate = parts.size() > 1;
    }
  }
  Treatment& treatment = choice.treatment;
  for (const Part& part : parts) {
    const bool is_own = is_query_or_key(part) || request.takes != Takes::QueryAndKey;
    treatment.rules.push_back(is_own ? request.own_rule : request.adam_rule);
    if (parts.size() > 1) treatment.split.push_back(part.outputs);
    if (keeps_whole_rate) treatment.split_of.push_back(outputs_of(parts, part.holds));
  }
  if (std::ranges::count(treatment.rules, request.adam_rule) == 0) treatment.rules.resize(1);
  return choice;
}

constexpr const char* kUnknownParts = "fused attention whose parts are in an unknown order";

Choice choose_for_attention(const Weight& weight, const Request& request) {
  const std::string &own = request.own_rule, &adam = request.adam_rule;
  const Projection& projection = weight.projection;
  Choice neither{{{adam}}, "neither query nor key"};
  if (weight.role != Role::Matrix) return neither;
  const bool is_fused = projection.holds.size() > 1 && !projection.is_first_factor;
  if (request.split.size() == 3 && (is_fused || weight.name.empty())) {
    return {treatment_of(weight, {own, own, adam}, request), "query, key and value"};
  }
  if (projection.holds.empty()) return neither;
  const bool transposed = request.transposed.value_or(is_stored_transposed(weight));
  Parts parts = parts_of(weight, transposed);
  if (parts.empty()) return {{{adam}}, kUnknownParts, Doubt::Parts};
  if (std::ranges::none_of(parts, is_query_or_key)) return neither;
  if (std::ranges::all_of(parts, is_query_or_key) && (!request.split.empty() || request.layout)) {
    return {treatment_of(weight, {own}, request), describe(parts)};
  }
  return divide(weight, std::move(parts), transposed, request);
}

/// A weight that gets the optimizer's own rule throughout.
Choice choose_matrices(const Weight& weight, const std::string& reason, const Request& request) {
  Choice whole{treatment_of(weight, {request.own_rule}, request), reason};
  const Projection& projection = weight.projection;
  if (request.split_attention == SplitAttention::No || !request.split.empty() ||
      request.layout == "stack" || projection.holds.empty() || projection.is_first_factor) {
    return whole;
  }
  const bool transposed = request.transposed.value_or(is_stored_transposed(weight));
  Parts parts = parts_of(weight, transposed);
  if (parts.empty()) return {whole.treatment, kUnknownParts, Doubt::Parts};
  Request plain = request;
  plain.takes = Takes::HiddenMatrices;
  Choice divided = divide(weight, std::move(parts), transposed, plain);
  if (divided.doubt != Doubt::None) return {whole.treatment, divided.reason, divided.doubt};
  return divided.treatment.split.empty() ? whole : divided;
}

Choice choose(const Weight& weight, const Request& request) {
  // An entrywise rule has no use for a layout, which would only divide its group.
  const bool takes_all = request.takes == Takes::Everything;
  if (const Rules& rules = request.rules; !rules.empty()) {
    const bool is_entrywise = rules.size() == 1 && (takes_all || rules[0] == request.adam_rule);
    if (!is_entrywise && rules == Rules{request.own_rule}) {
      return choose_matrices(weight, kRuleGiven, request);
    }
    return {treatment_of(is_entrywise ? Weight() : weight, rules, request), kRuleGiven};
  }
  if (takes_all) return {treatment_of({}, {request.own_rule}, request), "takes every parameter"};
  if (request.takes == Takes::QueryAndKey) return choose_for_attention(weight, request);
  if (weight.role == Role::Matrix) return choose_matrices(weight, weight.reason, request);
  if (weight.is_in_doubt) return {{{request.adam_rule}}, "unsure: " + weight.reason, Doubt::Layer};
  return {{{request.adam_rule}}, weight.reason};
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

std::string text_of(Doubt doubt, const Words& names, const Request& request) {
  const std::string list = names.front() + " (" + std::to_string(names.size()) + " such weights)";
  if (doubt == Doubt::Layer) {
    return "cannot tell from names what kind of layer holds " + list +
           ", so they get AdamW. Pass the module itself, or give them a `rule`.";
  }
  if (doubt == Doubt::Heads) {
    return "cannot tell where the heads lie in " + list + ", so they stay whole. Pass a module " +
           "whose attention layers have `num_heads`, or pass the weights in a group with `split`.";
  }
  return "cannot tell where query, key and value lie in " + list +
         (request.takes == Takes::QueryAndKey && request.rules.empty()
              ? ", so they get Adam. Pass them in a group with `split` and one `rule` a part."
              : ", so they stay whole. Pass them in a group with `split`.");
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
    const Treatment& treatment = group.treatment;
    return std::tuple(is_adam(treatment, request), treatment.role, treatment.is_undecayed);
  });
  if (groups.empty()) {
    const Rules rules = request.rules.empty() ? Rules{request.own_rule} : request.rules;
    groups.push_back({treatment_of({}, rules, request), {}});
  }
  return groups;
}

Routes route(std::span<const Facts> facts, const Request& request) {
  std::vector<Group> alone;
  std::map<Doubt, Words> doubted;
  bool has_attention = false;
  for (const Weight& weight : read_weights(facts, request.layout.has_value())) {
    const size_t position = alone.size();
    auto [treatment, reason, doubt] = choose(weight, request);
    if (is_adam(treatment, request)) {
      treatment.is_undecayed = request.separates_undecayed && weight.is_undecayed;
      const Role role = weight.role == Role::Matrix ? Role::Vector : weight.role;
      if (std::ranges::count(request.separated_roles, role) > 0) treatment.role = role;
    }
    if (doubt != Doubt::None && facts[position].trainable) doubted[doubt].push_back(weight.name);
    has_attention |= !weight.projection.holds.empty() || !request.split.empty();
    alone.push_back({std::move(treatment), {{position, std::move(reason), weight.name.empty()}}});
  }
  Routes routes{merge_groups(std::move(alone), request), {}, has_attention};
  for (const auto& [doubt, names] : doubted)
    routes.doubts.push_back(text_of(doubt, names, request));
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
  if (request.split_attention != SplitAttention::No && !only_adam &&
      request.takes == Takes::HiddenMatrices &&
      std::ranges::none_of(routes, &Routes::has_attention)) {
    return {
        "found no attention layer, so split_attention has no effect. Pass the module, or pass its "
        "projections in a group with `split`."};
  }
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
