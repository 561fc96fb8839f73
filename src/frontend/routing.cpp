// Chooses each parameter's rule and group. The order of the groups keys the random streams, so it
// must stay that of python/rankone/_routing.py and _groups.py.

#include "frontend/routing.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <utility>

namespace rankone::optim {
namespace {

using Rules = std::vector<std::string>;
using Sizes = std::vector<int64_t>;

constexpr const char* kRuleGiven = "rule given";
constexpr const char* kUnknownParts = "fused attention whose parts are in an unknown order";

Route entrywise(const Weight& weight, const std::string& rule, std::string reason) {
  return {weight, {{rule}, std::nullopt, false, {}}, std::move(reason)};
}

/// The user's group keys, over what was inferred about the weight.
Treatment treatment_of(const Weight& weight, Rules rules, const OptionValues& given) {
  const auto layout = given.get<std::optional<std::string>>("layout");
  return {std::move(rules), layout ? layout : weight.layout,
          given.given.contains("transposed") ? given.get<bool>("transposed") : weight.transposed,
          given.get<Sizes>("split")};
}

bool is_hidden(const Weight& weight, const OptionValues& given) {
  return weight.kind == Weight::Kind::Hidden ||
         (weight.kind == Weight::Kind::HiddenIfLaidOut && !given.find("layout").isNone());
}

bool name_has(const Weight& weight, std::initializer_list<const char*> components) {
  const std::string dotted = '.' + weight.name + '.';
  return std::ranges::any_of(components, [&](const char* component) {
    return dotted.find('.' + std::string(component) + '.') != std::string::npos;
  });
}

bool names_key_and_value(const Weight& weight) {
  return name_has(weight, {"kv", "to_kv", "kv_proj"});
}

/// Layers of these names interleave their parts, and models differ in how.
bool names_interleaved_parts(const Weight& weight) {
  return name_has(weight, {"query_key_value", "linear_qkv"});
}

/// With only a name to go by, the shape tells: a fused projection has more outputs.
bool is_stored_transposed(const Weight& weight) {
  if (weight.surroundings || weight.param.dim() != 2) return weight.transposed;
  const int64_t rows = weight.param.size(0);
  const int64_t columns = weight.param.size(1);
  return weight.name.ends_with("c_attn.weight") && (columns == 2 * rows || columns == 3 * rows);
}

/// The sizes of (query, key, value) or of (key, value), or none where they are not certain.
Sizes fused_parts(const Weight& weight, bool transposed) {
  const int64_t outputs = weight.param.size(transposed ? 1 : 0);
  const int64_t inputs = weight.param.size(transposed ? 0 : 1);
  const auto around = weight.surroundings.value_or(Weight::Surroundings{});
  // The output projection takes what the queries attend to, so it has the queries' width.
  const int64_t query = around.output_projection_inputs.value_or(around.inputs.value_or(inputs));

  const bool is_cross_attention = weight.surroundings
                                      ? around.has_separate_query
                                      : name_has(weight, {"c_attn"}) && outputs == 2 * query;
  if (names_key_and_value(weight) || is_cross_attention) {
    return outputs == 2 * query ? Sizes{query, query} : Sizes{};
  }
  const int64_t key = (outputs - query) / 2;
  const bool fits = key > 0 && query + 2 * key == outputs && query % key == 0 &&
                    (key == query || around.output_projection_inputs);
  return fits && !names_interleaved_parts(weight) ? Sizes{query, key, key} : Sizes{};
}

Route route_attention(const Weight& weight, const OptionValues& given) {
  const auto plain_adam = [&] { return entrywise(weight, "adam", "neither query nor key"); };
  if (!is_hidden(weight, given)) return plain_adam();
  if (weight.role == NameRole::Query || weight.role == NameRole::Key) {
    return {weight, treatment_of(weight, {"attention"}, given),
            weight.role == NameRole::Query ? "query" : "key"};
  }
  const bool is_fused = weight.role == NameRole::QueryKeyValue || names_key_and_value(weight) ||
                        names_interleaved_parts(weight);
  Route route{weight, treatment_of(weight, {"attention", "attention", "adam"}, given),
              "query, key and value"};
  Treatment& treatment = route.treatment;
  if (treatment.split.size() == 3 && (is_fused || weight.name.empty())) return route;
  if (!is_fused) return plain_adam();

  if (!given.given.contains("transposed")) treatment.transposed = is_stored_transposed(weight);
  treatment.split = fused_parts(weight, treatment.transposed);
  if (treatment.split.empty()) return entrywise(weight, "adam", kUnknownParts);
  if (treatment.split.size() == 2) {
    treatment.rules = {"attention", "adam"};
    route.reason = "key and value";
  }
  return route;
}

Route route_weight(const Weight& weight, const OptionValues& given) {
  const Preset& preset = preset_of(given);
  if (const auto rules = given.get<Rules>("rule"); !rules.empty()) {
    // An entrywise rule has no use for what was inferred about the shape.
    const bool is_entrywise = rules == Rules{preset.adam_rule} || rules == Rules{"lion"};
    return {weight, treatment_of(is_entrywise ? Weight() : weight, rules, given), kRuleGiven};
  }
  if (preset.own_rule == "lion") {
    return {weight, treatment_of(Weight(), {"lion"}, given), "takes every parameter"};
  }
  if (preset.own_rule == "attention") return route_attention(weight, given);
  if (!is_hidden(weight, given)) return entrywise(weight, "adamw", weight.reason);
  return {weight, treatment_of(weight, {preset.own_rule}, given), weight.reason};
}

struct Bucket {
  Treatment treatment;
  bool holds_vectors = false;
  std::vector<Route> routes;
};

/// Flattening changes nothing for a matrix, so the two can share a group.
bool can_share_a_group(Treatment first, Treatment second) {
  for (auto* layout : {&first.layout, &second.layout}) *layout = layout->value_or("flatten");
  return first == second;
}

/// Matrix rules in order of first appearance, then Adam, then AdamW's vectors.
std::vector<Bucket> sort_into_buckets(const std::vector<Weight>& weights,
                                      const OptionValues& given) {
  const bool has_decay =
      given.given.contains("weight_decay") || given.adamw.contains("weight_decay");
  std::vector<Bucket> buckets;
  for (const Weight& weight : weights) {
    Route route = route_weight(weight, given);
    const bool is_vector =
        route.treatment.rules == Rules{"adamw"} && weight.param.dim() < 2 && !has_decay;
    auto bucket = std::ranges::find_if(buckets, [&](const Bucket& other) {
      return other.holds_vectors == is_vector &&
             can_share_a_group(other.treatment, route.treatment);
    });
    if (bucket == buckets.end()) bucket = buckets.insert(bucket, {route.treatment, is_vector, {}});
    if (route.treatment.layout) bucket->treatment.layout = route.treatment.layout;
    bucket->routes.push_back(std::move(route));
  }
  std::ranges::stable_sort(buckets, {}, [](const Bucket& bucket) {
    return std::pair(bucket.treatment.is_adam(), bucket.holds_vectors);
  });
  return buckets;
}

}  // namespace

std::vector<RoutedGroup> route_group(const std::vector<Weight>& weights, const OptionValues& given,
                                     const OptionValues& defaults) {
  const OptionValues keyed = with_group_keys(given, defaults);
  auto buckets = sort_into_buckets(weights, keyed);
  if (buckets.empty()) {
    auto rules = keyed.get<Rules>("rule");
    if (rules.empty()) rules = {preset_of(defaults).own_rule};
    buckets.push_back({treatment_of(Weight(), rules, keyed), false, {}});
  }
  const bool has_matrices = !buckets.front().treatment.is_adam();
  std::vector<RoutedGroup> groups;
  groups.reserve(buckets.size());
  for (Bucket& bucket : buckets) {
    groups.push_back(
        {complete_options(keyed, defaults, bucket.treatment, {has_matrices, bucket.holds_vectors}),
         std::move(bucket.routes)});
  }
  return groups;
}

void warn_of_doubts(const std::vector<RoutedGroup>& groups, bool is_whole_optimizer) {
  std::vector<std::string> unknown;
  bool chose_any = false;
  bool only_adam = true;
  bool bare_matrix = false;
  bool bare_vector = false;
  for (const RoutedGroup& group : groups) {
    for (const auto& [weight, treatment, reason] : group.routes) {
      only_adam &= treatment.is_adam();
      if (reason == kRuleGiven) continue;
      chose_any = true;
      if (reason == kUnknownParts && weight.param.requires_grad()) unknown.push_back(weight.name);
      if (weight.name.empty()) (treatment.is_adam() ? bare_vector : bare_matrix) = true;
    }
  }
  if (!chose_any) return;

  const std::string who = "rankone::" + groups.front().options.optimizer;
  const std::string& rule = preset_of(groups.front().options).own_rule;
  if (!unknown.empty()) {
    TORCH_WARN(who, " cannot tell where query, key and value lie in ", unknown.front(), " (",
               unknown.size(), " such weights), so they get Adam. Pass them in a group with a ",
               "split and one rule a part.");
  } else if (is_whole_optimizer && only_adam && rule == "attention") {
    TORCH_WARN(
        who, " found no query or key weight, so every parameter gets Adam. Pass the module ",
        "or its named parameters, or put those weights in a group with rule(\"attention\").");
  } else if (is_whole_optimizer && only_adam) {
    TORCH_WARN(who, " found no hidden weight matrix, so every parameter gets AdamW. Pass the ",
               "module, or put its matrices in a group with rule(\"", rule, "\").");
  } else if (bare_matrix && bare_vector && rule != "attention") {
    TORCH_WARN(who, " got bare matrices and vectors, which is probably a whole model. Its ",
               "embeddings and output head cannot be told from hidden weights, and get rule \"",
               rule, "\" instead of AdamW. Pass the module itself, or give each group a rule.");
  }
}

}  // namespace rankone::optim
