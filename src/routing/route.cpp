#include "routing/route.h"

#include <map>
#include <utility>

#include "routing/attention.h"
#include "routing/known.h"

namespace rankone::routing {
namespace {

using Rules = std::vector<std::string>;

constexpr const char* kRuleGiven = "rule given";

/// What routing could not tell.
enum class Unsure : uint8_t { No, Parts, Heads, Layer };

struct Choice {
  Treatment treatment;
  std::string reason;
  Unsure unsure = Unsure::No;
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
      choice.unsure = Unsure::Heads;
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
  const bool transposed = request.transposed.value_or(weight.transposed);
  Parts parts = parts_of(weight, transposed);
  if (parts.empty()) return {{{adam}}, kUnknownParts, Unsure::Parts};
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
  const bool transposed = request.transposed.value_or(weight.transposed);
  Parts parts = parts_of(weight, transposed);
  if (parts.empty()) return {whole.treatment, kUnknownParts, Unsure::Parts};
  Request plain = request;
  plain.takes = Takes::HiddenMatrices;
  Choice divided = divide(weight, std::move(parts), transposed, plain);
  if (divided.unsure != Unsure::No) return {whole.treatment, divided.reason, divided.unsure};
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
  if (weight.is_in_doubt) return {{{request.adam_rule}}, "unsure: " + weight.reason, Unsure::Layer};
  return {{{request.adam_rule}}, weight.reason};
}

std::string bare_model_warning(const Request& request) {
  return "got bare matrices and vectors, which is probably a whole model. Its embeddings and "
         "output head cannot be told from hidden weights, and get rule \"" +
         request.own_rule +
         "\" instead of AdamW. Pass the module itself, or give each group a `rule`.";
}

std::string text_of(Unsure unsure, const Words& names, const Request& request) {
  const std::string list = names.front() + " (" + std::to_string(names.size()) + " such weights)";
  if (unsure == Unsure::Layer) {
    return "cannot tell from names what kind of layer holds " + list +
           ", so they get AdamW. Pass the module itself, or give them a `rule`.";
  }
  if (unsure == Unsure::Heads) {
    return "cannot tell where the heads lie in " + list + ", so they stay whole. Pass a module " +
           "whose attention layers have `num_heads`, or pass the weights in a group with `split`.";
  }
  return "cannot tell where query, key and value lie in " + list +
         (request.takes == Takes::QueryAndKey && request.rules.empty()
              ? ", so they get Adam. Pass them in a group with `split` and one `rule` a part."
              : ", so they stay whole. Pass them in a group with `split`.");
}

/// What all of the routed weights had among them.
struct Seen {
  bool own_rule = false;
  bool choice = false;  ///< A weight whose rule was not given.
  bool attention = false;
  bool bare_matrix = false;
  bool bare_vector = false;
};

std::optional<std::string> warning_of_optimizer(const Seen& seen, const Request& request) {
  if (request.split_attention != SplitAttention::No && seen.own_rule && !seen.attention &&
      request.takes == Takes::HiddenMatrices) {
    return "found no attention layer, so split_attention has no effect. Pass the module, or pass "
           "its projections in a group with `split`.";
  }
  if (!seen.choice || seen.own_rule) return {};
  const bool is_python = request.language == Language::Python;
  const std::string rule =
      (is_python ? "rule=\"" : "rule(\"") + request.own_rule + (is_python ? "\"." : "\").");
  if (request.takes == Takes::QueryAndKey) {
    return "found no query or key weight, so every parameter gets Adam. Pass the module or its "
           "named parameters, or put those weights in a group with " +
           rule;
  }
  return "found no hidden weight matrix, so every parameter gets AdamW. Pass the module, or put "
         "its matrices in a group with " +
         rule;
}

bool is_low_rank(const Weight& weight) {
  const Words path = split_lowercase(weight.name);
  // As in "lora_A.default.weight". Further up, the word names a model that has adapters.
  return has_word({path.end() - std::min<int64_t>(3, std::ssize(path)), path.end()}, {"lora"}) &&
         !any_means(path, Meaning::AdaptedLayer);
}

Treatment completed(Treatment treatment, const Weight& weight, const Request& request) {
  // Only three dimensions are ambiguous. All else steps together with what is flattened.
  if (!treatment.layout && weight.shape.size() != 3) treatment.layout = "flatten";
  if (is_adam(treatment, request)) {
    treatment.role = weight.role == Role::Matrix ? Role::Vector : weight.role;
    treatment.is_undecayed = request.spares_vectors && weight.is_undecayed;
  } else {
    treatment.is_low_rank = is_low_rank(weight);
  }
  return treatment;
}

}  // namespace

Routes route(std::span<const GroupFacts> groups, bool is_whole_optimizer, int64_t first_stream) {
  std::vector<Facts> facts;
  for (const GroupFacts& group : groups) {
    facts.insert(facts.end(), group.weights.begin(), group.weights.end());
  }
  std::map<bool, std::vector<Weight>> readings;  // by whether the group has a layout
  std::map<Unsure, std::pair<Words, const Request*>> unsure;
  Routes routes;
  Seen seen;
  size_t position = 0;
  for (const auto& [members, request] : groups) {
    const auto [reading, is_new] = readings.try_emplace(request.layout.has_value());
    if (is_new) reading->second = read_weights(facts, reading->first);
    std::vector<Route>& made = routes.of_groups.emplace_back();
    for (const Facts& known : members) {
      const Weight& weight = reading->second[position];
      Choice choice = choose(weight, request);
      // Its real and imaginary parts step as entries of their own.
      if (known.is_complex && request.rules.empty() && request.takes != Takes::Everything) {
        choice = {{{request.adam_rule}}, "complex"};
      }
      if (choice.unsure != Unsure::No && known.trainable) {
        unsure[choice.unsure].first.push_back(weight.name);
        unsure[choice.unsure].second = &request;
      }
      const bool has_adam = is_adam(choice.treatment, request);
      seen.own_rule |= !has_adam;
      seen.choice |= request.rules.empty();
      seen.attention |= !weight.projection.holds.empty() || !request.split.empty();
      (has_adam ? seen.bare_vector : seen.bare_matrix) |=
          weight.name.empty() && request.rules.empty();
      made.push_back({completed(std::move(choice.treatment), weight, request),
                      first_stream + static_cast<int64_t>(position++), known.shape.size() < 2,
                      weight.name, std::move(choice.reason)});
    }
  }
  for (const auto& [what, found] : unsure) {
    routes.warnings.push_back(text_of(what, found.first, *found.second));
  }
  if (groups.empty()) return routes;
  const Request& request = groups.front().request;
  if (seen.bare_matrix && seen.bare_vector && request.takes == Takes::HiddenMatrices) {
    routes.warnings.push_back(bare_model_warning(request));
  }
  if (is_whole_optimizer && routes.warnings.empty()) {
    if (auto warning = warning_of_optimizer(seen, request)) routes.warnings.push_back(*warning);
  }
  return routes;
}

}  // namespace rankone::routing
